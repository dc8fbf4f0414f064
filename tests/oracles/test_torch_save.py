"""Files that PyTorch itself saved."""

import argparse
import os

import numpy as np
import pytest
import torch

from lorabake import LorabakeError
from lorabake._adapters import open_adapter

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)


def check_read(path, expected):
    opened = open_adapter(path)
    assert [tensor.name for tensor in opened.tensors] == list(expected)
    for tensor in opened.tensors:
        values = np.frombuffer(tensor.read_f32(), np.float32).reshape(tensor.shape)
        np.testing.assert_array_equal(values, expected[tensor.name].detach().float(), err_msg=tensor.name, strict=True)
    return opened


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_types_views_and_parameters(tmp_path, protocol):
    shared = torch.randn(6, 10)
    marked, marked_parameter = torch.randn(3), torch.nn.Parameter(torch.randn(3))
    marked.note = marked_parameter.note = "an attribute"
    views = [shared, shared.T, shared[2:5, 1::3], shared[0].expand(4, 10), shared[1, 1], shared[:0], torch.tensor(7)]
    tensors = [*views, *map(shared.to, FLOATS), torch.nn.Parameter(shared), marked, marked_parameter]
    expected = {f"layer{index}.diff": tensor for index, tensor in enumerate(tensors)}
    torch.save(expected, tmp_path / "adapter.pt", pickle_protocol=protocol)
    assert not check_read(tmp_path / "adapter.pt", expected).resolve().warnings


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_training_checkpoint_runs_nothing(tmp_path, protocol):
    layer = torch.nn.ModuleDict({"lora_A": torch.nn.Linear(5, 2, False), "lora_B": torch.nn.Linear(2, 3, False)})
    network = torch.nn.ModuleDict({"layer": layer})
    optimizer = torch.optim.Adam(network.parameters())
    layer.lora_B(layer.lora_A(torch.ones(5))).sum().backward()
    optimizer.step()
    checkpoint = {
        "optimizer": optimizer.state_dict(),
        "arguments": argparse.Namespace(names={"a"}, loss=np.float32(1), history=np.arange(3)),
        "state_dict": network.state_dict(),
        "callback": Trap(tmp_path / "ran"),
    }
    torch.save(checkpoint, tmp_path / "last.ckpt", pickle_protocol=protocol)
    (warning,) = check_read(tmp_path / "last.ckpt", network.state_dict()).resolve().warnings
    assert "Nothing was run" in warning
    assert not (tmp_path / "ran").exists()


def test_what_is_refused(tmp_path):
    torch.save({"a.diff": torch.ones(2)}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.save({"a.diff": torch.eye(2).to_sparse(), "b.diff": torch.ones(2)}, tmp_path / "sparse.pt")
    torch.save(torch.nn.Linear(2, 2), tmp_path / "module.pt")
    for name, message in {"old.pt": "before 1.6", "sparse.pt": "a.diff is made by", "module.pt": "state dict"}.items():
        with pytest.raises(LorabakeError, match=message):
            open_adapter(tmp_path / name)
