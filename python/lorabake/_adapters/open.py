"""Opens an adapter, wherever it comes from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lorabake._adapters.hub import adapter_files
from lorabake._adapters.in_memory import copied_adapter
from lorabake._base.adapter import Tensors
from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike, os_errors
from lorabake._base.open_inputs import input_group, open_input
from lorabake._core import OpenedAdapter, Source, Tensor
from lorabake._models.hub import locate

_ZIP_SIGNATURE = b"PK\3\4"


def open_adapter(source: PathLike | Tensors, metadata: Mapping[str, Any] | None = None) -> OpenedAdapter:
    """Reads the headers and the config of the adapter that a file, a folder or a hub id names, or takes its tensors."""
    if isinstance(source, Mapping):
        return copied_adapter(source, metadata)
    path = locate(source, "adapter", adapter_files)
    with os_errors(f"read {path}"):
        return OpenedAdapter.file(path, input_group(), _read_torch_zip)


def pytorch_keys(path: Path) -> list[str]:
    """The names of a PyTorch file's tensors. Empty for any other file, or one that cannot be read."""
    try:
        source = open_input(path)
        is_zip = source.read(0, len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
        return [tensor.name for tensor in _read_torch_zip(path, source)[0]] if is_zip else []
    except LorabakeError:
        return []


def _read_torch_zip(path: Path, source: Source, *, may_be_empty: bool = False) -> tuple[list[Tensor], list[str]]:
    from lorabake._adapters.torch_file import read_torch_zip

    return read_torch_zip(path, source, may_be_empty=may_be_empty)
