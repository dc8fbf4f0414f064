"""Reads users' JSON and text files, in bounded time and memory."""

import json
import os
from itertools import chain
from pathlib import Path
from typing import Any

from lorabake._base.errors import LorabakeError
from lorabake._core import diagnose_bad_download

# In memory a value takes up to 300 bytes, and a character four. Together these bound what parsing costs.
MAX_BYTES = 16 * 2**20
MAX_VALUES = 550_000
MAX_NESTING = 64


def read_json(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES, max_values: int = MAX_VALUES) -> dict[str, Any]:
    """The JSON object in a file, in any encoding that `json.loads` takes: UTF-8, UTF-16 or UTF-32."""
    return _parse_object(_read_bytes(path, max_bytes), str(path), max_values)


def read_text(path: Path, max_bytes: int) -> str:
    """The text of a UTF-8 file, without its byte-order mark, and with CRLF as LF."""
    content = _read_bytes(path, max_bytes)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise LorabakeError("invalid_config", f"{path} {_undecodable(error)}.") from None
    if "\0" in text:  # UTF-16 without a byte-order mark is valid UTF-8
        raise LorabakeError("invalid_config", f"{path} is not text: it holds zero bytes. Save it as UTF-8.")
    return text.replace("\r\n", "\n")


def parse_json(text: str, label: str, max_values: int = MAX_VALUES) -> dict[str, Any]:
    """The JSON object in a text, such as an entry of a header. Messages call it `label`."""
    if _is_too_long(text):
        raise LorabakeError("invalid_config", f"{label} is not ASCII, and over the limit of {MAX_BYTES:,} characters.")
    return _parse_object(text, label, max_values)


def json_or_none(note: object) -> Any:
    """The JSON value in a header's note, or None if it has none. A file is still good without its notes."""
    if not isinstance(note, str | bytes) or _is_too_long(note):
        return None
    try:
        return _loads(note, MAX_VALUES, may_repeat_keys=True)
    except ValueError:
        return None


def object_or_empty(note: object) -> dict[str, Any]:
    """The object that a header's note is, or holds as JSON. Empty if there is none."""
    found = note if isinstance(note, dict) else json_or_none(note)
    return found if isinstance(found, dict) else {}


def count_values(source: str | bytes) -> int:
    """An upper bound on the values in some JSON, found without parsing: each follows a comma or an opening bracket."""
    return sum(map(source.count, ",[{")) if isinstance(source, str) else sum(map(source.count, b",[{"))


def _read_bytes(path: str | os.PathLike[str], max_bytes: int) -> bytes:
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            content = file.read(size or max_bytes + 1) if size <= max_bytes else b""  # a pipe has no size
    except FileNotFoundError:
        raise LorabakeError("not_found", f"{path} does not exist.") from None
    except OSError as error:
        raise LorabakeError("io_error", f"Cannot read {path}: {error.strerror}.") from None
    if max(size, len(content)) > max_bytes:
        raise LorabakeError("invalid_config", f"{path} is over the limit of {max_bytes:,} bytes for such a file.")
    return content


def _is_too_long(note: str | bytes) -> bool:
    return len(note) > MAX_BYTES and (isinstance(note, bytes) or not note.isascii() or "\\u" in note)


def _parse_object(source: str | bytes, label: str, max_values: int) -> dict[str, Any]:
    try:
        document = _loads(source, max_values)
    except ValueError as error:
        raise LorabakeError("invalid_config", f"{label} {_problem(source, error)}.") from None
    if not isinstance(document, dict):
        raise LorabakeError("invalid_config", f"{label} must hold a JSON object, {{...}}, at its top level.")
    return document


def _problem(source: str | bytes, error: ValueError) -> str:
    """What is wrong, to follow the file's name in a message."""
    if not source:
        return "is empty. Download or save it again"
    if isinstance(source, bytes) and (problem := diagnose_bad_download(source[:1000])):
        return problem
    if isinstance(error, UnicodeDecodeError):
        return _undecodable(error)
    return f"is not valid JSON: {error}" if isinstance(error, json.JSONDecodeError) else f"cannot be used: {error}"


def _undecodable(error: UnicodeDecodeError) -> str:
    return f"is not text: byte {error.start} is not valid {error.encoding.upper()}. Save it as UTF-8"


def _loads(source: str | bytes, max_values: int, may_repeat_keys: bool = False) -> Any:
    """`json.loads` within the limits. Raises `ValueError`."""
    if count_values(source) > max_values:
        raise ValueError(f"it is over the limit of {max_values:,} values")
    too_deep = ValueError(f"it is nested too deeply, over the limit of {MAX_NESTING} levels")
    try:
        document = json.loads(source, object_pairs_hook=None if may_repeat_keys else _without_conflicts)
    except RecursionError:
        raise too_deep from None
    level = [document]
    for _ in range(MAX_NESTING + 1):
        _check_characters(level)
        if not (containers := [item for item in level if type(item) in (dict, list)]):
            return document
        level = list(
            chain.from_iterable(chain(item, item.values()) if type(item) is dict else item for item in containers)
        )
    raise too_deep


def _check_characters(items: list[Any]) -> None:
    """Refuses half of a UTF-16 pair, which `json.loads` lets through, and which no file or name can hold."""
    try:
        for item in items:
            if type(item) is str and not item.isascii():
                item.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"it holds {error.object[error.start]!a}, which is half of a character") from None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The object of these pairs. A key may be repeated only with the same value."""
    fields = dict(pairs)
    for key, value in pairs if len(fields) < len(pairs) else ():
        if fields[key] is not value and fields[key] != value:
            raise ValueError(f"it gives {key[:80]!r} twice, with different values")
    return fields
