"""Adapters that are one file. Their scale is in their tensors or in their header."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from lorabake._adapters.fields import MAX_CONFIG_VALUES, Fields
from lorabake._adapters.folders import doubtful_config
from lorabake._adapters.modules import Module, group_by_module, scales_of, tensors_of
from lorabake._adapters.opened import OpenedAdapter, ResolvedAdapter
from lorabake._adapters.peft import ACTIVATED_LORA, PeftConfig
from lorabake._adapters.targets import ModelTargets
from lorabake._adapters.tensors import are_equal
from lorabake._adapters.voxcpm import VOXCPM_PREFIXES
from lorabake._base.errors import LorabakeError
from lorabake._base.json_files import count_values, json_or_none, object_or_empty, parse_json
from lorabake._base.names import DIFFUSERS_CONFIG_KEY, PEFT_PREFIX
from lorabake._base.patterns import Budget
from lorabake._base.remedies import Message
from lorabake._base.text import first_of
from lorabake._core import AdapterData, gguf_adapter
from lorabake._families import diffusion

_MAX_COMPONENTS = 16
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class LlamaCppAdapter(OpenedAdapter):
    convention = "llama.cpp"

    def _resolve(self, model: ModelTargets) -> ResolvedAdapter:
        assert self.weights.gguf_header
        if any(key == "adapter.alora.invocation_tokens" for key, _, _ in self.weights.gguf_header.records):
            raise LorabakeError("unsupported", f"{self.path} cannot be merged: {ACTIVATED_LORA}")
        return ResolvedAdapter(gguf_adapter(self.name, self.weights.gguf_header))


class SingleFileAdapter(OpenedAdapter):
    def _resolve(self, model: ModelTargets) -> ResolvedAdapter:
        warnings: list[Message] = []
        grouped = group_by_module(self.tensors)
        if model.layout and model.layout.has_denoiser:
            grouped = self._without_copies(grouped, warnings)
        modules = [module for module in grouped if module.algorithm]
        configs, scale_source = _header_configs(self.metadata, str(self.path))
        for module in modules:
            if (prefix := max(filter(module.name.startswith, configs), key=len, default=None)) is not None:
                path = module.name[len(prefix) :].removeprefix(PEFT_PREFIX)
                module.scale = configs[prefix].scale_of(module, path, rank_is_optional=True)
        unscaled = [module for module in modules if module.scale is None and not module.states_scale]
        self._check_needs_no_config(unscaled, model, warnings)
        if unscaled and configs:
            warnings.append(
                f"{self.path}: the header's alpha is for keys that start with {' or '.join(configs)}, so "
                f"{len(unscaled)} modules, such as {unscaled[0].name}, are merged at scale 1. If their factors "
                "were not scaled when they were renamed, multiply the strength by alpha / rank."
            )
        elif unscaled:
            self._warn_of_recorded_alpha(unscaled[0], warnings)
        self._warn_of_whole_lokr(
            [module for module in modules if module.is_whole_lokr and module.scale is None], warnings
        )
        self._warn_of_split_qkv(warnings)
        scales = scales_of(modules)
        data = AdapterData(self.name, tensors_of(grouped), scales, scale_source if scales else "")
        return ResolvedAdapter(data, tuple(warnings))

    def _without_copies(self, modules: Sequence[Module], warnings: list[Message]) -> list[Module]:
        """A file that is meant for several loaders may hold each layer under the prefix of each."""
        firsts: dict[str, Module] = {}
        copies: dict[str, Module] = {}
        for module in (module for module in modules if module.algorithm):
            first = firsts.setdefault(diffusion.bare_path(module.name), module)
            if first is not module and _are_alike(first, module):
                copies[module.name] = module
        if copies:
            warnings.append(f"{self.path} repeats {first_of(copies)} under another prefix. Each is merged once.")
        return [module for module in modules if module.name not in copies]

    def _warn_of_split_qkv(self, warnings: list[Message]) -> None:
        """kohya joins the parts' factors into one pair of three or four times the rank, and leaves alpha as it was."""
        if str(object_or_empty(self.metadata.get("ss_network_args")).get("split_qkv")).lower() == "true":
            warnings.append(
                f"{self.path} was trained with split_qkv. As in other loaders, its fused layers get a third or a "
                r"quarter of the trained scale. To restore that, use --rules 'attn\.qkv=3,linear1=4'."
            )

    def _check_needs_no_config(self, unscaled: Sequence[Module], model: ModelTargets, warnings: list[Message]) -> None:
        nearby = doubtful_config(self.path) if unscaled else None
        from_peft = next((module for module in unscaled if module.name.startswith(PEFT_PREFIX)), None)
        if from_peft and (nearby or not self._is_published_alone(model)):
            raise LorabakeError("invalid_config", _missing_peft_config(str(self.path), from_peft))
        if any(module.name.startswith(VOXCPM_PREFIXES) for module in unscaled):
            raise LorabakeError(
                "invalid_config",
                f"{self.path} has VoxCPM's keys, whose scale is in a config that is missing. Put the "
                "lora_config.json that was saved with it beside it, in a folder of their own.",
            )
        if from_peft:
            warnings.append(
                f"{self.path} has PEFT's keys and no alpha, so it is merged at scale 1, as image and video programs "
                "load it. If it was trained with an alpha other than its rank, multiply the strength by alpha / rank."
            )
        elif nearby:
            warnings.append(
                f"{self.path} is merged at scale 1, without {nearby}, which may belong to other weights in that "
                "folder. If it is this adapter's, put the two in a folder of their own."
            )

    def _is_published_alone(self, model: ModelTargets) -> bool:
        """Adapters for denoisers go round as one file. Under PEFT's own file name, though, a config was left behind."""
        is_for_denoiser = model.layout.has_denoiser if model.layout else diffusion.adapter_family(self.shapes)
        return bool(is_for_denoiser) and not self.path.name.lower().startswith("adapter_model")

    def _warn_of_recorded_alpha(self, module: Module, warnings: list[Message]) -> None:
        """A training record outlives a conversion that folds alpha into the factors, so it is never applied."""
        for entry in ("ss_network_alpha", "lora_alpha"):
            alpha = _recorded_number(self.metadata, entry)
            if alpha and module.rank and alpha != module.rank:
                warnings.append(
                    f"{self.path} has no alpha tensors and is merged at scale 1, but its header records {entry} "
                    f"{alpha:g} for rank {module.rank}. If no conversion has folded that into the factors, "
                    f"multiply the strength by {alpha / module.rank:.4g}."
                )
                return

    def _warn_of_whole_lokr(self, modules: Sequence[Module], warnings: list[Message]) -> None:
        """With both factors whole, LyCORIS trains at scale 1, and OneTrainer at alpha / dim."""
        dimension = _recorded_number(self.metadata, "ss_network_dim")
        alphas = (_alpha_of(module) for module in modules if dimension and not module.get("scale"))
        alpha = next((alpha for alpha in alphas if alpha and not math.isclose(alpha, dimension, rel_tol=0.01)), None)
        if alpha:
            warnings.append(
                f"{self.path} is a LoKr with both factors whole, which is merged at scale 1, as LyCORIS trains it. "
                f"Some trainers use alpha / dim instead, here {alpha:g}/{dimension:g}, and the file does not say "
                f"which applies. If the result is far too strong or weak, use strength {alpha / dimension:.4g}."
            )


def _are_alike(first: Module, second: Module) -> bool:
    pairs = ((part, second.parts[role]) for role, part in first.parts.items())
    return first.parts.keys() == second.parts.keys() and all(are_equal(*pair) for pair in pairs)


def _missing_peft_config(label: str, module: Module) -> str:
    rank = module.rank or "RANK"
    alpha_field = "lora_alpha" if module.algorithm == "LORA" else "alpha"
    return (
        f"{label} has PEFT's keys, whose scale is in a config that is missing. Put the adapter_config.json that was "
        "saved with it beside it, in a folder of their own. If there is none, write one: "
        f'{{"peft_type": "{module.algorithm}", "r": {rank}, "{alpha_field}": {rank}}} gives scale 1.'
    )


def _header_configs(metadata: Mapping[str, Any], label: str) -> tuple[dict[str, PeftConfig], str]:
    """diffusers' PEFT configs by the prefix of the keys that each is for, and where in the header they were."""
    if isinstance(text := metadata.get(DIFFUSERS_CONFIG_KEY), str):
        source = f"the header's {DIFFUSERS_CONFIG_KEY}"
        entries = parse_json(text, f"{label}: {source}", MAX_CONFIG_VALUES)
    else:
        source = "the header's lora_alpha"
        prefixes = {key.removesuffix("lora_alpha") for key in metadata if key.endswith(".lora_alpha")}
        flat = {key: value for key, value in metadata.items() if key[: key.find(".") + 1] in prefixes}
        if sum(count_values(value) for value in flat.values() if isinstance(value, str)) > MAX_CONFIG_VALUES:
            message = f"{label}: the config in its header is over the limit of {MAX_CONFIG_VALUES:,} values."
            raise LorabakeError("invalid_config", message)
        entries = {key: _flat_value(value) for key, value in flat.items()}
    sections: dict[str, dict[str, Any]] = {}
    for key, value in entries.items():
        prefix = key[: key.find(".") + 1]
        sections.setdefault(prefix, {})[key[len(prefix) :]] = value
    if len(sections) > _MAX_COMPONENTS:
        raise LorabakeError("invalid_config", f"{label}: {source} describes over {_MAX_COMPONENTS} components.")
    with_alpha = ((prefix, values) for prefix, values in sections.items() if values.keys() & {"lora_alpha", "alpha"})
    where, budget = f"{label}, {source}", Budget()
    return {prefix: PeftConfig(Fields(where, values), budget) for prefix, values in with_alpha}, source


def _flat_value(text: object) -> object:
    """Header entries are strings, which writers make with `json.dumps` or with `str`."""
    if not isinstance(text, str):
        return text
    spelled = _PYTHON_CONSTANTS.get(text) or text.replace("'", '"')
    value = json_or_none(spelled)
    return text if value is None and spelled.strip() != "null" else value


def _recorded_number(metadata: Mapping[str, Any], entry: str) -> float:
    """0 where there is none."""
    try:
        number = float(metadata.get(entry, 0))
    except (TypeError, ValueError):
        return 0
    return number if math.isfinite(number) else 0


def _alpha_of(module: Module) -> float | None:
    alpha = module.get("alpha")
    return struct.unpack("f", alpha.read_f32())[0] if alpha and math.prod(alpha.shape) == 1 else None
