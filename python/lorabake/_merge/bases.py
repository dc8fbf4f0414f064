"""Opening the models of a merge, and refusing what cannot be a base."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from lorabake import _core
from lorabake._adapters import pytorch_keys
from lorabake._base.adapter import Adapter
from lorabake._base.errors import LorabakeError
from lorabake._base.files import os_errors, user_path
from lorabake._base.names import ADAPTER_CONFIGS, ROTATION_KEY
from lorabake._models.files import Models, OpenedModel, open_models
from lorabake._models.view import ModelView

_MOST_THREADS = 4096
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


def open_bases(model: Models, adapters: Sequence[Adapter]) -> dict[str, OpenedModel]:
    sources = model.values() if isinstance(model, Mapping) else [model]
    paths = [user_path(source) for source in sources if isinstance(source, str | os.PathLike)]
    with os_errors("read the model"):
        if folder := next(filter(_is_adapter_folder, paths), None):
            raise _swapped(str(folder), adapters)
        try:
            models = open_models(model)
        except LorabakeError:
            if file := next(filter(_is_pytorch_adapter, paths), None):
                raise _swapped(str(file), adapters) from None
            raise
    for opened in models.values():
        check_base(opened.view, adapters)
    return models


def check_base(view: ModelView, adapters: Sequence[Adapter]) -> None:
    if _is_adapter(view):
        raise _swapped(view.label, adapters)
    if scheme := _foreign_scheme(view):
        raise LorabakeError(
            "unsupported",
            f"{view.label} holds {scheme}, to which a change cannot be added. Merge into the BF16 or F16 "
            "model that it was made from and quantize the result again, or into an ordinary GGUF of that model.",
        )


def backend_name(backend: object) -> str:
    """The core knows which there are."""
    if not isinstance(backend, str):
        raise LorabakeError("invalid_argument", f'The backend must be a name, such as "auto", not {backend!r:.60}.')
    return backend.lower()


def thread_count(threads: int | None) -> int:
    """For the core, to which 0 means all cores."""
    if threads is not None and not (isinstance(threads, int) and 0 <= threads <= _MOST_THREADS):
        message = f"The number of threads must be from 1 to {_MOST_THREADS}, or 0 for all cores, not {threads!r}."
        raise LorabakeError("invalid_argument", message)
    return threads or 0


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


def _swapped(label: str, adapters: Sequence[Adapter]) -> LorabakeError:
    example = f": -m {os.fspath(adapters[0].source)} --lora {label}" if adapters else ""
    message = f"{label} is an adapter, not a model. Model and adapter may be swapped; the model comes first{example}"
    return LorabakeError("invalid_file", message)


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


def check_choice(value: str, choices: Sequence[str], what: str) -> None:
    if value not in choices:
        raise LorabakeError("invalid_argument", f"There is no {what} {value!r}. The choices are {', '.join(choices)}.")
