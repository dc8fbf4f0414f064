"""Looking into a layout, for the few decisions that depend on the model."""

import re
from collections.abc import Sequence
from functools import cached_property

from lorabake._base.names import GGUF_HEAD
from lorabake._core import Tensor
from lorabake._families.layout import Layout, Target
from lorabake._models.view import ModelView

_WRAPPERS = re.compile(r"(?:(?:module|base_model|model|_orig_mod|pretrained_model)\.)*")


class ModelTargets:
    """A model's parameters by their dotted names. Without a layout there are none."""

    def __init__(self, layout: Layout | None, views: Sequence[ModelView]) -> None:
        self.layout = layout
        self.views = views
        self._components = layout.components if layout else ()

    @cached_property
    def _tables(self) -> list[dict[str, Target]]:
        return [{name: target for target in each.targets for name in target.names} for each in self._components]

    def parameter(self, key: str) -> Target | None:
        for component, table in zip(self._components, self._tables, strict=True):
            for prefix in component.prefixes:
                if key.startswith(prefix) and (target := table.get(key[len(prefix) :])):
                    return target
        return None

    def weight(self, module: str) -> Target | None:
        return self.parameter(f"{module}.weight") or self.parameter(module)

    def has_under_any_prefix(self, key: str) -> bool:
        """Whether the key names a parameter, once the levels that wrappers put before a path are dropped."""
        path = _WRAPPERS.sub("", key.replace(".base_layer.", "."), count=1)
        return any(self.parameter(prefix + path) for prefix in ("", "model.", "model.model."))

    @property
    def architecture(self) -> str | None:
        return self.layout.architecture if self.layout else None

    def names(self) -> set[str]:
        return {name for table in self._tables for name in table}

    def stored(self, target: Target) -> list[Tensor]:
        """The stored tensors that hold a target."""
        names = [placement.tensor for placement in target.placements]
        return [view.tensors[name] for view in self.views for name in names if name in view.tensors]

    def stored_in(self, tensor: str) -> list[Target]:
        return [target for each in self._components for target in each.targets if lies_in(target, tensor)]

    @property
    def has_own_gguf_head(self) -> bool:
        """Whether a GGUF stores an output head. Some GGUFs of tied models do, and nothing in them shows the tie."""
        return any(view.format == "gguf" and GGUF_HEAD in view.tensors for view in self.views)


def lies_in(target: Target | None, tensor: str) -> bool:
    return target is not None and any(placement.tensor == tensor for placement in target.placements)
