"""Adapters for one layer of a denoiser that ComfyUI loads, each with the warning of a difference that it should get."""

import json

import numpy as np

from lorabake import Adapter, apply_to_copy
from support.algorithms import make_case
from support.files import normal

MODULE, SHAPE = "double_blocks.0.img_attn.proj", (48, 256)
KEY, WEIGHT = f"transformer.{MODULE}", normal(1, *SHAPE)
HEADER = {"lora_adapter_metadata": json.dumps({"transformer.lora_alpha": 12})}
TWICE = "strength of OFT and BOFT twice"


def _tensors(algorithm, *without, **more):
    tensors = make_case(algorithm, SHAPE).tensors | more
    return {f"{KEY}.{suffix}": np.asarray(value, "f") for suffix, value in tensors.items() if suffix not in without}


_AGREEING = ("lora", "loha", "lokr-whole", "lokr-factored", "dora-channels", "dora-lokr", "glora", "diff")
# The tensors, the header, and words of the warning at the strengths 1 and 0.5.
CASES = {
    **{algorithm: (_tensors(algorithm), {}, "", "") for algorithm in _AGREEING},
    "no alpha": (_tensors("lora", "alpha"), {}, "", ""),
    "header": (_tensors("lora", "alpha"), HEADER, *["there by 0.25"] * 2),
    "scalar": (_tensors("lora", scalar=0.5), {}, *["there by 2"] * 2),
    "alpha 0": (_tensors("lora", alpha=0), {}, *["nothing for an alpha of 0"] * 2),
    "header and DoRA": (_tensors("dora-channels", "alpha"), HEADER, *["no other strength"] * 2),
    "oft": (_tensors("oft", "alpha", "rescale"), {}, "", TWICE),
    "oft, loose limit": (_tensors("oft", "rescale", alpha=100), {}, "", TWICE),
    "oft, limit": (_tensors("oft", "rescale"), {}, *["limits a rotation"] * 2),
    "oft, rescale": (_tensors("oft", "alpha"), {}, *["ignores OFT's rescale"] * 2),
    "boft": (_tensors("boft", alpha=0), {}, "", TWICE),
    "dora-rows": (_tensors("dora-rows"), {}, *["by the base's norms"] * 2),
    "dora-peft": (_tensors("dora-peft"), {}, *["ignores DoRA's magnitudes"] * 2),
    "replacement": (_tensors("replacement"), {}, "", "in full at any strength"),
}


def merged(name, strength):
    """The weight, and the warning about ComfyUI, if there is one."""
    tensors, header, *_ = CASES[name]
    weights, report = apply_to_copy({f"{MODULE}.weight": WEIGHT}, Adapter(tensors, strength, metadata=header))
    return weights[f"{MODULE}.weight"], "".join(warning for warning in report.warnings if "ComfyUI" in warning)
