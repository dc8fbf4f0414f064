"""Checks that a merge warns exactly where ComfyUI's live adapter gives other weights, and that the advice is right.

    python tests/manual/comfyui_differences.py COMFYUI

Run it with ComfyUI's Python, in which lorabake and its `test` extra are installed.
"""

import sys
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, sys.argv[1])

from comfy.cli_args import args

from support.comfyui_cases import CASES, KEY, WEIGHT, merged

# The strength that the warning advises for ComfyUI's 0.5, and how far its result may lie from ComfyUI's.
ADVISED = {"header": (0.125, 1e-4), "scalar": (1, 1e-4), "oft": (0.25, 1e-4), "boft": (0.25, 0.3)}


def live(name, strength):
    args.cpu = True
    import comfy.lora

    tensors = {key: torch.tensor(value) for key, value in CASES[name][0].items()}
    patch = comfy.lora.load_lora(tensors, {KEY: "weight"}, log_missing=False)["weight"]
    return comfy.lora.calculate_weight([(strength, patch, 1.0, None, None)], torch.tensor(WEIGHT), "weight").numpy()


def distance(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(ours - WEIGHT)


def main():
    for name in CASES:
        for strength in (1, 0.5, -0.5):
            ours, warning = merged(name, strength)
            apart = distance(ours, live(name, strength))
            print(f"{name} at {strength}: {apart:.1e} of the change apart")
            assert (apart > 1e-4) == bool(warning)
    for name, (strength, limit) in ADVISED.items():
        apart = distance(merged(name, strength)[0], live(name, 0.5))
        print(f"{name} as advised: {apart:.1e} of the change apart")
        assert apart < limit


if __name__ == "__main__":
    main()
