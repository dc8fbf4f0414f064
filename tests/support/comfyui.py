"""A real ComfyUI on a loopback port, over a folder of small models with random weights."""

import asyncio
import json
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import numpy as np
import psutil

from support import diffusion_models as models
from support.diffusion_models import layer
from support.files import lora_pair, write_gguf, write_safetensors

PACK = Path(__file__).parents[2] / "comfyui_lorabake"
GGUF, CLIP = "flux1-dev-Q4_K_S.gguf", "clip_l.safetensors"
LORAS = ("ink.safetensors", "paper.safetensors", "turbo.safetensors")
WIDTH, RANK, CLIP_WIDTH = 512, 32, 768


def is_adapted(name, shape):
    return "_blocks." in name and len(shape) == 2


def denoiser():
    """A shallow Flux.1, which takes CLIP-L's output as ComfyUI pads it for SD3."""
    return models.random_weights(models.flux1(WIDTH, 128, channels=64, text=4096, pooled=2048))


def write_models(folder):
    """Under the names that the example workflow has."""
    kinds = ("diffusion_models", "text_encoders", "loras", "vae")
    denoisers, encoders, loras, vaes = folders = [folder / "models" / kind for kind in kinds]
    for one in folders:
        one.mkdir(parents=True)
    weights = denoiser()
    adapted = {name: weight.shape for name, weight in weights.items() if is_adapted(name, weight.shape)}
    write_gguf(denoisers / GGUF, weights | {name: (weights[name], "Q4_K") for name in adapted}, "flux")

    one_block = models.random_weights(models.clip(CLIP_WIDTH, 1, 1024))
    clip = {
        name.replace(".0.", f".{block}."): weight.astype(np.float16)
        for name, weight in one_block.items()
        for block in range(12 if ".0." in name else 1)
    }
    table = "text_model.embeddings.token_embedding.weight"
    clip[table] = np.resize(clip[table], (49408, CLIP_WIDTH))
    clip["text_projection.weight"] = np.eye(CLIP_WIDTH, dtype=np.float16)
    write_safetensors(encoders / CLIP, clip)
    write_safetensors(vaes / "ae.safetensors", models.random_weights(models.under("taesd_decoder.", _small_decoder())))

    modules = {f"lora_unet_{name.removesuffix('.weight')}".replace(".", "_"): shape for name, shape in adapted.items()}
    encoder = {"lora_te1_text_model_encoder_layers_0_mlp_fc1": (4 * CLIP_WIDTH, CLIP_WIDTH)}
    for number, name in enumerate(LORAS):
        tensors = {}
        for seed, (module, shape) in enumerate((modules if number else modules | encoder).items(), 1000 * number):
            deviation = 0.1 if module in encoder else 0.2 * shape[1] ** -0.25
            tensors |= lora_pair(module, *shape, RANK, seed, deviation, ("lora_down.weight", "lora_up.weight"))[0]
            tensors[f"{module}.alpha"] = np.float32(RANK / 2)
        write_safetensors(loras / name, tensors)


def _small_decoder():
    """TAESD's."""
    shapes = layer("1", 64, 16, 3, 3) | layer("19", 3, 64, 3, 3)
    for index in (7, 12, 17):
        shapes |= layer(str(index), 64, 64, 3, 3, bias=False)
    for index in (3, 4, 5, 8, 9, 10, 13, 14, 15, 18):
        for inner in (0, 2, 4):
            shapes |= layer(f"{index}.conv.{inner}", 64, 64, 3, 3)
    return shapes


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def workflow(variant, strengths, *, model=GGUF, steps=1, side=64, seed=0):
    """Samples with the LoRAs "live" or "baked", at pairs of strengths for the model and the text encoder."""
    nodes = {
        "model": node("UnetLoaderGGUF", unet_name=model),
        "clip": node("DualCLIPLoader", clip_name1=CLIP, clip_name2=CLIP, type="sd3"),
        "empty": node("EmptySD3LatentImage", width=side, height=side, batch_size=1),
    }
    if not model.endswith(".gguf"):
        nodes["model"] = node("UNETLoader", unet_name=model, weight_dtype="default")
    links, slots = {"model": ["model", 0], "clip": ["clip", 0]}, {}
    for number, (name, (for_model, for_clip)) in enumerate(zip(LORAS, strengths, strict=False), 1):
        slots |= {f"lora_{number}": name, f"strength_model_{number}": for_model, f"strength_clip_{number}": for_clip}
        if variant == "live":
            nodes[name] = node("LoraLoader", **links, lora_name=name, strength_model=for_model, strength_clip=for_clip)
            links = {"model": [name, 0], "clip": [name, 1]}
    if variant == "baked":
        nodes["bake"] = node("LorabakeBake", **links, **slots)
        links = {"model": ["bake", 0], "clip": ["bake", 1]}
    nodes["text"] = node("CLIPTextEncode", clip=links["clip"], text="a lighthouse")
    given = {"model": links["model"], "positive": ["text", 0], "negative": ["text", 0], "latent_image": ["empty", 0]}
    settings = {"cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    nodes["sampler"] = node("KSampler", **given, **settings, seed=seed, steps=steps)
    nodes["latent"] = node("SaveLatent", samples=["sampler", 0], filename_prefix="latent")
    return nodes


class Server:
    def __init__(self, url, pid):
        self.url, self.process = url, psutil.Process(pid)

    def run(self, nodes, on_event=lambda kind, data: None):
        """Runs a workflow to its end, and returns each kind of event's last data. `on_event` sees all."""
        return asyncio.run(self._run(nodes, on_event))

    def interrupt(self):
        urllib.request.urlopen(f"{self.url}/interrupt", b"{}").close()

    async def _run(self, nodes, on_event):
        events = {}
        async with aiohttp.ClientSession(self.url) as session, session.ws_connect("/ws?clientId=check") as messages:
            answer = await session.post("/prompt", json={"prompt": nodes, "client_id": "check"})
            assert answer.ok, await answer.text()
            async for message in messages:
                event = json.loads(message.data) if isinstance(message.data, str) else {"type": "text"}
                events[event["type"]] = data = event.get("data", message.data)
                on_event(event["type"], data)
                if event["type"] in ("execution_success", "execution_error", "execution_interrupted"):
                    return events
        raise ConnectionError("ComfyUI has ended: see server.log")


@contextmanager
def serving(comfyui, folder):
    """Starts the ComfyUI in `comfyui`, with its ComfyUI-GGUF and our nodes, and all its data in `folder`."""
    packs = folder / "custom_nodes"
    packs.mkdir(exist_ok=True)
    for pack in (comfyui / "custom_nodes" / "ComfyUI-GGUF", PACK):
        (packs / pack.name).unlink(missing_ok=True)
        (packs / pack.name).symlink_to(pack.resolve())
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, comfyui / "main.py", "--cpu", "--listen", "127.0.0.1", "--port", str(port)]
    command += ["--disable-api-nodes", "--base-directory", folder, "--database-url", "sqlite:///:memory:"]
    command += ["--disable-mmap"]  # the last bits of a product follow its weight's alignment, and int8 magnifies them
    with (folder / "server.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while "To see the GUI" not in (folder / "server.log").read_text():
                assert process.poll() is None, "ComfyUI did not start: see server.log"
                time.sleep(0.5)
            yield Server(f"http://127.0.0.1:{port}", process.pid)
        finally:
            process.terminate()
