"""Opening the models of a merge, and refusing what cannot be a base."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorabake import _core
from lorabake._adapters import pytorch_keys
from lorabake._base.errors import LorabakeError
from lorabake._base.files import os_errors, user_path
from lorabake._base.names import ADAPTER_CONFIGS, ROTATION_KEY
from lorabake._base.remedies import Remedy, advise
from lorabake._families.language import array_metadata
from lorabake._models.files import Models, OpenedModel, open_models
from lorabake._models.resident import Resident, Weights, open_resident
from lorabake._models.view import ModelView

_FACTOR_MARKS = ("lora_down", "lora_up", "hada_", "lokr_", "oft_")

# The endings of tensor names that give a quantizer away, the more specific first.
_PACKED_FORMATS = (
    (".g_idx", "GPTQ"),
    (".wscales", "SVDQuant (Nunchaku)"),
    (".qweight", "GPTQ or AWQ"),
    (".absmax", "bitsandbytes"),
    (".SCB", "bitsandbytes"),
    (".weight_packed", "compressed-tensors' packed format"),
    (".trellis", "EXL3"),
    (".W_q", "HQQ"),
)
_METHOD_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "hqq": "HQQ", "aqlm": "AQLM", "exl2": "EXL2", "exl3": "EXL3"}
# These store each weight as a float, or leave some layers so; what is touched is checked tensor by tensor.
_PLAIN_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "mxfp4")


def open_bases(model: Models) -> dict[str, OpenedModel]:
    """Files as bases, by role."""
    sources = model.values() if isinstance(model, Mapping) else [model]
    paths = [user_path(source) for source in sources if isinstance(source, str | os.PathLike)]
    with os_errors("read the model"):
        if folder := next(filter(_is_adapter_folder, paths), None):
            raise _swapped(str(folder))
        try:
            models = open_models(model)
        except LorabakeError:
            if file := next(filter(_is_pytorch_adapter, paths), None):
                raise _swapped(str(file)) from None
            raise
    for opened in models.values():
        check_base(opened.view)
    return models


def open_arrays(weights: Weights, metadata: Any, config: Any, stored: Mapping[str, OpenedModel]) -> Resident:
    """Arrays as bases. The files that they were loaded from, if `stored`, supply the metadata and the config."""
    resident = open_resident(weights, metadata, config, stored)
    resident.views = [_with_ties(array_metadata.completed(view), resident) for view in resident.views]
    for view in resident.views:
        check_base(view)
    return resident


def _with_ties(view: ModelView, resident: Resident) -> ModelView:
    """If some arrays have several names, the config lets the layout look whether the head is one of them."""
    has_aliases = any(len(resident.overlaps.aliases((view.role, name))) > 1 for name in view.tensors)
    return replace(view, config={"tie_word_embeddings": True, **view.config}) if has_aliases else view


def check_base(view: ModelView) -> None:
    if _is_adapter(view):
        raise _swapped(view.label)
    if scheme := _foreign_scheme(view):
        raise LorabakeError(
            "unsupported",
            f"{view.label} holds {scheme}, to which a change cannot be added. Merge into the BF16 or F16 "
            "model that it was made from and quantize the result again, or into an ordinary GGUF of that model.",
        )


def _is_adapter_folder(path: Path) -> bool:
    if not any(os.path.isfile(path / name) for name in ADAPTER_CONFIGS):  # noqa: PTH113 (never raises)
        return False
    return not any(path.glob("*model*-of-*.safetensors")) and not (path / "model.safetensors").exists()


def _is_pytorch_adapter(path: Path) -> bool:
    return os.path.isfile(path) and _are_factors(pytorch_keys(path))  # noqa: PTH113 (never raises)


def _is_adapter(view: ModelView) -> bool:
    return view.metadata.get("general.type") == "adapter" or _are_factors(list(view.tensors))


def _are_factors(names: Sequence[str]) -> bool:
    sample = names[:: max(1, len(names) // 64)]
    factors = sum(_core.parse_key(name)[1].startswith(_FACTOR_MARKS) for name in sample)
    return 3 * factors > len(sample)


def _swapped(label: str) -> LorabakeError:
    return LorabakeError("invalid_file", advise(f"{label} is an adapter, not a model", Remedy("swap_inputs")))


def _foreign_scheme(view: ModelView) -> str | None:
    quantization = view.config.get("quantization_config")
    settings = quantization if isinstance(quantization, dict) else {}
    if settings.get("transform_config") or any(key.startswith(ROTATION_KEY) for key in view.metadata):
        return "rotated weights (a Hadamard transform)"
    method = str(settings.get("quant_method") or "").lower()
    if method and method not in _PLAIN_METHODS:
        return f"weights quantized with {_METHOD_NAMES.get(method, method)}"
    if view.format == "gguf":
        return None
    endings = {name[name.rfind(".") :] for name in view.tensors}
    if ".scales" in endings and ".qweight" not in endings and any(t.type == "U32" for t in view.tensors.values()):
        return "weights quantized with MLX"
    return next((f"weights quantized with {name}" for ending, name in _PACKED_FORMATS if ending in endings), None)
