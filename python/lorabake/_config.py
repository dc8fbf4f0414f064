"""The one reader of users' JSON, as editors and shells save it."""

import json
import os
from pathlib import Path
from typing import Any

from lorabake._errors import LorabakeError

# The largest real ones, tokenizers and shard indexes, reach some tens of megabytes.
MAX_JSON_BYTES = 128 * 2**20

_IMPOSTORS = {
    "version https://git-lfs": "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder",
    "<": "is a web page, not JSON. Download the raw file again",
}


def read_json(path: str | os.PathLike[str], max_bytes: int = MAX_JSON_BYTES) -> dict[str, Any]:
    """The JSON object in a file of UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > max_bytes:
                raise LorabakeError(
                    "invalid_config", f"{path} has {size:,} bytes, and such a file may have at most {max_bytes:,}."
                )
            content = file.read(size or max_bytes)  # a pipe has no size
    except FileNotFoundError:
        raise LorabakeError("not_found", f"{path} does not exist.") from None
    except OSError as error:
        raise LorabakeError("io_error", f"Cannot read {path}: {error.strerror}.") from None
    return parse_json(_decode(content, str(path)), str(path))


def parse_json(text: str, label: str) -> dict[str, Any]:
    """The JSON object in a text, which messages call `label`."""
    text = text.rstrip("\0\x1a")  # the padding and the end mark that some Windows tools leave
    try:
        document = json.loads(text, object_pairs_hook=_without_conflicts)
    except json.JSONDecodeError as error:
        raise LorabakeError("invalid_config", f"{label} {_diagnose(text, error)}.") from None
    except RecursionError:
        raise LorabakeError("invalid_config", f"{label} is nested too deeply to be a config.") from None
    except ValueError as error:
        raise LorabakeError("invalid_config", f"{label} cannot be used: {error}.") from None
    if not isinstance(document, dict):
        raise LorabakeError("invalid_config", f"{label} must hold a JSON object, {{...}}, at its top level.")
    return document


def json_or_none(text: object) -> Any:
    """For notes in a header, which may hold anything, and without which a file is still good."""
    try:
        return json.loads(text) if isinstance(text, str | bytes) else None
    except (ValueError, RecursionError):
        return None


def object_or_empty(value: object) -> dict[str, Any]:
    """The object that such a note is, or holds as JSON."""
    found = value if isinstance(value, dict) else json_or_none(value)
    return found if isinstance(found, dict) else {}


def _decode(content: bytes, label: str) -> str:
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
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f"it gives {key[:80]!r} twice, with different values")
        fields[key] = value
    return fields


def _diagnose(text: str, error: json.JSONDecodeError) -> str:
    start = text.lstrip()
    if not start:
        return "is empty. Download or save it again"
    for opening, diagnosis in _IMPOSTORS.items():
        if start.startswith(opening):
            return diagnosis
    place = f"line {error.lineno}, column {error.colno}"
    if error.pos >= len(text.rstrip()):
        return f"is cut short at {place}. Download or save it again"
    rest = text[error.pos :].lstrip(", \t\r\n")
    if rest.startswith(("//", "/*", "#")):
        return f"has a comment at {place}, which JSON does not allow"
    if rest.startswith(("}", "]")) and text[: len(text) - len(rest)].rstrip().endswith(","):
        return f"has a comma after its last entry, near {place}, which JSON does not allow"
    found = text[error.pos : error.pos + 20].splitlines()[0]
    return f"is not valid JSON at {place}, near {found!a}: {error.msg.removesuffix(' at')}"
