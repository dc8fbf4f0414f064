"""Whether a merged model's tokenizer goes with its tables, and has the tokens that the adapters were trained with."""

from collections.abc import Mapping
from typing import NamedTuple

from lorabake._base.errors import LorabakeError
from lorabake._base.text import first_of
from lorabake._merge.bind import Bound
from lorabake._merge.tensors import vocabulary_sizes
from lorabake._models.files import OpenedModel
from lorabake._models.gguf_tokenizer import GgufTokenizer
from lorabake._models.tokenizer import SavedTokenizer
from lorabake._models.view import MAIN_ROLE


class TokenizerFindings(NamedTuple):
    problems: list[str]
    warnings: list[str]


def check_tokenizer(
    bases: Mapping[str, OpenedModel], bound: Bound, results: Mapping[str, OpenedModel]
) -> TokenizerFindings:
    """A missing token is a problem where the tables have grown for it, and otherwise a warning."""
    found = TokenizerFindings([], [])
    if MAIN_ROLE not in bases:
        return found
    merged, (before, after) = results[MAIN_ROLE], vocabulary_sizes(bases[MAIN_ROLE].view, bound)
    if before != after and (stated := _stated_size(merged)) not in (None, after):
        found.problems.append(f"The merged model gives its vocabulary as {stated:,} tokens, and needs {after:,}.")
    for opened in (one.opened for one in bound.adapters if one.request.strength > 0 and one.opened.folder):
        try:
            tokens = {index: token.text for index, token in SavedTokenizer(opened.path).added.items() if index < after}
            lacking = _lacking(merged, tokens) if tokens else {}
        except LorabakeError as error:
            found.warnings.append(f"The tokenizers could not be compared: {error}")
            continue
        if lacking:
            finding = f"The merged model's tokenizer lacks {opened.name}'s token {first_of(lacking.values())}."
            (found.problems if max(lacking) >= before else found.warnings).append(finding)
    return found


def _stated_size(model: OpenedModel) -> int | None:
    if model.view.format == "gguf":
        return len(GgufTokenizer(model).texts) or None
    return size if isinstance(size := model.view.for_core().text_config().get("vocab_size"), int) else None


def _lacking(model: OpenedModel, tokens: Mapping[int, str]) -> dict[int, str]:
    """Those of `tokens` that the model has not at their ids. None of them, if it has no tokenizer to tell by."""
    if model.view.format == "gguf":
        stored = GgufTokenizer(model)
        return {index: text for index, text in tokens.items() if stored.can_change and not stored.has(index, text)}
    added = SavedTokenizer(model.path).added if model.view.is_folder else {}
    return {
        index: text for index, text in tokens.items() if added and (index not in added or added[index].text != text)
    }
