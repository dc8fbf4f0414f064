"""Reads the tensors of a file that `torch.save` wrote: a zip of `data.pkl` and one raw `data/KEY` for each storage.

Stored members are read in place, and compressed ones within a bound. The pickle is read as data: nothing is imported
and nothing is called, and a name or a call becomes a record of itself.

Python's own unpickler can be kept from importing, but not from sizing its memo by a number in the file, or from
hashing nested tuples until the stack overflows. Here the work is linear in the opcodes, and they are counted.
"""

import io
import math
import pickletools
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lorabake._adapters.in_memory import scalar
from lorabake._base.dtypes import type_table
from lorabake._base.errors import LorabakeError
from lorabake._base.text import listed
from lorabake._core import Source, Tensor, parse_key, states_scale

MAX_DIRECTORY_BYTES = 2 * 2**20  # a member takes about 100
MAX_INFLATED_BYTES = 128 * 2**20  # held in memory; torch.save itself never compresses
_PIECE_BYTES = 2**20
# Weights barely compress, and each is listed about once, so real files come nowhere near this.
_EXPANSION_FACTOR = 8
_EXPANSION_ALLOWANCE = 16 * 2**20

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, then the lengths of the name and of the extra field
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, OverflowError)

MAX_OPCODES = 500_000  # a tensor takes about 30
MAX_NAMES = 10_000  # a pickler writes each once
MAX_KEY_LENGTH = 512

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
_LARGEST_F32 = 3.4028234e38
_ORDERED_DICT = "collections.OrderedDict"
_ORDINARY_NAMES = {
    *_ELEMENT_TYPES,
    *_REBUILD_PARAMETER,
    *(_REBUILD_TYPED, _REBUILD_UNTYPED, _REBUILD_WITH_ATTRIBUTES, _ORDERED_DICT),
    *("torch.Tensor", "torch.Size", "torch.device", "torch.storage.UntypedStorage"),
}

# Where training checkpoints keep the weights, beside the optimizer's state.
_WEIGHT_ENTRIES = ("state_dict", "model_state_dict", "lora_state_dict", "module", "model")


# The zip archive


class Member(NamedTuple):
    source: Source
    offset: int
    size: int

    def read(self) -> bytes:
        return self.source.read(self.offset, self.size)


class _LongReadError(Exception):
    pass


class _ShortReads(io.FileIO):
    """Refuses long reads. That bounds the directory, which zipfile reads at once and makes objects of."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > MAX_DIRECTORY_BYTES:
            raise _LongReadError
        return super().read(size)


class Archive:
    def __init__(self, path: Path, source: Source) -> None:
        self.path = path
        self.max_expanded_bytes = _EXPANSION_FACTOR * source.size + _EXPANSION_ALLOWANCE
        self._source = source
        self._members: dict[str, Member] = {}
        self._file = _ShortReads(path)
        try:
            self._zip = self._read_directory()
        except BaseException:
            self.close()
            raise
        self.entries = {entry.filename: entry for entry in self._zip.infolist()}

    def close(self) -> None:
        self._file.close()

    def check_expansion(self, size: int) -> None:
        if size > self.max_expanded_bytes:
            raise self.malformed(f"its {self._source.size:,} bytes would expand to over {self.max_expanded_bytes:,}")

    def malformed(self, reason: str) -> LorabakeError:
        return LorabakeError("invalid_file", f"{self.path} is not a usable PyTorch file: {reason}.")

    def member(self, name: str) -> Member:
        if name not in self.entries:
            raise self.malformed(f"it lacks its member {name[:80]!a}")
        if name not in self._members:
            entry = self.entries[name]
            is_stored = entry.compress_type == zipfile.ZIP_STORED and not entry.flag_bits & 1  # bit 0: encrypted
            self._members[name] = self._in_place(entry) if is_stored else self._inflated(entry)
        return self._members[name]

    def _read_directory(self) -> zipfile.ZipFile:
        try:
            return zipfile.ZipFile(self._file)
        except _LongReadError:
            raise self.malformed(f"its directory is over the limit of {MAX_DIRECTORY_BYTES:,} bytes") from None
        except _ZIP_ERRORS:
            problem = "starts as a PyTorch file, but its directory is cut off or damaged"
            raise LorabakeError("truncated", f"{self.path} {problem}. Download it again.") from None

    def check_sizes(self) -> None:
        self.check_expansion(sum(entry.file_size for entry in self.entries.values()))
        compressed = [entry for entry in self.entries.values() if entry.compress_type != zipfile.ZIP_STORED]
        if sum(entry.compress_size for entry in compressed) > self._source.size:
            raise self.malformed("its members overlap")
        if sum(max(entry.file_size, entry.compress_size) for entry in compressed) > MAX_INFLATED_BYTES:
            problem = f"it is compressed, and over the limit of {MAX_INFLATED_BYTES:,} bytes for that"
            raise self.malformed(f"{problem}. Save it again with torch.save, or as safetensors")

    def _in_place(self, entry: zipfile.ZipInfo) -> Member:
        if 0 <= entry.header_offset <= self._source.size - _LOCAL_HEADER.size:
            signature, *lengths = _LOCAL_HEADER.unpack(self._source.read(entry.header_offset, _LOCAL_HEADER.size))
            start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
            if signature == b"PK\3\4" and start + entry.file_size <= self._source.size:
                return Member(self._source, start, entry.file_size)
        raise self.malformed(f"its member {entry.filename[:80]!a} is not where its directory says")

    def _inflated(self, entry: zipfile.ZipInfo) -> Member:
        # zipfile bounds the output of no other method.
        if entry.compress_type != zipfile.ZIP_DEFLATED:
            raise self.malformed("it is encrypted, or compressed in a way that PyTorch cannot read either")
        try:
            with self._zip.open(entry) as stream:
                content = bytearray()
                while piece := stream.read(_PIECE_BYTES):  # it stops at the size that the directory gives
                    content += piece
        except _ZIP_ERRORS:
            raise self.malformed(f"its member {entry.filename[:80]!a} is damaged") from None
        return Member(Source.memory(content, str(self.path)), 0, len(content))


# The pickle


@dataclass(frozen=True, slots=True)
class Name:
    """Something that the pickle wanted imported."""

    path: str


@dataclass(eq=False, slots=True)
class Call:
    """Something that the pickle wanted called, with the entries that it then set on the result."""

    function: object
    arguments: object
    entries: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Persistent:
    """A reference to data outside the pickle."""

    identifier: object


# Numbers, strings and bytes: the opcode's argument is the value.
_LITERALS = frozenset(
    opcode.name
    for opcode in pickletools.opcodes
    if re.search("INT|LONG[14]?$|FLOAT|STRING|UNICODE|BYTE|NONE", opcode.name)
)
_MAKERS: dict[str, Callable[[], object]] = {
    "NEWTRUE": lambda: True,
    "NEWFALSE": bool,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_SET": list,
    "EMPTY_DICT": dict,
}
_IGNORED = frozenset(("PROTO", "FRAME", "STOP"))


class _InertUnpickler:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.below_marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.names: list[str] = []

    def step(self, opcode: str, argument: Any) -> None:
        if opcode in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
        elif opcode == "MARK":
            self.below_marks.append(self.stack)
            self.stack = []
        elif opcode in ("SETITEM", "SETITEMS"):
            self._set_entries(self._take(2) if opcode == "SETITEM" else self._take_to_mark())
        elif opcode in ("APPEND", "APPENDS", "ADDITEMS"):
            self._append(self._take(1) if opcode == "APPEND" else self._take_to_mark())
        elif opcode in ("BUILD", "POP"):  # an object's attributes are of no interest
            self.stack.pop()
        elif opcode == "POP_MARK":
            self._take_to_mark()
        elif opcode not in _IGNORED:
            value = self._make(opcode, argument)  # may switch to the stack below a mark
            self.stack.append(value)

    def _make(self, opcode: str, argument: Any) -> object:
        if opcode in _LITERALS:
            return argument
        if opcode in _MAKERS:
            return _MAKERS[opcode]()
        match opcode:
            case "BINGET" | "LONG_BINGET":
                return self.memo[argument]
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(int(opcode[-1])))
            case "TUPLE" | "FROZENSET":
                return tuple(self._take_to_mark())
            case "REDUCE" | "NEWOBJ":
                return Call(*self._take(2))
            case "NEWOBJ_EX":
                return Call(*self._take(3)[:2])
            case "BINPERSID":
                return Persistent(self.stack.pop())
            case "GLOBAL":
                return self._name(argument.split(" ", 1))
            case "STACK_GLOBAL":
                return self._name(self._take(2))
        raise ValueError(f"it uses the opcode {opcode}, which torch.save does not write")

    def _name(self, parts: list[Any]) -> Name:
        if not all(isinstance(part, str) and len(part) < 256 for part in parts):
            raise ValueError("it holds a malformed name")
        name = Name(".".join(parts))
        self.names.append(name.path)
        if len(self.names) > MAX_NAMES:
            raise ValueError(f"it holds over {MAX_NAMES:,} names")
        return name

    def _take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _take_to_mark(self) -> list[Any]:
        items, self.stack = self.stack, self.below_marks.pop()
        return items

    def _append(self, items: list[Any]) -> None:
        if isinstance(self.stack[-1], list):
            self.stack[-1].extend(items)

    def _set_entries(self, items: list[Any]) -> None:
        owner = self.stack[-1]
        entries = owner.entries if isinstance(owner, Call) else owner
        if not isinstance(entries, dict):
            raise ValueError("it sets an entry of something that is no dictionary")
        # Only strings can name tensors, and only they are safe to hash.
        for key, value in zip(items[::2], items[1::2], strict=True):
            if type(key) is str:
                if len(key) > MAX_KEY_LENGTH:  # comparing two long keys again and again would take hours
                    raise ValueError(f"it has a key of over {MAX_KEY_LENGTH} characters")
                entries[key] = value


def load_inert(content: bytes) -> tuple[object, set[str]]:
    """The pickle's value and all the names that it mentions. Raises `ValueError` if it is malformed."""
    machine = _InertUnpickler()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(io.BytesIO(content))):
            if count == MAX_OPCODES:
                raise ValueError(f"it has over {MAX_OPCODES:,} opcodes")
            machine.step(opcode.name, argument)
        return machine.stack[-1], set(machine.names)
    except (IndexError, KeyError):
        raise ValueError("it refers to a value that it never made") from None
    except DeprecationWarning:  # in a program that makes warnings errors
        raise ValueError("it holds a malformed escape") from None
    except OverflowError:
        raise ValueError("it holds an impossible length") from None


# The state dict


def read_torch_zip(path: Path, source: Source, *, may_be_empty: bool = False) -> tuple[list[Tensor], list[str]]:
    """The tensors, and a warning if the file names anything but tensors and containers."""
    with closing(Archive(path, source)) as archive:
        reader = _StateDictReader(archive)
        archive.check_sizes()
        document, names = reader.load()
        tensors = reader.tensors(_weights_of(document))
    strange = [ascii(name) for name in names - _ORDINARY_NAMES]
    if not tensors and not (may_be_empty and _entries_of(document) == {}):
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


class _StateDictReader:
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
        """The entry's tensor, or None for what is no part of the adapter, such as the number of steps."""
        if _function_of(value) in (_REBUILD_TYPED, _REBUILD_UNTYPED):
            return self._tensor(name, value)
        _, suffix = parse_key(name)
        if states_scale(suffix) and type(value) in (int, float) and abs(value) <= _LARGEST_F32:
            is_setting = is_nested and name.count(".") == 1  # as in {"config": {"alpha": 16}}
            return None if is_setting else scalar(name, value)
        if isinstance(value, Call | list) and (suffix or name.endswith((".weight", ".bias"))):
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
