"""The tokenizer in a GGUF's metadata."""

import re
from functools import cached_property
from typing import Any

from lorabake._models.files import OpenedModel
from lorabake._models.tokenizer import TokenType

TEMPLATE_KEY = "tokenizer.chat_template"
TOKENS_KEY = "tokenizer.ggml.tokens"
TYPES_KEY = "tokenizer.ggml.token_type"
SCORES_KEY = "tokenizer.ggml.scores"
MERGES_KEY = "tokenizer.ggml.merges"
END_OF_TURN_KEY = "tokenizer.ggml.eot_token_id"
SPECIAL_KEYS = {
    "eos": "tokenizer.ggml.eos_token_id",
    "bos": "tokenizer.ggml.bos_token_id",
    "pad": "tokenizer.ggml.padding_token_id",
    "unk": "tokenizer.ggml.unknown_token_id",
    "sep": "tokenizer.ggml.seperator_token_id",  # as llama.cpp spells it
    "mask": "tokenizer.ggml.mask_token_id",
}
# Values of `tokenizer.ggml.model`. Gemma 4's is BPE over SentencePiece's pieces.
BPE, SENTENCEPIECE, GEMMA4 = "gpt2", "llama", "gemma4"

_PADDING = re.compile(r"\[PAD\d+\]|<dummy\d+>")  # which older converters do not mark as unused


class GgufTokenizer:
    """Each array is read when it is first asked for. One that the file lacks is empty."""

    def __init__(self, model: OpenedModel) -> None:
        self._header = model.shards[0].header
        self.keys = [key for key, _, _ in self._header.records]
        self.kind = self._header.metadata.get("tokenizer.ggml.model")
        template = self._header.metadata.get(TEMPLATE_KEY)
        self.template = template if isinstance(template, str) else None

    @property
    def can_change(self) -> bool:
        """Whether it is of a kind whose tokens are stored as the trainer spells them."""
        return self.kind in (BPE, SENTENCEPIECE, GEMMA4) and bool(self.texts)

    @cached_property
    def texts(self) -> list[str]:
        return self._array(TOKENS_KEY, str)

    @cached_property
    def types(self) -> list[int]:
        return self._array(TYPES_KEY, int)

    @cached_property
    def scores(self) -> list[float]:
        return self._array(SCORES_KEY, float)

    def text(self, index: object) -> str | None:
        return self.texts[index] if isinstance(index, int) and 0 <= index < len(self.texts) else None

    def special(self, role: str) -> str | None:
        return self.text(self._header.metadata.get(SPECIAL_KEYS[role]))

    def type(self, index: int) -> int:
        return self.types[index] if index < len(self.types) else TokenType.NORMAL

    def has(self, index: int, text: str) -> bool:
        """The converter writes SentencePiece's mark for a space as a space, in added tokens."""
        own = self.text(index)
        return own is not None and (own == text or own.replace("▁", " ") == text.replace("▁", " "))

    def is_padding(self, index: int) -> bool:
        """Whether no token has this id, whose row, if there is one, only rounds a table's size up."""
        text = self.text(index)
        return text is None or self.type(index) == TokenType.UNUSED or bool(_PADDING.fullmatch(text))

    def _array(self, key: str, kind: Any) -> list[Any]:
        values = self._header.read_value(key) if key in self.keys else None
        return values if isinstance(values, list) and values and isinstance(values[0], kind) else []
