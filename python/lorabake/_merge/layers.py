"""ComfyUI's quantized layers: a matrix of codes, with its scales in other tensors, and often rotated.

Binding sees each as an F32 tensor of its real values, which the core decodes as it reads them.
"""

from dataclasses import replace

from lorabake import _core
from lorabake._base.errors import LorabakeError
from lorabake._models.view import ModelView


def dequantized(view: ModelView) -> ModelView:
    """The model with real values in place of each layer's codes. One that cannot be read stays as it is stored."""
    real = {tensor.name: tensor for tensor in view.for_core().quantized_layers()[0]}
    return replace(view, tensors={**view.tensors, **real}) if real else view


def unreadable_layers(view: ModelView) -> list[LorabakeError]:
    """The refusal of each layer that cannot be read. Even its shape may not be the weight's."""
    return view.for_core().quantized_layers()[1]


def stored(tensor: _core.Tensor) -> _core.Tensor:
    """A dequantized layer's codes, or any other tensor itself."""
    layer = _core.layer_behind(tensor)
    return layer.codes if layer else tensor


def type_label(tensor: _core.Tensor) -> str:
    """For people: a dequantized layer's format, or any other tensor's type."""
    layer = _core.layer_behind(tensor)
    return layer.label if layer else tensor.type
