"""Checks the nodes in a real ComfyUI on the CPU, and times a step with no LoRA, three live ones and three baked ones.

    python tests/manual/comfyui_nodes.py COMFYUI FOLDER

Run it with ComfyUI's Python, in which lorabake and its `test` extra are installed. COMFYUI has ComfyUI-GGUF among its
custom nodes. The model is a shallow Flux.1 with a full-size CLIP-L, all with random weights. FOLDER needs 0.5 GB.
"""

import argparse
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
from safetensors.numpy import load_file

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import layers
from support.comfyui import GGUF, LORAS, denoiser, is_adapted, node, serving, workflow, write_models
from support.files import write_safetensors

STRENGTHS = [(0.8, 0.4), (-0.6, 1.0), (1.0, 0.0)]
FLOATS = "f32"
# Each model, with how far the baked latent may lie from the live adapters', as a share of their effect.
DISTANCES = {GGUF: 0.8, FLOATS: 0.01, "int8": 0.2, "int8-rotated": 0.2}


def write_safetensors_model(folder, kind):
    tensors = {}
    for name, weight in denoiser().items():
        is_quantized = kind != FLOATS and is_adapted(name, weight.shape)
        tensors |= layers.encode(kind, name.removesuffix(".weight"), weight) if is_quantized else {name: weight}
    return write_safetensors(folder / "models" / "diffusion_models" / f"{kind}.safetensors", tensors).name


def succeed(server, nodes):
    events = server.run(nodes)
    assert "execution_success" in events, events.get("execution_error")
    return events


def latent(server, folder, nodes):
    """Samples anew, whatever ComfyUI has cached."""
    nodes["empty"]["inputs"]["unused"] = time.time()
    succeed(server, nodes)
    return load_file(max((folder / "output").glob("latent_*.latent")))["latent_tensor"]


def check_model(server, folder, model, limit):
    def sample(variant, strengths=STRENGTHS, name=model):
        return latent(server, folder, workflow(variant, strengths, model=name))

    def distance(first, second):
        return np.linalg.norm(first - second) / np.linalg.norm(live - plain)

    plain, live, baked = sample("plain"), sample("live"), sample("baked")  # the live patches are in as it bakes
    print(f"{model}: baked is {distance(baked, live):.4f} of the LoRAs' effect from live", flush=True)
    assert distance(baked, live) < limit
    assert np.array_equal(sample("plain"), plain), "baking changed the loader's model"

    nodes = workflow("baked", STRENGTHS[:2], model=model)
    nodes["live"] = node("LoraLoaderModelOnly", model=["bake", 0], lora_name=LORAS[2], strength_model=STRENGTHS[2][0])
    nodes["sampler"]["inputs"]["model"] = ["live", 0]
    assert distance(latent(server, folder, nodes), live) < limit, "a live LoRA does not go on top of baked ones"
    assert np.array_equal(sample("baked"), baked)

    nodes = workflow("baked", [(strength, 0) for strength, _ in STRENGTHS], model=model)
    nodes["save"] = node("LorabakeSave", model=["bake", 0], filename_prefix="diffusion_models/m", merged_type="same")
    in_memory = latent(server, folder, nodes)
    saved = max((folder / "output" / "diffusion_models").glob("m_*"))
    saved = saved.replace(folder / "models" / "diffusion_models" / f"saved-{model}")
    assert np.array_equal(sample("plain", name=saved.name), in_memory), "the file differs from the baked model"
    assert distance(in_memory, baked) > 0.05, "the text encoder's strength changes nothing"


def check_cancelling_and_refusals(server):
    def cancel(kind, data):
        if kind == "executing" and data["node"] == "bake":
            server.interrupt()

    events = server.run(workflow("baked", [(0.3, 0.2)] * 3), cancel)
    assert events["execution_interrupted"]["node_id"] == "bake"

    nodes = workflow("baked", STRENGTHS)
    nodes["live"] = node("LoraLoaderModelOnly", model=["bake", 0], lora_name=LORAS[0], strength_model=1.0)
    nodes["save"] = node("LorabakeSave", model=["live", 0], filename_prefix="refused", merged_type="same")
    assert "also has live LoRAs" in server.run(nodes)["execution_error"]["exception_message"]


def time_steps(server, rounds, steps):
    """From the end of the first step to that of the last. The variants take turns."""

    def one_run(variant, seed):
        marks = []

        def mark(kind, data):
            if kind == "progress" and data["node"] == "sampler":
                marks.append((data["value"], time.perf_counter(), sum(server.process.cpu_times()[:2])))

        server.run(workflow(variant, [(1.0, 0.0)] * 3, steps=steps, side=256, seed=seed), mark)
        count, *seconds = np.subtract(marks[-2], marks[0])  # after the last mark, the server goes on to other work
        return np.divide(seconds, count)

    variants = ("plain", "live", "baked")
    runs = np.array([[one_run(variant, seed) for variant in variants] for seed in range(1, rounds + 1)])
    for index, variant in enumerate(variants):
        (wall, cpu), ratios = np.median(runs[:, index], 0), runs[:, index, 1] / runs[:, 0, 1]
        spread = f"{median(ratios):.3f} of plain's, from {min(ratios):.3f} to {max(ratios):.3f}"
        print(f"{variant}: {wall:.3f} s a step, and {cpu:.3f} s of CPU time, which is {spread}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comfyui", type=Path)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--only-time", action="store_true")
    args = parser.parse_args()
    if not (args.folder / "models").exists():
        write_models(args.folder)
    with serving(args.comfyui, args.folder) as server:
        if not args.only_time:
            for kind, limit in DISTANCES.items():
                model = kind if kind == GGUF else write_safetensors_model(args.folder, kind)
                check_model(server, args.folder, model, limit)
            check_cancelling_and_refusals(server)
        time_steps(server, args.rounds, args.steps)


if __name__ == "__main__":
    main()
