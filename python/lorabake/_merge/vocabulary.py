"""Fits the tensors that have a row for each token to the adapters' vocabulary, before the adapters are bound.

The core grows a target that is marked so. It never shrinks one, so a table is cut here, as a shorter view of its bytes.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from lorabake import _core
from lorabake._base.errors import LorabakeError
from lorabake._base.names import GGUF_EMBEDDING
from lorabake._core import Layout, OpenedAdapter, Target
from lorabake._models.files import OpenedModel
from lorabake._models.gguf_tokenizer import GgufTokenizer
from lorabake._models.tokenizer import SavedTokenizer
from lorabake._models.view import ModelView

_GGUF_VOCABULARY_SIZED = re.compile(r"^(per_layer_)?token_embd\.|^output\.|\.(embed_tokens|shared_head_head)\.|tid2eid")
_TOKEN_ROWS = ("token_rows", "trainable_tokens_delta")


def is_vocabulary_sized(view: ModelView, name: str) -> bool:
    """Whether a tensor of this name has a row for each token."""
    return bool(_GGUF_VOCABULARY_SIZED.search(name)) if view.kind == "llama.cpp" else _core.is_vocabulary_sized(name)


def fit_vocabulary(
    model: OpenedModel,
    views: Sequence[ModelView],
    layout: Layout,
    adapters: Sequence[OpenedAdapter],
    shapes: Iterable[tuple[str, tuple[int, ...]]],
    build_layout: Callable[[Sequence[ModelView]], Layout],
) -> tuple[Sequence[ModelView], Layout]:
    """The views and the layout to bind with. They are the same objects unless an adapter holds rows of a table."""
    keys = [(_core.split_key(key), shape) for key, shape in shapes if len(shape) == 2]
    saved = [(module, shape) for (module, suffix), shape in keys if suffix in ("weight", "set_weight")]
    if not saved and not any(suffix in _TOKEN_ROWS for (_, suffix), _ in keys):
        return views, layout
    tables = _tables(model, layout)
    targets = _core.ModelTargets(layout)
    sizes = [
        (shape[0], target.shape[0])
        for module, shape in saved
        if (target := targets.weight(module)) and _table_of(target) in tables and shape[1:] == tuple(target.shape[1:])
    ]
    if sizes and all(0 < theirs < ours for theirs, ours in sizes):
        rows, stored = min(sizes)[0], model.view.tensors[tables[0]].shape[0]
        if rows < stored and _is_padding(model, range(rows, stored)):
            views = [_cut(view, rows, stored) if view is model.view else view for view in views]
            layout = build_layout(views)
    if tables and model.view.format == "gguf":
        view = next(view for view in views if view.role == model.view.role)
        rows = view.tensors[GGUF_EMBEDDING].shape[0]
        # The converter has cut the padding, of which new tokens may have taken rows.
        layout = layout.with_growing_tables(view.role, tables, rows, bool(sizes) and _has_tokens_from(rows, adapters))
    return views, layout


def _tables(model: OpenedModel, layout: Layout) -> list[str]:
    """The tensors that may be resized, a stored one first, with the head of a tie."""
    view = model.view
    if view.format != "gguf":
        targets = (target for part in layout.components if part.role == view.role for target in part.targets)
        names = {name for target in targets if target.grows_rows and (name := _table_of(target))}
        return sorted(names, key=lambda name: (name not in view.tensors, name))
    if view.kind != "llama.cpp" or GGUF_EMBEDDING not in view.tensors or not GgufTokenizer(model).can_change:
        return []
    rows = view.tensors[GGUF_EMBEDDING].shape[:1]
    stored = [name for name, one in view.tensors.items() if one.shape[:1] == rows and is_vocabulary_sized(view, name)]
    return [*stored, *(tie.head for tie in layout.ties if tie.role == view.role)]


def _table_of(target: Target) -> str | None:
    return target.tensors[0] if len(target.tensors) == 1 else None


def _is_padding(model: OpenedModel, rows: range) -> bool:
    """Whether the model's tokenizer shows that no token has these rows. Otherwise the adapter is another model's."""
    if model.view.format == "gguf":
        return all(map(GgufTokenizer(model).is_padding, rows))
    tokenizer = SavedTokenizer(model.path)
    try:
        tokenizer.check_files()
        return tokenizer.size is not None and tokenizer.size <= rows.start
    except LorabakeError:
        return False


def _cut(view: ModelView, rows: int, stored: int) -> ModelView:
    shorter = {
        name: _core.Tensor(name, tensor.type, (rows, *tensor.shape[1:]), tensor.source, tensor.offset)
        for name, tensor in view.tensors.items()
        if tensor.shape[:1] == (stored,) and is_vocabulary_sized(view, name)
    }
    return replace(view, tensors={**view.tensors, **shorter})


def _has_tokens_from(first: int, adapters: Sequence[OpenedAdapter]) -> bool:
    tokenizers = (SavedTokenizer(adapter.folder) for adapter in adapters if adapter.folder)
    return any(index >= first for tokenizer in tokenizers for index in tokenizer.text_tokens)
