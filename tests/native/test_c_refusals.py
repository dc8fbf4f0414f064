"""What the C library cannot merge rightly, it refuses; and it is careful with files."""

import fcntl
import json
import os
import zipfile

import ml_dtypes
import numpy as np
import pytest

from support import command
from support.algorithms import make_case
from support.c_library import without_data
from support.diffusion_adapters import kohya_pair
from support.files import lora_pair, normal, read_tensors, write_gguf, write_safetensors
from support.merging import UP, contents, llama_gguf, up_adapter

SHAPE = (16, 32)
WEIGHT = normal(1, *SHAPE)
FP8 = WEIGHT.astype(ml_dtypes.float8_e4m3fn)
ONE = np.ones(1, np.float32)
# As diffusers saves it.
PLAIN_CONFIG = {
    **{"r": 4, "lora_alpha": 4, "peft_type": "LORA", "init_lora_weights": "gaussian", "target_modules": ["layer"]},
    **{"rank_pattern": {}, "use_rslora": False, "bias": "none", "megatron_core": "megatron.core", "revision": None},
}


@pytest.fixture
def model(tmp_path):
    return write_gguf(tmp_path / "model.gguf", {"layer.weight": WEIGHT, "other.weight": normal(2, 3, 5)}, "any")


@pytest.fixture
def adapter(tmp_path):
    return write_safetensors(tmp_path / "adapter.safetensors", kohya_pair("layer", SHAPE)[0])


@pytest.mark.parametrize(
    "tensors",
    [
        lora_pair("base_model.model.layer", *SHAPE)[0],
        lora_pair("base_lm.layer", *SHAPE, suffixes=("lora_A", "lora_B"))[0],
        lora_pair("layer", *SHAPE, suffixes=("lora_a", "lora_b"))[0],
        {"base_model.model.layer.lokr_w1": normal(1, 4, 4), "base_model.model.layer.lokr_w2": normal(2, 4, 8)},
    ],
    ids=["PEFT", "VoxCPM", "MLX", "PEFT LoKr"],
)
def test_keys_whose_scale_is_in_a_config(library, model, tmp_path, tensors):
    path = write_safetensors(tmp_path / "renamed.safetensors", tensors)
    assert "config" in library.refusal("invalid_config", model, path)
    assert "config" in library.refusal("invalid_config", model, (read_tensors(path), {}))


def test_oft_without_its_config_is_a_warning(library, model, tmp_path):
    path = write_safetensors(tmp_path / "oft.safetensors", {"base_model.model.layer.oft_R.weight": normal(1, 8, 6)})
    assert "no config says how its OFT rotations" in library.merge(model, path).warnings[0]


def test_app_that_read_the_config_gives_the_scale(library, model, tmp_path):
    pair, product = lora_pair("base_model.model.layer", *SHAPE)
    path = write_safetensors(tmp_path / "fed.safetensors", pair | {"base_model.model.layer.scale": 2.5 * ONE})
    library.merge(model, (read_tensors(path), {}), output=tmp_path / "out.gguf")
    merged = read_tensors(tmp_path / "out.gguf")["layer.weight"].values
    np.testing.assert_allclose(merged, WEIGHT + 2.5 * product, rtol=0, atol=1e-7)


def test_a_pickle_is_left_to_the_converter(library, model, tmp_path):
    with zipfile.ZipFile(tmp_path / "adapter_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    assert "lorabake convert" in library.refusal("invalid_file", model, tmp_path)


def test_a_tokenizer_is_not_taken_and_that_is_said(library, tmp_path):
    model, (adapter, _) = llama_gguf(tmp_path / "llama.gguf"), up_adapter(tmp_path / "peft")
    assert library.merge(model, adapter).warnings == []
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    assert "comes with a tokenizer" in library.merge(model, adapter).warnings[0]


def header(style, **changes):
    entries = {f"transformer.{field}": value for field, value in (PLAIN_CONFIG | changes).items()}
    if style == "document":
        return {"lora_adapter_metadata": json.dumps(entries)}
    return {key: (json.dumps if style == "flat" else str)(value) for key, value in entries.items()}


@pytest.mark.parametrize("style", ["document", "flat", "flat, by str"])
def test_config_in_the_header(library, model, tmp_path, style):
    pair, product = lora_pair("transformer.layer", *SHAPE)
    path = tmp_path / "pytorch_lora_weights.safetensors"
    for fields, scale in (({"lora_alpha": 6}, 1.5), ({"use_rslora": True}, 2), ({"alpha_pattern": {"layer": 2}}, 0.5)):
        write_safetensors(path, pair, metadata := header(style, **fields))
        for adapter in (path, (read_tensors(path), metadata)):
            merged = library.merge(model, adapter, tensors=read_tensors(model)).data["layer.weight"]
            np.testing.assert_allclose(np.frombuffer(merged, "f"), (WEIGHT + scale * product).ravel(), atol=1e-7)
    library.refusal("unsupported", model, write_safetensors(path, pair, header(style, init_lora_weights="pissa")))


def test_adapter_from_a_later_converter(library, model, tmp_path):
    def converted(version):
        return write_safetensors(
            tmp_path / version, kohya_pair("layer", SHAPE)[0], {"lorabake.adapter_version": version}
        )

    assert library.merge(model, converted("1")).touched == ["layer.weight"]
    assert "Upgrade" in library.refusal("unsupported", model, converted("2"))


@pytest.mark.parametrize(
    ("placement", "words"),
    [
        (lambda n: {"columns": {"start": n, "length": 1, "from": n}}, "limit of 64 placements for each row"),
        (
            lambda n: {"rows": {"start": 0, "length": 1, "from": n}, "columns": {"start": n, "length": 1, "from": 0}},
            "limit of 64 placements for each row",
        ),
        (lambda n: {"columns": {"start": 0, "length": 0, "from": 0}}, "a placement is empty"),
    ],
    ids=["a row of the module", "a stored row", "no weights"],
)
def test_layout_whose_placements_would_each_read_all_the_others(library, model, tmp_path, placement, words):
    placements = [{"tensor": "x", **placement(index)} for index in range(65)]
    target = {"names": ["x"], "shape": [65, 65], "placements": placements}
    component = {"name": "model", "role": "model", "prefixes": [""], "targets": [target]}
    path = tmp_path / "layout.json"
    path.write_text(json.dumps({"format": "lorabake-layout", "version": 1, "orders": [], "components": [component]}))
    assert words in library.refusal("invalid_config", model, layout=path)


def test_layout_file_has_limits(library, model, tmp_path):
    path = tmp_path / "layout.json"
    target = {"names": [""] * 250_000, "shape": [], "placements": []}
    component = {"name": "", "role": "", "prefixes": [], "targets": [target] * 3}
    path.write_text(json.dumps({"format": "lorabake-layout", "version": 1, "orders": [], "components": [component]}))
    assert "limit of 750000 " in library.refusal("invalid_config", model, layout=path)
    os.truncate(path, 2**25 + 1)
    assert "limit of 33554432 bytes" in library.refusal("invalid_config", model, layout=path)


def test_control_codes_are_spelled_out(library, model, tmp_path):
    name, shown = "é\x1b[2J\n\x9b\u202e", r"é\x1b[2J\x0a\xc2\x9b\xe2\x80\xae"
    tensors = kohya_pair("layer", SHAPE)[0] | {f"{name}.diff": ONE, "emb_params": ONE}
    adapter = write_safetensors(tmp_path / name, tensors)
    assert f"first {shown}.diff" in library.refusal("unmatched_keys", model, adapter)
    outcome = library.merge(model, adapter, skip_unmatched=True)
    assert outcome.unmatched == [(0, f"{shown}.diff", f"the model has no tensor for {shown}")]
    assert outcome.warnings[0].startswith(f"{shown}: ")
    assert shown in library.refusal("invalid_file", write_safetensors(tmp_path / "model", {name: WEIGHT}))
    assert r"\xff" in library.refusal("not_found", os.fsdecode(b"absent\xff"))


def test_recorded_alpha_is_a_warning(library, model, tmp_path):
    path = write_safetensors(tmp_path / "a.safetensors", lora_pair("layer", *SHAPE)[0], {"ss_network_alpha": "1.0"})
    assert "multiply the strength by 0.25" in library.merge(model, path).warnings[0]


def test_unmatched_keys_are_an_error_unless_skipped(library, model, adapter, tmp_path):
    stray = {"missing.diff": ONE}
    partly = write_safetensors(tmp_path / "partly.safetensors", kohya_pair("layer", SHAPE)[0] | stray)
    assert "missing.diff" in library.refusal("unmatched_keys", model, adapter, partly)
    outcome = library.merge(model, adapter, partly, skip_unmatched=True)
    assert outcome.unmatched == [(1, "missing.diff", "the model has no tensor for missing")]
    assert outcome.touched == ["layer.weight"]
    library.refusal("wrong_model", model, write_safetensors(tmp_path / "none.safetensors", stray), skip_unmatched=True)
    assert "not a model" in library.refusal("invalid_file", adapter, model)
    assert "not an adapter" in library.refusal("invalid_file", model, model)
    library.refusal("not_found", model, tmp_path / "absent")


def test_gguf_adapter_of_another_architecture(library, tmp_path):
    model, (pair, _) = llama_gguf(tmp_path / "llama.gguf"), lora_pair(UP, 512, 256, suffixes=("lora_a", "lora_b"))
    assert "gemma" in library.refusal("wrong_model", model, write_gguf(tmp_path / "lora.gguf", pair, "gemma"))


@pytest.mark.parametrize(
    ("tensors", "metadata", "words"),
    [
        ({"layer.weight": FP8, "layer.comfy_quant": np.zeros(2, np.uint8)}, None, "comfy_quant"),
        ({"layer.weight": FP8}, {"_quantization_metadata": "{"}, "scaled or rotated"),
        ({"layer.weight": WEIGHT}, {"prism.hadamard.size": "32"}, "rotated weights"),
        ({"layer.weight": WEIGHT.astype(np.int8)}, None, "I8"),
    ],
)
def test_stored_values_that_are_not_the_weights(library, adapter, tmp_path, tensors, metadata, words):
    model = write_safetensors(tmp_path / "model.safetensors", tensors, metadata)
    assert words in library.refusal("unsupported", model, adapter)
    if not metadata:
        assert words in library.refusal("unsupported", read_tensors(model), adapter)


def test_llama_cpp_s_scale_beside_any_weight(library, adapter, tmp_path):
    model = write_gguf(tmp_path / "model.gguf", {"layer.weight": WEIGHT, "layer.scale": ONE})
    assert library.merge(model, adapter).touched == ["layer.weight"]
    assert "lorabake_model_open" in library.refusal("unsupported", read_tensors(model), adapter)


def test_fp8_that_is_given_later_needs_its_scale_too(library, adapter, tmp_path):
    weights = {"layer.weight": np.full(SHAPE, 448, FP8.dtype)}
    tensors = read_tensors(write_safetensors(tmp_path / "model.safetensors", weights))
    assert "has no scale" in library.refusal("unsupported", without_data(tensors), adapter, tensors=tensors)


def test_layers_that_a_quantizer_skipped(library, adapter, tmp_path):
    awq = {"layer.weight": WEIGHT, "other.qweight": np.zeros((4, 16), np.int32), "other.scales": normal(1, 1, 16)}
    assert "AWQ" in library.refusal("unsupported", write_safetensors(tmp_path / "awq.safetensors", awq), adapter)
    gptq = write_safetensors(tmp_path / "gptq.safetensors", awq | {"other.g_idx": np.zeros(32, np.int32)})
    assert library.merge(gptq, adapter).touched == ["layer.weight"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-be"])
def test_which_files_a_config_describes(library, adapter, tmp_path, encoding):
    config = {"猫": 0, "狗": 1, "quantization_config": {"transform_config": {"R1": {}}}}
    (tmp_path / "config.json").write_text(json.dumps(config, ensure_ascii=False), encoding)
    for name in ("model.SAFETENSORS", "diffusion_pytorch_model.safetensors", "any-00002-of-00003.safetensors"):
        model = write_safetensors(tmp_path / name, {"layer.weight": WEIGHT})
        assert "Hadamard" in library.refusal("unsupported", model, adapter)
    assert library.merge(model.rename(tmp_path / "another.safetensors"), adapter).touched == ["layer.weight"]


def test_fp8_beside_any_quantization_config(library, adapter, tmp_path):
    shard = write_safetensors(tmp_path / "shard.safetensors", {"layer.weight": FP8})
    for encoding in ("utf-8", "utf-16"):
        (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}', encoding)
        assert "config.json" in library.refusal("unsupported", shard, adapter)
    (tmp_path / "config.json").unlink()
    os.mkfifo(tmp_path / "config.json")  # opening it would wait for ever
    assert library.merge(shard, adapter).touched == ["layer.weight"]


def test_part_of_a_split_gguf(library, tmp_path):
    assert "split" in library.refusal("invalid_file", llama_gguf(tmp_path / "part.gguf", **{"split.count": 2}))


def test_tied_embedding(library, tmp_path):
    model = llama_gguf(tmp_path / "model.gguf")
    tensors = kohya_pair("token_embd", (12, 256))[0] | kohya_pair("blk.0.ffn_up", (512, 256))[0]
    adapter = write_safetensors(tmp_path / "adapter.safetensors", tensors)
    command.succeed("layout", "-m", model, "-o", tmp_path / "layout.json")
    for layout in (None, tmp_path / "layout.json"):
        assert "output head" in library.refusal("unsupported", model, adapter, layout=layout)
        assert library.merge(model, adapter, layout=layout, skip_unmatched=True).touched == [UP]
    tables = {name: normal(1, 12, 256) for name in ("token_embd.weight", "output.weight")}
    untied = write_gguf(tmp_path / "untied.gguf", tables)
    assert library.merge(untied, adapter, skip_unmatched=True).touched == ["token_embd.weight"]


def test_growth(library, model, tmp_path):
    tensors = make_case("lora", (16, 64)).named("layer") | {"layer.reshape_weight": np.array([16, 64])}
    assert "enlarges" in library.refusal("unsupported", model, write_safetensors(tmp_path / "a.safetensors", tensors))


def test_type_that_would_lose_the_adapter(library, tmp_path):
    model = write_gguf(tmp_path / "model.gguf", {"layer.weight": (normal(1, 16, 256), "TQ2_0")}, None)
    adapter = write_safetensors(tmp_path / "adapter.safetensors", kohya_pair("layer", (16, 256))[0])
    assert "the steps of TQ2_0 are too coarse" in library.refusal("adapter_lost", model, adapter)
    assert "only its weights show" in library.refusal("adapter_lost", without_data(read_tensors(model)), adapter)
    library.refusal("unsupported", model, adapter, rounding="stochastic")
    merged = library.merge(model, adapter, rounding="nearest", tensors=read_tensors(model)).data
    expected = library.apply_lora(model, [(adapter, 1.0)], tmp_path / "python.gguf", rounding="nearest")
    assert merged["layer.weight"] == read_tensors(expected)["layer.weight"].data


def test_file_differs_only_in_the_touched_tensor(library, model, adapter, tmp_path):
    progress = library.merge(model, adapter, output=tmp_path / "out.gguf").progress
    before, after = read_tensors(model), read_tensors(tmp_path / "out.gguf")
    assert [name for name in before if before[name].data != after[name].data] == ["layer.weight"]
    total = WEIGHT.nbytes + 3 * 5 * 4
    assert (progress[0], progress[-1]) == ((0, total), (total, total))


def test_failed_write_changes_nothing(library, model, adapter, tmp_path):
    (output := tmp_path / "out.gguf").write_bytes(b"earlier")
    (tmp_path / "link.gguf").symlink_to(model)
    before = contents(tmp_path)
    library.refusal("output_exists", model, adapter, output=output)
    for call in (1, 2):
        library.refusal("cancelled", model, adapter, output=output, overwrite=True, cancels_at=call)
    for target in (model, adapter, tmp_path / "link.gguf", tmp_path):
        library.refusal("output_exists", model, adapter, output=target, overwrite=True)
    library.refusal("invalid_argument", model, adapter, output="", overwrite=True)
    library.refusal("not_found", model, adapter, output=tmp_path / "absent" / "out.gguf")
    assert contents(tmp_path) == before


def test_run_of_the_first_release_and_its_leftover(library, model, adapter, tmp_path):
    output, leftover = tmp_path / "out.gguf", tmp_path / ".out.gguf.lorabake-part"
    output.write_bytes(b"earlier")
    leftover.write_bytes(bytes(100_000))
    with leftover.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run" in library.refusal("output_exists", model, adapter, output=output, overwrite=True)
    assert leftover.exists()
    library.merge(model, adapter, output=output, overwrite=True)
    assert not leftover.exists()
    assert read_tensors(output).keys() == read_tensors(model).keys()
