"""Weights that are stored divided by a scale, which lies in a tensor beside them."""

import json
import math
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lorabake import _core
from lorabake._base.errors import LorabakeError
from lorabake._base.names import DENOISER_PREFIX
from lorabake._base.remedies import Remedy, advise
from lorabake._merge.bases import model_info
from lorabake._merge.layers import unreadable_layers
from lorabake._merge.tensor_types import FLOATS, TypeRequest
from lorabake._merge.tensors import ModelPlan, PlannedTensor
from lorabake._models.view import ModelView

COMFY_METADATA = "_quantization_metadata"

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
    """The scales of one model, as the core's checks find them."""

    def __init__(self, view: ModelView) -> None:
        self._tensors = view.tensors
        self._scales = _core.WeightScales(model_info(view), view.tensors)

    def tensor_for(self, weight: _core.Tensor) -> _core.Tensor | None:
        """The tensor that scales this weight, if any. Reads no data."""
        return self._scales.tensor_for(weight)

    def read(self, weight: _core.Tensor) -> Scale | None:
        """A weight's scale, if it has one. A quantized layer applies its own. Refuses any other scheme."""
        found = self._scales.read(self._scales.dequantized(weight))
        return Scale(*found) if found else None

    def companions(self, weights: Iterable[_core.Tensor] | None = None) -> set[str]:
        """The names of the tensors that only serve the scaling of these weights, or of any."""
        return self._scales.companions(list(self._tensors.values() if weights is None else weights))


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
        else:
            plan.tensors[name].keeps_type = not plan.tensors[name].is_touched
    if drops_scales:
        for refusal in unreadable_layers(plan.view):
            raise refusal
        plan.metadata[COMFY_METADATA] = None
        plan.config.pop("quantization_config", None)
    return drops_scales


def plan_layers(plan: ModelPlan, scales: Scales, request: TypeRequest, drops_scales: bool) -> None:
    """Makes each quantized layer keep its format, or become floats."""
    for tensor in list(plan.tensors.values()):
        if not (layer := _core.layer_behind(tensor.source)):
            continue
        wanted = request.ruled(tensor.name) or (request.merged_type if tensor.is_touched else None) or request.type
        is_reshaped = tensor.shape != tensor.source.shape or tensor.name != layer.codes.name
        tensor.source = layer.codes
        if drops_scales:
            tensor.type = request.type if request.type in FLOATS else "F16"
        elif wanted in FLOATS and not is_reshaped:
            tensor.type = wanted
            _drop_scaling(plan, scales, layer)
        elif wanted or is_reshaped:
            obstacle = "cannot grow or be stored twice" if is_reshaped else f"can become floats, but not {wanted}"
            problem = f"{layer.codes.name} is {layer.label}, and {obstacle}"
            raise LorabakeError("unsupported", advise(problem, Remedy("type", "bf16")))
        else:
            tensor.type, tensor.shape, tensor.keeps_layer = layer.codes.type, layer.codes.shape, True


def _drop_scaling(plan: ModelPlan, scales: Scales, layer: _core.QuantizedLayer) -> None:
    """Leaves out all that says that this layer is quantized. ComfyUI takes each layer as it comes."""
    for name in scales.companions([layer.codes]):
        del plan.tensors[name]
    module = layer.codes.name.removesuffix(".weight")
    written = plan.metadata.get(COMFY_METADATA, plan.view.metadata.get(COMFY_METADATA))
    if isinstance(written, str) and written:
        document = json.loads(written)
        for name in (module, module.removeprefix(DENOISER_PREFIX)):
            document.get("layers", {}).pop(name, None)
        plan.metadata[COMFY_METADATA] = json.dumps(document)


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
        if tensor.is_touched:
            _core.check_scale_is_plain(plan.view.gguf_architecture or "", tensor.name, scale.tensor.name)
        if tensor.shape != tensor.source.shape and len(scale.values) > 1:
            raise LorabakeError("unsupported", f"{tensor.name} cannot grow, since it has scales. {_USE_ORIGINAL}.")
        if tensor.shape != tensor.source.shape:
            scale = scale._replace(block_rows=math.prod(tensor.shape[:-1]), block_columns=tensor.shape[-1])
        if tensor.is_retyped and not drops_scales and plan.format == "safetensors":
            problem = f"{tensor.name} is scaled fp8, and loaders expect all such weights to share one type"
            raise LorabakeError("unsupported", advise(f"{problem}, so widen them all", Remedy("type", "bf16")))
        tensor.scale_in = scale.for_core()
        tensor.scale_out = None if drops_scales else tensor.scale_in
        if not drops_scales and _core.may_outgrow(tensor.type):
            at_risk.append(ScaledWeight(plan, tensor, scale))
    return at_risk


def raise_scale(scaled: ScaledWeight, peaks: Sequence[float]) -> PlannedTensor | None:
    """Raises each value of the scale that the result's peaks overflow, and returns the scale's tensor if any did."""
    model, weight, scale = scaled
    values = _core.raised_scale(scale.values, peaks, weight.type)
    if values == scale.values:
        return None
    weight.scale_out = scale._replace(values=values).for_core()
    stored = scale.tensor
    unplanned = PlannedTensor(model.role, stored.name, stored.type, stored.shape, stored, weight.shard)
    planned = model.tensors.setdefault(stored.name, unplanned)
    planned.content = _core.quantize(array("f", values), stored.type, len(values))
    return planned
