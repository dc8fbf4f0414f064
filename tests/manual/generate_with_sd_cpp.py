"""Checks that stable-diffusion.cpp generates with a GGUF that lorabake merged, and gets the adapter's image.

    pip install stable-diffusion-cpp-python
    python tests/manual/generate_with_sd_cpp.py FOLDER

The model is a narrow Flux.1 with a full-size CLIP-L and VAE decoder, all with random weights. stable-diffusion.cpp
itself converts it to GGUF. The adapter has diffusers' split names, and also changes CLIP-L. FOLDER needs 1.5 GB.

It also checks, on small Wan and SDXL files, that merging commutes with that converter, which folds axes and renames.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from stable_diffusion_cpp import StableDiffusion

import lorabake

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import diffusion_models as models
from support.diffusion_adapters import adapt_everything, kohya_pair
from support.diffusion_models import layer, under
from support.files import kept, read_tensors, write_gguf, write_safetensors

WIDTH = 256
PROMPT = "a lighthouse"
# Each type, with how far the merged image may lie from the live adapter's, as a share of the adapter's effect.
TYPES = {"f16": 0.1, "q8_0": 0.2, "q4_k": 0.6}


def vae_decoder():
    def resnet(inputs, outputs):
        shapes = layer("norm1", inputs) | layer("conv1", outputs, inputs, 3, 3)
        shapes |= layer("norm2", outputs) | layer("conv2", outputs, outputs, 3, 3)
        return shapes | (layer("nin_shortcut", outputs, inputs, 1, 1) if inputs != outputs else {})

    attention = under(
        "attn_1.", layer("norm", 512), *(layer(leaf, 512, 512, 1, 1) for leaf in ("q", "k", "v", "proj_out"))
    )
    middle = under("mid.", under("block_1.", resnet(512, 512)), attention, under("block_2.", resnet(512, 512)))
    shapes, current = layer("conv_in", 512, 16, 3, 3) | middle, 512
    for level, width in reversed(list(enumerate((128, 256, 512, 512)))):
        for index in range(3):
            shapes |= under(f"up.{level}.block.{index}.", resnet(current, width))
            current = width
        if level:
            shapes |= layer(f"up.{level}.upsample.conv", width, width, 3, 3)
    return shapes | layer("norm_out", 128) | layer("conv_out", 3, 128, 3, 3)


def write_checkpoint(path):
    shapes = under("model.diffusion_model.", models.flux1(WIDTH, head=128, channels=64, text=4096, pooled=768))
    shapes |= under("text_encoders.clip_l.transformer.", models.clip(768, blocks=12, vocabulary=49408))
    shapes |= under("first_stage_model.decoder.", vae_decoder())
    weights = {name: values.astype(np.float16) for name, values in models.random_weights(shapes).items()}
    return write_safetensors(path, weights)


def write_adapter(path):
    """With all of q, k and v and without the final layer, which stable-diffusion.cpp itself would get wrong."""
    square = (WIDTH, WIDTH)
    shapes = {"lora_te1_text_model_encoder_layers_3_mlp_fc1": (3072, 768)}
    for block in range(2):
        attention = dict.fromkeys(["attn.to_q", "attn.to_k", "attn.to_v"], square)
        double = attention | {"attn.to_out.0": square, "ff.net.2": (WIDTH, 4 * WIDTH)}
        single = attention | {"proj_mlp": (4 * WIDTH, WIDTH), "proj_out": (WIDTH, 5 * WIDTH)}
        shapes |= under(f"transformer.transformer_blocks.{block}.", double)
        shapes |= under(f"transformer.single_transformer_blocks.{block}.", single)
    tensors = {}
    for module, shape in shapes.items():
        tensors |= kohya_pair(module, shape, rank=4, alpha=3.0)[0]
    return write_safetensors(path, tensors)


def generate(pipeline, prompt, image_path):
    (image,) = pipeline.generate_image(prompt, width=64, height=64, sample_steps=2, cfg_scale=1, seed=1)
    image.save(image_path)
    return np.asarray(image, np.float64)


def load(model):
    return StableDiffusion(
        model_path=str(model),
        lora_model_dir=str(model.parent),
        lora_apply_mode="at_runtime",
        vae_decode_only=True,
        verbose=False,
    )


def convert(source, target, type_name="f32"):
    if not StableDiffusion(verbose=False).convert(str(source), output_path=str(target), output_type=type_name):
        raise SystemExit(f"stable-diffusion.cpp cannot read {source}")
    return target


def commutes(folder, label, shapes, adapter_tensors):
    source = write_gguf(folder / "small.gguf", models.random_weights(shapes), label)
    adapter = write_safetensors(folder / "small-adapter.safetensors", adapter_tensors)
    lorabake.apply_lora(source, adapter, folder / "small-merged.gguf", overwrite=True)
    merged_first = read_tensors(convert(folder / "small-merged.gguf", folder / "small-converted.gguf"))
    converted = convert(source, folder / "small-converted.gguf")
    lorabake.apply_lora(converted, adapter, folder / "small-merged.gguf", overwrite=True)
    converted_first = read_tensors(folder / "small-merged.gguf")
    difference = max(np.abs(merged_first[name].values - each.values).max() for name, each in converted_first.items())
    print(f"{label}: merging before and after conversion differ by {difference:.1e} in {len(converted_first)} tensors")
    return difference < 1e-6


def conversions_commute(folder):
    wan = under("model.diffusion_model.", models.wan())
    sdxl = under("model.diffusion_model.", models.sdxl()) | under("conditioner.embedders.1.model.", models.open_clip())
    encoder = models.clip() | {"text_projection.weight": (models.WIDTH, models.WIDTH)}
    sdxl_adapter = adapt_everything(models.sdxl(), "lora_unet_")[0] | adapt_everything(encoder, "lora_te2_")[0]
    return [
        commutes(folder, "wan", wan, adapt_everything(models.wan(), "lora_unet_")[0]),
        commutes(folder, "sdxl", sdxl, sdxl_adapter),
    ]


def compare(checkpoint, adapter, type_name):
    folder = checkpoint.parent
    base, merged = folder / "base.gguf", folder / "merged.gguf"
    convert(checkpoint, base, type_name)
    lorabake.apply_lora(base, adapter, merged, overwrite=True)
    pipeline = load(base)
    plain = generate(pipeline, PROMPT, folder / f"{type_name}-plain.png")
    live = generate(pipeline, f"{PROMPT}<lora:{adapter.stem}:1>", folder / f"{type_name}-live.png")
    pipeline.close()
    baked = generate(load(merged), PROMPT, folder / f"{type_name}-merged.png")
    effect, distance = (float(np.sqrt(np.mean((image - live) ** 2))) for image in (plain, baked))
    print(
        f"{type_name}: RMS distance from the live adapter's image, of 255: plain {effect:.2f}, merged {distance:.2f}; "
        f"effect kept {kept(plain, baked, live - plain):.3f}"
    )
    return effect > 5 and distance < TYPES[type_name] * effect


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the models and images go")
    folder = parser.parse_args().folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint, adapter = write_checkpoint(folder / "flux.safetensors"), write_adapter(folder / "style.safetensors")
    results = conversions_commute(folder) + [compare(checkpoint, adapter, type_name) for type_name in TYPES]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
