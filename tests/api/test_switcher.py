"""The switching handle: each result comes from the base, and the base always comes back."""

import gc
import json
import os
import tracemalloc

import gguf
import numpy as np
import pytest

from lorabake import Adapter, Blocks, LorabakeError, Switcher, _core, apply_in_place
from support.files import lora_pair, normal, write_safetensors
from support.merging import llama_gguf, up_adapter
from support.resident import bytes_of, file_bytes, load, pairs
from support.usage import output_of

SHAPE = (64, 96)


def layers():
    return {f"{name}.weight": normal(seed, *SHAPE).astype(np.float16) for seed, name in enumerate("abc")}


def merged(adapters):
    weights = layers()
    if adapters:
        apply_in_place(weights, adapters)
    return bytes_of(weights)


@pytest.fixture
def x(tmp_path):
    return pairs(tmp_path / "x.safetensors", dict.fromkeys("ab", SHAPE), seed=1)[0]


@pytest.fixture
def y(tmp_path):
    return pairs(tmp_path / "y.safetensors", dict.fromkeys("bc", SHAPE), seed=2)[0]


@pytest.fixture(params=["copy", "file"])
def base(request, tmp_path):
    return write_safetensors(tmp_path / "base.safetensors", layers()) if request.param == "file" else None


def test_a_dropped_adapter_leaves_no_trace(x, y, base):
    weights = layers()
    switcher = Switcher(weights, base=base)
    without_b = Adapter(y, rules=[("^b", 0)])
    for adapters in ([x], [], [x, y], [y], [x], [Adapter(x, -2)], [Adapter(x, 0)], [y, y], [without_b], []):
        report = switcher.set(adapters)
        assert bytes_of(weights) == merged(adapters)
        assert len(switcher.adapters) == len(report.adapters) == len(adapters)
    assert bytes_of(weights) == bytes_of(layers())


def test_a_thousand_rounds_of_two_adapters_give_the_same_bytes(x, y):
    weights, adapters = layers(), [Adapter(x, 0.7), Adapter(y, 0.7)]
    switcher, expected = Switcher(weights, threads=1), merged(adapters)
    for _ in range(1000):
        switcher.set([x, y], strength=0.7)
        assert bytes_of(weights) == expected
        switcher.set([])
    assert bytes_of(weights) == bytes_of(layers())


# In a process of its own, so that its peak is its own. Each strength is new, which no cache may pile up.
_THOUSAND_SWITCHES = """
import gc, sys
import numpy as np
from lorabake import Blocks, Switcher, _core
from support.usage import descriptor_count, peak_kilobytes

values = np.random.default_rng(0).normal(0, 0.02, (64, 96)).astype("f")
blocks = np.frombuffer(bytearray(_core.quantize(values, "Q4_0", 96)), "B")
arrays = [values, values.astype("e"), blocks]
base = [array.tobytes() for array in arrays]
switcher = Switcher({"a.weight": arrays[0], "b.weight": arrays[1], "c.weight": Blocks(blocks, "Q4_0", (64, 96))})
sets = [sys.argv[1:2], sys.argv[1:], sys.argv[2:]]

def switch(rounds):
    for index in rounds:
        switcher.set(sets[index % 3], strength=1 + index / 1000)
    gc.collect()
    return np.array([peak_kilobytes(), sys.getallocatedblocks(), descriptor_count()])

# Python 3.10 allocates a cache for each function at its 1,024th call.
before = switch(range(-200, 0) if sys.version_info >= (3, 11) else range(2000, 3100))
print(*switch(range(1000)) - before)
assert [array.tobytes() for array in arrays] != base
switcher.set([])
assert [array.tobytes() for array in arrays] == base
"""


def test_a_thousand_switches_end_at_the_base_and_take_no_more_memory(x, y):
    kilobytes, objects, descriptors = map(int, output_of(_THOUSAND_SWITCHES, x, y).split())
    assert kilobytes < 1000  # a fortieth of the weights for each switch
    assert objects < 500
    assert descriptors == 0


def test_only_touched_tensors_are_kept_and_none_with_a_file(tmp_path):
    shape = (512, 1024)
    weights = {f"{name}.weight": normal(1, *shape) for name in "abcd"}
    model = write_safetensors(tmp_path / "base.safetensors", weights)
    adapter, _ = pairs(tmp_path / "adapter.safetensors", {"b": shape})
    apply_in_place(weights, adapter, dry_run=True)  # imports

    def held_tensors():
        gc.collect()
        return round(tracemalloc.get_traced_memory()[0] / weights["a.weight"].nbytes, 1)

    for base, expected in ((None, 1), (model, 0)):
        tracemalloc.start()
        with Switcher(weights, base=base) as switcher:
            switcher.set(adapter)
            while_open = held_tensors()
        after = held_tensors()
        tracemalloc.stop()
        assert (while_open, after) == (expected, 0)


def test_two_voices_on_one_base_are_independent(tmp_path):
    module = "base_lm.layers.0.self_attn.q_proj"
    weights = {f"{module}.weight": normal(1, *SHAPE), "residual_lm.layers.0.self_attn.q_proj.weight": normal(2, 8, 8)}
    switcher, changes = Switcher(weights), {}
    for seed, voice in enumerate((tmp_path / "calm", tmp_path / "bright")):
        voice.mkdir()
        factors, changes[voice] = lora_pair(module, *SHAPE, seed=seed, deviation=0.1, suffixes=("lora_A", "lora_B"))
        factors |= lora_pair(module.replace("base_lm", "residual_lm"), 8, 8, suffixes=("lora_A", "lora_B"))[0]
        write_safetensors(voice / "lora_weights.safetensors", factors)
        config = {"enable_lm": True, "r": 4, "alpha": 6, "target_modules_lm": ["q_proj"]}
        (voice / "lora_config.json").write_text(json.dumps({"lora_config": config}))
    for voice in [*changes] * 2:
        switcher.set(voice)
        expected = normal(1, *SHAPE) + 1.5 * changes[voice]
        np.testing.assert_allclose(weights[f"{module}.weight"], expected, rtol=0, atol=1e-6)
    switcher.close()
    assert weights[f"{module}.weight"].tobytes() == normal(1, *SHAPE).tobytes()


def test_a_refusal_keeps_the_current_adapters(tmp_path, x, base):
    weights = layers()
    switcher = Switcher(weights, base=base)
    switcher.set(x)
    for wrong in (tmp_path / "missing", pairs(tmp_path / "misfit.safetensors", {"a": (8, 8)})[0]):
        with pytest.raises(LorabakeError):
            switcher.set([x, wrong])
        assert switcher.adapters == (Adapter(x),)
        assert bytes_of(weights) == merged([x])


def cancel_at_the_end(event):
    if event.done == event.total:
        raise KeyboardInterrupt


@pytest.mark.parametrize("failure", ["overflow", "cancellation"])
def test_a_failure_while_writing_restores_the_base(tmp_path, x, y, base, failure):
    weights = layers()
    switcher = Switcher(weights, base=base, threads=1)
    huge = write_safetensors(tmp_path / "huge.safetensors", {"c.diff": np.full(SHAPE, 1e6, np.float32)})
    switcher.set(x)
    with pytest.raises(LorabakeError if failure == "overflow" else KeyboardInterrupt):
        switcher.set([y, huge] if failure == "overflow" else y, progress=cancel_at_the_end)
    assert switcher.adapters == ()
    assert bytes_of(weights) == bytes_of(layers())
    switcher.set(x)
    assert bytes_of(weights) == merged([x])


def test_a_switch_is_one_pass_over_the_tensors_of_the_new_set(x, y, monkeypatch):
    layouts, build = [], _core.build_layout
    monkeypatch.setattr(_core, "build_layout", lambda *given: layouts.append(given) or build(*given))
    switcher = Switcher(layers())
    for adapter, strength in ((x, 1), (y, 1), (x, 0.5), (y, 2)):
        events = []
        report = switcher.set(adapter, strength=strength, progress=events.append)
        assert {(event.stage, event.total) for event in events} == {("merging", 2 * 2 * 64 * 96)}
    assert len(layouts) == 2
    assert switcher.set(y, strength=2, progress=pytest.fail).tensors == report.tensors


def test_an_adapter_that_was_saved_again_is_read_again(tmp_path):
    weights = layers()
    switcher = Switcher(weights)
    for seed, modules in enumerate(("a", "a", "bc")):
        adapter, _ = pairs(tmp_path / "latest.safetensors", dict.fromkeys(modules, SHAPE), seed)
        os.utime(adapter, (seed, seed))
        switcher.set(adapter)
        assert bytes_of(weights) == merged([adapter])


def test_a_set_may_hold_more_adapters_than_are_remembered(tmp_path):
    adapters = [pairs(tmp_path / f"{seed}.safetensors", {"a": SHAPE}, seed)[0] for seed in range(40)]
    weights = layers()
    Switcher(weights).set(adapters)
    assert bytes_of(weights) == merged(adapters)


def test_a_replaced_array_is_noticed(x, y):
    weights = layers()
    switcher = Switcher(weights)
    switcher.set(x)
    weights["c.weight"] = weights["c.weight"].copy()
    with pytest.raises(LorabakeError, match=r"c\.weight is no longer the array"):
        switcher.set(y)


def test_a_handle_does_one_thing_at_a_time_and_nothing_once_closed(x, y):
    weights = layers()
    with Switcher(weights) as switcher:
        with pytest.raises(LorabakeError, match="middle of a switch"):
            switcher.set(x, progress=lambda _: switcher.set(y))
        switcher.set(x)
    assert bytes_of(weights) == bytes_of(layers())
    switcher.close()
    with pytest.raises(LorabakeError, match="closed"):
        switcher.set(x)


def test_a_base_file_must_hold_the_bytes_that_are_in_memory(tmp_path, x, y):
    weights = layers()
    model = write_safetensors(tmp_path / "base.safetensors", {name: weights[name] for name in ("a.weight", "b.weight")})
    weights["a.weight"][-1, -1] += 1
    before, switcher = bytes_of(weights), Switcher(weights, base=model)
    for adapter, words in ((x, "a.weight in memory has other bytes"), (y, "does not hold c.weight")):
        with pytest.raises(LorabakeError, match=words):
            switcher.set(adapter)
        assert bytes_of(weights) == before


def test_a_base_file_may_be_deleted_but_not_overwritten(tmp_path, x):
    weights = layers()
    model = write_safetensors(tmp_path / "base.safetensors", weights)
    with Switcher(weights, base=model) as switcher:
        switcher.set(x)
        model.unlink()
    assert bytes_of(weights) == bytes_of(layers())

    switcher = Switcher(weights, base=write_safetensors(model, weights))
    switcher.set(x)
    with model.open("ab") as file:
        file.write(b"\0")
    with pytest.raises(LorabakeError, match="has been changed"):
        switcher.set([])


def test_a_mapped_model_must_be_copy_on_write(tmp_path):
    model, (adapter, _) = llama_gguf(tmp_path / "base.gguf"), up_adapter(tmp_path / "adapter")
    stored = file_bytes(model)

    def mapped(mode):
        tensors = gguf.GGUFReader(model, mode).tensors
        return {one.name: Blocks(one.data, one.tensor_type, one.shape[::-1]) for one in tensors}

    for mode, words in (("r", "read-only"), ("r+", "would overwrite the base")):
        with pytest.raises(LorabakeError, match=words):
            Switcher(mapped(mode), base=model).set(adapter)
    weights = mapped("c")
    Switcher(weights, base=model).set(adapter)
    assert bytes_of(weights) != stored == bytes_of(load(model))


def touch(path):
    os.utime(path, ns=(path.stat().st_mtime_ns + 10**9,) * 2)


def overwrite(path):
    """Changes the last weight of `b.weight`, and keeps the file's size."""
    with path.open("r+b") as file:
        file.seek(-2 * 64 * 96 - 2, os.SEEK_END)
        file.write(b"\1\1")
    touch(path)


def test_a_base_file_may_be_touched_at_any_time(tmp_path, x, y):
    weights = layers()
    model = write_safetensors(tmp_path / "base.safetensors", weights)
    with Switcher(weights, base=model) as switcher:
        for adapter in (x, y):
            touch(model)
            switcher.set(adapter)
            assert bytes_of(weights) == merged([adapter])
        with pytest.raises(LorabakeError, match="changed while it was being read"):
            switcher.set(x, progress=lambda _: touch(model))
        assert (switcher.adapters, bytes_of(weights)) == ((), merged([]))
        switcher.set(x)
        touch(model)
    assert bytes_of(weights) == merged([])


def test_an_overwritten_base_is_never_restored_from(tmp_path, x):
    weights = layers()
    switcher = Switcher(weights, base=(model := write_safetensors(tmp_path / "base.safetensors", weights)))
    switcher.set(x)
    overwrite(model)
    with pytest.raises(LorabakeError, match="has been changed"):
        switcher.close()
    assert (switcher.adapters, bytes_of(weights)) == ((Adapter(x),), merged([x]))


def test_weights_that_could_not_be_restored_are_not_reported_as_the_base(tmp_path, x, y):
    weights = layers()
    switcher = Switcher(weights, base=(model := write_safetensors(tmp_path / "base.safetensors", weights)))
    content = model.read_bytes()
    switcher.set(x)
    with pytest.raises(LorabakeError, match="partly switched"):
        switcher.set(y, progress=lambda _: overwrite(model))
    with pytest.raises(LorabakeError, match="partly switched"):
        assert not switcher.adapters
    model.write_bytes(content)
    switcher.set([])
    assert (switcher.adapters, bytes_of(weights)) == ((), merged([]))


def test_a_base_that_differs_from_the_weights_is_left_out_as_advised(tmp_path, x):
    weights = layers()
    other = write_safetensors(tmp_path / "base.safetensors", {name: 2 * values for name, values in weights.items()})
    with pytest.raises(LorabakeError, match="Leave out `base`"):
        Switcher(weights, base=other).set(x)
    Switcher(weights).set(x)
    assert bytes_of(weights) == merged([x])
