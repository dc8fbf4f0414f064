"""`apply_to_copy`, and memory that cannot be written. test_apply_in_place.py compares its bytes with a file's."""

import ctypes
import mmap

import numpy as np
import pytest

from lorabake import Blocks, LorabakeError, Switcher, apply_in_place, apply_to_copy
from lorabake._models import protection
from support.files import normal, quantize
from support.resident import assert_refused, bytes_of, pairs

SHAPE = (48, 256)


@pytest.fixture
def adapter(tmp_path):
    return pairs(tmp_path / "adapter.safetensors", {"layer": SHAPE})[0]


def mapped(path, content, access):
    """A mapping, and a view that does not know whether it can be written, as a PyTorch tensor does not."""
    path.write_bytes(content)
    with path.open("r+b") as file:
        mapping = np.frombuffer(mmap.mmap(file.fileno(), 0, access=access), np.uint8)
    return mapping, (ctypes.c_ubyte * len(content)).from_address(mapping.ctypes.data)


@pytest.mark.parametrize("has_list_of_mappings", [True, False])
def test_read_only_memory_is_refused_and_can_be_copied(tmp_path, adapter, monkeypatch, has_list_of_mappings):
    if not has_list_of_mappings:
        monkeypatch.setattr(protection, "_MAPS", tmp_path / "absent")
    content = bytes(quantize(normal(1, *SHAPE), "Q4_K"))
    _owner, locked = mapped(tmp_path / "locked", content, mmap.ACCESS_READ)
    weights = {"layer.weight": Blocks(locked, "Q4_K", SHAPE)}
    assert_refused(weights, adapter, "invalid_argument", "read-only.*apply_to_copy")
    with Switcher(weights) as switcher, pytest.raises(LorabakeError, match="read-only"):
        switcher.set(adapter)

    _other_owner, private = mapped(tmp_path / "private", content, mmap.ACCESS_COPY)
    apply_in_place({"layer.weight": Blocks(private, "Q4_K", SHAPE)}, adapter)
    assert bytes_of(apply_to_copy(weights, adapter)[0])["layer.weight"] == bytes(private) != content


def test_only_changed_arrays_are_new_and_roles_stay(tmp_path):
    adapter, changes = pairs(tmp_path / "adapter.safetensors", {"layer": SHAPE})
    weights = {"layer.weight": normal(1, *SHAPE), "other.weight": normal(2, 3, 5)}
    weights["layer.weight"].flags.writeable = False
    merged, report = apply_to_copy({"model": weights}, adapter, strength=0.5)
    assert merged["model"]["other.weight"] is weights["other.weight"]
    np.testing.assert_allclose(merged["model"]["layer.weight"], normal(1, *SHAPE) + changes["layer"] / 2, atol=1e-6)
    assert (report.output, [tensor.name for tensor in report.tensors]) == (None, ["layer.weight"])


def test_an_array_of_two_names_gets_one_copy(tmp_path):
    adapter, changes = pairs(tmp_path / "adapter.safetensors", {"text_encoder.shared": SHAPE})
    table = normal(1, *SHAPE)
    weights = dict.fromkeys(["shared.weight", "encoder.embed_tokens.weight"], table)
    weights["encoder.block.0.layer.0.SelfAttention.q.weight"] = normal(2, 8, 256)
    merged, _ = apply_to_copy(weights, adapter)
    assert merged["shared.weight"] is merged["encoder.embed_tokens.weight"]
    np.testing.assert_allclose(merged["shared.weight"], table + changes["text_encoder.shared"], atol=1e-6)


def test_progress_can_cancel_it(adapter):
    def cancel(progress):
        raise KeyError(progress.stage)

    weights = {"layer.weight": normal(1, *SHAPE)}
    with pytest.raises(KeyError, match="merging"):
        apply_to_copy(weights, adapter, progress=cancel)
    np.testing.assert_array_equal(weights["layer.weight"], normal(1, *SHAPE))
