"""The shapes that parameters had in training, which GGUF writers change while keeping the elements in order."""

import math
from collections.abc import Mapping

from lorabake._base.errors import LorabakeError
from lorabake._base.names import ORIGINAL_SHAPE_KEY
from lorabake._families.diffusion.schema import Shape
from lorabake._models.view import ModelView


def logical_shapes(view: ModelView) -> dict[str, Shape]:
    shapes = {name: recorded_shape(view, name, tensor.shape) for name, tensor in view.tensors.items()}
    return {name: _before_folding(name, shapes) for name in shapes}


def recorded_shape(view: ModelView, name: str, stored: Shape) -> Shape:
    """ComfyUI-GGUF stores some tensors in rows of 256, to fit the K-quants, and records the true shape."""
    recorded = view.metadata.get(ORIGINAL_SHAPE_KEY + name)
    if recorded is None:
        return stored
    is_shape = isinstance(recorded, (list, tuple)) and all(isinstance(size, int) and size > 0 for size in recorded)
    if not is_shape or math.prod(recorded) != math.prod(stored):
        raise LorabakeError(
            "invalid_file",
            f"{view.label}: {ORIGINAL_SHAPE_KEY}{name} is {recorded!r}, which is no shape for a tensor stored as "
            f"{list(stored)}. Convert or download the model again.",
        )
    return tuple(recorded)


def _before_folding(name: str, shapes: Mapping[str, Shape]) -> Shape:
    """stable-diffusion.cpp stores `[out, in, t, y, x]` as `[out·in, t, y, x]`. The bias still tells `out`."""
    shape = shapes[name]
    if len(shape) != 4 or not name.endswith(".weight"):
        return shape
    bias = shapes.get(name.removesuffix("weight") + "bias", ())
    # A transposed convolution is `[in, out, y, x]`, and its bias as long as its second axis.
    if len(bias) != 1 or bias[0] in (0, shape[0], shape[1]) or shape[0] % bias[0]:
        return shape
    return (bias[0], shape[0] // bias[0], *shape[1:])
