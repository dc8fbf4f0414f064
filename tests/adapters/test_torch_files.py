"""PyTorch's zip files are read as data: nothing runs, and a few bytes cannot stand for many."""

import pickle
import random
import zipfile

import numpy as np
import pytest

from lorabake import LorabakeError
from lorabake._adapters import open_adapter, torch_file
from support.adapter_cases import Base
from support.files import lora_pair
from support.torch_files import Call, View, write_torch

PAIR, PRODUCT = lora_pair("layer", 12, 20)
DOWN, UP = PAIR
ONE = np.ones(1, np.float32)


@pytest.fixture
def base(tmp_path):
    return Base(tmp_path, {"layer.weight": (12, 20)})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "adapter.pt"


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("alpha", [np.array(6, np.float32), np.array([6]), 6.0, 6], ids=repr)
def test_a_state_dict(base, path, compression, alpha):
    base.check(write_torch(path, PAIR | {"layer.alpha": alpha}, compression), {"layer.weight": 1.5 * PRODUCT})
    assert not base.report.warnings


def test_a_checkpoint_gives_its_weights_alone(base, path):
    checkpoint = {"epoch": 3, "optimizer": {"state": {0: {"exp_avg": PAIR[UP]}}}, "state_dict": PAIR}
    base.check(write_torch(path, checkpoint), {"layer.weight": PRODUCT})


def test_a_strided_view_into_a_larger_storage(base, path):
    storage = np.concatenate([np.full(5, np.nan, np.float32), PAIR[UP].T.ravel()])
    base.check(write_torch(path, PAIR | {UP: View(storage, 5, (12, 4), (1, 12))}), {"layer.weight": PRODUCT})


def test_a_named_callable_is_inert_or_refused(base, path, tmp_path):
    call = Call("os", "mkdir", (str(tmp_path / "ran"),))
    base.refuses(write_torch(path, call), "invalid_file", "'os.mkdir', which was not run")
    base.refuses(write_torch(path, PAIR | {"layer.alpha": call}), "unsupported", "layer.alpha is made by 'os.mkdir'")
    base.check(write_torch(path, PAIR | {"callback": call}), {"layer.weight": PRODUCT})
    assert base.warns("'os.mkdir'. Nothing was run")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (View(ONE, 0, (12, 4), (4, 1)), "past the end of its storage"),
        (View(ONE, 1, (1,), (1,)), "past the end of its storage"),
        (View(ONE, -1, (1,), (1,)), "malformed"),
        (View(ONE, 0, (2,), (-1,)), "malformed"),
        (View(ONE, 0, (2**70,), (0,)), "malformed"),
        (View(ONE, 0, (1, 1), (1,)), "malformed"),
        (View(ONE, 0, (2**20, 2**20), (0, 0)), "would expand"),
    ],
)
def test_a_view_must_lie_in_its_storage(base, path, view, message):
    base.refuses(write_torch(path, PAIR | {UP: view}), "invalid_file", message)


def test_compressed_members_are_bounded(base, path):
    write_torch(path, PAIR, zipfile.ZIP_DEFLATED, {"data/0": bytes(20 * 2**20)})
    base.refuses(path, "invalid_file", "would expand")


@pytest.mark.parametrize(
    ("members", "code", "message"),
    [
        ({"constants.pkl": b""}, "unsupported", "TorchScript"),
        ({"byteorder": b"big"}, "unsupported", "big-endian"),
        ({"data.pkl": b"\x80\2}"}, "invalid_file", "pickle cannot be read"),
        ({"data.pkl": b"\x80\2h\7."}, "invalid_file", "never made"),
        ({"data.pkl": b"\x80\4\x8e" + b"\xff" * 7 + b"\x7f."}, "invalid_file", "pickle cannot be read"),
        ({"data.pkl": b"(ios\ngetcwd\n."}, "invalid_file", "opcode INST"),
        # A far memo slot, a deeply nested key and a dictionary inside itself cost no more than their bytes.
        ({"data.pkl": b"\x80\2}r\xff\xff\xff\x7f."}, "invalid_file", "no named tensors"),
        ({"data.pkl": b"\x80\2})" + b"\x85" * 100_000 + b"Ns."}, "invalid_file", "no named tensors"),
        ({"data.pkl": b"\x80\2}q\0X\1\0\0\0ah\0s."}, "invalid_file", "shared, or nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_state_dict(base, path, members, code, message):
    base.refuses(write_torch(path, PAIR, members=members), code, message)


@pytest.mark.filterwarnings("error")
def test_a_bad_escape_is_a_refusal_where_warnings_are_errors(base, path):
    base.refuses(write_torch(path, PAIR, members={"data.pkl": b"c\\(\nx\n."}), "invalid_file", "malformed escape")


def test_opcodes_are_counted(base, path, monkeypatch):
    monkeypatch.setattr(torch_file, "MAX_OPCODES", 20)
    base.refuses(write_torch(path, PAIR), "invalid_file", "over 20 opcodes")


def test_a_cut_off_download(base, path):
    path.write_bytes(write_torch(path, PAIR).read_bytes()[:500])
    base.refuses(path, "truncated", "Download it again")


def test_the_format_before_zip(base, path):
    path.write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps(1001, 2))
    base.refuses(path, "unsupported", "before 1.6")


@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
def test_damage_anywhere_gives_tensors_or_a_refusal(path):
    content = write_torch(path, {DOWN: ONE, UP: ONE, "layer.alpha": 2.0}).read_bytes()
    choices, refusals = random.Random(0), 0
    for _ in range(600):
        damaged = bytearray(content)
        damaged[choices.randrange(len(content))] = choices.randrange(256)
        path.write_bytes(damaged)
        try:
            assert all(len(tensor.read()) == tensor.nbytes for tensor in open_adapter(path).tensors)
        except LorabakeError:
            refusals += 1
    assert 100 < refusals < 600
