"""An adapter whose files have been found and read, and which has not met a model yet."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from lorabake._adapters.targets import ModelTargets
from lorabake._adapters.weights import Weights
from lorabake._core import AdapterData, Tensor
from lorabake._families.layout import Layout
from lorabake._models.view import ModelView


@dataclass
class OpenedAdapter(ABC):
    """Each convention for what surrounds the tensors (PEFT, MLX, VoxCPM, ...) is a subclass."""

    convention: ClassVar[str] = ""

    name: str  # for people and for naming outputs: the folder's name, or the file's without its extension
    path: Path  # the folder if a config lies beside the weights, otherwise the file
    files: Sequence[Path]  # the weights, then the config: all that the result depends on
    weights: Weights
    config: Mapping[str, Any]
    declared_base: str | None

    # `resolve` sets these anew each time, so read them after it.
    warnings: list[str] = field(default_factory=list)
    # One delta serves both sides of a tied embedding, and only the embedding's keys are passed on.
    keeps_tied: bool = False
    # Whole modules, such as a new head, that have no counterpart in the base, under the names to store them by.
    # They are not in the `AdapterData`.
    new_tensors: list[Tensor] = field(default_factory=list)

    @property
    def format(self) -> str:
        """For people: "safetensors", "PEFT (PyTorch)", "llama.cpp (GGUF)"."""
        return f"{self.convention} ({self.weights.container})" if self.convention else self.weights.container

    @property
    def tensors(self) -> Sequence[Tensor]:
        """Under the file's own names."""
        return self.weights.tensors

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.weights.metadata

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """What `families.build_layout` takes as `adapter_shapes`: keys that the core can parse, and their shapes."""
        return {tensor.name: tensor.shape for tensor in self._parsable_tensors()}

    def resolve(self, layout: Layout | None = None, views: Sequence[ModelView] = ()) -> AdapterData:
        """Named tensors and explicit scales for this model, or a refusal. Without a model, what can be said alone."""
        self.warnings, self.keeps_tied, self.new_tensors = list(self.weights.warnings), False, []
        return self._resolve(ModelTargets(layout, views))

    def _parsable_tensors(self) -> Sequence[Tensor]:
        return self.tensors

    @abstractmethod
    def _resolve(self, model: ModelTargets) -> AdapterData: ...
