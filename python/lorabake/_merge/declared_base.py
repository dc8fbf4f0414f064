"""Warns where an adapter names another language model than the one that it is merged into.

Names are compared as sets of words, without those that only say how a model is stored or who mirrors it. A file or
folder can be called anything, so its name counts against the adapter only if it shows a size and the same family.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lorabake._adapters import OpenedAdapter
from lorabake._families.layout import Layout
from lorabake._models.view import MAIN_ROLE, ModelView

_LONGEST_NAME = 400
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CACHED = re.compile(r"models--[^/]+?--([^/]+)")
_STORAGE = re.compile(
    r"(?<![a-z0-9])(\d+-of-\d+|[it]?q\d(_[a-z0-9]{1,3}){0,2}|(b|nv|mx)?(fp?|float|int|nf)\d+|\d+-?(bits?|bpw)|w\d+a\d+|g\d+"
    r"|gguf|safetensors|hf|bnb|awq|gptq|exl\d|mlx|dwq|ud|i1|imat(rix)?|dynamic|quantized|sharded|merged|unsloth"
    r"|meta|google|microsoft|mistralai|nvidia|openai|huggingfacetb|ibm|ai)(?![a-z0-9])"
)
_WORD = re.compile(r"\d+(?:\.\d+)*(?:[bm](?![a-z]))?|[a-z]+")
_SIZE = re.compile(r"[\d.]+[bm]")
_SYNONYMS = {"it": "instruct"}
_VARIANTS = {"instruct", "chat", "base", "model"}


class _Name(NamedTuple):
    text: str
    words: frozenset[str]
    is_published: bool  # as opposed to a path that its user chose

    @property
    def has_size(self) -> bool:
        return any(map(_SIZE.fullmatch, self.words))


def other_base_warnings(adapter: OpenedAdapter, layout: Layout, views: Sequence[ModelView]) -> list[str]:
    """None for an image model, whose adapters are meant for any of its fine-tunes."""
    view = next((view for view in views if view.role == MAIN_ROLE), None)
    if not adapter.declared_base or view is None or layout.has_denoiser:
        return []
    declared, given = _name(adapter.declared_base), _names_of(view)
    if any(name.words == declared.words for name in given):
        return []
    other = next((name for name in given if _contradict(name, declared)), None)
    if other is None:
        return []
    return [
        f"{adapter.name} was made for {declared.text}, but the model is {other.text}. Unless these are one model under "
        "two names, the result is not the model that was trained."
    ]


def _names_of(view: ModelView) -> list[_Name]:
    recorded = (view.metadata.get("general.name"), view.config.get("_name_or_path"))
    names = [_name(text) for text in recorded if isinstance(text, str)]
    if view.format != "memory":
        path = Path(view.label).absolute()
        own, folder = (_name(place.as_posix()) for place in (path, path.parent))
        names.append(folder if folder.has_size and not (own.has_size or view.is_folder) else own)
    return names


def _name(text: str) -> _Name:
    text = text[-_LONGEST_NAME:]
    path = text.replace("\\", "/").rstrip("/")
    cached = _CACHED.search(path)
    last = cached[1] if cached else path.rpartition("/")[2]
    words = _WORD.findall(_STORAGE.sub(" ", last.lower()))
    is_published = bool(cached or _HUB_ID.fullmatch(path) or "/" not in path)
    return _Name(text, frozenset(_SYNONYMS.get(word, word) for word in words), is_published)


def _contradict(first: _Name, second: _Name) -> bool:
    share_family = any(word.isalpha() and len(word) > 2 for word in (first.words & second.words) - _VARIANTS)
    have_sizes = first.has_size and second.has_size
    if not (first.is_published and second.is_published):
        return share_family and have_sizes
    are_whole = first.has_size == second.has_size and min(len(first.words), len(second.words)) > 2  # not "LLaMA"
    return have_sizes or (share_family and are_whole)
