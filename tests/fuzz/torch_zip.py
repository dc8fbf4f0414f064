"""PyTorch's files, wrong at each level: the tensors' descriptions, the pickle's opcodes, and the zip around it."""

import pickle
import pickletools
import struct
import warnings
import zipfile

import numpy as np

from fuzz import outcomes
from fuzz.containers import filled, pair, safetensors_bytes
from support.torch_files import Call, View, write_torch

_MODEL = safetensors_bytes({"layer.weight": filled(6, 4)})
_PAIR = pair("layer", 6, 4)
_KEYS = (*_PAIR, "layer.alpha", "layer.scale", "layer.diff", "layer.weight", "state_dict", "model", "", "a\x1b", 7)
_FUNCTIONS = (
    ("collections", "OrderedDict"),
    *(("torch._utils", f"_rebuild_{what}") for what in ("tensor_v2", "tensor_v3", "parameter")),
    ("torch._tensor", "_rebuild_from_type_v2"),
    *(("torch", name) for name in ("Tensor", "FloatStorage", "BoolStorage", "float8_e4m3fn", "Size")),
)
_OPCODES = (
    *(opcode.code.encode("latin-1") for opcode in pickletools.opcodes),
    *(pickle.GLOBAL + f"{module}\n{name}\n".encode() for module, name in _FUNCTIONS),
    *(pickle.BINPUT + b"\0", pickle.BINGET + b"\0", pickle.BININT1 + b"\2"),
)
_MEMBERS = ("byteorder", "constants.pkl", "data/0", "data/1", "../data.pkl", "inner/data.pkl")
# Flags, method, checksum, the two sizes, the three lengths and the offset, in an entry of the directory.
_DIRECTORY_FIELDS = ((6, "H"), (8, "H"), (10, "H"), (16, "I"), (20, "I"), (24, "I"), (28, "H"), (30, "H"), (42, "I"))


def attempt(choices, folder):
    path, model = folder / "adapter.pt", folder / "model.safetensors"
    level = choices.below(4)
    document = _PAIR | {choices.pick(_KEYS): _value(choices) for _ in range(choices.below(3) if level < 2 else 0)}
    document = {"state_dict": document, "epoch": 1} if choices.one_in(4) else document
    method = zipfile.ZIP_DEFLATED if choices.one_in(3) else zipfile.ZIP_STORED
    members = {choices.pick(_MEMBERS): choices.blob(64)} if choices.one_in(8) else {}
    write_torch(path, document, method, members)
    if level in (1, 2):
        with zipfile.ZipFile(write_torch(path, document)) as archive:
            program = _with_other_opcodes(choices, archive.read("archive/data.pkl"))
        write_torch(path, document, method, members | {"data.pkl": program})
    elif level == 3:
        path.write_bytes(_with_damaged_zip(choices, path.read_bytes()))
    model.write_bytes(_MODEL)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        if choices.one_in(16):
            return outcomes.command("inspect", path, "-v")
        return outcomes.merge(model, path, folder / "out.safetensors", dry_run=not choices.one_in(4))


def _value(choices, depth=0):
    kind = choices.below(8 if depth < 6 else 5)
    if kind < 3:
        return _view(choices)
    if kind == 3:
        return choices.integer()
    if kind == 4:
        return choices.pick((0.5, float("nan"), 1e300, None, True, "storage", b"x", [1]))
    inner = [_value(choices, depth + 1) for _ in range(choices.below(4))]
    if kind == 5:
        return {choices.pick(_KEYS): entry for entry in inner}
    return Call(*choices.pick(_FUNCTIONS), tuple(inner)) if kind == 6 else tuple(inner)


def _view(choices):
    storage = np.ones(choices.pick((24, 12, 1, 0)), choices.pick((np.float32, np.float16, np.int64)))
    shape = choices.pick(((2, 4), (6, 2), (), (6, 4), (0, 2), (2, 4, 1, 1)))
    if choices.one_in(3):
        shape = tuple(choices.integer() for _ in range(choices.below(10)))
    strides = tuple(choices.integer() if choices.one_in(4) else choices.below(3) for _ in shape)
    return View(storage, choices.integer() if choices.one_in(4) else 0, shape, strides)


def _with_other_opcodes(choices, program):
    starts = [position for _, _, position in pickletools.genops(program)]
    steps = [program[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    for _ in range(1 + choices.below(4)):
        at, kind = choices.below(len(steps)), choices.below(4)
        new = choices.pick(steps) if kind == 0 else choices.pick(_OPCODES) + (choices.blob() if kind == 1 else b"")
        steps[at] = choices.pick((new + steps[at], new, b""))
    return b"".join(steps)


def _with_damaged_zip(choices, content):
    if choices.one_in(2):
        return choices.damaged(content)
    entries = [at for at in range(len(content) - 46) if content.startswith(b"PK\1\2", at)]
    result = bytearray(content)
    for _ in range(1 + choices.below(3)):
        offset, kind = choices.pick(_DIRECTORY_FIELDS)
        number = (choices.integer() - choices.below(2)) % 256 ** struct.calcsize(kind)
        struct.pack_into(f"<{kind}", result, choices.pick(entries) + offset, number)
    return bytes(result)
