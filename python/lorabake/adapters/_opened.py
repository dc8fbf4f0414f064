"""An adapter whose files have been found and read, and which has not met a model yet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorabake._core import AdapterData, Tensor
from lorabake._layout import Layout
from lorabake._model import ModelView


@dataclass
class OpenedAdapter:
    """Each convention for what surrounds the tensors (PEFT, MLX, VoxCPM, ...) is a subclass with its own `resolve`."""

    name: str  # for people and for naming outputs: the folder's name, or the file's without its extension
    path: Path  # the folder if a config lies beside the weights, otherwise the file
    files: Sequence[Path]  # the weights, then the config: all that the result depends on
    format: str  # for people: "safetensors", "PEFT (PyTorch)", "llama.cpp GGUF"
    tensors: Sequence[Tensor]  # under the file's own names
    metadata: Mapping[str, Any] = field(default_factory=dict)  # of the weights file
    config: Mapping[str, Any] = field(default_factory=dict)
    declared_base: str | None = None

    # `resolve` sets these anew each time, so read them after it.
    warnings: list[str] = field(default_factory=list)
    # One delta serves both sides of a tied embedding, and only the embedding's keys are passed on.
    keeps_tied: bool = False
    # Whole modules, such as a new head, that have no counterpart in the base, under the names to store them by.
    # They are not in the `AdapterData`.
    new_tensors: list[Tensor] = field(default_factory=list)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """What `families.build_layout` takes as `adapter_shapes`: keys that the core can parse, and their shapes."""
        return {tensor.name: tensor.shape for tensor in self.tensors}

    def resolve(self, layout: Layout | None = None, views: Sequence[ModelView] = ()) -> AdapterData:
        """Named tensors and explicit scales for this model, or a refusal. Without a model, what can be said alone."""
        return AdapterData(self.name, self.tensors)
