"""VoxCPM's own LoRA format: `lora_config.json`, and `T.lora_A` and `T.lora_B` for each base tensor `T.weight`.

The checks are the ten that vllm-omni makes before it merges, in its order.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lorabake._adapters.fields import Fields, is_index
from lorabake._adapters.opened import OpenedAdapter, ResolvedAdapter
from lorabake._adapters.targets import ModelTargets
from lorabake._base.dtypes import is_quantized
from lorabake._base.errors import LorabakeError
from lorabake._base.remedies import Remedy, advise
from lorabake._base.text import listed
from lorabake._core import AdapterData, Tensor
from lorabake._families.layout import Target


class _Group(NamedTuple):
    switch: str
    name_list: str
    default_names: Sequence[str]
    roots: Sequence[str]  # a name is the last component of a path under one; under "" it is the whole path


_ATTENTION = ("q_proj", "v_proj", "k_proj", "o_proj")
_ONLY_IN_VERSION_2 = "fusion_concat_proj"
_PROJECTIONS = ("enc_to_lm_proj", "lm_to_dit_proj", "res_to_dit_proj", _ONLY_IN_VERSION_2)
_GROUPS = (
    _Group("enable_lm", "target_modules_lm", _ATTENTION, ("base_lm", "residual_lm")),
    _Group("enable_dit", "target_modules_dit", _ATTENTION, ("feat_decoder.estimator",)),
    _Group("enable_proj", "target_proj_modules", _PROJECTIONS, ("",)),
)

_FLOAT_TYPES = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")


class VoxCpmAdapter(OpenedAdapter):
    convention = "VoxCPM"

    def _resolve(self, model: ModelTargets) -> ResolvedAdapter:
        fields = self._fields()
        rank = fields.values.get("r")
        if not (is_index(rank) and rank):
            raise fields.invalid("r", "an integer above 0")
        scale = fields.number("alpha") / rank
        targets = _find_targets(fields, model)
        if model.layout:
            self._check_keys(targets)
            tensors = {tensor.name: tensor for tensor in self.tensors}
            for module, target in targets.items():
                _check_base(module, model.stored(target), is_gguf=any(view.format == "gguf" for view in model.views))
            for module, target in targets.items():
                rows, columns = target.shape
                self._check_factor(tensors[f"{module}.lora_A"], (rank, columns))
                self._check_factor(tensors[f"{module}.lora_B"], (rows, rank))
        scales = {tensor.name.rpartition(".")[0]: scale for tensor in self.tensors}
        return ResolvedAdapter(AdapterData(self.name, self.tensors, scales, "lora_config.json"))

    def _fields(self) -> Fields:
        outer = Fields(str(self.config_path), self.config)
        if not isinstance(self.config.get("lora_config"), dict):
            raise outer.invalid("lora_config", "an object that holds r, alpha and the enable_* switches")
        return outer.section("lora_config")

    def _check_keys(self, targets: dict[str, Target]) -> None:
        expected = {f"{module}.lora_{side}" for module in targets for side in "AB"}
        found = {tensor.name for tensor in self.tensors}
        differences = {"Missing": expected - found, "Unexpected": found - expected}
        if found != expected:
            details = " ".join(f"{kind}: {listed(keys)}." for kind, keys in differences.items() if keys)
            raise LorabakeError(
                "unmatched_keys" if found - expected else "incomplete_adapter",
                f"{self.files[0]} must hold exactly lora_A and lora_B for each layer that its config targets. "
                f"{details} Use the config and the base model that it was trained with.",
            )

    def _check_factor(self, factor: Tensor, shape: tuple[int, int]) -> None:
        where = f"{self.files[0]}: {factor.name}"
        if factor.shape != shape:
            message = f"{where} has the shape {list(factor.shape)}, but the model and the config's r ask for"
            raise LorabakeError("shape_mismatch", f"{message} {list(shape)}. Use those that it was trained with.")
        if factor.type not in _FLOAT_TYPES:
            raise LorabakeError("unsupported", f"{where} must be floating point, but is {factor.type}.")
        if not _is_finite(factor):
            raise LorabakeError("not_finite", f"{where} holds NaN or infinity. Use an earlier checkpoint.")


def _find_targets(fields: Fields, model: ModelTargets) -> dict[str, Target]:
    """The layers that the config targets. Without a model, only the config is checked."""
    layers = _linear_layers(model)
    targets: dict[str, Target] = {}
    is_any_enabled = False
    for group in _GROUPS:
        if not _is_enabled(fields, group):
            continue
        is_any_enabled = True
        names = _listed_names(fields, group, model)
        for root in group.roots if model.layout else ():
            under_root = {module: _name_under(root, module) for module in layers}
            if missing := names - set(under_root.values()):
                raise _no_such_layers(fields, group, root, missing, model)
            targets |= {module: layers[module] for module, name in under_root.items() if name in names}
    if not is_any_enabled:
        switches = ", ".join(group.switch for group in _GROUPS)
        raise LorabakeError("invalid_config", f"{fields.label} targets no layer: one of {switches} must be true.")
    return targets


def _linear_layers(model: ModelTargets) -> dict[str, Target]:
    weights = (name for name in sorted(model.names()) if name.endswith(".weight"))
    found = ((name, model.parameter(name)) for name in weights if not name.endswith("embed_tokens.weight"))
    return {name.removesuffix(".weight"): target for name, target in found if target and len(target.shape) == 2}


def _name_under(root: str, module: str) -> str | None:
    if not root:
        return module
    return module.rpartition(".")[2] if module.startswith(f"{root}.") else None


def _is_enabled(fields: Fields, group: _Group) -> bool:
    value = fields.values.get(group.switch, False)
    if not isinstance(value, bool):
        raise fields.invalid(group.switch, "true or false")
    return value


def _listed_names(fields: Fields, group: _Group, model: ModelTargets) -> set[str]:
    if group.name_list not in fields.values:
        is_version_2 = any(view.config.get("architecture") == "voxcpm2" for view in model.views)
        has_fusion = is_version_2 or model.weight(_ONLY_IN_VERSION_2)
        return {name for name in group.default_names if has_fusion or name != _ONLY_IN_VERSION_2}
    names = fields.values[group.name_list]
    if not (isinstance(names, list) and names and all(isinstance(name, str) and name for name in names)):
        raise fields.invalid(group.name_list, "a non-empty list of non-empty names")
    return set(names)


def _no_such_layers(fields: Fields, group: _Group, root: str, missing: set[str], model: ModelTargets) -> LorabakeError:
    is_half_given = len(model.views) == 1 and model.views[0].format == "gguf"
    remedy: Remedy | str = (
        Remedy("voxcpm_files") if is_half_given else "use the VoxCPM model that the adapter was trained on"
    )
    place = f"under {root}" if root else "at the model's root"
    problem = f"{fields.label}: {group.name_list} has names that match no linear layer {place}: {listed(missing)}"
    return LorabakeError("wrong_model", advise(problem, remedy))


def _check_base(module: str, stored: Sequence[Tensor], is_gguf: bool) -> None:
    for tensor in stored:
        if not (tensor.nbytes and (tensor.type in _FLOAT_TYPES or (is_gguf and is_quantized(tensor.type)))):
            found = f"is {tensor.type}" if tensor.nbytes else "is empty"
            raise LorabakeError(
                "unsupported",
                f"The base weight of {module} must be floating point and have data, but {found}. Merge into the "
                "original checkpoint, or into its GGUF files.",
            )


def _is_finite(tensor: Tensor) -> bool:
    content = tensor.read_f32()
    # NaN and infinity have all exponent bits set, which leaves their top byte one of two values.
    top_bytes = content[3::4]
    if b"\x7f" not in top_bytes and b"\xff" not in top_bytes:
        return True
    return all(map(math.isfinite, memoryview(content).cast("f")))
