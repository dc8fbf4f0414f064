"""A small job for each kind of output, in the form that fault_sweep.py runs."""

import json

from support.fault_sweep import run
from support.files import lora_pair, normal, write_gguf, write_peft, write_safetensors
from support.merging import DOWN, HF_DOWN, HF_UP, LLAMA_METADATA, UP, hf_folder, split_gguf

SHAPE = (32, 32)


def _adapter(root, seed=0):
    factors = lora_pair(HF_UP, *SHAPE, seed=seed)[0] | lora_pair(HF_DOWN, *SHAPE, seed=seed + 2)[0]
    return write_peft(root / "style", factors, r=4, lora_alpha=8)


def _tensors(seed):
    return {UP: normal((seed, 1), *SHAPE), DOWN: normal((seed, 2), *SHAPE), "output_norm.weight": normal(seed, 32)}


def _gguf(root, seed):
    return write_gguf(root / "base.gguf", _tensors(seed), "llama", LLAMA_METADATA)


def _command(model, adapter, output, options=("-t", "1")):
    def job(strength, force):
        return ["-m", str(model), "--lora-scaled", str(adapter), str(strength), "-o", str(output), *options] + [
            "--force"
        ] * force

    return job


def _call(model, adapter, output):
    arguments = {"model": model, "adapter": adapter, "output": output, "threads": 1}
    return lambda strength, force: ["apply_lora", arguments | {"strength": strength, "overwrite": force}]


def file(root, seed):
    return _command(_gguf(root, seed), _adapter(root, seed), root / "out.gguf")


def split(root, seed):
    tensors = dict(reversed(_tensors(seed).items()))  # so that the adapter changes both parts
    return _call(split_gguf(root, tensors, 2)[0], _adapter(root, seed), root / "out-00001-of-00002.gguf")


def folder(root, seed):
    tensors = {f"{name}.weight": normal((seed, index), *SHAPE) for index, name in enumerate((HF_DOWN, HF_UP))}
    base = hf_folder(root / "base", shards=2, tensors=tensors)
    (base / "merges.txt").write_text(f"a b {seed}\n" * 20)
    return _command(base, _adapter(root, seed), root / "out")


def _flux_and_clip(root, seed):
    factors = lora_pair("lora_te1_text_model_encoder_layers_0_mlp_fc1", *SHAPE)[0]
    factors |= lora_pair("lora_unet_double_blocks_0_img_attn_proj", *SHAPE)[0]
    flux = {"double_blocks.0.img_attn.proj.weight": normal(seed, *SHAPE)}
    clip = {"text_model.encoder.layers.0.mlp.fc1.weight": normal(2, *SHAPE)}
    return flux, clip, write_safetensors(root / "ink.safetensors", factors)


def several_models(root, seed):
    flux, clip, adapter = _flux_and_clip(root, seed)
    models = {
        "diffusion_model": write_gguf(root / "flux.gguf", flux, "flux"),
        "clip_l": write_safetensors(root / "clip.safetensors", clip),
    }
    return _call(models, adapter, root / "out")


def pipeline(root, seed):
    *weights, adapter = _flux_and_clip(root, seed)
    classes = {"transformer": "FluxTransformer2DModel", "text_encoder": "CLIPTextModel"}
    for name, tensors in zip(classes, weights, strict=True):
        (root / "base" / name).mkdir(parents=True)
        write_safetensors(root / "base" / name / "diffusion_pytorch_model.safetensors", tensors)
    (root / "base/model_index.json").write_text(json.dumps({key: ["diffusers", cls] for key, cls in classes.items()}))
    return _call(root / "base", adapter, root / "out")


def conversion(root, seed):
    merge = _command(_gguf(root, seed), _adapter(root, seed), root / "out.gguf", options=())
    return lambda strength, force: ["convert", *merge(strength, force)]


def layout(root, seed):
    job = ["layout", "-m", str(_gguf(root, seed)), "-o", str(root / "out.json")]
    (root / "out.json").write_text("earlier")
    return lambda _, force: job + ["--force"] * force


def chart(root, seed):
    job = ["inspect", str(_adapter(root, seed)), "--plot", str(root / "out.png")]
    (root / "out.png").write_text("earlier")
    return lambda _, force: job + ["--force"] * force


def c_library(path):
    def write(root, seed):
        model = write_gguf(root / "base.gguf", _tensors(seed), None)
        adapter = write_safetensors(
            root / "ink.safetensors", lora_pair(UP.removesuffix(".weight"), *SHAPE, seed=seed)[0]
        )
        arguments = {"model": model, "output": root / "out.gguf", "threads": 1}
        return lambda strength, force: [
            "merge_write",
            path,
            arguments | {"adapters": [[adapter, strength]], "overwrite": force},
        ]

    return write


def through_python(c_job):
    """The same merge as a job of `c_library`, by `apply_lora`."""
    arguments = dict(c_job[-1])
    ((adapter, strength),) = arguments.pop("adapters")
    return ["apply_lora", arguments | {"adapter": adapter, "strength": strength}]


def set_up(tmp_path, kind, replaces, victim=None):
    """`sweep`'s arguments. With `replaces`, an earlier output is there. `victim` is an input's name."""
    (root := tmp_path / "work").mkdir()
    job = kind(root, 0)
    if replaces and not any(root.glob("out*")):
        assert run(job(3, False)).code == "ok"
    arguments = {"root": root, "job": job(1, replaces), "rival": job(2, replaces)}
    if victim:
        (tmp_path / "later").mkdir()
        kind(tmp_path / "later", 1)
        arguments["victim"] = (root / victim, tmp_path / "later" / victim)
    return arguments
