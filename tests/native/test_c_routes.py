"""The C library gives the bytes that the Python package writes."""

import gguf
import ml_dtypes
import numpy as np
import pytest

from lorabake import apply_lora
from support import command, layers
from support.algorithms import ALGORITHMS, make_case
from support.c_library import without_data
from support.diffusion_adapters import kohya_pair
from support.diffusion_models import clip, flux1, random_weights
from support.files import lora_pair, normal, read_tensors, write_gguf, write_safetensors
from support.merging import (
    DOWN,
    HF_UP,
    LLAMA_METADATA,
    UP,
    gguf_metadata,
    hf_folder,
    llama_gguf,
    llama_tensors,
    split_gguf,
    up_adapter,
    write_dat_matrix,
)
from support.native import SAME_ARITHMETIC, run

SHAPE = (48, 256)
KERNEL_SHAPE = (32, 16, 3, 3)


def data_of(path):
    return {name: stored.data for name, stored in read_tensors(path).items()}


def layout_of(folder, *models):
    command.succeed("layout", *models, "-o", folder / "layout.json")
    return folder / "layout.json"


def assert_all_routes_agree(library, folder, model, uses, layout=None, metadata=None, **options):
    """Returns the merged tensors. `metadata` is what a host gives with its own tensors."""
    merged = read_tensors(library.apply_lora(model, uses, folder / f"python{model.suffix}", **options))
    expected, base = {name: stored.data for name, stored in merged.items()}, read_tensors(model)
    output = folder / f"c{model.suffix}"
    options["layout"] = layout

    from_file = library.merge(model, *uses, tensors=without_data(base), output=output, **options)
    assert from_file.data == data_of(output) == expected
    assert sorted(from_file.touched) == sorted(name for name in base if base[name].data != expected[name]) != []
    assert (
        library.merge(base, *uses, tensors=base, in_place=True, threads=3, metadata=metadata, **options).data
        == expected
    )
    return merged


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm(library, tmp_path, algorithm):
    layers = {f"conv.{kind}": (KERNEL_SHAPE, kind) for kind in ("F32", "F16")}
    if "tucker" not in algorithm:
        layers |= {f"linear.{kind}": (SHAPE, kind) for kind in ("F32", "BF16", "Q8_0", "Q4_K")}
    weights = {f"{name}.weight": (normal(1, *shape, deviation=0.03), kind) for name, (shape, kind) in layers.items()}
    model = write_gguf(tmp_path / "model.gguf", weights | {"other.weight": normal(2, 5, 7)}, None)
    cases = {name: make_case(algorithm, shape) for name, (shape, _) in layers.items()}
    tensors = {key: tensor for name, case in cases.items() for key, tensor in case.named(name).items()}
    adapter = write_safetensors(tmp_path / "adapter.safetensors", tensors)

    merged = assert_all_routes_agree(library, tmp_path, model, [[adapter, 0.7]])

    base = read_tensors(model)
    expected = cases["conv.F32"].merged(base["conv.F32.weight"].values, 0.7)
    np.testing.assert_allclose(merged["conv.F32.weight"].values, expected, rtol=0, atol=1e-6)
    fed = library.merge(without_data(base), [(read_tensors(adapter), {}), 0.7], tensors=base)
    assert fed.data == {name: stored.data for name, stored in merged.items()}


@pytest.mark.parametrize("rounding", ["auto", "nearest", "stochastic"])
def test_several_adapters_with_kohya_names_on_safetensors(library, tmp_path, rounding):
    kinds = {"to_q": ml_dtypes.bfloat16, "to_k": ml_dtypes.float8_e4m3fn, "to_v": np.float16}
    weights = {f"model.diffusion_model.a.{name}.weight": normal(1, *SHAPE).astype(kind) for name, kind in kinds.items()}
    model = write_safetensors(tmp_path / "modèle ü.safetensors", weights, {"title": "kept"})
    uses = []
    for algorithm, strength in (("lora", 0.05), ("dora-rows", -0.5), ("loha", 1.5)):
        case = make_case(algorithm, SHAPE)
        tensors = {key: tensor for name in kinds for key, tensor in case.named(f"lora_unet_a_{name}").items()}
        uses.append([write_safetensors(tmp_path / f"{algorithm} 墨.safetensors", tensors), strength])
    assert_all_routes_agree(library, tmp_path, model, uses, rounding=rounding)


def test_a_peft_folder_and_its_conversions(library, tmp_path):
    """q_proj's rows are permuted as llama.cpp's converter does."""
    weights = {"blk.0.attn_q.weight": (normal(1, 128, 256), "Q4_0"), UP: (normal(2, 512, 256), "Q6_K")}
    model = write_gguf(tmp_path / "model.gguf", weights, "llama", LLAMA_METADATA)
    pair, _ = lora_pair("model.layers.0.self_attn.q_proj", 128, 256)
    folder, _ = up_adapter(tmp_path / "peft", more=pair, use_rslora=True)
    assert_all_routes_agree(library, tmp_path, model, [[folder, 1.0]], metadata=gguf_metadata(model))
    assert gguf_metadata(tmp_path / "c.gguf") == gguf_metadata(tmp_path / "python.gguf")
    from_folder = data_of((tmp_path / "c.gguf").rename(tmp_path / "folder.gguf"))
    assert "option `metadata`" in library.refusal("wrong_model", read_tensors(model), folder)
    assert "already holds peft" in library.merge(tmp_path / "folder.gguf", folder).warnings[0]

    command.succeed("convert", "--lora", folder, "-o", tmp_path / "alone.safetensors")
    uses = [[tmp_path / "alone.safetensors", 1.0]]
    assert_all_routes_agree(library, tmp_path, model, uses, layout_of(tmp_path, "-m", model))
    assert data_of(tmp_path / "c.gguf") == from_folder

    (tmp_path / "c.gguf").unlink()
    command.succeed("convert", "-m", model, "--lora", folder, "-o", tmp_path / "lora.gguf")
    assert_all_routes_agree(library, tmp_path, model, [[tmp_path / "lora.gguf", 1.0]])


@pytest.mark.parametrize("algorithm", ["dora-channels", "boft"])
def test_patch_that_reads_other_tensors(library, tmp_path, algorithm):
    weights = {f"blk.0.ffn_{part}.weight": (normal(seed, 16, 64), "Q8_0") for seed, part in enumerate(("gate", "up"))}
    model = write_gguf(tmp_path / "model.gguf", weights, "llama", LLAMA_METADATA)
    tensors = make_case(algorithm, (32, 64)).named("model.layers.0.mlp.gate_up_proj")
    adapter, layout = write_safetensors(tmp_path / "fused.safetensors", tensors), layout_of(tmp_path, "-m", model)
    assert_all_routes_agree(library, tmp_path, model, [[adapter, 1.0]], layout)
    message = library.refusal("unsupported", without_data(read_tensors(model)), adapter, layout=layout)
    assert "needs the weights of blk.0.ffn_" in message


def test_tensor_that_comfyui_reshaped(library, tmp_path):
    weights = {"layer.weight": (normal(1, 6, 256), "Q4_K")}
    model = write_gguf(tmp_path / "model.gguf", weights, "sd1", {"comfy.gguf.orig_shape.layer.weight": [32, 48]})
    adapter = write_safetensors(tmp_path / "adapter.safetensors", kohya_pair("layer", (32, 48))[0])
    library.merge(model, adapter, output=tmp_path / "c.gguf")
    assert data_of(tmp_path / "c.gguf") == data_of(library.apply_lora(model, [(adapter, 1)], tmp_path / "python.gguf"))


@pytest.mark.parametrize("kind", layers.SETTINGS)
def test_comfyui_s_quantized_layers(library, tmp_path, kind):
    tensors = layers.encode(kind, "layer", normal(1, 128, 256)) | {"other.weight": normal(2, 3, 5)}
    model = write_safetensors(tmp_path / "model.safetensors", tensors)
    adapter = write_safetensors(tmp_path / "a.safetensors", make_case("lora", (128, 256)).named("layer"))
    expected = data_of(library.apply_lora(model, [(adapter, 3.0)], tmp_path / "python.safetensors"))
    base = read_tensors(model)
    for given in (model, base):
        outcome = library.merge(given, [adapter, 3.0], tensors=base)
        assert outcome.data == expected
        assert {name for name in base if base[name].data != expected[name]} <= set(outcome.touched) < base.keys()
    assert "Give the data of all" in library.refusal("unsupported", without_data(base), adapter)


@pytest.mark.parametrize("algorithm", ["lora", "dora-channels"])
def test_scaled_fp8_that_outgrows_its_scales(library, tmp_path, algorithm):
    """The DoRA spans both weights, so each one's change takes the other's scale."""
    tensors = {}
    for seed, part in enumerate(("gate", "up")):
        weight = normal(seed, 16, 64)
        scale = np.abs(weight).max(keepdims=True) / 448
        tensors[f"mlp.{part}_proj.weight"] = (weight / scale).astype(ml_dtypes.float8_e4m3fn)
        tensors[f"mlp.{part}_proj.weight_scale"] = scale
    model = write_safetensors(tmp_path / "model.safetensors", tensors)
    adapter = write_safetensors(tmp_path / "a.safetensors", make_case(algorithm, (32, 64)).named("mlp.gate_up_proj"))
    merged = assert_all_routes_agree(library, tmp_path, model, [[adapter, 8.0]])
    assert merged["mlp.up_proj.weight_scale"].values > tensors["mlp.up_proj.weight_scale"]


def test_an_importance_matrix(library, tmp_path):
    model, (adapter, _) = llama_gguf(tmp_path / "model.gguf", "Q4_K"), up_adapter(tmp_path / "peft", rms=0.01)
    matrix = write_dat_matrix(tmp_path / "matrix.dat", {UP: normal(1, 256) ** 4})
    merged = assert_all_routes_agree(
        library, tmp_path, model, [[adapter, 1]], None, gguf_metadata(model), imatrix=matrix
    )
    assert merged[UP].data != library.merge(model, adapter, tensors=read_tensors(model)).data[UP]
    write_dat_matrix(matrix, {DOWN: normal(1, 512) ** 2})
    assert f"has no entry for {UP}" in library.merge(model, adapter, imatrix=matrix).warnings[0]


def test_a_split_gguf_stays_split_under_a_numbered_name(library, tmp_path):
    parts = split_gguf(
        tmp_path, {name: one[0] if isinstance(one, tuple) else one for name, one in llama_tensors().items()}
    )
    adapter, _ = up_adapter(tmp_path / "peft")
    for name in ("{}-00001-of-00003.gguf", "{}.gguf"):
        library.merge(parts[1], adapter, output=tmp_path / name.format("c"))
        library.apply_lora(parts[0], [(adapter, 1)], tmp_path / name.format("python"))
    ours, theirs = ([file.read_bytes() for file in sorted(tmp_path.glob(f"{who}*.gguf"))] for who in ("c", "python"))
    assert len(ours) == 4
    assert ours == theirs
    library.refusal("invalid_argument", parts[0], adapter, output=tmp_path / "c-00001-of-00002.gguf")


def test_a_shard_stands_for_itself_unless_the_others_are_asked_for(library, tmp_path):
    folder, (adapter, _) = hf_folder(tmp_path / "model", shards=2), up_adapter(tmp_path / "peft")
    first, last = sorted(folder.glob("*.safetensors"))
    expected = library.apply_lora(folder, [(adapter, 1)], tmp_path / "python.safetensors").read_bytes()
    for model, options in ((folder, {}), (first, {"with_other_shards": True})):
        library.merge(model, adapter, output=tmp_path / "c.safetensors", overwrite=True, **options)
        assert (tmp_path / "c.safetensors").read_bytes() == expected
    library.refusal("wrong_model", first, adapter)
    assert library.merge(last, adapter, output=tmp_path / "last.safetensors").touched == [f"{HF_UP}.weight"]
    assert data_of(tmp_path / "last.safetensors").keys() == data_of(last).keys()


@pytest.mark.parametrize(("rounding", "verdict"), [("auto", "present"), ("nearest", "lost")])
def test_a_host_gets_the_figures_and_warnings_of_a_file(library, tmp_path, rounding, verdict):
    model, (adapter, _) = llama_gguf(tmp_path / "model.gguf"), up_adapter(tmp_path / "peft")
    expected = apply_lora(model, adapter, tmp_path / "python.gguf", rounding=rounding)
    outcome = library.merge(model, adapter, rounding=rounding, is_measured=True)
    (own,), (tensor,) = outcome.report["adapters"], outcome.report["tensors"]
    assert (outcome.family, own["verdict"]) == ("llama", verdict)
    assert (own["kept"], tensor["noise"]) == pytest.approx((expected.adapters[0].kept, expected.tensors[0].noise), 0.02)
    assert len(outcome.report["warnings"]) == len(expected.warnings) == (verdict == "lost")


def flux_gguf(path, **sizes):
    weights = random_weights(flux1(**sizes))
    stored = {name: (w, "Q8_0") if w.ndim == 2 and w.shape[1] % 32 == 0 else w for name, w in weights.items()}
    return write_gguf(path, stored, "flux")


def diffusers_adapter(path, modules, **more):
    pairs = [
        lora_pair(f"transformer.{name}", *shape, seed=seed)[0] for seed, (name, shape) in enumerate(modules.items())
    ]
    return write_safetensors(path, {key: tensor for pair in pairs for key, tensor in pair.items()} | more)


def test_layout_of_several_models(library, tmp_path):
    denoiser = flux_gguf(tmp_path / "flux.gguf")
    encoder = write_safetensors(tmp_path / "clip.safetensors", random_weights(clip()))
    pair, _ = kohya_pair("lora_te1_text_model_encoder_layers_0_self_attn_q_proj", (32, 32))
    adapter = diffusers_adapter(tmp_path / "ink.safetensors", {"transformer_blocks.0.attn.to_k": (32, 32)}, **pair)

    alone = library.merge(denoiser, adapter, layout=layout_of(tmp_path, "-m", denoiser))
    assert alone.touched == ["double_blocks.0.img_attn.qkv.weight"]
    assert "3 keys for" in alone.warnings[0]
    assert library.merge(denoiser, adapter) == alone

    layout = layout_of(tmp_path, "--diffusion-model", denoiser, "--clip_l", encoder, "--force")
    assert "clip_l, diffusion_model" in library.refusal("invalid_argument", denoiser, adapter, layout=layout)
    models = {"diffusion_model": denoiser, "clip_l": encoder}
    folder = library.apply_lora(models, [(adapter, 1.0)], tmp_path / "merged")
    for role, model in models.items():
        outcome = library.merge(model, adapter, layout=layout, role=role, tensors=read_tensors(model))
        assert len(outcome.touched) == 1
        assert outcome.data == data_of(next(folder.glob(f"*{model.suffix}")))


def test_layout_of_another_model_is_refused(library, tmp_path):
    layout = layout_of(tmp_path, "-m", flux_gguf(tmp_path / "small.gguf"))
    assert "another size" in library.refusal("wrong_model", flux_gguf(tmp_path / "large.gguf", h=64), layout=layout)
    layout = layout_of(tmp_path, "-m", llama_gguf(tmp_path / "llama.gguf"), "--force")
    other = llama_gguf(tmp_path / "qwen.gguf", architecture="qwen2")
    assert "not qwen2" in library.refusal("wrong_model", other, layout=layout)
    layout.write_text('{"format": "lorabake-layout", "version": 2}')
    assert "version 2" in library.refusal("unsupported", other, layout=layout)


def checksum(path):
    value = 2166136261
    for byte in b"".join(tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors):
        value = (value ^ byte) * 16777619 % 2**32
    return value


def test_example_host_switches_and_restores(build, library, tmp_path):
    """The host's ggml is linked into it, and the library holds a second."""
    model = flux_gguf(tmp_path / "flux.gguf")
    parts = {"transformer_blocks.0.attn.to_k": (32, 32), "single_transformer_blocks.1.proj_mlp": (128, 32)}
    ink = diffusers_adapter(tmp_path / "ink.safetensors", parts)
    parts = {"transformer_blocks.0.attn.to_v": (32, 32), "norm_out.linear": (64, 32)}
    turbo = diffusers_adapter(tmp_path / "turbo.safetensors", parts)
    sets = [[(ink, 0.8)], [(ink, 0.5), (turbo, 1)], [(turbo, 1)]]
    choices = [",".join(f"{path}:{strength}" for path, strength in uses) for uses in sets]

    printed = run(build.program("host"), model, *choices, "none", **SAME_ARITHMETIC)

    merged = [checksum(library.apply_lora(model, uses, tmp_path / "merged.gguf")) for uses in sets]
    assert [int(line.split()[-1]) for line in printed.splitlines()] == [checksum(model), *merged, checksum(model)]
    assert len({checksum(model), *merged}) == 4
