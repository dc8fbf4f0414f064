"""llama.cpp's importance matrices: the mean squared activation of each column of each weight."""

import math
import struct
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lorabake import _core
from lorabake._base.dtypes import is_quantized, type_table
from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike, os_errors
from lorabake._base.names import DENOISER_PREFIX, TOKEN_TABLES
from lorabake._base.open_inputs import open_input
from lorabake._base.remedies import Remedy, advise
from lorabake._base.text import first_of
from lorabake._merge.tensor_types import fitting_type
from lorabake._merge.tensors import ModelPlan, PlannedTensor
from lorabake._models.hub import locate
from lorabake._models.view import TensorKey

MAX_ENTRIES = 50_000  # of the old format; the core has a limit for GGUF

_MAKE_ONE = "Make one with llama-imatrix, on this model"


class Entry(NamedTuple):
    sums: _core.Tensor  # of squared activations: one row for each expert
    counts: _core.Tensor | int  # of the tokens behind each row, or behind all


class ImportanceMatrix:
    def __init__(self, source: PathLike) -> None:
        self.path = locate(source, "importance matrix")
        _core.check_download_finished(self.path)
        content = open_input(self.path)
        start = content.read(0, min(content.size, 64))
        if problem := _core.diagnose_bad_download(start):
            raise LorabakeError("invalid_file", f"{self.path} {problem}.")
        self.entries = _gguf_entries(_core.read_header(content)) if start[:4] == b"GGUF" else _dat_entries(content)
        if not self.entries:
            raise _not_a_matrix(self.path)
        self._columns: dict[TensorKey, bytes | None] = {}  # a Switcher asks again at each switch

    def entry(self, name: str) -> Entry | None:
        """By the tensor's name, or under the prefix with which stable-diffusion.cpp records a denoiser's."""
        return self.entries.get(name) or self.entries.get(DENOISER_PREFIX + name)

    def columns(self, tensor: PlannedTensor) -> bytes | None:
        """f32, one for each column, expert after expert. None if the matrix does not cover the tensor."""
        if tensor.key not in self._columns:
            self._columns[tensor.key] = self._read_columns(tensor)
        return self._columns[tensor.key]

    def _read_columns(self, tensor: PlannedTensor) -> bytes | None:
        entry = self.entry(tensor.name)
        if entry is None:
            return None
        size, width = math.prod(entry.sums.shape), tensor.shape[-1]
        if size not in (width, width * math.prod(tensor.shape[:-2])):
            problem = f"{self.path} has {size:,} values for {tensor.name}, whose shape is {list(tensor.shape)}"
            raise LorabakeError("wrong_model", f"{problem}: it was made for another model. {_MAKE_ONE}.")
        if not isinstance(entry.counts, int) and math.prod(entry.counts.shape) not in (1, size // width):
            raise _not_a_matrix(self.path)
        sums = array("f", entry.sums.read_f32())
        counts = [entry.counts] if isinstance(entry.counts, int) else array("f", entry.counts.read_f32())
        if not math.isfinite(sum(sums) + sum(counts)) or min(sums) < 0:
            problem = f"{self.path} has values for {tensor.name} that are negative or not finite"
            raise LorabakeError("not_finite", f"{problem}. {_MAKE_ONE}.")
        means = array("f")
        for row, start in enumerate(range(0, len(sums), width)):
            count, values = counts[row % len(counts)], sums[start : start + width]
            # No token reached this expert, so nothing is known of its columns.
            means.extend([value / count for value in values] if count >= 1 and any(values) else [1.0] * width)
        return means.tobytes() * (width * math.prod(tensor.shape[:-2]) // len(sums))


def read_imatrix(source: PathLike | None) -> ImportanceMatrix | None:
    with os_errors("read the importance matrix"):
        return None if source is None else ImportanceMatrix(source)


def attach_importance(plans: Sequence[ModelPlan], matrix: ImportanceMatrix | None) -> None:
    """Gives each quantized tensor that is written anew its columns' importance."""
    if matrix is None:
        return
    wanting = [tensor for plan in plans for tensor in _encoded(plan)]
    for tensor in wanting:
        tensor.importance = matrix.columns(tensor)
    # llama-imatrix leaves the token tables out by default.
    lacking = [tensor.name for tensor in wanting if tensor.importance is None and tensor.name not in TOKEN_TABLES]
    if lacking and not any(matrix.entry(name) for plan in plans for name in plan.view.tensors):
        problem = f"{matrix.path} has no entry for {first_of(lacking)}: it was made for another model"
        raise LorabakeError("wrong_model", f"{problem}. {_MAKE_ONE}.")
    if lacking:
        plans[0].warnings.append(f"{matrix.path} has no entry for {first_of(lacking)}; all columns count alike there.")
    if not wanting:
        plans[0].warnings.append(f"{matrix.path} was not used, since no quantized tensor is written anew.")


def require_importance(plan: ModelPlan) -> None:
    """Refuses a tensor that has no importance, if ggml cannot write its type without."""
    for tensor in _encoded(plan):
        if tensor.importance is None and type_table()[tensor.type].needs_importance:
            if not (tensor.is_retyped and tensor.name in TOKEN_TABLES):
                problem = (
                    f"{tensor.name} cannot be written as {tensor.type} without an importance matrix that covers it"
                )
                raise LorabakeError("unsupported", advise(problem, Remedy("imatrix"), Remedy("wider_type")))
            tensor.type = fitting_type(tensor, "Q2_K")  # as llama-quantize does


def _encoded(plan: ModelPlan) -> list[PlannedTensor]:
    return [t for t in plan.tensors.values() if (t.is_touched or t.is_retyped) and is_quantized(t.type)]


def _gguf_entries(header: _core.Header) -> dict[str, Entry]:
    tensors = {tensor.name: tensor for tensor in header.tensors if tensor.type == "F32" and tensor.nbytes}
    names = (name.removesuffix(".in_sum2") for name in tensors if name.endswith(".in_sum2"))
    return {
        name: Entry(tensors[f"{name}.in_sum2"], counts) for name in names if (counts := tensors.get(f"{name}.counts"))
    }


def _dat_entries(source: _core.Source) -> dict[str, Entry]:
    """i32 count, then for each entry: i32 length, the name, i32 calls, i32 count, and as many f32."""
    offset = 0

    def take(size: int) -> int:
        nonlocal offset
        if not 0 < size <= source.size - offset:
            raise _not_a_matrix(Path(source.label))
        offset += size
        return offset - size

    def integer() -> int:
        return int(struct.unpack("<i", source.read(take(4), 4))[0])

    entries = {}
    if (entry_count := integer()) > MAX_ENTRIES:
        problem = f"{source.label} is not an importance matrix, or is over the limit of {MAX_ENTRIES:,} entries"
        raise LorabakeError("invalid_file", f"{problem}. {_MAKE_ONE}.")
    for _ in range(entry_count):
        length = integer()
        name = source.read(take(length), min(length, 512)).decode(errors="replace")
        calls, count = integer(), integer()
        entries[name] = Entry(_core.Tensor("sums", "F32", (count,), source, take(4 * count)), max(calls, 1))
    return entries


def _not_a_matrix(path: Path) -> LorabakeError:
    return LorabakeError("invalid_file", f"{path} is not an importance matrix, or is cut short. {_MAKE_ONE}.")
