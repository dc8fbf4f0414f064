"""The one reader of users' JSON, as editors and shells save it."""

import json
import os
import re
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lorabake._base.errors import LorabakeError
from lorabake._core import diagnose_bad_download

# In memory a value takes up to 300 bytes, and a character four. Together these bound what parsing costs.
MAX_BYTES = 16 * 2**20
MAX_VALUES = 550_000
MAX_NESTING = 64

_PADDING = "\0\x1a"  # the padding and the end mark that some Windows tools leave
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def read_bytes(path: str | os.PathLike[str], max_bytes: int) -> bytes:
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


def read_json(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES, max_values: int = MAX_VALUES) -> dict[str, Any]:
    """The JSON object in a file of UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    return parse_json(_decode(read_bytes(path, max_bytes), str(path)), str(path), max_values)


def read_json_list(path: Path, name: str, max_bytes: int) -> list[Any]:
    """One list, with no list inside it, from a file whose other members would take hundreds of megabytes to parse."""
    text = _list_member(path, name, max_bytes)
    found = (read_json(path) if text is None else parse_json(text, f"{path}, in {name},")).get(name)
    return found if isinstance(found, list) else []


def parse_json(text: str, label: str, max_values: int = MAX_VALUES) -> dict[str, Any]:
    """The JSON object in a text, which messages call `label`."""
    text = text.rstrip(_PADDING) or text
    try:
        document = _loads(text, max_values)
    except json.JSONDecodeError as error:
        raise LorabakeError("invalid_config", f"{label} {_diagnose(text, error)}.") from None
    except ValueError as error:
        raise LorabakeError("invalid_config", f"{label} cannot be used: {error}.") from None
    if not isinstance(document, dict):
        raise LorabakeError("invalid_config", f"{label} must hold a JSON object, {{...}}, at its top level.")
    return document


def json_or_none(text: object) -> Any:
    """For notes in a header, which may hold anything, and without which a file is still good."""
    try:
        text = _decode(text, "a note") if isinstance(text, bytes) else text
        return _loads(text, MAX_VALUES, may_repeat_keys=True) if isinstance(text, str) else None
    except (ValueError, LorabakeError):
        return None


def object_or_empty(value: object) -> dict[str, Any]:
    """The object that such a note is, or holds as JSON."""
    found = value if isinstance(value, dict) else json_or_none(value)
    return found if isinstance(found, dict) else {}


def _list_member(path: Path, name: str, max_bytes: int) -> str | None:
    """An object with only that member. None unless the file is whole and in UTF-8, as programs write it."""
    content = read_bytes(path, max_bytes)
    if not (content[:64].lstrip().startswith(b"{") and content[-64:].rstrip().endswith(b"}")):
        return None
    if not (opening := re.search(rb'"%b"\s*:\s*\[' % name.encode(), content)):
        return "{}"
    content = content[opening.start() : opening.start() + MAX_BYTES - len("{}")]
    # With the escapes out of the way, every quotation mark opens or closes a string.
    marks = re.finditer(rb'"[^"]*"|\]', content.replace(b"\\\\", b"__").replace(b'\\"', b"__"))
    end = next((mark.end() for mark in islice(marks, 2 * MAX_VALUES) if mark[0] == b"]"), None)
    if end is None:
        limits = f"{MAX_VALUES:,} values or {MAX_BYTES:,} bytes"
        raise LorabakeError("invalid_config", f"{path}: {name} is cut short, or over the limit of {limits}.")
    return _decode(b"{%b}" % content[:end], str(path))


def count_values(text: str) -> int:
    """Each value follows a comma or a bracket. Those inside strings count too, so that nothing need be parsed."""
    return sum(map(text.count, ",[{"))


def _loads(text: str, max_values: int, may_repeat_keys: bool = False) -> Any:
    if len(text) > MAX_BYTES and (not text.isascii() or "\\u" in text):
        raise ValueError(f"it is over the limit of {MAX_BYTES:,} characters")
    if count_values(text) > max_values:
        raise ValueError(f"it is over the limit of {max_values:,} values")
    too_deep = ValueError(f"it is nested too deeply, over the limit of {MAX_NESTING} levels")
    try:
        document = json.loads(text, object_pairs_hook=None if may_repeat_keys else _without_conflicts)
    except RecursionError:
        raise too_deep from None
    level, has_surrogates = [document], bool(_SURROGATE_ESCAPE.search(text))
    for _ in range(MAX_NESTING + 1):
        if has_surrogates:
            _check_text(level)
        if not (containers := [item for item in level if type(item) in (dict, list)]):
            return document
        level = list(chain.from_iterable(item.values() if type(item) is dict else item for item in containers))
    raise too_deep


def _check_text(items: list[Any]) -> None:
    """JSON can spell half of a UTF-16 pair, which is no character, and which no file or name can hold."""
    try:
        for item in items:
            for text in item if type(item) is dict else [item] if type(item) is str else ():
                text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"it holds {error.object[error.start]!a}, which is half of a character") from None


def _decode(content: bytes, label: str) -> str:
    if len(content) > MAX_BYTES and not content.removeprefix(b"\xef\xbb\xbf").isascii():
        raise LorabakeError("invalid_config", f"{label} is not ASCII, and over the limit of {MAX_BYTES:,} bytes.")
    encoding = json.detect_encoding(content)
    try:
        return content.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or b"\0" in content:
            message = f"{label} is not text: byte {error.start} is not valid {encoding.upper()}. Save it as UTF-8."
            raise LorabakeError("invalid_config", message) from None
    # Older Windows editors save in the system's code page. Syntax and field names are ASCII in all of them.
    return content.decode("cp1252", errors="replace")


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    for key, value in pairs if len(fields) < len(pairs) else ():
        if fields[key] is not value and fields[key] != value:
            raise ValueError(f"it gives {key[:80]!r} twice, with different values")
    return fields


def _diagnose(text: str, error: json.JSONDecodeError) -> str:
    if not text or text.isspace():
        return "is empty. Download or save it again"
    if problem := diagnose_bad_download(text[:1000].encode(errors="replace")):
        return problem
    place = f"line {error.lineno}, column {error.colno}"
    # The text may be long, so only the fault's surroundings are copied.
    before, after = text[max(error.pos - 1000, 0) : error.pos], text[error.pos : error.pos + 1000]
    if not after.strip() or error.msg.startswith("Unterminated string"):
        return f"is cut short at {place}. Download or save it again"
    rest = after.lstrip(", \t\r\n")
    if rest.startswith(("//", "/*", "#")):
        return f"has a comment at {place}, which JSON does not allow"
    if rest.startswith(("}", "]")) and (before + after.removesuffix(rest)).rstrip().endswith(","):
        return f"has a comma after its last entry, near {place}, which JSON does not allow"
    return f"is not valid JSON at {place}, near {after[:20].splitlines()[0]!a}: {error.msg.removesuffix(' at')}"
