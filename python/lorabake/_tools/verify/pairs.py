"""Pairs the base's tensors with the merged model's, and settles those that their bytes and shapes decide."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lorabake import _core
from lorabake._base.dtypes import fits_rows, is_decodable, is_quantized, most_noise
from lorabake._base.errors import LorabakeError
from lorabake._base.names import DENOISER_PREFIX
from lorabake._base.reports import Progress, ProgressCallback
from lorabake._merge.bind import Bound
from lorabake._merge.layers import dequantized, type_label
from lorabake._merge.scales import Scales
from lorabake._models.files import OpenedModel


class Side(NamedTuple):
    """A tensor of the base or of the merged model, with that model's scales."""

    tensor: _core.Tensor
    scales: Scales

    @property
    def type(self) -> str:
        return type_label(self.tensor)

    @property
    def bits(self) -> float:
        return _core.stored_bits(self.tensor)

    @property
    def is_layer(self) -> bool:
        return _core.layer_behind(self.tensor) is not None

    @property
    def is_quantized(self) -> bool:
        return self.is_layer or is_quantized(self.tensor.type)

    @property
    def scale(self) -> _core.Tensor | None:
        return None if self.is_layer else self.scales.tensor_for(self.tensor)

    def read_scale(self) -> _core.ValueScale | None:
        scale = self.scales.read(self.tensor)
        return scale.for_core() if scale else None


class Pair(NamedTuple):
    role: str
    base: Side
    merged: Side
    shape: tuple[int, ...]  # that the adapters give it
    is_touched: bool
    is_replaced: bool  # in whole or in part, by values that an adapter holds

    @property
    def name(self) -> str:
        return self.base.tensor.name

    def task(self) -> _core.Task:
        result, scale_in = _shaped(self.merged.tensor, self.shape), self.base.read_scale()
        return _core.Task(self.role, self.name, compare=result, scale_in=scale_in, scale_out=self.merged.read_scale())

    def merging_task(self) -> _core.Task:
        """Computes the tensor anew, in the merged model's type."""
        if self.merged.is_layer:
            if self.merged.type != self.base.type:
                raise LorabakeError("unsupported", f"{self.name} cannot be made {self.merged.type}.")
            return _core.Task(self.role, self.name)
        scale_in, scale_out = self.base.read_scale(), self.merged.read_scale()
        return _core.Task(self.role, self.name, type=self.merged.tensor.type, scale_in=scale_in, scale_out=scale_out)


@dataclass
class Comparison:
    """The base's tensors, sorted by what became of them."""

    touched: list[Pair] = field(default_factory=list)
    retyped: list[Pair] = field(default_factory=list)
    requantized: list[Pair] = field(default_factory=list)  # untouched, with other bytes in the same block type
    intact: Counter[str] = field(default_factory=Counter)  # by type
    altered: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)

    def add(self, role: str, touched: _core.Touched | None, base: Side, merged: Side) -> None:
        name, shape = base.tensor.name, touched.shape if touched else base.tensor.shape
        if math.prod(merged.tensor.shape) != math.prod(shape):  # GGUF writers reshape, and keep the elements in order
            self.altered.append(name)
            return
        is_stored_alike = not touched and merged.type == base.type and _same(base.scale, merged.scale)
        if is_stored_alike and _core.is_stored_alike(base.tensor, _shaped(merged.tensor, shape)):
            self.intact[base.type] += 1
            return
        pair = Pair(role, base, merged, shape, bool(touched), bool(touched and touched.is_replaced))
        if not all(is_decodable(side.tensor.type) for side in (base, merged)):
            self.altered.append(name)
        elif not is_stored_alike:
            (self.touched if touched else self.retyped).append(pair)
        elif base.is_quantized:
            self.requantized.append(pair)
        elif _fits_bf16(merged.tensor) and not _fits_bf16(base.tensor):  # the model was loaded in BF16 to be merged
            self.retyped.append(pair)
        else:
            self.altered.append(name)


def compare(
    found: Comparison,
    bound: Bound,
    base: OpenedModel,
    merged: OpenedModel,
    progress: ProgressCallback | None,
) -> None:
    role, scales_in, scales_out = base.view.role, Scales(base.view), Scales(merged.view)
    tensors, others = _counterparts(bound, base, merged)
    for name in scales_in.companions() - {name for name in others if (role, name) in bound.touched}:
        tensors.pop(name, None)  # judged with their weights
    done, total = 0, sum(tensor.nbytes for tensor in tensors.values())
    for name, tensor in tensors.items():
        if name in others:
            touched = bound.touched.get((role, name))
            found.add(role, touched, Side(tensor, scales_in), Side(others[name], scales_out))
        else:
            found.missing.append(name)
        done += tensor.nbytes
        if progress:
            progress(Progress("checking", name, done, total))


def find_new_modules(found: Comparison, bound: Bound, merged: OpenedModel) -> None:
    modules = (tensor for each in bound.adapters if each.request.strength for tensor in each.resolved.new_tensors)
    for module in modules:
        stored = merged.view.tensors.get(module.name)
        if stored is None:
            found.missing.append(module.name)
        elif not _holds(stored, module):
            found.altered.append(module.name)


def _holds(stored: _core.Tensor, module: _core.Tensor) -> bool:
    """Whether the merged model has a new module's values, to the precision of its type and of BF16 arithmetic."""
    if stored.type == module.type and stored.read() == module.read():
        return True
    if math.prod(stored.shape) != math.prod(module.shape) or not all(is_decodable(t.type) for t in (stored, module)):
        return False
    rows = math.prod(module.shape[:-1])
    found, wanted = (np.frombuffer(one.read_f32(), np.float32).reshape(rows, -1) for one in (stored, module))
    noise = max(most_noise(stored.type), most_noise("BF16") if _fits_bf16(stored) else 0)
    floor = 2**-24 * math.sqrt(found.shape[1])  # the step of F16's subnormals
    return bool(np.all(np.linalg.norm(found - wanted, axis=1) <= noise * np.linalg.norm(wanted, axis=1) + floor))


def _fits_bf16(tensor: _core.Tensor) -> bool:
    """Whether a float tensor's first values have no more digits than BF16 holds."""
    if is_quantized(tensor.type):
        return False
    count = min(math.prod(tensor.shape), 1 << 14)
    values = _core.Tensor(tensor.name, tensor.type, (count,), tensor.source, tensor.offset).read_f32()
    return not np.any(np.frombuffer(values, np.uint32) & 0xFFFF)


def _counterparts(
    bound: Bound, base: OpenedModel, merged: OpenedModel
) -> tuple[dict[str, _core.Tensor], dict[str, _core.Tensor]]:
    """The tensors to compare, and the merged file's under the same names. Converters add or strip one prefix."""
    role, stored = base.view.role, dequantized(merged.view).tensors
    tensors = dict(bound.tensors[role])
    spellings = {name: (name, name.removeprefix(DENOISER_PREFIX), DENOISER_PREFIX + name) for name in tensors}
    others = {name: stored[known] for name in tensors for known in reversed(spellings[name]) if known in stored}
    if not others:
        problem = f"{merged.view.label} has none of the tensors of {base.view.label}"
        raise LorabakeError("wrong_model", f"{problem}. Give the file that the merge started from as the model.")
    for tie in (tie for tie in bound.layout.ties if tie.role == role):
        if not bound.core.breaks(tie):
            if tie.head not in others or (role, tie.embedding) in bound.touched:
                del tensors[tie.head]
        elif tie.embedding in others and (tie.head not in others or merged.view.config.get("tie_word_embeddings")):
            others[tie.head] = others[tie.embedding]  # still tied, so a loader takes the table for the head
    return tensors, others


def _shaped(tensor: _core.Tensor, shape: tuple[int, ...]) -> _core.Tensor:
    if shape == tensor.shape or not fits_rows(tensor.type, shape):
        return tensor
    return _core.Tensor(tensor.name, tensor.type, shape, tensor.source, tensor.offset)


def _same(first: _core.Tensor | None, second: _core.Tensor | None) -> bool:
    return _core.same_bytes(first, second) if first and second else first is second
