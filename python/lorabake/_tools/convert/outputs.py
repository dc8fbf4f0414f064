"""Naming and writing the one file that a conversion makes."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from lorabake import _core
from lorabake._base.files import user_path
from lorabake._merge.layouts import NameMap
from lorabake._models.files import OpenedModel
from lorabake._output.headers import OutputHeader


def output_path(output: str | None, default_name: str) -> Path:
    """The default name goes into the current folder, or into the folder that is given."""
    path = user_path(output or ".")
    return path / default_name if path.is_dir() or (output or "").endswith(("/", os.sep)) else path


def input_files(models: Iterable[OpenedModel], name_map: NameMap) -> list[Path]:
    """What an output must never replace."""
    paths = [Path(name_map)] if isinstance(name_map, str | os.PathLike) else []
    for model in models:
        paths += [shard.path for shard in model.shards]
        paths += [model.path / "config.json", *([model.index.path] if model.index else [])]
    return paths


def write_tensors(file: BinaryIO, header: OutputHeader, tensors: Sequence[_core.Tensor]) -> None:
    file.write(header.content)
    for tensor in sorted(tensors, key=lambda tensor: header.offsets[tensor.name]):
        file.seek(header.offsets[tensor.name])
        file.write(tensor.read())
    file.write(bytes(header.size - file.seek(0, os.SEEK_END)))
