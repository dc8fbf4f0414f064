"""`apply_in_place` gives what `apply_lora` writes."""

import json
import signal
import struct
import subprocess
import sys
import threading
import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from lorabake import Adapter, Blocks, LorabakeError, Switcher, apply_in_place, apply_lora, apply_to_copy, verify
from lorabake._output.arrays import ArrayOutput
from support.algorithms import ALGORITHMS, make_case
from support.files import normal, quantize, write_gguf, write_safetensors
from support.language_models import peft_adapter, rope
from support.merging import INNER, UP, WIDTH, gguf_metadata, llama_gguf, up_adapter
from support.resident import assert_refused, bytes_of, file_bytes, load, pairs

FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}
QUANTIZED = ("Q4_0", "Q8_0", "Q4_K", "Q6_K")


def assert_same_as_file(model, adapter, **options):
    """In place, in a copy, and through a handle with either kind of base."""
    output = model.with_name(f"merged{model.suffix}")
    written = apply_lora(model, adapter, output, overwrite=True, **options)
    weights, metadata = load(model), gguf_metadata(model) if model.suffix == ".gguf" else None
    base, expected = bytes_of(weights), file_bytes(output)
    assert expected != base
    for extra in ({"metadata": metadata}, {"base": model}):
        with Switcher(weights, **extra, **options) as switcher:
            for _ in range(2):  # the first switch reads the live weights, and later ones what was kept
                switcher.set(adapter)
                assert bytes_of(weights) == expected
                switcher.set([])
                assert bytes_of(weights) == base
    copy, _ = apply_to_copy(weights, adapter, metadata=metadata, **options)
    assert (bytes_of(copy), bytes_of(weights)) == (expected, base)
    report = apply_in_place(weights, adapter, metadata=metadata, **options)
    assert bytes_of(weights) == expected
    return report, written


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_gives_the_bytes_of_the_file_route(tmp_path, algorithm):
    shape = (48, 256, 1, 1) if "tucker" in algorithm else (48, 256)
    values, case = normal(1, 48, 256), make_case(algorithm, shape)
    floats = {f"{name}.weight": values.reshape(shape).astype(dtype) for name, dtype in FLOATS.items()}
    blocks = {f"{name}.weight": (values, name) for name in QUANTIZED}
    shapes = {f"comfy.gguf.orig_shape.{name}": list(shape) for name in blocks}
    for model, modules in (
        (write_safetensors(tmp_path / "base.safetensors", floats | {"other.weight": values}), FLOATS),
        (write_gguf(tmp_path / "base.gguf", blocks, "unknown", shapes), QUANTIZED),
    ):
        tensors = {key: tensor for module in modules for key, tensor in case.named(module).items()}
        adapter = Adapter(write_safetensors(tmp_path / "adapter.safetensors", tensors), 0.7)
        assert_same_as_file(model, adapter)

    weights = {"layer.weight": values.reshape(shape).copy()}
    apply_in_place(weights, write_safetensors(tmp_path / "one.safetensors", case.named("layer")), strength=0.7)
    np.testing.assert_allclose(weights["layer.weight"], case.merged(values.reshape(shape), 0.7), rtol=0, atol=2e-6)


@pytest.mark.parametrize("algorithm", ["oft", "boft", "dora-channels", "glora"])
def test_patches_that_read_other_rows_see_the_base_in_a_tensor_of_many_bands(tmp_path, algorithm):
    shape = (400, 1064)
    model = write_safetensors(tmp_path / "base.safetensors", {"layer.weight": normal(1, *shape)})
    adapter = write_safetensors(tmp_path / "adapter.safetensors", make_case(algorithm, shape).named("layer"))
    assert_same_as_file(model, adapter, threads=3)


@pytest.mark.parametrize("rounding", ["auto", "nearest", "stochastic"])
def test_the_report_is_that_of_the_file_route(tmp_path, rounding):
    adapters = [up_adapter(tmp_path / "first")[0], Adapter(up_adapter(tmp_path / "second", seed=1)[0], -0.5)]
    report, written = assert_same_as_file(llama_gguf(tmp_path / "base.gguf"), adapters, rounding=rounding)
    assert report.tensors == [replace(tensor, file="model") for tensor in written.tensors]
    for field in ("adapters", "family", "model_name", "rounding"):
        assert getattr(report, field) == getattr(written, field)
    assert [
        text.replace("merge into a file with apply_lora and", "use") for text in report.warnings
    ] == written.warnings
    assert bool(report.warnings) == (rounding == "nearest")
    assert json.loads(json.dumps(report.to_dict()))["output"] is None


def test_an_importance_matrix_is_used(tmp_path):
    importance = np.square(normal(9, WIDTH, deviation=3)).tobytes()
    imatrix = tmp_path / "imatrix.dat"
    imatrix.write_bytes(struct.pack(f"<ii{len(UP)}sii", 1, len(UP), UP.encode(), 1, WIDTH) + importance)
    model, (adapter, _) = llama_gguf(tmp_path / "base.gguf", "Q4_K", "Q8_0"), up_adapter(tmp_path / "adapter", rms=2e-3)
    report, _ = assert_same_as_file(model, adapter, imatrix=imatrix, rounding="nearest")
    assert report.tensors != assert_same_as_file(model, adapter, rounding="nearest")[0].tensors


def test_a_type_that_would_lose_the_adapter_is_refused(tmp_path):
    model, (adapter, _) = llama_gguf(tmp_path / "base.gguf", "TQ2_0"), up_adapter(tmp_path / "adapter")
    assert_refused(load(model), adapter, "adapter_lost", "TQ2_0", metadata=gguf_metadata(model))


ATTENTION = {"model.layers.0.self_attn.q_proj": (32, 24), "model.layers.0.self_attn.k_proj": (16, 24)}
METADATA = {"general.architecture": "llama", "llama.attention.head_count": np.uint32(4)}


def attention():
    return {"blk.0.attn_q.weight": normal(1, 32, 24), "blk.0.attn_k.weight": normal(2, 16, 24)}


@pytest.mark.parametrize(
    "facts",
    [
        {"metadata": METADATA | {"llama.attention.head_count_kv": 2}},
        {"config": {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2}},
    ],
)
def test_hugging_face_names_reach_gguf_names_in_their_row_order(tmp_path, facts):
    adapter, changes = peft_adapter(tmp_path, ATTENTION)
    weights = attention()
    apply_in_place(weights, adapter, **facts)
    for (name, base), change, heads in zip(attention().items(), changes, (4, 2), strict=True):
        np.testing.assert_allclose(weights[name], base + rope(change, heads), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("facts", "code", "words"),
    [
        ({}, "wrong_model", "give the GGUF's `metadata`"),
        ({"metadata": {"general.architecture": "llama"}}, "unsupported", "head_count"),
        ({"metadata": METADATA}, "invalid_argument", "head_count_kv is missing"),
        ({"metadata": METADATA | {"llama.attention.head_count_kv": "2"}}, "unsupported", "whole number"),
        ({"config": {"model_type": "llama", "num_attention_heads": 4}}, "invalid_argument", "head_count_kv"),
        ({"metadata": "llama"}, "invalid_argument", "must be a dict"),
    ],
)
def test_a_row_order_is_never_guessed(tmp_path, facts, code, words):
    assert_refused(attention(), peft_adapter(tmp_path, ATTENTION)[0], code, words, **facts)


def test_several_models_go_by_role(tmp_path):
    denoiser, encoder = "double_blocks.0.img_mlp.0", "text_model.encoder.layers.0.self_attn.q_proj"
    base = normal(1, 48, 32)
    weights = {"clip_l": {f"{encoder}.weight": base.copy()}, "diffusion_model": {f"{denoiser}.weight": base.copy()}}
    modules = [f"lora_te1_{encoder}".replace(".", "_"), f"lora_unet_{denoiser}".replace(".", "_")]
    adapter, changes = pairs(tmp_path / "adapter.safetensors", dict.fromkeys(modules, base.shape))
    report = apply_in_place(weights, adapter)
    assert {tensor.file for tensor in report.tensors} == set(weights)
    for (merged,), change in zip((own.values() for own in weights.values()), changes.values(), strict=True):
        np.testing.assert_allclose(merged, base + change, rtol=0, atol=1e-6)


@pytest.mark.parametrize("deviation", [0.005, 0.2])
def test_scaled_fp8_and_its_scale_end_as_in_a_file(tmp_path, deviation):
    values = normal(1, 64, 96)
    scale = np.abs(values).max(1, keepdims=True) / 448
    tensors = {"layer.weight": (values / scale).astype(ml_dtypes.float8_e4m3fn), "layer.weight_scale": scale}
    model = write_safetensors(tmp_path / "base.safetensors", tensors)
    adapter, _ = pairs(tmp_path / "adapter.safetensors", {"layer": values.shape}, deviation=deviation)
    assert_same_as_file(model, adapter)
    assert file_bytes(tmp_path / "merged.safetensors")["layer.weight_scale"] != scale.tobytes()

    assert_refused({"layer.weight": tensors["layer.weight"]}, adapter, "unsupported", "has no scale")
    scale.flags.writeable = False
    assert_refused(tensors, adapter, "invalid_argument", "layer.weight_scale, which is read-only")
    assert_refused(tensors | {"layer.weight_scale_2": np.ones(1)}, adapter, "unsupported", "weight_scale_2")
    assert_refused(tensors | {"layer.weight.absmax": np.ones(1)}, adapter, "unsupported", "bitsandbytes")


@pytest.mark.parametrize("wrap", [bytearray, lambda data: memoryview(bytearray(data)), np.array])
def test_blocks_lie_in_any_buffer(tmp_path, wrap):
    model, (adapter, _) = llama_gguf(tmp_path / "base.gguf"), up_adapter(tmp_path / "adapter")
    data = wrap(quantize(normal(3, INNER, WIDTH), "Q4_0"))
    apply_in_place({UP: Blocks(data, "q4_0", (INNER, WIDTH))}, adapter, metadata=gguf_metadata(model))
    assert bytes(data) == file_bytes(apply_lora(model, adapter, tmp_path / "out.gguf").output)[UP]


def test_a_dry_run_measures_and_changes_nothing(tmp_path):
    model, (adapter, _) = llama_gguf(tmp_path / "base.gguf"), up_adapter(tmp_path / "adapter")
    weights = load(model)
    dry = apply_in_place(weights, adapter, metadata=gguf_metadata(model), dry_run=True)
    assert dry.dry_run
    assert bytes_of(weights) == file_bytes(model)
    assert dry.tensors == apply_in_place(weights, adapter, metadata=gguf_metadata(model)).tensors


def test_no_copy_is_made(tmp_path):
    weights = {"layer.weight": normal(1, 1024, 2048)}
    adapter, _ = pairs(tmp_path / "adapter.safetensors", {"layer": (1024, 2048)})
    apply_in_place(weights, adapter, dry_run=True)  # imports
    tracemalloc.start()
    apply_in_place(weights, adapter)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weights["layer.weight"].nbytes / 20


def test_every_progress_event_can_still_cancel(tmp_path):
    weights, events = {"layer.weight": normal(1, 48, 32)}, []
    base, (adapter, _) = bytes_of(weights), pairs(tmp_path / "adapter.safetensors", {"layer": (48, 32)})

    def cancel_at_the_end(event):
        if event.done == event.total:
            raise OSError("the user's own")

    with pytest.raises(OSError, match="the user's own"):
        apply_in_place(weights, adapter, progress=cancel_at_the_end)
    assert bytes_of(weights) == base
    apply_in_place(weights, adapter, progress=lambda event: events.append((event.stage, bytes_of(weights) == base)))
    assert set(events) == {("checking", True)}


def test_ctrl_c_waits_for_the_end_of_writing_and_the_caller_can_tell(tmp_path, monkeypatch):
    weights, told, write = {"layer.weight": normal(1, 48, 32)}, threading.Event(), ArrayOutput.write
    adapter, changes = pairs(tmp_path / "adapter.safetensors", {"layer": (48, 32)})

    def interrupt_and_write(output, **options):
        signal.raise_signal(signal.SIGINT)
        return write(output, **options)

    monkeypatch.setattr(ArrayOutput, "write", interrupt_and_write)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as raised:
            apply_in_place(weights, adapter, on_merged=told.set)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert told.is_set()
    assert "had merged the weights" in raised.value.__notes__[0]
    np.testing.assert_allclose(weights["layer.weight"], normal(1, 48, 32) + changes["layer"], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("spell", "total"),
    [
        (lambda path: (path, 0.5), 0.5),
        (lambda path: [(str(path), np.float32(0.5))], 0.5),
        (lambda path: [path, [path, -3]], -2),
        (lambda path: ((path, 0.5), (Adapter(path, 3), 0.25)), 1.25),
        (lambda path: (path, path), 2),
    ],
)
def test_a_pair_gives_an_adapter_its_strength(tmp_path, spell, total):
    weights = {"layer.weight": normal(1, 48, 32)}
    adapter, changes = pairs(tmp_path / "adapter.safetensors", {"layer": (48, 32)})
    apply_in_place(weights, spell(adapter), strength=2)
    expected = normal(1, 48, 32) + 2 * total * changes["layer"]
    np.testing.assert_allclose(weights["layer.weight"], expected, rtol=0, atol=1e-6)


def test_progress_true_draws_a_bar_and_clears_it(tmp_path, capsys):
    model, (adapter, _) = llama_gguf(tmp_path / "base.gguf"), up_adapter(tmp_path / "adapter")
    output, metadata = tmp_path / "out.gguf", gguf_metadata(model)
    for stage, call in (
        ("Merging", lambda progress: apply_lora(model, adapter, output, overwrite=True, progress=progress)),
        ("Verifying", lambda progress: verify(model, adapter, output, progress=progress)),
        ("Checking", lambda progress: apply_in_place(load(model), adapter, metadata=metadata, progress=progress)),
        ("Merging", lambda progress: Switcher(load(model), base=model).set(adapter, progress=progress)),
    ):
        call(False)
        assert capsys.readouterr() == ("", "")
        call(True)
        out, err = capsys.readouterr()
        assert (out, stage in err, "100%" in err, err.split("\r")[-2].strip()) == ("", True, True, "")
        with pytest.raises(LorabakeError, match="must be a function"):
            call("bar")


def test_pytorch_is_never_imported(tmp_path):
    adapter, _ = pairs(tmp_path / "adapter.safetensors", {"layer": (48, 32)})
    script = (
        "import sys, numpy, lorabake; weights = {'layer.weight': numpy.ones((48, 32), 'f')};"
        "lorabake.apply_in_place(weights, sys.argv[1]); lorabake.Switcher(weights).set(sys.argv[1]);"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, adapter], check=True)
