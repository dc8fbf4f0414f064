"""An adapter as one safetensors file that needs no config: its tensors as the core reads them, and its scales."""

import re
import struct

from lorabake import _core
from lorabake._adapters import OpenedAdapter, ResolvedAdapter, renamed
from lorabake._base.dtypes import type_table
from lorabake._base.errors import LorabakeError
from lorabake._base.names import ADAPTER_VERSION, ADAPTER_VERSION_KEY, DIFFUSERS_CONFIG_KEY

_SCALE_ROLES = ("alpha", "scale")
# With any of these in its config, what a PEFT adapter's tensors mean depends on the model.
_MODEL_DEPENDENT_FIELDS = (
    "fan_in_fan_out",
    "target_parameters",
    "modules_to_save",
    "trainable_token_indices",
    "token_indices",
    "ensure_weight_tying",
    "block_share",
)
_EMBEDDING = re.compile(r"emb|wte")


def check_needs_no_model(adapter: OpenedAdapter, data: _core.AdapterData) -> None:
    causes = [f"its config sets {field}" for field in _MODEL_DEPENDENT_FIELDS if adapter.config.get(field)]
    if adapter.convention == "PEFT":
        saved = (t.name for t in data.tensors if len(t.shape) > 1 and _core.parse_key(t.name)[1] in ("", "set_weight"))
        causes += [f"it holds the whole of {name}" for name in saved]
    if adapter.convention == "MLX":  # which changes the head of a tied model with it
        causes += [f"it changes {tensor.name}" for tensor in adapter.tensors if _EMBEDDING.search(tensor.name)]
    if causes:
        problem = f"What {adapter.path} means depends on the model, since {causes[0]}"
        raise LorabakeError("invalid_argument", f"{problem}. Give the model with -m.")


def metadata(adapter: OpenedAdapter) -> dict[str, str]:
    """The trainer's own record, without the configs in it, which would state the scales a second time."""
    own = adapter.metadata if adapter.weights.container == "safetensors" else {}
    configured = tuple(key.removesuffix("lora_alpha") for key in own if key.endswith(".lora_alpha"))
    entries = {
        key: str(value) for key, value in own.items() if key != DIFFUSERS_CONFIG_KEY and not key.startswith(configured)
    }
    base = {"base_model": adapter.declared_base} if adapter.declared_base else {}
    return {"format": "pt", **base, **entries, ADAPTER_VERSION_KEY: ADAPTER_VERSION}


def tensors(adapter: OpenedAdapter, resolved: ResolvedAdapter) -> list[_core.Tensor]:
    _check_expressible(adapter, resolved)
    data = resolved.data
    restated = {(module, role) for module in data.scales for role in _SCALE_ROLES}
    written = [_storable(tensor) for tensor in data.tensors if _core.parse_key(tensor.name) not in restated]
    if not any(_core.parse_key(tensor.name)[1] for tensor in written):  # bare names alone would pass for a model
        return [renamed(tensor, f"{tensor.name}.set_weight") for tensor in written]
    wanted = {info.module: info for info in _core.describe(data) if info.module in data.scales}
    # Every loader knows alpha. But it cannot say 0, or serve without a rank, and alpha / rank may round differently.
    written += [_scalar(f"{name}.alpha", i.scale * i.rank) for name, i in wanted.items() if i.scale and i.rank]
    for info in _core.describe(_core.AdapterData(data.name, written)):
        if info.module in wanted and (info.scale != wanted[info.module].scale or not info.rank):
            written.append(_scalar(f"{info.module}.scale", data.scales[info.module]))
    return written


def _check_expressible(adapter: OpenedAdapter, resolved: ResolvedAdapter) -> None:
    if resolved.keeps_tied:
        reason = "it changes a tied embedding and head as one"
    elif resolved.new_tensors:
        reason = f"it adds {resolved.new_tensors[0].name} to the model"
    else:
        return
    raise LorabakeError("unsupported", f"{adapter.path} cannot do without its config: {reason}. Merge it as it is.")


def _storable(tensor: _core.Tensor) -> _core.Tensor:
    if type_table()[tensor.type].in_safetensors:
        return tensor
    return _core.Tensor(tensor.name, "F32", tensor.shape, _core.Source.memory(tensor.read_f32(), tensor.name))


def _scalar(name: str, value: float) -> _core.Tensor:
    return _core.Tensor(name, "F32", (), _core.Source.memory(struct.pack("<f", value), name))
