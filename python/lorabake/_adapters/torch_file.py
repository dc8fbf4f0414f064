"""The tensors of a file that `torch.save` wrote: a zip of `data.pkl` and one raw `data/KEY` for each storage."""

import math
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from lorabake._adapters.fields import is_finite_number
from lorabake._adapters.pickle_reader import MAX_KEY_LENGTH, Call, Name, Persistent, load_inert
from lorabake._adapters.tensors import scalar
from lorabake._adapters.zip_reader import Archive
from lorabake._base.dtypes import type_table
from lorabake._base.errors import LorabakeError
from lorabake._base.text import listed
from lorabake._core import Source, Tensor, parse_key

MAX_PICKLE_BYTES = 16 * 2**20
MAX_TENSORS = 15_000
MAX_ENTRIES = 2 * MAX_TENSORS
MAX_NESTING = 4
MAX_DIMENSIONS = 8

_ELEMENT_TYPES = {
    "torch.DoubleStorage": "F64",
    "torch.FloatStorage": "F32",
    "torch.HalfStorage": "F16",
    "torch.BFloat16Storage": "BF16",
    "torch.LongStorage": "I64",
    "torch.IntStorage": "I32",
    "torch.ShortStorage": "I16",
    "torch.CharStorage": "I8",
    "torch.ByteStorage": "U8",
    "torch.BoolStorage": "BOOL",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e5m2": "F8_E5M2",
}
_REBUILD_TYPED = "torch._utils._rebuild_tensor_v2"  # (storage, offset, shape, strides, ...)
_REBUILD_UNTYPED = "torch._utils._rebuild_tensor_v3"  # the same, with the element type as the seventh
_REBUILD_PARAMETER = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_REBUILD_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"  # (function, class, arguments, attributes)
_ORDERED_DICT = "collections.OrderedDict"
_ORDINARY_NAMES = {
    *_ELEMENT_TYPES,
    *_REBUILD_PARAMETER,
    *(_REBUILD_TYPED, _REBUILD_UNTYPED, _REBUILD_WITH_ATTRIBUTES, _ORDERED_DICT),
    *("torch.Tensor", "torch.Size", "torch.device", "torch.storage.UntypedStorage"),
}

# Where training checkpoints keep the weights, beside the optimizer's state.
_WEIGHT_ENTRIES = ("state_dict", "model_state_dict", "lora_state_dict", "module", "model")


def read_torch_zip(path: Path, source: Source) -> tuple[list[Tensor], list[str]]:
    """The tensors, and a warning if the file names anything but tensors and containers."""
    with closing(Archive(path, source)) as archive:
        reader = _Reader(archive)
        archive.check_sizes()
        document, names = reader.load()
        tensors = reader.tensors(_weights_of(document))
    strange = [ascii(name) for name in names - _ORDINARY_NAMES]
    if not tensors:
        named = f" It names {listed(strange)}, which was not run." if strange else ""
        raise LorabakeError("invalid_file", f"{path} holds no named tensors. Save the adapter's state dict.{named}")
    return tensors, [f"{path} names {listed(strange)}. Nothing was run: only its tensors were read."] if strange else []


def _function_of(value: object) -> str | None:
    return value.function.path if isinstance(value, Call) and isinstance(value.function, Name) else None


def _entries_of(value: Any) -> dict[str, Any] | None:
    entries = value.entries if _function_of(value) == _ORDERED_DICT else value
    return entries if isinstance(entries, dict) else None


def _weights_of(document: object) -> dict[str, Any]:
    entries = _entries_of(document) or {}
    return next((inner for key in _WEIGHT_ENTRIES if (inner := _entries_of(entries.get(key)))), entries)


def _unwrapped(value: object) -> object:
    """The plain tensor inside a parameter, or inside a tensor that carries attributes."""
    match value:
        case Call(Name(function), (inner, *_)) if function in _REBUILD_PARAMETER:
            value = inner
    match value:
        case Call(Name(function), (rebuild, Name("torch.Tensor"), arguments, _)):
            return Call(rebuild, arguments) if function == _REBUILD_WITH_ATTRIBUTES else value
    return value


def _are_sizes(values: tuple[object, ...]) -> bool:
    return all(type(value) is int and 0 <= value < 2**48 for value in values)


class _Reader:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._folder = self._find_folder()
        self._visited: set[int] = set()
        self._entry_count = 0
        self._expanded_bytes = 0

    def _find_folder(self) -> str:
        path, entries = self._archive.path, self._archive.entries
        folder = next((name.removesuffix("data.pkl") for name in entries if name.endswith("/data.pkl")), None)
        if folder is None:
            raise LorabakeError("invalid_file", f"{path} is a zip archive, not an adapter. Unpack it first.")
        if f"{folder}constants.pkl" in entries:
            raise LorabakeError("unsupported", f"{path} is a TorchScript program. Save the adapter's state dict.")
        if f"{folder}byteorder" in entries and self._archive.member(f"{folder}byteorder").size == len("big"):
            raise LorabakeError("unsupported", f"{path} is big-endian. Save it again as safetensors.")
        return folder

    def load(self) -> tuple[object, set[str]]:
        name = f"{self._folder}data.pkl"
        if self._archive.entries[name].file_size > MAX_PICKLE_BYTES:
            raise self._archive.malformed(f"its pickle has over {MAX_PICKLE_BYTES:,} bytes")
        try:
            return load_inert(self._archive.member(name).read())
        except ValueError as error:
            raise self._archive.malformed(f"its pickle cannot be read, as {str(error)[:120]}") from None

    def tensors(self, entries: dict[str, Any]) -> list[Tensor]:
        tensors = list(islice(self._walk(entries, "", 0), MAX_TENSORS + 1))
        if len(tensors) > MAX_TENSORS:
            raise self._archive.malformed(f"it has over {MAX_TENSORS:,} tensors")
        if len({tensor.name for tensor in tensors}) < len(tensors):
            raise self._archive.malformed("two of its tensors have one name")
        return tensors

    def _walk(self, entries: dict[str, Any], prefix: str, depth: int) -> Iterator[Tensor]:
        if entries and (depth > MAX_NESTING or id(entries) in self._visited):
            raise self._archive.malformed(f"its dictionaries are shared, or nested more than {MAX_NESTING} deep")
        self._visited.add(id(entries))
        self._entry_count += len(entries)
        if self._entry_count > MAX_ENTRIES:
            raise self._archive.malformed(f"its state dict has over {MAX_ENTRIES:,} entries")
        for key, value in entries.items():
            name = prefix + key
            if not name.isprintable() or len(name.encode()) > MAX_KEY_LENGTH:
                raise self._archive.malformed(f"the name {name[:80]!a} is unprintable or over {MAX_KEY_LENGTH} bytes")
            if (inner := _entries_of(value)) is not None:
                yield from self._walk(inner, f"{name}.", depth + 1)
            elif tensor := self._entry(name, _unwrapped(value), is_nested=depth > 0):
                yield tensor

    def _entry(self, name: str, value: Any, is_nested: bool) -> Tensor | None:
        """None for what is no part of the adapter, such as the number of steps."""
        if _function_of(value) in (_REBUILD_TYPED, _REBUILD_UNTYPED):
            return self._tensor(name, value)
        role = parse_key(name)[1]
        if role in ("alpha", "scale") and is_finite_number(value):
            is_setting = is_nested and name.count(".") == 1  # as in {"config": {"alpha": 16}}
            return None if is_setting else scalar(name, value)
        if isinstance(value, Call | list) and (role or name.endswith((".weight", ".bias"))):
            maker = _function_of(value)
            found = f"is made by {maker!a}, which was not run" if maker else "is not a plain tensor"
            raise LorabakeError("unsupported", f"{self._archive.path}: {name} {found}. Save it as safetensors.")
        return None

    def _tensor(self, name: str, call: Call) -> Tensor:
        # Many calls may share one long tuple, of which `*rest` would copy all each time.
        match call.arguments[:7] if isinstance(call.arguments, tuple) else None:
            case (Persistent(("storage", kind, str(key), *_)), int(offset), tuple(shape), tuple(strides), *rest) if len(
                shape
            ) == len(strides) <= MAX_DIMENSIONS and _are_sizes((offset, *shape, *strides)):
                kind = rest[2] if _function_of(call) == _REBUILD_UNTYPED and len(rest) > 2 else kind
                if not (isinstance(kind, Name) and kind.path in _ELEMENT_TYPES):
                    raise self._archive.malformed(f"{name} has an element type that adapters do not use")
                return self._view(name, _ELEMENT_TYPES[kind.path], key[:MAX_KEY_LENGTH], offset, shape, strides)
        raise self._archive.malformed(f"the storage, shape or strides of {name} are malformed")

    def _view(
        self, name: str, type_name: str, key: str, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Tensor:
        member = self._archive.member(f"{self._folder}data/{key}")
        width = type_table()[type_name].block_bytes
        end = offset + (0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)))
        if end * width > member.size:
            raise self._archive.malformed(f"{name} reaches past the end of its storage")
        # With a stride of 0, or one storage under many names, a few bytes can stand for any number.
        self._expanded_bytes += math.prod(shape) * width
        self._archive.check_expansion(self._expanded_bytes)
        return Tensor(name, type_name, shape, member.source, member.offset + offset * width, strides)
