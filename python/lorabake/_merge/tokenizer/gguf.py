"""Carries a saved tokenizer into a GGUF, with the types and scores that llama.cpp's converter gives new tokens."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NoReturn

from lorabake._base.errors import LorabakeError
from lorabake._base.names import GGUF_EMBEDDING
from lorabake._base.remedies import Remedy, advise
from lorabake._base.text import first_of
from lorabake._merge.tensors import ArrayEdit, ModelPlan
from lorabake._merge.tokenizer.differences import Differences, other_special_tokens, other_template
from lorabake._models.gguf_tokenizer import (
    BPE,
    END_OF_TURN_KEY,
    MERGES_KEY,
    SCORES_KEY,
    SENTENCEPIECE,
    SPECIAL_KEYS,
    TEMPLATE_KEY,
    TOKENS_KEY,
    TYPES_KEY,
    GgufTokenizer,
)
from lorabake._models.tokenizer import DEFAULT_TEMPLATE, AddedToken, SavedTokenizer, Token, TokenType

# The converter takes these for control tokens, whatever the tokenizer says.
_LOOKS_SPECIAL = re.compile(r"<pad>|<mask>|<2mass>|\[@BOS@\]|<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>", re.DOTALL)
_ADDED_SCORE, _PADDING_SCORE = -1000.0, -10000.0
_OTHER_MODEL = "check that this is the model it was trained on"
_CONVERT = "merge into the safetensors model with that tokenizer, and convert the result"
_SAVE_ROWS = "resize the embeddings before training, and save the adapter with save_embedding_layers=True"


class GgufResult:
    """Edits the plan of a GGUF whose own tokenizer is `own`."""

    def __init__(self, plan: ModelPlan, own: GgufTokenizer) -> None:
        self._plan, self._own = plan, own

    def compare(self, saved: SavedTokenizer, has_new_rows: bool) -> Differences:
        """Raises if `saved` does not fit the model. `has_new_rows`: the tables grow for its adapter."""
        if not (saved.added or saved.special or saved.templates or has_new_rows):
            return Differences({}, False, {}, None)
        changed = self._changed_tokens(saved, has_new_rows)
        added = {index: saved.added[index].text for index in changed if index in saved.added}
        own = {role: self._own.special(role) for role in SPECIAL_KEYS}
        ids = self._special_ids(saved, changed)
        special = {role: text for role, text in other_special_tokens(saved, own, added).items() if role in ids}
        has_more_pieces = len(changed) > len(added) or (has_new_rows and saved.size is not None)
        return Differences(added, has_more_pieces, special, other_template(saved, self._own.template))

    def take(self, saved: SavedTokenizer, differences: Differences | None) -> None:
        """Takes what differs. Without `differences` it finds them, and takes the templates in any case."""
        plan, own = self._plan, self._own
        found = differences or self.compare(saved, plan.is_grown)
        changed = self._changed_tokens(saved, plan.is_grown) if found.changes_vocabulary else {}
        if found.changes_vocabulary:
            self._set_tokens(changed)
        else:
            self.keep(is_asked=False)
        if own.kind == BPE and not changed.keys() <= saved.added.keys():
            plan.metadata[MERGES_KEY] = saved.merges
        ids = self._special_ids(saved, changed)
        plan.metadata |= {SPECIAL_KEYS[role]: ids[role] for role in found.special}
        if found.template or (differences is None and saved.templates):
            self.set_templates(saved.templates)
        if "eos" in found.special and END_OF_TURN_KEY not in own.keys:
            # A file's maker may have chosen the token that ends a turn, at which the model must go on stopping.
            end, template = plan.view.metadata.get(SPECIAL_KEYS["eos"]), found.template or own.template or ""
            if (text := own.text(end)) and text in template and end not in changed:
                plan.metadata[END_OF_TURN_KEY] = end
        if rowless := self._rowless(saved):
            plan.warnings.append(f"The output leaves out the token {first_of(rowless)}, for which it has no row.")
        if ruled := [
            token.text for index, token in saved.added.items() if index in changed and token.has_context_rules
        ]:
            problem = (
                f"A GGUF cannot record lstrip, rstrip or single_word, as {saved.folder} sets for {first_of(ruled)}"
            )
            plan.warnings.append(f"{problem}. Text beside such a token may be split otherwise than in training.")

    def keep(self, is_asked: bool) -> None:
        """New rows become padding, if that is asked for."""
        if self._plan.is_grown and not is_asked:
            problem = "The vocabulary grows, and no tokenizer beside the adapter says what the new tokens are"
            remedies = Remedy("tokenizer_from", "FOLDER"), Remedy("keep_tokenizer")
            raise LorabakeError("unsupported", advise(problem, *remedies))
        self._set_tokens({})

    def set_templates(self, templates: Mapping[str, str]) -> None:
        edits = self._plan.metadata
        edits |= {key: None for key in (*self._own.keys, *edits) if key.startswith(TEMPLATE_KEY)}
        named = {"".join(c if c.isalnum() else "_" for c in name): text for name, text in templates.items()}
        edits[TEMPLATE_KEY] = named.pop(DEFAULT_TEMPLATE, None)
        edits |= {f"{TEMPLATE_KEY}.{name}": text for name, text in named.items()}
        edits[f"{TEMPLATE_KEY}s"] = list(named) or None

    @property
    def _rows(self) -> int:
        table = self._plan.tensors.get(GGUF_EMBEDDING)
        return table.shape[0] if table and table.shape else len(self._own.texts)

    def _rowless(self, saved: SavedTokenizer) -> list[str]:
        beyond = ((index, token.text) for index, token in saved.text_tokens.items() if index >= self._rows)
        return [text for index, text in beyond if not self._own.has(index, text)]

    def _changed_tokens(self, saved: SavedTokenizer, has_new_rows: bool) -> dict[int, Token]:
        """The tokens to write, by id. Raises unless `saved` is the model's tokenizer with more or renamed tokens."""
        own, changed = self._own, {}
        for text in self._rowless(saved):
            if text == saved.special.get("eos") or text in saved.templates.get(DEFAULT_TEMPLATE, ""):
                problem = f"{saved.folder} uses the token {text}, for which neither model nor adapter has a row"
                raise LorabakeError("unsupported", advise(problem, _SAVE_ROWS))
        for index, token in saved.added.items():
            if index >= self._rows:
                continue
            is_ordinary = own.type(index) == TokenType.NORMAL and not own.is_padding(index)
            if not own.has(index, token.text):
                if is_ordinary or not own.can_change:
                    self._refuse(saved, index, token.text, _OTHER_MODEL if is_ordinary else _CONVERT)
            # A word of the vocabulary may be made an added token. Gemma's runs of spaces are both, in either type.
            elif not (own.can_change and own.types and is_ordinary and (token.is_special or own.kind == BPE)):
                continue
            changed[index] = self._converted(saved, token)
        if changed or has_new_rows:
            changed |= self._new_pieces(saved)
            counts = Counter(token.text for token in changed.values())
            counts.update(text for index, text in enumerate(own.texts[: self._rows]) if index not in changed)
            if twice := [token.text for token in changed.values() if counts[token.text] > 1]:
                problem = f"With the tokenizer in {saved.folder}, {first_of(twice)} would have two ids"
                raise LorabakeError("unsupported", advise(problem, _OTHER_MODEL))
        return changed

    def _converted(self, saved: SavedTokenizer, token: AddedToken) -> Token:
        # From tokenizer.json alone, the converter writes a SentencePiece vocabulary as it stands.
        is_verbatim = self._own.kind != BPE and not saved.has_any(["tokenizer.model"])
        if token.is_special or (not is_verbatim and _LOOKS_SPECIAL.fullmatch(token.text)):
            return Token(token.text, TokenType.CONTROL, _ADDED_SCORE)
        return Token(token.text if is_verbatim else token.text.replace("▁", " "), TokenType.USER_DEFINED, _ADDED_SCORE)

    def _new_pieces(self, saved: SavedTokenizer) -> dict[int, Token]:
        """What extends the vocabulary itself. All the rest of it must be the model's."""
        own, rows = self._own, self._rows
        pieces = saved.pieces if own.kind == SENTENCEPIECE else {}
        new = {}
        for index, token in (pieces or saved.vocabulary).items():
            if index in saved.added or own.has(index, token.text):
                continue
            if not own.is_padding(index) or index >= rows:
                self._refuse(saved, index, token.text, _OTHER_MODEL)
            if not (pieces or (own.kind == BPE and saved.merges)):  # which say when a piece is used
                self._refuse(saved, index, token.text, _CONVERT)
            # Of the pieces that SentencePiece takes whole, the converter marks only the added tokens so.
            new[index] = token._replace(type=TokenType.NORMAL) if token.type == TokenType.USER_DEFINED else token
        return new

    def _refuse(self, saved: SavedTokenizer, index: int, text: str, remedy: str) -> NoReturn:
        problem = f"{saved.folder} has the token {text} as {index}; {self._plan.view.label} does not"
        raise LorabakeError("unsupported", advise(problem, remedy))

    def _special_ids(self, saved: SavedTokenizer, changed: Mapping[int, Token]) -> dict[str, int]:
        """By role, for the tokens that the result has. It must have the one that ends a text."""
        ids, own = {}, self._own.texts
        added = {token.text: index for index, token in saved.added.items() if index < self._rows}
        for role, text in saved.special.items():
            if text in added:
                ids[role] = added[text]
            elif text in own and own.index(text) not in changed:
                ids[role] = own.index(text)
            elif role == "eos":
                problem = f"{self._plan.view.label} has no token {text} to end text with"
                raise LorabakeError("unsupported", advise(problem, _CONVERT))
        return ids

    def _set_tokens(self, changed: Mapping[int, Token]) -> None:
        """Writes these tokens, and gives the arrays the tables' length, with padding for rows that no token has."""
        plan, own = self._plan, self._own
        if not changed and not plan.resized:
            return
        length = self._rows if plan.resized else max(len(own.texts), max(changed) + 1)
        padding = {
            index: Token(f"[PAD{index}]", TokenType.UNUSED, _PADDING_SCORE) for index in range(len(own.texts), length)
        }
        tokens = {**padding, **changed}
        lengths = {TOKENS_KEY: len(own.texts), TYPES_KEY: len(own.types), SCORES_KEY: len(own.scores)}  # as in `Token`
        for field, (key, stored) in enumerate(lengths.items()):
            if stored == len(own.texts):
                plan.metadata[key] = ArrayEdit(length, {index: token[field] for index, token in tokens.items()})
            elif key in own.keys:
                raise LorabakeError("invalid_file", f"{plan.view.label}: {key} lacks an entry for each token.")
        if plan.resized and (key := f"{plan.view.gguf_architecture}.vocab_size") in own.keys:
            plan.metadata[key] = length
