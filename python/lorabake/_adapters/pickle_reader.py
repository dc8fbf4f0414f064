"""Reads a pickle as data. Nothing is imported and nothing is called: a name or a call becomes a record of itself.

Python's own unpickler can be kept from importing, but not from sizing its memo by a number in the file, or from
hashing nested tuples until the stack overflows. Here the work is linear in the opcodes, and they are counted.
"""

import io
import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# A tensor takes about 30.
MAX_OPCODES = 500_000
MAX_NAMES = 10_000  # a pickler writes each once
MAX_KEY_LENGTH = 512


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


class _Machine:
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
    machine = _Machine()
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
