"""ComfyUI's quantized layers: a matrix of codes, with its scales in other tensors, and often rotated.

Binding sees each as an F32 tensor of its real values, which the core decodes as it reads them.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from lorabake import _core
from lorabake._base.errors import LorabakeError
from lorabake._merge.bases import model_info
from lorabake._models.view import ModelView

COMFY_METADATA = "_quantization_metadata"


def dequantized(view: ModelView) -> ModelView:
    """The model with real values in place of each layer's codes. One that cannot be read stays as it is stored."""
    real: dict[str, _core.Tensor] = {}
    for scales, weight in _candidates(view):
        with suppress(LorabakeError):  # it is refused if a merge needs it
            real[weight.name] = scales.dequantized(weight)
    return replace(view, tensors={**view.tensors, **real}) if real else view


def unreadable_layers(view: ModelView) -> Mapping[str, LorabakeError]:
    """By name, the refusal of each layer that cannot be read. Even its shape may not be the weight's."""
    refusals = {}
    for scales, weight in _candidates(view):
        try:
            scales.dequantized(weight)
        except LorabakeError as refusal:
            refusals[weight.name] = refusal
    return refusals


def stored(tensor: _core.Tensor) -> _core.Tensor:
    """A dequantized layer's codes, or any other tensor itself."""
    layer = _core.layer_behind(tensor)
    return layer.codes if layer else tensor


def type_label(tensor: _core.Tensor) -> str:
    """For people: a dequantized layer's format, or any other tensor's type."""
    layer = _core.layer_behind(tensor)
    return layer.label if layer else tensor.type


def _candidates(view: ModelView) -> Iterator[tuple[_core.WeightScales, _core.Tensor]]:
    if COMFY_METADATA in view.metadata or any(name.endswith(".comfy_quant") for name in view.tensors):
        scales = _core.WeightScales(model_info(view), view.tensors)
        yield from ((scales, tensor) for name, tensor in view.tensors.items() if name.endswith(".weight"))
