"""Where each model of a merge goes, and in which format."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from lorabake._base.adapter import Tensors
from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike, is_path, real_path, user_path
from lorabake._core import is_displaced, would_open_otherwise
from lorabake._models.files import Models, OpenedModel, open_model
from lorabake._models.hub import Choice, Listing, locate
from lorabake._models.hub.models import model_files
from lorabake._models.ollama import ollama_name
from lorabake._models.pipeline import lies_in_component
from lorabake._models.shards import MODEL_SUFFIXES, ShardNames

Format: TypeAlias = Literal["gguf", "safetensors"]

_FORMATS: dict[str, Format] = {".gguf": "gguf", ".safetensors": "safetensors", ".sft": "safetensors"}
_LONGEST_DEFAULT_NAME = 200  # in bytes, under every file system's 255


class Place(NamedTuple):
    """One model's output. Names are relative to the destination's root."""

    format: Format
    weights: list[str]  # a file for each part of the model, or one for them all
    folder: str | None = None  # where its config and side files go, as a prefix, if it stays a folder


@dataclass(frozen=True)
class Destination:
    path: Path  # the folder, or the (first) file
    is_folder: bool
    places: Mapping[str, Place]  # by role

    @property
    def root(self) -> Path:
        return self.path if self.is_folder else self.path.parent


def choose_destination(
    models: Mapping[str, OpenedModel], output: PathLike | None, label: str, *, needs_gguf: bool, by_role: bool
) -> Destination:
    """`label` goes into a default name. `needs_gguf`: a type was asked for that safetensors cannot hold."""
    role, model = next(iter(models.items()))
    stem = f"{model.whole_name}-{label}".encode(errors="replace")
    default = stem[:_LONGEST_DEFAULT_NAME].decode(errors="ignore")
    if output is None:
        if len(models) == 1 and not model.pipeline:
            return _alone(Path(), role, _natural_place(model, default, needs_gguf))
        output = default
    if not is_path(output):
        raise LorabakeError("invalid_argument", f"The output must be a path, not {output!r:.60}.")
    path = user_path(output)
    named_format = _FORMATS.get(path.suffix.lower())
    if len(models) > 1 or model.pipeline or (by_role and not named_format):
        if named_format:
            remedy = "Name a folder, or give one model alone"
            raise LorabakeError("invalid_argument", f"{path} is a file's name, but these are several models. {remedy}.")
        return Destination(path, True, _places_in_folder(models, needs_gguf))
    if not named_format and model.view.is_folder and not needs_gguf:
        return Destination(path, True, {role: _folder_place(model, "")})
    if not named_format and (path.is_dir() or os.fspath(output).endswith(("/", os.sep))):
        return _alone(path, role, _natural_place(model, default, needs_gguf))
    return _alone(path.parent, role, _file_place(model, path.name, named_format or _format(model, needs_gguf)))


def check_inputs_open_alike(
    destination: Destination,
    names: Collection[str],
    models: Iterable[OpenedModel],
    adapters: Mapping[tuple[Path, ...], PathLike | Tensors],
) -> None:
    """Refuses an output, of the files `names`, beside which an input's folder would open as something else.

    `adapters` gives each adapter's files, weights first, with the path that it was given by.
    """
    root = real_path(destination.root)

    def is_here(folder: Path | None) -> bool:
        return folder is not None and not destination.is_folder and root.is_dir() and root.samefile(folder)

    changed = [
        model.pipeline or model.folder
        for model in models
        if (is_here(model.folder) and would_open_otherwise(root, names))
        or (model.pipeline and lies_in_component(model.pipeline, root))
    ]
    for files, source in adapters.items():
        if isinstance(source, Mapping):
            continue
        weights, *config = files
        is_by_folder = user_path(source) != weights
        if is_here(weights.parent) and (is_by_folder or config) and is_displaced(weights, names, is_by_folder):
            changed.append(weights.parent)
    if changed:
        problem = f"With {destination.path} in it, the input {changed[0]} would no longer open as what it is now"
        raise LorabakeError("output_exists", f"{problem}. Choose an output in another folder.")


def open_counterparts(models: Mapping[str, OpenedModel], merged: Models) -> dict[str, OpenedModel]:
    """What a merge of `models` wrote, by role: given so, or found in its output folder."""
    if isinstance(merged, Mapping):
        if set(merged) != set(models):
            raise LorabakeError("invalid_argument", f"The merged models need the base's roles: {', '.join(models)}.")
        return {role: open_model(merged[role], role) for role in models}
    if ollama_name(merged):
        return {role: open_model(merged, role) for role in models}
    layouts = [_places_in_folder(models, needs_gguf) for needs_gguf in (False, True)]
    path = locate(merged, "merged model", partial(_files_of_places, [one for each in layouts for one in each.values()]))
    found = {}
    for role in models:
        candidates = [path / (places[role].folder or places[role].weights[0]) for places in layouts]
        found[role] = open_model(
            next(filter(Path.exists, candidates), candidates[0] if len(models) > 1 else path), role
        )
    return found


def _files_of_places(places: Sequence[Place], folder: Listing, name: str | None) -> Choice:
    """Of a hub repository that holds a merge's output: the models in their places, or else its one model."""
    names: list[str] = []
    for place in () if name else places:
        if place.folder and (inner := folder.subfolder(place.folder.rstrip("/"))).sizes:
            names += [place.folder + own for own in model_files(inner, None).names]
        elif not place.folder:
            names += folder.sizes.keys() & place.weights
    return Choice(names) if names else model_files(folder, name)


def _alone(parent: Path, role: str, place: Place) -> Destination:
    if not place.folder:
        return Destination(parent / place.weights[0], False, {role: place})
    inner = [name.removeprefix(place.folder) for name in place.weights]
    return Destination(parent / place.folder, True, {role: Place(place.format, inner, "")})


def _places_in_folder(models: Mapping[str, OpenedModel], needs_gguf: bool) -> dict[str, Place]:
    """Each model keeps its name; if two have the same, both get their role in front."""
    counts = Counter(model.name.casefold() for model in models.values())
    stems = {role: m.name if counts[m.name.casefold()] == 1 else f"{role}-{m.name}" for role, m in models.items()}
    return {role: _natural_place(model, stems[role], needs_gguf) for role, model in models.items()}


def _natural_place(model: OpenedModel, stem: str, needs_gguf: bool) -> Place:
    chosen = _format(model, needs_gguf)
    if chosen != model.view.format:
        return Place(chosen, [f"{stem}.{chosen}"])
    if model.view.is_folder:
        return _folder_place(model, f"{stem}/")
    suffix = model.path.suffix if model.path.suffix.lower() in MODEL_SUFFIXES else f".{chosen}"
    return Place(chosen, ShardNames(stem, len(model.shards), suffix).names() if model.shards[1:] else [stem + suffix])


def _folder_place(model: OpenedModel, prefix: str) -> Place:
    return Place(
        "safetensors", [prefix + part.path.relative_to(model.path).as_posix() for part in model.shards], prefix
    )


def _file_place(model: OpenedModel, name: str, chosen: Format) -> Place:
    """A numbered name keeps the model's parts apart; any other joins them."""
    series = ShardNames.parse(name)
    if not series:
        return Place(chosen, [name])
    if series.length != len(model.shards) or chosen != model.view.format:
        message = f"{name} is the name of one of {series.length} parts, and the model has {len(model.shards)}"
        raise LorabakeError("invalid_argument", f"{message} in {model.view.format}. Leave the numbers out.")
    return Place(chosen, series.names())


def _format(model: OpenedModel, needs_gguf: bool) -> Format:
    return "gguf" if needs_gguf or model.view.format == "gguf" else "safetensors"
