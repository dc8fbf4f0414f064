"""ComfyUI's quantized layers: int8, plain and rotated, nvfp4, mxfp8 and the 4-bit formats."""

import json
from functools import cache

import ml_dtypes
import numpy as np
import pytest

from lorabake import LorabakeError, Switcher, apply_in_place, apply_lora, apply_to_copy, verify
from lorabake._tools.inspect import inspect
from support.algorithms import ALGORITHMS, make_case
from support.files import in_rows, kept, lora_pair, normal, read_tensors, write_safetensors
from support.layers import SETTINGS, decode, encode, note, rotate, step_of
from support.merging import HF_UP, INNER, WIDTH, hf_folder, hf_tensors, refusal, up_adapter

MODULE, OTHER = "double_blocks.0.img_mlp.0", "double_blocks.0.img_mlp.2"
WEIGHT = f"{MODULE}.weight"
ROWS, COLUMNS, DEVIATION = 144, 512, 0.02
FORMATS = ["int8-rotated", "int8-one-scale", "w4a4", "w4a8", "nvfp4", "mxfp8"]


@cache
def tensors_of(kind, rows=ROWS, columns=COLUMNS):
    return encode(kind, MODULE, normal(0, rows, columns)) | encode(kind, OTHER, normal(1, 32, 256))


def model(folder, kind, more=None, metadata=None, **shape):
    tensors = {name: array for name, array in (tensors_of(kind, **shape) | (more or {})).items() if array is not None}
    return write_safetensors(folder / "base.safetensors", tensors, metadata)


def lora(folder, rms, rows=ROWS, columns=COLUMNS, rank=4):
    """Of scale 1.5, and its change."""
    deviation = (rms / 1.5 / rank**0.5) ** 0.5
    factors, product = lora_pair(f"diffusion_model.{MODULE}", rows, columns, rank, deviation=deviation)
    factors[f"diffusion_model.{MODULE}.alpha"] = np.float32(1.5 * rank)
    return write_safetensors(folder / "ink.safetensors", factors), 1.5 * product


def difference(folder, change):
    return write_safetensors(folder / "ink.safetensors", {f"diffusion_model.{MODULE}.diff": np.float32(change)})


def merge(folder, base, adapter, **options):
    return apply_lora(base, adapter, folder / "out.safetensors", overwrite=True, **options)


def rms(values):
    return np.sqrt(np.square(values).mean())


@pytest.mark.parametrize("rank", [4, 65])
@pytest.mark.parametrize("kind", SETTINGS)
def test_a_light_change_is_kept_in_the_same_format_with_little_noise(tmp_path, kind, rank):
    step = DEVIATION * step_of(kind)
    base, (adapter, change) = model(tmp_path, kind), lora(tmp_path, step / 10, rank=rank)

    report = merge(tmp_path, base, adapter)

    before, after = read_tensors(base), read_tensors(report.output)
    assert {n: (t.type, t.values.shape) for n, t in after.items()} == {
        n: (t.type, t.values.shape) for n, t in before.items()
    }
    assert all(name.startswith(WEIGHT) for name in before if before[name].data != after[name].data)
    weights, merged = decode(kind, MODULE, base), decode(kind, MODULE, report.output)
    assert kept(weights, merged, change) == pytest.approx(1, abs=0.06)
    assert rms(merged - weights - change) < 0.4 * step  # flips alone give 0.27
    assert report.adapters[0].kept == pytest.approx(kept(weights, merged, change), abs=1e-3)
    assert not report.warnings
    checked = verify(base, adapter, report.output)
    assert (checked.ok, checked.conclusive, checked.intact) == (True, True, 1)
    assert not verify(base, adapter, base).ok
    assert not verify(base, adapter, report.output, strength=0.5).ok


@pytest.mark.parametrize("kind", FORMATS)
def test_weights_at_the_end_of_their_range_move_outwards(tmp_path, kind):
    """The change is only in the largest weight of each block, or row, where clipping would lose all of it."""
    base = model(tmp_path, kind)
    stored = rotate(kind, decode(kind, MODULE, base))
    blocks = stored.reshape(ROWS, -1, {"nvfp4": 16, "w4a8": 16, "mxfp8": 32}.get(kind, COLUMNS))
    is_peak = np.abs(blocks) == np.abs(blocks).max(2, keepdims=True)
    change = rotate(kind, 0.03 * (blocks * is_peak).reshape(stored.shape))

    merged = decode(kind, MODULE, merge(tmp_path, base, difference(tmp_path, change)).output)

    assert kept(decode(kind, MODULE, base), merged, change) == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("factor", [40, 1 / 40])
@pytest.mark.parametrize("kind", FORMATS)
def test_scales_follow_a_replacement_of_another_size(tmp_path, kind, factor):
    values = factor * normal(5, ROWS, COLUMNS)
    adapter = write_safetensors(tmp_path / "ink.safetensors", {f"diffusion_model.{MODULE}.set_weight": values})
    base = model(tmp_path, kind)
    output = merge(tmp_path, base, adapter).output
    assert rms(decode(kind, MODULE, output) - values) < 0.65 * step_of(kind) * rms(values)
    assert verify(base, adapter, output).ok


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if "tucker" not in name])
def test_every_algorithm_is_rotated_and_gives_the_same_bytes_in_place(tmp_path, name):
    kind, shape = "int8-rotated-64", {"rows": 48, "columns": 128}
    base, case = model(tmp_path, kind, **shape), make_case(name, (48, 128))
    adapter = write_safetensors(tmp_path / "ink.safetensors", case.named(f"diffusion_model.{MODULE}"))
    arrays = {key: array.copy() for key, array in tensors_of(kind, **shape).items()}

    output = merge(tmp_path, base, adapter, strength=0.8).output
    apply_in_place(arrays, adapter, strength=0.8)

    after = read_tensors(output)
    error = rotate(kind, decode(kind, MODULE, output) - case.merged(decode(kind, MODULE, base), 0.8))
    assert np.all(np.abs(error) <= 1.001 * after[f"{WEIGHT}_scale"].values)
    assert {key: array.tobytes() for key, array in arrays.items()} == {key: t.data for key, t in after.items()}


@pytest.mark.parametrize("kind", FORMATS)
def test_rows_without_a_change_keep_their_values(tmp_path, kind):
    base, change = model(tmp_path, kind), in_rows(normal(5, 20, COLUMNS, deviation=1e-3), 50, ROWS)
    weights = decode(kind, MODULE, base)
    change[np.abs(rotate(kind, weights)).max(1) > 0.075] = 0  # a scale for all rows then stays
    merged = decode(kind, MODULE, merge(tmp_path, base, difference(tmp_path, change)).output)
    assert np.array_equal((merged != weights).any(1), change.any(1))


@pytest.mark.parametrize("kind", ["int8-one-scale", "nvfp4"])
def test_bytes_are_the_same_on_any_threads_and_in_a_switcher(tmp_path, kind):
    rows = 1040  # two bands
    original = tensors_of(kind, rows=rows)
    base, (adapter, _) = model(tmp_path, kind, rows=rows), lora(tmp_path, 2e-3, rows)
    merged = read_tensors(merge(tmp_path, base, adapter, threads=1).output)
    arrays = {name: array.copy() for name, array in original.items()}
    with Switcher(arrays, threads=3) as switcher:
        switcher.set(adapter, strength=-2)
        switcher.set(adapter)
        assert all(array.tobytes() == merged[name].data for name, array in arrays.items())
    assert all(array.tobytes() == original[name].tobytes() for name, array in arrays.items())


@pytest.mark.parametrize("kind", ["int8-rotated", "nvfp4"])
def test_two_adapters_go_into_copies_and_are_measured_apart(tmp_path, kind):
    (tmp_path / "second").mkdir()
    (first, change), other = lora(tmp_path, 1e-3), normal(7, ROWS, COLUMNS, deviation=2e-3)
    arrays = {name: array.copy() for name, array in tensors_of(kind).items()}

    merged, report = apply_to_copy(arrays, [first, difference(tmp_path / "second", other)])

    assert all(array.tobytes() == tensors_of(kind)[name].tobytes() for name, array in arrays.items())
    weights, result = decode(kind, MODULE, arrays), decode(kind, MODULE, merged)
    shares = [kept(weights + other, result, change), kept(weights + change, result, other)]
    assert shares == pytest.approx([1, 1], abs=0.05)
    assert [adapter.kept for adapter in report.adapters] == pytest.approx(shares, abs=2e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_plain_int8_of_any_width_with_scales_of_any_float_type_and_rows_of_zeros(tmp_path, dtype):
    scales = tensors_of("int8", columns=45)[f"{WEIGHT}_scale"].astype(dtype)
    scales[::7] = 0
    base = model(tmp_path, "int8", {f"{WEIGHT}_scale": scales}, columns=45)
    adapter, change = lora(tmp_path, 2e-3, columns=45)
    output = merge(tmp_path, base, adapter).output
    error = decode("int8", MODULE, output) - decode("int8", MODULE, base) - change
    assert np.all(np.abs(error) <= 1.001 * read_tensors(output)[f"{WEIGHT}_scale"].values)


def test_nearest_loses_a_light_change_and_says_so(tmp_path):
    base, (adapter, _) = model(tmp_path, "int8-rotated"), lora(tmp_path, 3e-5)
    assert "largely lost" in merge(tmp_path, base, adapter, rounding="nearest").warnings[0]


@pytest.mark.parametrize(("kind", "count"), [("nvfp4", 1), ("w4a4", 1), ("int8-rotated", 0)])
def test_a_heavy_change_to_a_language_model_in_four_bits_warns_of_noise(tmp_path, kind, count):
    base = hf_folder(tmp_path / "base", shards=3, tensors=hf_tensors() | encode(kind, HF_UP, normal(3, INNER, WIDTH)))
    adapter, change = up_adapter(tmp_path / "style", rms=2e-3)
    warnings = apply_lora(base, adapter, tmp_path / "out").warnings
    assert ['merged_type="bf16"' in warning for warning in warnings] == [True] * count
    assert verify(base, adapter, tmp_path / "out").ok

    wider = apply_lora(base, adapter, tmp_path / "wider", merged_type="bf16")
    after = {name: tensor for file in wider.output.glob("*.safetensors") for name, tensor in read_tensors(file).items()}
    expected = decode(kind, HF_UP, encode(kind, HF_UP, normal(3, INNER, WIDTH))) + change
    np.testing.assert_allclose(after[f"{HF_UP}.weight"].values, expected, rtol=2**-8, atol=1e-7)
    assert (wider.warnings, after.keys()) == ([], hf_tensors().keys())


@pytest.mark.parametrize("kind", FORMATS)
def test_a_float_type_writes_real_values_and_nothing_else(tmp_path, kind):
    base, (adapter, change) = model(tmp_path, kind), lora(tmp_path, 1e-3)
    output = merge(tmp_path, base, adapter, type="f32").output
    after = read_tensors(output)
    assert {name: tensor.type for name, tensor in after.items()} == {WEIGHT: "F32", f"{OTHER}.weight": "F32"}
    for module, added in ((MODULE, change), (OTHER, 0)):
        np.testing.assert_allclose(after[f"{module}.weight"].values, decode(kind, module, base) + added, atol=1e-7)
    assert verify(base, adapter, output).ok


def test_bf16_keeps_a_change_to_values_that_lie_on_its_grid(tmp_path):
    base, (adapter, change) = model(tmp_path, "mxfp8"), lora(tmp_path, 1e-5)
    merged = read_tensors(merge(tmp_path, base, adapter, type="bf16").output)[WEIGHT].values
    assert kept(decode("mxfp8", MODULE, base), merged, change) == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("kind", ["int8-rotated", "nvfp4"])
def test_conversion_to_gguf_quantizes_the_real_values(tmp_path, kind):
    base, (adapter, change) = model(tmp_path, kind), lora(tmp_path, 2e-3)
    after = read_tensors(apply_lora(base, adapter, tmp_path / "out.gguf", type="q8_0").output)
    assert {name: tensor.type for name, tensor in after.items()} == {WEIGHT: "Q8_0", f"{OTHER}.weight": "Q8_0"}
    np.testing.assert_allclose(after[WEIGHT].values, decode(kind, MODULE, base) + change, atol=1e-3)


def test_settings_in_the_header_come_first_and_a_widened_layer_leaves_them(tmp_path):
    layers = dict.fromkeys((MODULE, OTHER), SETTINGS["w4a8"])
    notes = {f"{MODULE}.comfy_quant": note(format="nvfp4"), f"{OTHER}.comfy_quant": None}
    base = model(tmp_path, "w4a8", notes, {"_quantization_metadata": json.dumps({"layers": layers})})
    adapter, change = lora(tmp_path, 1e-3)

    output = merge(tmp_path, base, adapter, merged_type="f16").output

    before, after = read_tensors(base), read_tensors(output)
    np.testing.assert_allclose(after.pop(WEIGHT).values, decode("w4a8", MODULE, base) + change, atol=1e-4)
    assert {n: t.data for n, t in after.items()} == {n: t.data for n, t in before.items() if n.startswith(OTHER)}
    header = json.JSONDecoder().raw_decode(output.read_bytes()[8:].decode("latin-1"))[0]["__metadata__"]
    assert json.loads(header["_quantization_metadata"]) == {"layers": {OTHER: SETTINGS["w4a8"]}}
    assert verify(base, adapter, output).ok


def test_a_type_that_a_layer_cannot_take_is_refused_with_one_that_it_can(tmp_path):
    base, (adapter, _) = model(tmp_path, "nvfp4"), lora(tmp_path, 1e-3)
    assert 'type="bf16"' in refusal(tmp_path, "unsupported", base, adapter, "out.safetensors", type="f8_e4m3")
    assert {tensor.type for tensor in read_tensors(merge(tmp_path, base, adapter, type="bf16").output).values()} == {
        "BF16"
    }


@pytest.mark.parametrize(
    ("kind", "more", "named"),
    [
        ("nvfp4", {f"{MODULE}.comfy_quant": note(format="svdquant_w4a4")}, "svdquant_w4a4"),
        ("int8", {f"{MODULE}.comfy_quant": note(format="int8_blockwise")}, "int8_blockwise"),
        ("int8", {f"{MODULE}.comfy_quant": note(format="int8_tensorwise", convrot=1, convrot_groupsize=32)}, "power"),
        ("int8", {f"{WEIGHT}_scale": None}, "weight_scale is missing"),
        ("int8", {f"{WEIGHT}_scale": np.ones((1, COLUMNS), np.float32)}, "does not fit"),
        ("mxfp8", {f"{MODULE}.comfy_quant": note(format="mxfp8", convrot=True)}, "convrot"),
        ("mxfp8", {f"{MODULE}.bias": np.ones(ROWS - 3, np.float32)}, "padded"),
        ("nvfp4", {f"{MODULE}.pre_quant_scale": np.ones(COLUMNS, np.float32)}, "pre_quant_scale"),
        ("nvfp4", {f"{WEIGHT}_scale": np.ones((ROWS, COLUMNS // 16), np.uint8)}, "does not fit"),
        ("w4a8", {WEIGHT: np.zeros((ROWS, COLUMNS * 3 // 4), np.int8)}, "asym_w4a8_int8"),
        ("w4a8", {f"{WEIGHT}_correction": np.ones(1, np.float32)}, "weight_correction"),
        ("w4a8", {f"{WEIGHT}_codebook": np.linspace(1, -1, 16, dtype=np.float32)}, "ascend"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"type": "bf16"}])
def test_what_cannot_be_read_is_refused_by_name(tmp_path, kind, more, named, options):
    base, (adapter, _) = model(tmp_path, kind, more), lora(tmp_path, 1e-3)
    message = refusal(tmp_path, "unsupported", base, adapter, "out.safetensors", **options)
    assert named in message.replace(str(tmp_path), "")
    assert "BF16 or F16 model" in message


def test_an_unknown_layer_is_copied_unless_all_must_become_floats(tmp_path):
    base = model(tmp_path, "int8", {f"{OTHER}.comfy_quant": note(format="int3"), f"{OTHER}.weight_scale": None})
    adapter, _ = lora(tmp_path, 1e-3)
    assert "int3" in refusal(tmp_path, "unsupported", base, adapter, "out.safetensors", type="bf16")
    assert verify(base, adapter, merge(tmp_path, base, adapter).output).ok


@pytest.mark.parametrize("scale", [np.nan, -1])
def test_a_damaged_scale_is_refused(tmp_path, scale):
    base = model(tmp_path, "int8-one-scale", {f"{WEIGHT}_scale": np.array(scale, np.float32)})
    assert "damaged" in refusal(tmp_path, "not_finite", base, lora(tmp_path, 1e-3)[0], "out.safetensors")


def test_a_read_only_scale_is_refused_before_any_code_changes(tmp_path):
    arrays = {name: array.copy() for name, array in tensors_of("int8").items()}
    arrays[f"{WEIGHT}_scale"].flags.writeable = False
    with pytest.raises(LorabakeError, match="weight_scale, which is read-only"):
        apply_in_place(arrays, lora(tmp_path, 1e-3)[0])
    assert np.array_equal(arrays[WEIGHT], tensors_of("int8")[WEIGHT])


def test_verify_sees_another_scale_in_an_untouched_layer(tmp_path):
    base, (adapter, _) = model(tmp_path, "nvfp4"), lora(tmp_path, 1e-3)
    arrays = {name: array.copy() for name, array in tensors_of("nvfp4").items()}
    apply_in_place(arrays, adapter)
    arrays[f"{OTHER}.weight_scale_2"] *= 1.5
    assert verify(base, adapter, write_safetensors(tmp_path / "out.safetensors", arrays)).altered == [f"{OTHER}.weight"]


@pytest.mark.parametrize(("kind", "label", "bits"), [("int8-rotated", "INT8_CONVROT", 8), ("nvfp4", "NVFP4", 4)])
def test_inspect_names_the_format_and_measures_the_change(tmp_path, kind, label, bits):
    base, (adapter, change) = model(tmp_path, kind), lora(tmp_path, 1e-3)
    weights = ROWS * COLUMNS + 32 * 256
    share = inspect(base).types[0]
    assert (share.type, share.weights, share.bytes) == (label, weights, weights * bits // 8)
    (landing,) = inspect(adapter, model=base).fit.tensors
    assert (landing.type, landing.change) == (label, pytest.approx(rms(change) / rms(decode(kind, MODULE, base))))
