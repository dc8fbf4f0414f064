"""An adapter as its files give it, and the same adapter resolved for one model. Both are immutable."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from lorabake._adapters.files import WeightsFile
from lorabake._adapters.neighbours import Stray, check_strays
from lorabake._adapters.targets import ModelTargets
from lorabake._adapters.trainers import Trainer
from lorabake._base.errors import LorabakeError
from lorabake._base.remedies import Message
from lorabake._core import AdapterData, Tensor
from lorabake._families.layout import Layout
from lorabake._models.view import ModelView


@dataclass(frozen=True)
class ResolvedAdapter:
    """What an adapter means for one model."""

    data: AdapterData  # named tensors and explicit scales, for the core
    warnings: tuple[Message, ...] = ()
    # One delta serves both sides of a tied embedding, and `data` has only the embedding's keys.
    keeps_tied: bool = False
    # Whole modules that the base lacks, such as a new head, under the names to store them by. They are not in `data`.
    new_tensors: tuple[Tensor, ...] = ()


@dataclass(frozen=True, eq=False)
class OpenedAdapter(ABC):
    """An adapter whose headers and config have been read. Each convention (PEFT, MLX, VoxCPM, ...) is a subclass."""

    convention: ClassVar[str] = ""
    scale_name: ClassVar[str] = "alpha"  # what its config calls the number that sets the scale
    takes_side_files: ClassVar[bool] = False

    name: str  # for people and for naming outputs: the folder's name, or the file's without its extension
    path: Path  # the folder if a config lies beside the weights, otherwise the file
    # The weights, the config, then any side files: all that the result depends on. Empty for a dict of tensors.
    files: tuple[Path, ...]
    weights: WeightsFile
    config: Mapping[str, Any]
    declared_base: str | None
    trainers: tuple[Trainer, ...] = ()  # the rows of the table that fit it
    side_files: tuple[WeightsFile, ...] = ()  # whole weights that were trained with it
    strays: tuple[Stray, ...] = ()
    refusal: str | None = None  # why a trainer's row forbids any merge
    lacks_header: bool = False  # a dict of tensors that came without its file's metadata

    @property
    def folder(self) -> Path | None:
        """The folder that is its own, where a trainer saves the tokenizer too."""
        return self.path if self.files and self.path.is_dir() else None

    @property
    def config_path(self) -> Path:
        """Only of an adapter that has a config."""
        return self.files[1]

    @property
    def trainer(self) -> str | None:
        """The name of the program that wrote it, where that can be told."""
        return self.trainers[0].name if self.trainers else None

    @property
    def format(self) -> str:
        """The format's name for people: "safetensors", "PEFT (PyTorch)", "llama.cpp (GGUF)"."""
        return f"{self.convention} ({self.weights.container})" if self.convention else self.weights.container

    @property
    def tensors(self) -> Sequence[Tensor]:
        """The tensors under the file's own names."""
        return self.weights.tensors

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.weights.metadata

    @cached_property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Each tensor's shape, by a key that the core can parse: what `build_layout` takes as `adapter_shapes`."""
        return {tensor.name: tensor.shape for tensor in self._parsable_tensors()}

    def resolve(self, layout: Layout | None = None, views: Sequence[ModelView] = ()) -> ResolvedAdapter:
        """Resolves the adapter for this model, or refuses it. Without a model, it resolves what needs none."""
        if self.refusal:
            raise LorabakeError("unsupported", f"{self.path} cannot be merged: {self.refusal}")
        model = ModelTargets(layout, views)
        resolved = self._resolve(model)
        of_files = [warning for file in (self.weights, *self.side_files) for warning in file.warnings]
        of_strays = check_strays(self.strays, model, takes_side_file=self.takes_side_files and not self.side_files)
        return replace(resolved, warnings=(*of_files, *resolved.warnings, *of_strays, *self._zero_warnings(resolved)))

    def _zero_warnings(self, resolved: ResolvedAdapter) -> list[str]:
        scales = resolved.data.scales
        if not scales or any(scales.values()):
            return []
        return [f"{self.path}: the {self.scale_name} in {resolved.data.scale_source} is 0, so its factors add nothing."]

    def why_needs_model(self, resolved: ResolvedAdapter) -> str | None:
        """Why `resolved`, which was resolved without a model, may be wrong for some model. None if it suits all."""
        return None

    def _parsable_tensors(self) -> Sequence[Tensor]:
        return self.tensors

    @abstractmethod
    def _resolve(self, model: ModelTargets) -> ResolvedAdapter: ...
