"""The tokenizer that transformers saves in a folder, beside a model or an adapter."""

import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from lorabake._base.errors import LorabakeError
from lorabake._base.files import check_inside
from lorabake._base.json_files import parse_json, read_json, read_text
from lorabake._base.text import quoted
from lorabake._core import diagnose_bad_download

MAX_VOCABULARY_BYTES = 96 * 2**20  # of all of a tokenizer's files
MAX_VOCABULARY_VALUES = 2_500_000  # in tokenizer.json, where a token takes one to three, and a merge three
MAX_TEMPLATE_BYTES = 2**20
MAX_TEMPLATES = 32

DEFAULT_TEMPLATE = "default"
TEMPLATE_FILE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"
CONFIG_FILE, SPECIAL_TOKENS_FILE = "tokenizer_config.json", "special_tokens_map.json"
VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt"),
)
SETTINGS_FILES = (CONFIG_FILE, SPECIAL_TOKENS_FILE, "added_tokens.json")
# The roles of special tokens, as transformers names them and in words for people.
SPECIAL_ROLES = {
    "eos": "end-of-text",
    "bos": "start-of-text",
    "pad": "padding",
    "unk": "unknown",
    "sep": "separator",
    "mask": "mask",
}

_TEMPLATE_NAME = re.compile(r"\w[\w .+-]{0,49}")  # it becomes a file's
# The tokenizers library writes this field right after the added tokens, and before the long vocabulary.
_AFTER_ADDED_TOKENS = re.compile(rb',\s*"normalizer"\s*:')
_HEAD_BYTES = 4 * 2**20
_MAX_PIECE_FIELDS = 8


class TokenType(IntEnum):
    """SentencePiece's numbers, which GGUF has taken over."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Token(NamedTuple):
    text: str
    type: int = TokenType.NORMAL
    score: float = 0.0


class AddedToken(NamedTuple):
    """A token that is cut out of a text before the vocabulary's own rules apply."""

    text: str
    is_special: bool
    has_context_rules: bool  # it takes the spaces beside it, or matches only as a whole word


class SavedTokenizer:
    """Each part is read when it is first asked for. Where files disagree, the winner is transformers'."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has_any(self, names: Iterable[str]) -> bool:
        return any((self.folder / name).is_file() for name in names)

    def check_files(self) -> None:
        """Refuses a tokenizer that is too large, or whose files link to others outside its folder."""
        names = (*VOCABULARY_FILES, *SETTINGS_FILES, TEMPLATE_FILE, "chat_template.json")
        paths = [*(self.folder / name for name in names if self.has_any([name])), *self.named_template_files()]
        for path in paths:
            check_inside(path, self.folder)
        if sum(path.stat().st_size for path in paths) > MAX_VOCABULARY_BYTES:
            message = f"The tokenizer in {self.folder} is over the limit of {MAX_VOCABULARY_BYTES:,} bytes."
            raise LorabakeError("invalid_config", message)

    def check_document(self) -> None:
        """Refuses a tokenizer.json that is damaged past its added tokens."""
        _ = self._document

    def settings(self, name: str) -> dict[str, Any]:
        """The object in one of the folder's small JSON files. Empty if there is no such file."""
        return read_json(self.folder / name) if self.has_any([name]) else {}

    def named_template_files(self) -> list[Path]:
        return sorted(path for path in (self.folder / NAMED_TEMPLATES).glob("*.jinja") if path.is_file())

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.settings(CONFIG_FILE)

    @cached_property
    def templates(self) -> dict[str, str]:
        """The chat templates by name."""
        templates: dict[str, str] = {}
        for given in (self.settings("chat_template.json").get("chat_template"), self.config.get("chat_template")):
            entries = given if isinstance(given, list) else [{"name": DEFAULT_TEMPLATE, "template": given}]
            named = ((entry.get("name"), entry.get("template")) for entry in entries if isinstance(entry, dict))
            templates |= {name: text for name, text in named if isinstance(name, str) and isinstance(text, str)}
        if self.has_any([TEMPLATE_FILE]):
            templates[DEFAULT_TEMPLATE] = read_template(self.folder / TEMPLATE_FILE)
        files = self.named_template_files()
        if len(templates) + len(files) > MAX_TEMPLATES:
            raise LorabakeError("invalid_config", f"{self.folder} is over the limit of {MAX_TEMPLATES} chat templates.")
        templates |= {path.stem: read_template(path) for path in files}
        for name in templates:
            if not _TEMPLATE_NAME.fullmatch(name):
                message = f"{self.folder} has a chat template with the odd name {quoted(name)}."
                raise LorabakeError("invalid_config", message)
        return templates

    @cached_property
    def special(self) -> dict[str, str]:
        """The special tokens' texts, by the keys of `SPECIAL_ROLES`."""
        older = self.settings(SPECIAL_TOKENS_FILE)
        given = {role: self.config.get(f"{role}_token") or older.get(f"{role}_token") for role in SPECIAL_ROLES}
        texts = {role: token.get("content") if isinstance(token, dict) else token for role, token in given.items()}
        return {role: text for role, text in texts.items() if text and isinstance(text, str)}

    @cached_property
    def added(self) -> dict[int, AddedToken]:
        """By id."""
        by_text = self.settings("added_tokens.json")  # all that a slow tokenizer may have
        entries = [{"content": text, "id": index} for text, index in by_text.items()]
        if self.has_any(["tokenizer.json"]):
            entries = listed if isinstance(listed := self._document_head().get("added_tokens"), list) else []
        if isinstance(by_id := self.config.get("added_tokens_decoder"), dict):
            entries = entries + [entry | {"id": index} for index, entry in by_id.items() if isinstance(entry, dict)]
        return {
            int(index): AddedToken(
                str(entry["content"]),
                bool(entry.get("special")) or entry["content"] in self.special.values(),
                any(map(entry.get, ("lstrip", "rstrip", "single_word"))),
            )
            for entry in entries
            if isinstance(entry, dict) and entry.get("content")
            if (index := str(entry.get("id"))).isdecimal() and len(index) < 10
        }

    @cached_property
    def text_tokens(self) -> dict[int, AddedToken]:
        """The added tokens without the stand-in for an image, for which Gemma 3's text models have no row."""
        return {index: token for index, token in self.added.items() if token.text != self.config.get("image_token")}

    @cached_property
    def vocabulary(self) -> dict[int, Token]:
        """A BPE or WordPiece vocabulary, by id."""
        ids = self._model.get("vocab") or self._large_json("vocab.json")
        pairs = ids.items() if isinstance(ids, dict) else ()
        return {index: Token(text) for text, index in pairs if type(index) is int and index >= 0}

    @cached_property
    def merges(self) -> list[str]:
        """BPE's pairs, each with a space between its parts. A space within a part is spelled as its byte is."""
        merges = self._model.get("merges")
        if not isinstance(merges, list):
            path = self.folder / "merges.txt"
            lines = read_text(path, MAX_VOCABULARY_BYTES).splitlines() if path.is_file() else []
            return [" ".join(parts) for line in lines if not line.startswith("#version") and (parts := line.split())]
        pairs = (merge if isinstance(merge, list) else str(merge).split(" ") for merge in merges)
        return [" ".join(str(part).replace(" ", "Ġ") for part in pair) for pair in pairs]

    @cached_property
    def pieces(self) -> dict[int, Token]:
        """The vocabulary of SentencePiece's tokenizer.model, by id. Empty if there is no such file."""
        path = self.folder / "tokenizer.model"
        content = path.read_bytes() if path.is_file() else b""
        try:
            fields = _protobuf_fields(content, MAX_VOCABULARY_VALUES)
            return dict(enumerate(_piece(value) for number, value in fields if number == 1))
        except (ValueError, IndexError, struct.error):
            problem = diagnose_bad_download(content[:1000]) or "is not a SentencePiece model. Save it again"
            raise LorabakeError("invalid_file", f"{path} {problem}.") from None

    @cached_property
    def size(self) -> int | None:
        """How many rows its tokens need. None if its vocabulary cannot be read."""
        ordinary = self.vocabulary or self.pieces
        return max((*ordinary, *self.added)) + 1 if ordinary else None

    @cached_property
    def _document(self) -> dict[str, Any]:
        """The whole of tokenizer.json, which takes a second to read. Empty if there is none."""
        return self._large_json("tokenizer.json")

    @property
    def _model(self) -> dict[str, Any]:
        return model if isinstance(model := self._document.get("model"), dict) else {}

    def _document_head(self) -> dict[str, Any]:
        """tokenizer.json as far as its added tokens, which most merges need and no more."""
        with (self.folder / "tokenizer.json").open("rb") as file:
            start = file.read(_HEAD_BYTES)
        if end := _AFTER_ADDED_TOKENS.search(start):
            with suppress(LorabakeError, UnicodeDecodeError):
                if "added_tokens" in (head := parse_json(start[: end.start()].decode() + "}", file.name)):
                    return head
        return self._document

    def _large_json(self, name: str) -> dict[str, Any]:
        path, limit = self.folder / name, MAX_VOCABULARY_BYTES
        return read_json(path, limit, MAX_VOCABULARY_VALUES) if path.is_file() else {}


def read_template(path: Path) -> str:
    text = read_text(path, MAX_TEMPLATE_BYTES)
    if text.startswith("version ") and (problem := diagnose_bad_download(text.encode())):
        raise LorabakeError("invalid_config", f"{path} {problem}.")
    return text


def _piece(message: bytes) -> Token:
    """A piece's fields are 1: text, 2: score, 3: type."""
    fields = dict(_protobuf_fields(message, _MAX_PIECE_FIELDS))
    (score,) = struct.unpack("<f", fields.get(2, bytes(4)))
    return Token(fields.get(1, b"").decode(), TokenType(fields[3][0]) if 3 in fields else TokenType.NORMAL, score)


def _protobuf_fields(message: bytes, limit: int) -> Iterator[tuple[int, bytes]]:
    """Each field's number and bytes. Raises `ValueError` or `IndexError` if malformed, or past `limit` fields."""
    at = 0
    for _ in range(limit):
        if at == len(message):
            return
        key, start = _varint(message, at)
        if key & 7 == 0:
            at = _varint(message, start)[1]
        elif key & 7 == 2:
            length, start = _varint(message, start)
            at = start + length
        else:
            at = start + (4, 8)[(5, 1).index(key & 7)]
        if at > len(message):
            break
        yield key >> 3, message[start:at]
    raise ValueError


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """The number that starts here, and where it ends."""
    value = 0
    for count in range(10):
        value |= (message[at + count] & 0x7F) << 7 * count
        if message[at + count] < 0x80:
            return value, at + count + 1
    raise ValueError
