"""Weights that are stored divided by a scale, which lies in a tensor beside them."""

import math
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from lorabake import _core
from lorabake._base.dtypes import is_decodable
from lorabake._base.errors import LorabakeError
from lorabake._base.json_files import object_or_empty
from lorabake._base.names import DENOISER_PREFIX
from lorabake._base.remedies import Remedy, advise
from lorabake._merge.tensor_types import FLOATS, TypeRequest
from lorabake._merge.tensors import ModelPlan, PlannedTensor
from lorabake._models.view import ModelView

LARGEST = {"F8_E4M3": 448.0, "F8_E5M2": 57344.0}
# A peak comes as the f32 product of a stored value and its scale, so the largest stored value may seem a little over.
_PEAK_TOLERANCE = 1 + 2**-20

_SCALE_ENDINGS = (".weight_scale", ".weight_scale_inv", ".scale_weight")
_COMPANION_ENDINGS = (".input_scale", ".scale_input", ".input_scale_ub", ".activation_scale", ".comfy_quant")
_NOT_A_PRODUCT = (".weight_scale_2", ".weight_global_scale", ".weight_zero_point", ".pre_quant_scale")
_COMFY_FORMATS = ("float8_e4m3fn", "float8_e5m2")
_COMFY_MARKER = "scaled_fp8"
_COMFY_METADATA = "_quantization_metadata"
_USE_ORIGINAL = "Merge into the BF16 or F16 model that it was made from, or into a GGUF of that model"


class Scale(NamedTuple):
    """real = stored × `values[row // block_rows, column // block_columns]`."""

    tensor: _core.Tensor
    values: Sequence[float]
    block_rows: int
    block_columns: int

    def for_core(self) -> _core.ValueScale:
        return _core.ValueScale(self.values, self.block_rows, self.block_columns)


class Scales:
    """The scales of one model."""

    def __init__(self, view: ModelView) -> None:
        self._view = view
        self._comfy_layers = object_or_empty(view.metadata.get(_COMFY_METADATA)).get("layers")

    def tensor_for(self, weight: _core.Tensor) -> _core.Tensor | None:
        view, module = self._view, weight.name.removesuffix(".weight")
        names = [f"{weight.name}_scale", f"{weight.name}_scale_inv"] if weight.type in LARGEST else []
        if module != weight.name:
            names += [module + ending for ending in _SCALE_ENDINGS]
            if weight.type in (*LARGEST, "NVFP4") or self._is_multiplier(weight, view.tensors.get(f"{module}.scale")):
                names.append(f"{module}.scale")
        return next((view.tensors[name] for name in names if name in view.tensors), None)

    def read(self, weight: _core.Tensor) -> Scale | None:
        """A weight's scale, if it has one. Refuses a weight that is neither plain nor a plain product."""
        tensor = self.tensor_for(weight)
        if problem := self._problem(weight, tensor):
            raise LorabakeError("unsupported", f"{weight.name} of {self._view.label} {problem}. {_USE_ORIGINAL}.")
        if tensor is None:
            return None
        values = array("f", tensor.read_f32()).tolist()
        if not math.isfinite(sum(values)):
            raise LorabakeError("not_finite", f"{tensor.name} of {self._view.label} holds NaN or infinity.")
        return Scale(tensor, values, *self._block(weight, tensor))

    def companions(self) -> set[str]:
        """The tensors that only serve the scaling."""
        tensors = self._view.tensors
        scaled = {name: scale.name for name, weight in tensors.items() if (scale := self.tensor_for(weight))}
        beside = {name.removesuffix(".weight") + ending for name in scaled for ending in _COMPANION_ENDINGS}
        return {*scaled.values(), *(name for name in tensors if name in beside or name.endswith(_COMFY_MARKER))}

    def _is_multiplier(self, weight: _core.Tensor, scale: _core.Tensor | None) -> bool:
        """llama.cpp applies `X.scale` to a weight of any type. Gemma 4's, though, are parameters of its router."""
        architecture = str(self._view.metadata.get("general.architecture", ""))
        if scale is None or self._view.format != "gguf" or not architecture or architecture.startswith("gemma4"):
            return False
        return len(weight.shape) > 1 and math.prod(scale.shape) in (1, weight.shape[0])

    def _problem(self, weight: _core.Tensor, scale: _core.Tensor | None) -> str | None:
        view, module = self._view, weight.name.removesuffix(".weight")
        layers = self._comfy_layers if isinstance(self._comfy_layers, dict) else {}
        note = view.tensors.get(f"{module}.comfy_quant")
        settings = object_or_empty(note.read() if note else layers.get(module.removeprefix(DENOISER_PREFIX)))
        settings = settings or object_or_empty(layers.get(module))
        if settings.get("convrot"):
            return "holds rotated weights (convrot), to which a change cannot be added"
        if (note or settings) and settings.get("format") not in _COMFY_FORMATS:
            return f"is quantized as {settings.get('format')}, which lorabake cannot write"
        if extra := next((module + end for end in _NOT_A_PRODUCT if module + end in view.tensors), None):
            return f"is quantized in a scheme that needs {extra}, which lorabake cannot write"
        for tensor in filter(None, (weight, scale)):
            if not is_decodable(tensor.type):
                return f"is quantized with {tensor.type} values, which lorabake cannot write"
        if scale is None and weight.type in LARGEST and "quantization_config" in view.config:
            return "is fp8 with a scale that lorabake cannot find"
        return None

    def _block(self, weight: _core.Tensor, scale: _core.Tensor) -> tuple[int, int]:
        rows, columns, count = math.prod(weight.shape[:-1]), (weight.shape or (1,))[-1], math.prod(scale.shape)
        if count == 1:
            return max(rows, 1), max(columns, 1)
        grid = scale.shape[:2] if len(weight.shape) == 2 and scale.shape[2:] == (1,) else scale.shape
        declared = object_or_empty(self._view.config.get("quantization_config")).get("weight_block_size", [])
        if count and len(grid) == len(weight.shape) > 1 and grid[:-2] == weight.shape[:-2]:
            sizes, counts = weight.shape[-2:], grid[-2:]
            if _covers(declared, sizes, counts) and (len(grid) == 2 or sizes[0] % declared[0] == 0):
                return declared[0], declared[1]
            if sizes[0] % counts[0] == 0 and sizes[1] % counts[1] == 0:
                return sizes[0] // counts[0], sizes[1] // counts[1]
        if len(weight.shape) > 1 and count and grid[0] == weight.shape[0] and count in (grid[0], rows):
            return rows // count, columns  # one for each row, or for each expert
        shapes = f"{scale.name} has the shape {list(scale.shape)}, and its weight {list(weight.shape)}"
        raise LorabakeError("unsupported", f"{self._view.label}: {shapes}: no known scaling. {_USE_ORIGINAL}.")


class ScaledWeight(NamedTuple):
    model: ModelPlan
    weight: PlannedTensor
    scale: Scale


def set_companions_aside(plan: ModelPlan, scales: Scales, request: TypeRequest) -> bool:
    """Scales keep their bytes, or go away with all the scaling. True if the output holds real values throughout."""
    if not request.names and not plan.is_converted:
        return False
    companions = scales.companions()
    is_widened = plan.format == "safetensors" and request.type in FLOATS
    drops_scales = bool(companions) and (is_widened or plan.is_converted)
    for name in companions & plan.tensors.keys():
        if drops_scales:
            del plan.tensors[name]
        elif request.names and not plan.tensors[name].is_touched:
            plan.tensors[name].content = plan.tensors[name].source.read()
    if drops_scales:
        plan.metadata[_COMFY_METADATA] = None
        plan.config.pop("quantization_config", None)
    return drops_scales


def attach_scales(plan: ModelPlan, scales: Scales, request: TypeRequest, drops_scales: bool) -> list[ScaledWeight]:
    """Gives the core the scale of each tensor that it computes. Returns those that a merge could outgrow."""
    at_risk = []
    for tensor in (tensor for tensor in plan.tensors.values() if tensor.content is None):
        if drops_scales and not tensor.is_retyped and scales.tensor_for(tensor.source):
            tensor.type = request.type if request.type in FLOATS else "F16"  # stored values are no longer enough
        elif not tensor.is_touched and not tensor.is_retyped:
            continue
        if not (scale := scales.read(tensor.source)):
            continue
        if tensor.shape != tensor.source.shape and len(scale.values) > 1:
            raise LorabakeError("unsupported", f"{tensor.name} cannot grow, since it has scales. {_USE_ORIGINAL}.")
        if tensor.shape != tensor.source.shape:
            scale = scale._replace(block_rows=math.prod(tensor.shape[:-1]), block_columns=tensor.shape[-1])
        if tensor.is_retyped and not drops_scales and plan.format == "safetensors":
            problem = f"{tensor.name} is scaled fp8, and loaders expect all such weights to share one type"
            raise LorabakeError("unsupported", advise(f"{problem}, so widen them all", Remedy("type", "bf16")))
        tensor.scale_in = scale.for_core()
        tensor.scale_out = None if drops_scales else tensor.scale_in
        if not drops_scales and tensor.type in LARGEST:
            at_risk.append(ScaledWeight(plan, tensor, scale))
    return at_risk


def raise_scale(scaled: ScaledWeight, peaks: Sequence[float]) -> PlannedTensor | None:
    """Raises each value of the scale that the result's peaks overflow, and returns the scale's tensor if any did.

    It does so by a power of two, so that the stored values stay on their grid.
    """
    model, weight, scale = scaled
    if not math.isfinite(sum(peaks)):  # no scale helps, and the encoder refuses it
        return None
    values = [_raised(value, peak / LARGEST[weight.type]) for value, peak in zip(scale.values, peaks, strict=True)]
    if values == scale.values:
        return None
    weight.scale_out = scale._replace(values=values).for_core()
    stored = scale.tensor
    unplanned = PlannedTensor(model.role, stored.name, stored.type, stored.shape, stored, weight.shard)
    planned = model.tensors.setdefault(stored.name, unplanned)
    planned.content = _core.quantize(array("f", values), stored.type, len(values))
    return planned


def _raised(scale: float, needed: float) -> float:
    if needed <= abs(scale) * _PEAK_TOLERANCE:
        return scale
    start = scale or 1.0  # a block of zeros may have a scale of zero
    return math.ldexp(start, math.ceil(math.log2(needed / abs(start))))


def _covers(block: Any, sizes: Sequence[int], counts: Sequence[int]) -> bool:
    """Whether blocks of this size, the last ones cut short, give these counts."""
    if not (isinstance(block, list) and len(block) == 2 and all(isinstance(side, int) and side > 0 for side in block)):
        return False
    return all(-(-size // side) == count for size, side, count in zip(sizes, block, counts, strict=True))
