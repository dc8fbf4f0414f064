"""Undoes what MLX does to some models' weights as it loads them, since it trains and saves them in that form.

A base that MLX has converted is in that form itself, and then nothing is undone.
"""

import array
import re
from collections.abc import Sequence

from lorabake._adapters.modules import Module, strided, strides_of
from lorabake._adapters.targets import ModelTargets
from lorabake._base.errors import LorabakeError
from lorabake._core import Source, Tensor

# The models whose norms scale by `1 + weight`, and for which MLX stores that sum; with the norms that it concerns.
_QWEN_NORMS = re.compile(r".*(\.input_layernorm|\.post_attention_layernorm|model\.norm|\.[qk]_norm)")
_SHIFTED_NORMS = {
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _QWEN_NORMS),
    **dict.fromkeys(("step3p5", "step3p7"), re.compile(r"(?!.*vision).*norm.*")),
}
# The models into whose matrices MLX multiplies the constants of the forward pass.
_FOLDED = ("falcon_h1",)


def check_not_folded(model: ModelTargets, label: str) -> None:
    if (kind := next((kind for kind in _kinds(model) if kind in _FOLDED), None)) and not _is_converted(model):
        raise LorabakeError(
            "unsupported",
            f"{label}: MLX multiplies the weights of {kind} by constants as it loads them, and the adapter's change is "
            "one to those products. Merge into the model as MLX converted it, or with mlx_lm.fuse.",
        )


def names_folded_model(declared_base: str | None) -> bool:
    return any(kind in (declared_base or "").lower().replace("-", "_") for kind in _FOLDED)


def restore_whole_weights(modules: Sequence[Module], model: ModelTargets, label: str) -> None:
    """Takes the 1 out of such norms, and moves a convolution's input channels from its last axis to its second."""
    if not model.layout or _is_converted(model):
        return
    shifted = next((_SHIFTED_NORMS[kind] for kind in _kinds(model) if kind in _SHIFTED_NORMS), None)
    is_doubtful = shifted is None and model.layout.is_generic and any(".linear_attn." in name for name in model.names())
    for module in modules:
        weight, target = module.parts.get("weight"), model.weight(module.name)
        if not (weight and target) or target.stacked:
            continue
        if len(weight.shape) > 2:
            module.parts["weight"] = _channels_first(weight, tuple(target.shape), label)
        elif len(weight.shape) == 1 and shifted and shifted.fullmatch(module.name):
            values = array.array("d", (value - 1 for value in array.array("f", weight.read_f32())))
            source = Source.memory(values.tobytes(), weight.name)
            module.parts["weight"] = Tensor(weight.name, "F64", weight.shape, source)
        elif is_doubtful and _QWEN_NORMS.fullmatch(module.name):
            raise LorabakeError(
                "unsupported",
                f"{label} holds {weight.name}, to which MLX adds 1 in some models with linear attention, and this "
                "model's architecture is unknown. Merge into its folder, with its config.json, or with mlx_lm.fuse.",
            )


def _kinds(model: ModelTargets) -> list[object]:
    return [model.architecture, *(view.model_type for view in model.views)]


def _is_converted(model: ModelTargets) -> bool:
    """MLX marks the files that it writes. Its own test is a convolution that is `[channels, kernel, 1]`."""
    checkpoints = [view for view in model.views if view.format != "gguf"]
    kernels = (t.shape for view in checkpoints for name, t in view.tensors.items() if name.endswith("conv1d.weight"))
    is_marked = any(view.metadata.get("format") == "mlx" for view in checkpoints)
    return is_marked or any(len(shape) == 3 and shape[1] > shape[2] == 1 for shape in kernels)


def _channels_first(weight: Tensor, wanted: tuple[int, ...], label: str) -> Tensor:
    axes = (0, -1, *range(1, len(weight.shape) - 1))
    moved = strided(weight, [weight.shape[axis] for axis in axes], [strides_of(weight)[axis] for axis in axes])
    if moved.shape == wanted or weight.shape[-1] == 1:  # with one channel, the order of the elements is the same
        return moved
    if weight.shape == wanted:  # no convolution
        return weight
    raise LorabakeError(
        "shape_mismatch",
        f"{label}: {weight.name} is {list(weight.shape)}, which in no known order of MLX's is the model's "
        f"{list(wanted)}. Merge into the model as MLX converted it.",
    )
