"""Reads a user's text file: plain text, or JSON or JSONL in the forms that fine-tuning data comes in."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike, is_path, user_path
from lorabake._base.json_files import count_values, read_text
from lorabake._base.text import listed, quoted
from lorabake._core import diagnose_bad_download

MAX_TEXT_BYTES = 64 * 2**20
MAX_TEXT_VALUES = 4_000_000

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_SPACE = re.compile(r"\s*")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant"},
    **{"observation": "tool", "function": "tool"},
}

Turn: TypeAlias = dict[str, Any]  # `role` and `content`, and whatever else a chat template may read


class Dialogue(NamedTuple):
    turns: list[Turn]
    tools: list[Any] | None
    line: int


class Corpus(NamedTuple):
    path: Path
    passages: list[str | Dialogue]


def read_corpus(source: PathLike) -> Corpus:
    """Refuses a file that has no text, or a record that is in none of the known forms."""
    if not is_path(source):
        raise LorabakeError("invalid_argument", f"The text must be a file's path, not {source!r:.60}.")
    path = user_path(source)
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise LorabakeError("unsupported", f"{path} is a table. Save its rows as JSONL, or its text as plain text.")
    too_large = f"Only some thousand tokens are read, so a sample of {path.name} does as well."
    if path.is_file() and path.stat().st_size > MAX_TEXT_BYTES:
        raise LorabakeError("invalid_file", f"{path} is over the limit of {MAX_TEXT_BYTES:,} bytes. {too_large}")
    text = read_text(path, MAX_TEXT_BYTES).replace("\r", "\n")
    if text.startswith("version https:") and (problem := diagnose_bad_download(text[:1000].encode())):
        raise LorabakeError("invalid_file", f"{path} {problem}.")
    passages: list[str | Dialogue] = [text]
    if path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text):
        if count_values(text) > MAX_TEXT_VALUES:
            raise LorabakeError("invalid_file", f"{path} is over the limit of {MAX_TEXT_VALUES:,} values. {too_large}")
        passages = list(_passages(path, text))
    passages = [passage for passage in passages if not isinstance(passage, str) or passage.strip()]
    if not passages:
        raise LorabakeError("invalid_file", f"{path} holds no text.")
    return Corpus(path, passages)


def _passages(path: Path, text: str) -> Iterator[str | Dialogue]:
    line, counted_to = 1, 0
    try:
        for start, record in _records(text):
            line, counted_to = line + text.count("\n", counted_to, start), start
            json.dumps(record, ensure_ascii=False).encode()
            yield _passage(record, line)
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno:,}, is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        raise LorabakeError("invalid_file", f"{path}, {problem}.") from None
    except UnicodeEncodeError:
        raise LorabakeError("invalid_file", f"{path}, line {line:,}: the record holds half of a character.") from None
    except RecursionError:
        raise LorabakeError("invalid_file", f"{path} is nested too deeply, from line {line:,} on.") from None
    except ValueError as error:
        raise LorabakeError("invalid_file", f"{path}, line {line:,}: {error}.") from None


def _records(text: str) -> Iterator[tuple[int, Any]]:
    """Each record with its offset, from one list of them, or from one after another."""

    def skip(position: int) -> int:
        space = _SPACE.match(text, position)
        assert space
        return space.end()

    decode, position = json.JSONDecoder().raw_decode, skip(0)
    is_list = text.startswith("[", position)
    position = skip(position + is_list)
    while not text.startswith("]", position) if is_list else position < len(text):
        record, end = decode(text, position)
        yield position, record
        position = skip(end)
        if is_list and not text.startswith("]", position):
            if not text.startswith(",", position):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
            position = skip(position + 1)
    if is_list and skip(position + 1) < len(text):
        raise json.JSONDecodeError("Extra data after the list", text, skip(position + 1))


def _passage(record: Any, line: int) -> str | Dialogue:
    """Raises `ValueError`."""
    if isinstance(record, str):
        return record
    if not isinstance(record, dict):
        raise ValueError(f"a record must be an object or a string, not {quoted(record)}")
    given = {key: value for key, value in record.items() if value is not None}  # tables export absent fields as null
    if "messages" in given or "conversations" in given:
        turns = _turns(given.get("messages", given.get("conversations")))
    elif "text" in given:
        return _string(given, "text")
    elif "instruction" in given:
        turns = _alpaca_turns(given)
    else:
        found = f"only {listed(map(quoted, given))}" if given else "nothing"
        raise ValueError(f'a record needs "text", "messages", "conversations" or "instruction", and this has {found}')
    if given.get("system") and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": _string(given, "system")})
    return Dialogue(turns, tools if isinstance(tools := given.get("tools"), list) else None, line)


def _alpaca_turns(record: dict[str, Any]) -> list[Turn]:
    parts = [_string(record, key) for key in ("instruction", "input") if key in record]
    history = record.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError('"history" must be a list of [question, answer] pairs')
    pairs = [*history, ["\n".join(filter(None, parts)), _string(record, "output")]]
    roles = ("user", "assistant")
    return _turns([{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)])


def _turns(given: Any) -> list[Turn]:
    if not isinstance(given, list) or not given or not all(isinstance(turn, dict) for turn in given):
        raise ValueError(f"a dialogue must be a list of turns, each an object, not {quoted(given)}")
    return list(map(_turn, given))


def _turn(turn: dict[str, Any]) -> Turn:
    speaker, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if not isinstance(speaker, str) or speaker.strip().lower() not in _ROLES:
        raise ValueError(f'a turn needs a "role" or "from" such as "user" or "assistant", not {quoted(speaker)}')
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):  # images have no text
        content = "".join(_string(part, "text") for part in content if part.get("text") is not None)
    if content is None and turn.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise ValueError(f'a turn needs text as its "content" or "value", not {quoted(content)}')
    rest = {key: value for key, value in turn.items() if value is not None}
    return rest | {"role": _ROLES[speaker.strip().lower()], "content": content}


def _string(record: dict[str, Any], key: str) -> str:
    if not isinstance(value := record.get(key), str):
        raise ValueError(f'"{key}" must be text, not {quoted(value)}')
    return value
