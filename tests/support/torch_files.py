"""Files in the format of `torch.save`, made without PyTorch, so that they can also be made wrong."""

import pickle
import struct
import zipfile
from typing import NamedTuple

import numpy as np

STORAGES = {"float32": "FloatStorage", "float16": "HalfStorage", "bfloat16": "BFloat16Storage", "int64": "LongStorage"}


class Call(NamedTuple):
    """Pickled as a call of `module.name`."""

    module: str
    name: str
    arguments: tuple = ()


class View(NamedTuple):
    """A tensor as PyTorch describes it, over the elements of `storage`."""

    storage: np.ndarray
    offset: int
    shape: tuple
    strides: tuple


def write_torch(path, value, compression=zipfile.ZIP_STORED, members=None):
    """`value` nests dicts, tuples, plain values, arrays, views and calls. `members` adds or replaces zip members."""
    storages = []
    content = pickle.PROTO + b"\2" + _pickled(value, storages) + pickle.STOP
    entries = {"data.pkl": content, "version": b"3\n", **{f"data/{i}": s.tobytes() for i, s in enumerate(storages)}}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in (entries | (members or {})).items():
            archive.writestr(f"archive/{name}", data)
    return path


def _pickled(value, storages):
    if isinstance(value, np.ndarray):
        array = np.array(value, order="C")
        value = View(array, 0, array.shape, tuple(step // array.itemsize for step in array.strides))
    if isinstance(value, View):
        return _tensor(value, storages)
    if isinstance(value, Call):
        return _name(value.module, value.name) + _pickled(value.arguments, storages) + pickle.REDUCE
    if isinstance(value, dict):
        items = b"".join(_pickled(part, storages) for item in value.items() for part in item)
        return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    if isinstance(value, tuple):
        return _tuple(*(_pickled(item, storages) for item in value))
    if isinstance(value, str):
        return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()
    return pickle.dumps(value, 2)[2:-1]


def _tensor(view, storages):
    storages.append(view.storage)
    kind = _name("torch", STORAGES[view.storage.dtype.name])
    place = (_pickled(part, storages) for part in (str(len(storages) - 1), "cuda:0", view.storage.size))
    storage = _tuple(_pickled("storage", storages), kind, *place) + pickle.BINPERSID
    rest = (_pickled(part, storages) for part in (*view[1:], False, Call("collections", "OrderedDict")))
    return _name("torch._utils", "_rebuild_tensor_v2") + _tuple(storage, *rest) + pickle.REDUCE


def _name(module, name):
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items):
    return pickle.MARK + b"".join(items) + pickle.TUPLE
