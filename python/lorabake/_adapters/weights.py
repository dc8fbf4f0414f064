"""A file of tensors, in whichever container its first bytes show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorabake._base.errors import LorabakeError
from lorabake._core import Header, Source, Tensor, check_download_finished, read_header

_ZIP_SIGNATURE = b"PK\3\4"
# The number that PyTorch before 1.6 pickles first.
_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


@dataclass(frozen=True)
class Weights:
    path: Path
    container: str
    tensors: Sequence[Tensor]
    metadata: Mapping[str, Any] = field(default_factory=dict)
    gguf_header: Header | None = None
    warnings: Sequence[str] = ()


def pytorch_keys(path: Path) -> list[str]:
    """Empty unless the file is PyTorch's, and can be read."""
    try:
        is_zip = Source.file(str(path)).read(0, len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
        return [tensor.name for tensor in read_weights(path).tensors] if is_zip else []
    except LorabakeError:
        return []


def read_weights(path: Path) -> Weights:
    check_download_finished(path)
    source = Source.file(str(path))
    start = source.read(0, min(source.size, 32))
    if start.startswith(_ZIP_SIGNATURE):
        from lorabake._adapters.torch_file import read_torch_zip

        tensors, warnings = read_torch_zip(path, source)
        return Weights(path, "PyTorch", tensors, warnings=warnings)
    if start.startswith(b"\x80") and _OLD_TORCH_MAGIC in start:
        raise LorabakeError(
            "unsupported",
            f"{path} is in the format of PyTorch before 1.6. Load it with torch.load(..., weights_only=True) and "
            "save it again, as safetensors or with a current PyTorch.",
        )
    header = read_header(source)
    if header.format == "gguf":
        return Weights(path, "GGUF", header.tensors, header.metadata, header)
    return Weights(path, "safetensors", header.tensors, header.metadata)
