"""Opening the models of a merge, and refusing what cannot be a base."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorabake import _core
from lorabake._adapters import pytorch_keys
from lorabake._base.errors import LorabakeError
from lorabake._base.files import os_errors, user_path
from lorabake._base.names import ARCHITECTURE_KEY
from lorabake._models.files import Models, OpenedModel, open_models
from lorabake._models.resident import Resident, Weights, open_resident
from lorabake._models.view import ModelView


def open_bases(model: Models) -> dict[str, OpenedModel]:
    """Files as bases, by role."""
    sources = model.values() if isinstance(model, Mapping) else [model]
    paths = [user_path(source) for source in sources if isinstance(source, str | os.PathLike)]
    with os_errors("read the model"):
        for path in paths:
            _core.check_is_no_adapter_folder(path)
        try:
            models = open_models(model)
        except LorabakeError:
            if file := next(filter(_is_pytorch_adapter, paths), None):
                _core.refuse_adapter_as_model(str(file))
            raise
    for opened in models.values():
        check_base(opened.view)
    return models


def open_arrays(weights: Weights, metadata: Any, config: Any, stored: Mapping[str, OpenedModel]) -> Resident:
    """Arrays as bases. The files that they were loaded from, if `stored`, supply the metadata and the config."""
    resident = open_resident(weights, metadata, config, stored)
    resident.views = [_with_ties(_completed(view), resident) for view in resident.views]
    for view in resident.views:
        check_base(view)
    return resident


def _completed(view: ModelView) -> ModelView:
    """With the format "gguf" if the arrays come with an architecture, or their config implies one."""
    metadata = {**view.for_core().implied_metadata(), **view.metadata}
    return replace(view, format="gguf", metadata=metadata) if ARCHITECTURE_KEY in metadata else view


def _with_ties(view: ModelView, resident: Resident) -> ModelView:
    """If some arrays have several names, the config lets the layout look whether the head is one of them."""
    has_aliases = any(len(resident.overlaps.aliases((view.role, name))) > 1 for name in view.tensors)
    return replace(view, config={"tie_word_embeddings": True, **view.config}) if has_aliases else view


def check_base(view: ModelView) -> None:
    """Refuses an adapter that was given as the model, and weights that are rotated or packed."""
    _core.check_base(model_info(view), list(view.tensors.values()))


def model_info(view: ModelView) -> _core.ModelInfo:
    """The model as the core's checks see it."""
    return _core.ModelInfo(view.label, view.format == "gguf", view.metadata, view.config)


def _is_pytorch_adapter(path: Path) -> bool:
    return os.path.isfile(path) and _core.are_adapter_keys(pytorch_keys(path))  # noqa: PTH113 (never raises)
