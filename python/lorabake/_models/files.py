"""Opening a model, whether it is one file, numbered shards or a folder."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

from lorabake import _core
from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike, allow_open_files, check_inside, real_path
from lorabake._base.open_inputs import input_group, open_input
from lorabake._models import folder
from lorabake._models.hub import locate
from lorabake._models.hub.models import model_files
from lorabake._models.ollama import OLLAMA_PREFIX, StoredModel, ollama_name, read_stored
from lorabake._models.pipeline import pipeline_folders
from lorabake._models.view import MAIN_ROLE, MMPROJ_ROLE, ROLES, ModelView

Models: TypeAlias = PathLike | Mapping[str, PathLike]


class Shard(NamedTuple):
    """One file of weights."""

    path: Path
    source: _core.Source
    header: _core.Header


@dataclass(frozen=True)
class OpenedModel:
    path: Path  # the folder, or the first file; links are not resolved
    view: ModelView
    shards: Sequence[Shard]
    index: _core.ShardIndex | None = None
    pipeline: Path | None = None  # the diffusers pipeline folder that this model was found in
    folder: Path | None = None  # the folder that it was given by, or that its index lies in
    ollama: StoredModel | None = None  # the model in Ollama's store whose file this is

    @property
    def name(self) -> str:
        """For naming outputs: without the extension and the part's number."""
        if self.ollama:
            name = self.ollama.name
            return name.model if name.tag == "latest" else f"{name.model}-{name.tag}"
        return _core.model_name(self.path)

    @property
    def whole_name(self) -> str:
        """That of its pipeline, if it was found in one."""
        return _core.model_name(self.pipeline) if self.pipeline else self.name

    @property
    def title(self) -> str:
        """For people: what the model calls itself."""
        titles = (self.view.metadata.get("general.name"), self.view.metadata.get("modelspec.title"))
        return next((title for title in titles if title and isinstance(title, str)), self.whole_name)

    @property
    def size(self) -> int:
        return sum(shard.source.size for shard in self.shards)

    def side_files(self) -> tuple[list[str], list[str]]:
        """What else in the model's folder belongs with it, and what would be a stale copy of its weights."""
        own = {shard.path for shard in self.shards} | ({self.index.path} if self.index else set())
        carried, left = folder.side_files(self.path, own, self._is_copy)
        # A folder of links to another folder of the model is as good as that one.
        homes = (self.path, self.pipeline or self.path, real_path(self.shards[0].path).parent)
        for name in carried:
            check_inside(self.path / name, *homes)
        return carried, left

    def _is_copy(self, path: Path) -> bool:
        if path.suffix.lower() in folder.OTHER_SUFFIXES:
            return self._has_its_name(path) or self._has_its_size(path)
        if path.suffix.lower() != ".safetensors":
            return False
        try:
            tensors = read_shard(path).header.tensors
        except LorabakeError:
            return True  # of no use to anyone
        own = self.view.tensors
        return 2 * sum(t.name in own and own[t.name].shape == t.shape for t in tensors) > len(tensors)

    def _has_its_name(self, path: Path) -> bool:
        """As `NAME.ckpt` and `NAME.fp16.bin` have beside `NAME.safetensors`."""
        first = self.shards[0].path
        return path.parent == first.parent and path.name.startswith(
            (f"{_core.model_name(first)}.", f"{_core.model_name(first)}-0")
        )

    def _has_its_size(self, path: Path) -> bool:
        """Whether it is as large as these weights in 16 or 32 bits, with a container around them."""
        size, weights = path.stat().st_size, sum(math.prod(tensor.shape) for tensor in self.view.tensors.values())
        return any(weights * width <= size <= weights * width * 1.02 for width in (2, 4))


def open_models(model: Models) -> dict[str, OpenedModel]:
    """Each model by its role. A diffusers pipeline's folder gives its denoiser and text encoders."""
    if not isinstance(model, Mapping):
        if ollama_name(model):
            return {MAIN_ROLE: open_model(model)}
        path = locate(model, "model", model_files)
        if folders := pipeline_folders(path):
            return {role: _open(folder, role, pipeline=path) for role, folder in folders.items()}
        return {MAIN_ROLE: _open(path, MAIN_ROLE)}
    unknown = [role for role in model if role not in ROLES]
    if unknown or not model:
        problem = f"{unknown[0]!r} is not the role of a model" if unknown else "No model was given"
        raise LorabakeError("invalid_argument", f"{problem}. The roles are {', '.join(ROLES)}.")
    if set(model) == {MAIN_ROLE}:
        return open_models(model[MAIN_ROLE])
    return {role: open_model(model[role], role) for role in ROLES if role in model}


def open_model(source: PathLike, role: str = MAIN_ROLE) -> OpenedModel:
    is_projector = role == MMPROJ_ROLE
    if name := ollama_name(source):
        stored = read_stored(name)
        opened = _open(stored.gguf(is_projector), role)
        return replace(opened, view=replace(opened.view, label=f"{OLLAMA_PREFIX}{name}"), ollama=stored)
    choose = partial(model_files, is_projector=is_projector)
    return _open(locate(source, "model", choose, is_projector=is_projector), role)


def read_shard(path: Path) -> Shard:
    _core.check_download_finished(path)
    source = open_input(path)
    return Shard(path, source, _core.read_header(source))


def _open(path: Path, role: str, pipeline: Path | None = None) -> OpenedModel:
    files = _core.open_model(path, input_group(), allow_open_files)
    shards = [Shard(header.source.path, header.source, header) for header in files.shards]
    tensors = {tensor.name: tensor for shard in shards for tensor in shard.header.tensors}
    first, config = shards[0].header, json.loads(files.config_text or "{}")
    view = ModelView(role, str(files.path), first.format, tensors, first.metadata, config, files.is_folder)
    return OpenedModel(files.path, view, shards, files.index, pipeline, files.folder)
