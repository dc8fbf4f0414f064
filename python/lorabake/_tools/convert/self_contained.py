"""An adapter as one safetensors file that needs no config: its tensors as the core reads them, and its scales."""

import struct
from collections.abc import Collection

from lorabake import _core
from lorabake._base.dtypes import type_table
from lorabake._base.errors import LorabakeError
from lorabake._base.names import ADAPTER_VERSION, ADAPTER_VERSION_KEY, DIFFUSERS_CONFIG_KEY
from lorabake._base.remedies import Remedy, advise
from lorabake._core import OpenedAdapter, ResolvedAdapter


def check_needs_no_model(adapter: OpenedAdapter, resolved: ResolvedAdapter) -> None:
    if cause := adapter.why_needs_model(resolved):
        problem = f"What {adapter.path} means depends on the model, since {cause}"
        raise LorabakeError("invalid_argument", advise(problem, Remedy("convert_for_model")))


def metadata(adapter: OpenedAdapter) -> dict[str, str]:
    """The trainer's own record, without the configs in it, which would state the scales a second time."""
    own = adapter.metadata if adapter.container == "safetensors" else {}
    configured = tuple(key.removesuffix("lora_alpha") for key in own if key.endswith(".lora_alpha"))
    entries = {
        key: str(value) for key, value in own.items() if key != DIFFUSERS_CONFIG_KEY and not key.startswith(configured)
    }
    base = {"base_model": adapter.declared_base} if adapter.declared_base else {}
    return {"format": "pt", **base, **entries, ADAPTER_VERSION_KEY: ADAPTER_VERSION}


def tensors(adapter: OpenedAdapter, resolved: ResolvedAdapter, skipped: Collection[str]) -> list[_core.Tensor]:
    """The tensors to write: the adapter's own, without the `skipped` keys, and with each module's scale."""
    _check_expressible(adapter, resolved)
    scales = resolved.data.scales
    kept = [(tensor, *_core.parse_key(tensor.name)) for tensor in resolved.data.tensors if tensor.name not in skipped]
    data = _core.AdapterData(adapter.name, [tensor for tensor, *_ in kept], scales)
    written = [_storable(one) for one, module, suffix in kept if not (_core.states_scale(suffix) and module in scales)]
    if not any(_core.parse_key(tensor.name)[1] for tensor in written):  # bare names alone would pass for a model
        return [tensor.renamed(f"{tensor.name}.set_weight") for tensor in written]
    wanted = {info.module: info for info in _core.describe(data) if info.module in scales}
    # Every loader knows alpha. But it cannot say 0, or serve without a rank, and alpha / rank may round differently.
    written += [_scalar(f"{name}.alpha", i.scale * i.rank) for name, i in wanted.items() if i.scale and i.rank]
    for info in _core.describe(_core.AdapterData(data.name, written)):
        if info.module in wanted and (info.scale != wanted[info.module].scale or not info.rank):
            written.append(_scalar(f"{info.module}.scale", scales[info.module]))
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
