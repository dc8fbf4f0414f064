"""Where ComfyUI 0.33 shows something else than an adapter's trainer made. People choose a strength by eye there.

tests/manual/comfyui_differences.py holds these rules against ComfyUI itself.
"""

import math
from collections.abc import Iterator, Sequence

from lorabake._adapters.modules import Key, Module, group_by_module
from lorabake._core import AdapterData, Tensor, describe

_LINEAR = ("LoRA", "LoHa", "LoKr")  # in their scale
_TOLERANCE = 0.01


def comfyui_warnings(adapter: AdapterData, strength: float) -> list[str]:
    """At most one, which lists the differences. Keys that ComfyUI does not load at all, and says so, are none."""
    modules = group_by_module(adapter.tensors, (Key.parse(tensor.name) for tensor in adapter.tensors))
    found = [*_of_scales(adapter, modules), *(text for module in modules for text in _of_module(module, strength))]
    if not found or not strength:
        return []
    differences = "; it ".join(dict.fromkeys(found))
    return [
        f"{adapter.name} is merged as it was trained, and looks different in ComfyUI 0.33. That program {differences}."
    ]


def _of_scales(adapter: AdapterData, modules: Sequence[Module]) -> Iterator[str]:
    """ComfyUI's scale is the alpha tensor over the rank, or 1."""
    alphas = {module.name: _number(alpha) for module in modules if (alpha := module.get("alpha"))}
    scaled = [info for info in describe(adapter) if info.algorithm.startswith((*_LINEAR, "DoRA"))]
    ratios = [
        (alphas[info.module] / info.rank if info.rank and info.module in alphas else 1) / info.scale
        for info in scaled
        if info.scale
    ]
    if all(math.isclose(ratio, 1, rel_tol=_TOLERANCE) for ratio in ratios):
        return
    if not any(ratios):
        yield "applies nothing for an alpha of 0"
    elif math.isclose(min(ratios), max(ratios), rel_tol=_TOLERANCE) and all(one.algorithm in _LINEAR for one in scaled):
        yield f"takes its scale from alpha tensors alone, so multiply a strength chosen there by {ratios[0]:.4g}"
    else:
        yield "takes its scales from alpha tensors alone, which no other strength makes up for"


def _of_module(module: Module, strength: float) -> Iterator[str]:
    if blocks := module.get("oft_blocks"):
        if strength != 1:
            yield "applies the strength of OFT and BOFT twice, so square a strength chosen there"
        if (alpha := module.get("alpha")) and 0 < _number(alpha) * (1 + _TOLERANCE) < _skew_norm(blocks):
            yield "limits a rotation to alpha, not to alpha times the rows, and so shows less of it"
        if len(blocks.shape) == 3 and module.get("rescale"):
            yield "ignores OFT's rescale"
    if module.get("magnitude") or module.get("lora_magnitude_vector"):
        yield "ignores DoRA's magnitudes under this name"
    if (magnitudes := module.get("dora_scale")) and magnitudes.shape[:1] > (1,):
        yield "divides DoRA's rows by the base's norms, not by the adapted weight's"
    if module.get("set_weight") and strength != 1:
        yield "replaces a weight in full at any strength"


def _number(tensor: Tensor) -> float:
    """NaN for what is no single number, which binding has refused or skipped."""
    is_number = math.prod(tensor.shape) == 1
    return float(memoryview(tensor.read_f32()).cast("f")[0]) if is_number else math.nan


def _skew_norm(blocks: Tensor) -> float:
    import numpy as np

    if len(blocks.shape) < 2 or blocks.shape[-1] != blocks.shape[-2]:
        return math.nan
    values = np.frombuffer(blocks.read_f32(), np.float32).reshape(blocks.shape)
    return float(np.linalg.norm(values - values.swapaxes(-1, -2)))
