"""Every algorithm against its float64 formula: on each kind of weight, placement and tensor type."""

import numpy as np
import pytest

from lorabake import LorabakeError, _core
from support.algorithms import ALGORITHMS, make_case
from support.core import bind, merge, merge_one, tensor, values_of
from support.files import kept, lora_pair, normal
from support.layouts import Placement, Span, Target

ROWS, COLUMNS = 48, 40
SHUFFLED_ROWS = tuple(np.random.default_rng(1).permutation(ROWS).tolist())
SHUFFLED_COLUMNS = tuple(np.random.default_rng(2).permutation(COLUMNS).tolist())
# ggml takes seconds to build the tables of IQ1 and IQ2, so those are tested among the oracles.
ALL_TYPES = sorted(name for name, info in _core.types().items() if info.encodable and name[:3] not in ("IQ1", "IQ2"))

# The shapes of the stored tensors, and where a module of ROWS by COLUMNS lies in them.
ARRANGEMENTS = {
    "part of a fused weight": ({"a": (130, COLUMNS)}, [Placement("a", Span(37, ROWS))]),
    "permuted rows": ({"a": (ROWS, COLUMNS)}, [Placement("a", Span(0, ROWS, SHUFFLED_ROWS))]),
    "permuted columns": ({"a": (ROWS, COLUMNS)}, [Placement("a", columns=Span(0, COLUMNS, SHUFFLED_COLUMNS))]),
    "transposed part": ({"a": (COLUMNS, 100)}, [Placement("a", columns=Span(45, ROWS), transposed=True, width=100)]),
    "split by rows": (
        {"a": (20, COLUMNS), "b": (28, COLUMNS)},
        [Placement("a", Span(0, 20)), Placement("b", Span(0, 28, 20))],
    ),
    "split by columns": (
        {"a": (ROWS, 10), "b": (ROWS, 30)},
        [Placement("a", columns=Span(0, 10), width=10), Placement("b", columns=Span(0, 30, 10), width=30)],
    ),
    "swapped halves": ({"a": (ROWS, COLUMNS)}, [Placement("a", Span(0, 24, 24)), Placement("a", Span(24, 24))]),
}


def assert_f32_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6 * np.abs(expected).max())


def lay_out(weight, shapes, placements):
    """The stored tensors that hold this module, with other values around it."""
    arrays = {name: normal(7, *shape).astype(np.float64) for name, shape in shapes.items()}
    for placement in placements:
        source = weight.T if placement.transposed else weight
        spans = [placement.rows or Span(0, source.shape[0]), placement.columns or Span(0, source.shape[1])]
        picks = [np.arange(s.length) + s.source if isinstance(s.source, int) else s.source for s in spans]
        arrays[placement.tensor][tuple(slice(s.start, s.start + s.length) for s in spans)] = source[np.ix_(*picks)]
    return arrays


@pytest.mark.parametrize("shape", [(ROWS, COLUMNS), (16, 8, 3), (32, 8, 3, 3), (16, 8, 2, 3, 3)], ids=str)
@pytest.mark.parametrize("name", ALGORITHMS)
def test_formula_at_each_strength(name, shape):
    case, weight = make_case(name, shape), normal(0, *shape)
    stored = tensor("x.weight", weight)
    for strength in (1, 0.5, -1):
        assert_f32_close(merge_one(stored, case.named("x"), strength).values, case.merged(weight, strength))
    assert merge_one(stored, case.named("x"), 0).data == stored.read()


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_placement_between_two_other_adapters(name, arrangement):
    shapes, placements = ARRANGEMENTS[arrangement]
    weight = expected = normal(0, ROWS, COLUMNS)
    adapters = []
    for seed, (algorithm, strength) in enumerate([("lora", 0.7), (name, 0.5), ("dora-channels", 1.0)]):
        case = make_case(algorithm, weight.shape, seed)
        adapters.append((case.named("x"), strength))
        expected = case.merged(expected, strength)
    stored = [tensor(key, values) for key, values in lay_out(weight, shapes, placements).items()]
    targets = [Target(["x.weight"], weight.shape, placements)]

    merged = merge(stored, adapters, targets)
    in_place = merge(stored, adapters, targets, in_place=True)

    for key, values in lay_out(expected, shapes, placements).items():
        assert_f32_close(merged[key].values, values)
        assert in_place[key].data == merged[key].data


@pytest.mark.parametrize("name", ["oft", "boft", "glora", "dora-channels", "lokr-whole", "replacement"])
def test_groups_of_rows_that_straddle_bands_in_place(name):
    shape, placements = (160, 4096), [Placement("a", Span(3, 160))]
    case, weight = make_case(name, shape), normal(0, *shape)
    stored = [tensor("a", lay_out(weight, {"a": (170, 4096)}, placements)["a"])]
    merged = merge(stored, [(case.named("x"), 1)], [Target(["x.weight"], shape, placements)], in_place=True)
    assert_f32_close(merged["a"].values[3:163], case.merged(weight))


@pytest.mark.parametrize("type_name", ALL_TYPES)
def test_every_algorithm_on_part_of_every_type(type_name):
    stored = tensor("a", normal(0, 40, 256), type_name)
    base = values_of(stored)
    targets = [Target(["x.weight"], (16, 256), [Placement("a", Span(8, 16))])]
    row_bytes = stored.nbytes // 40
    for name in ALGORITHMS:
        case = make_case(name, (16, 256))
        expected = case.merged(base[8:24])
        floor = np.linalg.norm(values_of(tensor("", expected, type_name)) - expected)

        merged = merge([stored], [(case.named("x"), 1)], targets, rounding="nearest")["a"]

        assert np.linalg.norm(merged.values[8:24] - expected) <= 1.02 * floor + 1e-6, name
        for untouched in (slice(0, 8 * row_bytes), slice(24 * row_bytes, None)):
            assert merged.data[untouched] == stored.read()[untouched]


@pytest.mark.parametrize("name", ["lora", "dora-rows", "boft", "lokr-whole"])
def test_blocks_that_straddle_the_rows_of_a_convolution(name):
    shape = (64, 40, 3, 3)
    stored = tensor("a", normal(0, 90, 256), "Q6_K")
    base, case = values_of(stored).reshape(shape), make_case(name, shape)
    merged = merge([stored], [(case.named("x"), 1)], [Target(["x.weight"], shape, [Placement("a")])])["a"]
    assert kept(base, merged.values.reshape(shape), case.merged(base) - base) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("columns", [1056, 2**15 + 32])
@pytest.mark.parametrize("name", ["dora-rows", "dora-loha"])
def test_a_norm_covers_a_row_of_many_tiles(name, columns):
    case, weight = make_case(name, (19, columns)), normal(0, 19, columns)
    merged = merge_one(tensor("x.weight", weight), case.named("x"), 0.7).values
    assert_f32_close(merged, case.merged(weight, 0.7))


@pytest.mark.parametrize("is_stored_transposed", [False, True])
def test_a_pair_for_each_expert(is_stored_transposed):
    weight, down, up = normal(0, 5, 24, 40), normal(1, 5, 3, 40), normal(2, 5, 24, 3)
    expected = weight + 2 * up.astype(np.float64) @ down
    placements = [Placement("a")]
    if is_stored_transposed:
        weight, expected = weight.swapaxes(1, 2), expected.swapaxes(1, 2)
        placements = [Placement("a", Span(40 * e, 40), Span(0, 24, 24 * e), True, 24) for e in range(5)]
    adapter = {"x.lora_A.weight": down, "x.lora_B.weight": up, "x.alpha": 6}
    merged = merge([tensor("a", weight)], [(adapter, 1)], [Target(["x"], (5, 24, 40), placements, stacked=True)])
    assert_f32_close(merged["a"].values, expected)


def test_patches_of_biases_norms_and_modulation():
    stored = {"x.weight": (6, 4), "x.bias": (6,), "n.weight": (6,), "n.bias": (6,), "b.modulation": (2, 3)}
    arrays = {name: normal(index, *shape) for index, (name, shape) in enumerate(stored.items())}
    arrays["q_norm.scale"] = normal(8, 6)
    adapter, product = lora_pair("x", 6, 4, rank=2)
    vector = normal(9, 6)
    adapter |= {"x.alpha": 3, "x.lora_B.bias": vector, "x.diff_b": 2 * vector, "q_norm.scale": vector}
    adapter |= {"n.w_norm": vector, "n.b_norm": -vector, "b.diff_m": vector.reshape(1, 2, 3)}
    changes = [1.5 * product, 3.5 * vector, vector, -vector, vector.reshape(2, 3), vector - arrays["q_norm.scale"]]

    merged = merge([tensor(*item) for item in arrays.items()], [(adapter, 0.5)])

    for (name, base), change in zip(arrays.items(), changes, strict=True):
        assert_f32_close(merged[name].values, base + 0.5 * change)


@pytest.mark.parametrize("type_name", ["F32", "Q8_0"])
def test_a_widened_input_keeps_what_smaller_adapters_add(type_name):
    stored = tensor("x.weight", normal(0, 20, 64), type_name)
    narrow, narrow_change = lora_pair("x", 20, 64, seed=1)
    wide, wide_change = lora_pair("x", 20, 128, seed=2)
    wide["x.reshape_weight"] = [20, 128]
    expected = wide_change + np.pad(values_of(stored) + 2 * narrow_change, [(0, 0), (0, 64)])
    merged = merge([stored], [(narrow, 1), (wide, 1), (narrow, 1)])["x.weight"]
    np.testing.assert_allclose(merged.values, expected, atol=1e-7 if type_name == "F32" else 7e-4)


@pytest.mark.parametrize(
    ("extra", "scale"),
    [({}, 1), ({"x.alpha": 6}, 1.5), ({"x.alpha": [6]}, 1.5), ({"x.alpha": 0}, 1), ({"x.alpha": 6, "x.scale": 3}, 3)],
)
def test_the_alpha_rule(extra, scale):
    pair, product = lora_pair("x", 6, 10)
    assert_f32_close(merge_one(tensor("x.weight", np.zeros((6, 10))), pair | extra).values, scale * product)


@pytest.mark.parametrize(
    ("shapes", "code", "words"),
    [
        ({"lora_A.weight": (2, 10)}, "incomplete_adapter", "half a pair"),
        ({"alpha": ()}, "incomplete_adapter", "missing"),
        ({"dora_scale": (6, 1)}, "incomplete_adapter", "DoRA"),
        ({"lokr_w1": (2, 2), "lokr_w2_a": (3, 1)}, "incomplete_adapter", "lokr_w2_b"),
        ({"lora_A.weight": (2, 6), "lora_B.weight": (10, 2)}, "shape_mismatch", "[10, 6], but the model's x.weight is"),
        ({"lora_A.weight": (2, 10), "lora_B.weight": (6, 3)}, "shape_mismatch", "do not fit one another"),
        ({"lora_A.weight": (0, 10), "lora_B.weight": (6, 0)}, "shape_mismatch", "empty"),
        ({"lora_A.weight": (2, 10), "lora_B.weight": (6, 2), "dora_scale": (1, 6)}, "shape_mismatch", "channels"),
        ({"diff": (10, 6)}, "shape_mismatch", "[10, 6]"),
        ({"oft_blocks": (2, 2, 3, 3)}, "shape_mismatch", "do not fit one another"),
        ({"lora_A.weight": (2, 10), "lora_down.weight": (2, 10), "lora_B.weight": (6, 2)}, "unsupported", "twice"),
        ({"lora_A.weight": (2, 10), "lora_B.weight": (6, 2), "rescale": (6, 1)}, "unsupported", "rescale"),
        ({"q_layer.weight": (2, 10), "p_layer.weight": (6, 2), "lambda_layer": (1, 2)}, "unsupported", "T-LoRA"),
        ({"lora_down.weight": (2, 10), "lora_up.weight": (6, 2), "lora_up.scale_weight": ()}, "unsupported", "fp8"),
        ({"diff": (6, 10), "diff_b": (6,)}, "unmatched_keys", "no bias"),
        ({"vera_lambda_b": (6,)}, "unmatched_keys", "known algorithm"),
    ],
)
def test_a_faulty_module_is_reported_whole_and_not_applied(shapes, code, words):
    model = bind([tensor("x.weight", np.zeros((6, 10)))], [])
    tensors = [tensor(f"x.{suffix}", np.ones(shape)) for suffix, shape in shapes.items()]
    unmatched = model.add(_core.AdapterData("adapter", tensors)).unmatched
    assert sorted(key.key for key in unmatched) == sorted(each.name for each in tensors)
    assert all(key.code == code and words in key.reason for key in unmatched)
    assert model.touched() == []


@pytest.mark.parametrize("name", ["lora", "lokr-whole", "dora-rows", "oft", "diff"])
def test_nan_in_any_tensor_of_an_adapter_is_refused(name):
    arrays = make_case(name, (16, 8)).named("x")
    for key, array in arrays.items():
        if name == "diff" and key == "x.alpha":
            continue
        with pytest.raises(LorabakeError, match=key) as refusal:
            merge_one(tensor("x.weight", normal(0, 16, 8)), arrays | {key: array * np.nan})
        assert refusal.value.code == "not_finite"


@pytest.mark.parametrize(
    ("key", "module", "role"),
    [
        ("lora_unet_a_b.lora_up.weight", "lora_unet_a_b", "lora_up.weight"),
        ("a.processor.to_q_lora.up.weight", "a.to_q", "lora_up.weight"),
        ("a.lora_B.weight", "a", "lora_up.weight"),
        ("a.lora_B.style.weight", "a", "lora_up.weight"),
        ("a.lora_A", "a", "lora_down.weight"),
        ("a.lora.up.weight", "a", "lora_up.weight"),
        ("a.lora_linear_layer.down.weight", "a", "lora_down.weight"),
        ("b.0.processor.qkv_lora1.down.weight", "b.0.qkv_lora1", "lora_down.weight"),
        ("a.lora_B.default.bias", "a", "lora_up.bias"),
        ("a.lora_magnitude_vector.default.weight", "a", "lora_magnitude_vector"),
        ("a.key_norm.scale.diff", "a.key_norm.scale", "diff"),
        ("mlp.down.weight", "mlp.down.weight", ""),
    ],
)
def test_suffix_spellings(key, module, role):
    assert _core.parse_key(key) == (module, role)
