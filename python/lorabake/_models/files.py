"""Opening a model, whether it is one file, numbered shards or a folder."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from lorabake import _core
from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike, allow_open_files, check_inside, real_path
from lorabake._base.json_files import read_json
from lorabake._base.open_inputs import open_input
from lorabake._models import folder
from lorabake._models.hub import cached_name, locate
from lorabake._models.hub.models import model_files
from lorabake._models.ollama import OLLAMA_PREFIX, StoredModel, ollama_name, read_stored
from lorabake._models.pipeline import pipeline_folders
from lorabake._models.shards import MODEL_SUFFIXES, ShardNames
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
    index: folder.Index | None = None
    pipeline: Path | None = None  # the diffusers pipeline folder that this model was found in
    folder: Path | None = None  # the folder that it was given by, or that its index lies in
    ollama: StoredModel | None = None  # the model in Ollama's store whose file this is

    @property
    def name(self) -> str:
        """For naming outputs: without the extension and the part's number."""
        if self.ollama:
            name = self.ollama.name
            return name.model if name.tag == "latest" else f"{name.model}-{name.tag}"
        return name_of(self.path)

    @property
    def whole_name(self) -> str:
        """That of its pipeline, if it was found in one."""
        return name_of(self.pipeline) if self.pipeline else self.name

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
        return path.parent == first.parent and path.name.startswith((f"{name_of(first)}.", f"{name_of(first)}-0"))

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


def name_of(path: Path) -> str:
    path = Path(os.path.abspath(path))  # noqa: PTH100 (names "." and "..", and follows no link)
    if names := ShardNames.parse(path.name):
        return names.prefix
    return cached_name(path) or (path.stem if path.suffix.lower() in MODEL_SUFFIXES else path.name)


def _open(path: Path, role: str, pipeline: Path | None = None) -> OpenedModel:
    weights = folder.find_weights(path) if path.is_dir() else _index_of_shard(path) or path
    index = folder.read_index(weights) if weights.name.lower().endswith(".json") else None
    shards, tensors = _gathered(_indexed_shards(index) if index else _numbered_shards(read_shard(weights)))
    header = shards[0].header
    is_folder = header.format == "safetensors" and (path.is_dir() or index is not None)
    home = weights.parent if is_folder or path.is_dir() else None
    path = weights.parent if is_folder else shards[0].path
    config_path = weights.parent / "config.json"
    # A config that merely lies beside a file of another name may be another model's.
    is_shard = header.format == "safetensors" and ShardNames.parse(weights.name) is not None
    has_config = (is_folder or is_shard or weights.name.lower() in folder.STANDARD_WEIGHTS) and config_path.is_file()
    config: dict[str, Any] = read_json(config_path) if has_config else {}
    view = ModelView(role, str(path), header.format, tensors, header.metadata, config, is_folder)
    return OpenedModel(path, view, shards, index, pipeline, home)


def _index_of_shard(path: Path) -> Path | None:
    names = ShardNames.parse(path.name)
    index = path.with_name(names.prefix + folder.INDEX_SUFFIX) if names else None
    return index if index and path.suffix.lower() == ".safetensors" and index.is_file() else None


def _indexed_shards(index: folder.Index) -> Iterator[Shard]:
    promised: dict[str, list[str]] = {}
    for tensor, name in index.weight_map.items():
        promised.setdefault(name, []).append(tensor)
    allow_open_files(len(promised))
    for name in sorted(promised):
        shard = _read_member(index.path.parent / name, index.path)
        stored = {tensor.name for tensor in shard.header.tensors} if shard.header.format == "safetensors" else set()
        if lacking := [tensor for tensor in promised[name] if tensor not in stored]:
            message = f"{index.path} puts {lacking[0]} in {name}, which does not hold it. Download the model again."
            raise LorabakeError("invalid_file", message)
        yield shard


def _numbered_shards(given: Shard) -> list[Shard]:
    names = ShardNames.parse(given.path.name)
    count = given.header.metadata.get("split.count", 0)
    is_gguf = given.header.format == "gguf"
    if (is_gguf and count in (0, 1)) or (not is_gguf and not names):
        return [given]
    if not names or (is_gguf and names.length != count):
        remedy = f"Give the parts their names again, from NAME-00001-of-{count!s:0>5}.gguf on"
        raise LorabakeError("invalid_file", f"{given.path} is one of {count} parts of a split GGUF. {remedy}.")
    if names.length > folder.MAX_SHARDS:
        raise LorabakeError("invalid_file", f"{given.path} is over the limit of {folder.MAX_SHARDS:,} parts.")
    allow_open_files(names.length)
    shards = [_read_member(given.path.with_name(name), given.path) for name in names.names()]
    total = sum(len(shard.header.tensors) for shard in shards)
    for number, shard in enumerate(shards):
        expected = {"split.no": number, "split.count": count, "split.tensors.count": total} if is_gguf else {}
        found = {key: shard.header.metadata.get(key) for key in expected}
        if found != expected or shard.header.format != given.header.format:
            message = f"{shard.path} does not belong with the other parts: it says {found}, not {expected}."
            raise LorabakeError("invalid_file", f"{message} Download all parts from one source.")
    return shards


def _read_member(path: Path, named_by: Path) -> Shard:
    if not path.is_file():
        _core.check_no_partial_download(path)
        raise LorabakeError("not_found", f"{path} is missing, and {named_by.name} needs it. Download it too.")
    return read_shard(path)


def _gathered(found: Iterable[Shard]) -> tuple[list[Shard], dict[str, _core.Tensor]]:
    shards: list[Shard] = []
    tensors: dict[str, _core.Tensor] = {}
    for shard in found:
        shards.append(shard)
        for tensor in shard.header.tensors:
            if (earlier := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise LorabakeError(
                    "invalid_file", f"{tensor.name} is in both {earlier.source.label} and {shard.path}."
                )
    return shards, tensors
