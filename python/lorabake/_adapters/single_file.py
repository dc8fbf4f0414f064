"""Adapters that are one file. Their scale is in their tensors or in their header."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from lorabake._adapters.fields import MAX_CONFIG_VALUES, Fields
from lorabake._adapters.files import doubtful_config
from lorabake._adapters.modules import Key, Module, are_equal, group_by_module, renamed, scales_of, tensors_of
from lorabake._adapters.opened import OpenedAdapter, ResolvedAdapter
from lorabake._adapters.peft import PeftConfig
from lorabake._adapters.targets import ModelTargets
from lorabake._base.errors import LorabakeError
from lorabake._base.json_files import count_values, json_or_none, parse_json
from lorabake._base.names import DIFFUSERS_CONFIG_KEY, PEFT_PREFIX
from lorabake._base.patterns import Budget
from lorabake._base.remedies import Message
from lorabake._base.text import first_of
from lorabake._core import AdapterData, Tensor, apply_header, check_adapter_scales, gguf_adapter
from lorabake._families import diffusion

_MAX_COMPONENTS = 16
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class LlamaCppAdapter(OpenedAdapter):
    convention = "llama.cpp"

    def _resolve(self, model: ModelTargets) -> ResolvedAdapter:
        assert self.weights.gguf_header
        data = gguf_adapter(self.name, self.weights.gguf_header)
        return _checked(self, data, [])


class SingleFileAdapter(OpenedAdapter):
    def _resolve(self, model: ModelTargets) -> ResolvedAdapter:
        warnings: list[Message] = []
        grouped = group_by_module(*self._respelled(model))
        if model.layout and model.layout.has_denoiser:
            grouped = self._without_copies(grouped, warnings)
        modules = [module for module in grouped if module.algorithm]
        configs, scale_source = _header_configs(self.metadata, str(self.path), self._harmless_fields())
        for module in modules:
            if (prefix := max(filter(module.name.startswith, configs), key=len, default=None)) is not None:
                path = module.name[len(prefix) :].removeprefix(PEFT_PREFIX)
                module.scale = configs[prefix].scale_of(module, path, rank_is_optional=True)
        scales = scales_of(modules)
        data = AdapterData(self.name, tensors_of(grouped), scales, scale_source if scales else "")
        nearby_config = str(doubtful_config(self.path) or "") if self.files else ""
        if self.lacks_header and not all(module.get("alpha") or module.get("scale") for module in modules):
            warnings.append(
                f"{self.path} has factors without an alpha, which are merged at scale 1. If it came from a file, whose "
                "header may hold the alpha, give that as the Adapter's metadata; metadata={} says that there is none."
            )
        return _checked(self, data, warnings, list(configs), nearby_config, self._is_published_alone(model))

    def _respelled(self, model: ModelTargets) -> tuple[Sequence[Tensor], Sequence[Key]]:
        """The tensors and their keys, renamed where the family's table says what a trainer's spelling means."""
        family = diffusion.family_named(model.layout.family if model.layout else diffusion.adapter_family(self.shapes))
        tensors = self.tensors
        for pattern, new in family.respellings.items():
            matches = ((tensor, re.fullmatch(pattern, tensor.name)) for tensor in tensors)
            tensors = [renamed(tensor, match.expand(new)) if match else tensor for tensor, match in matches]
        return tensors, [Key.parse(tensor.name) for tensor in tensors] if family.respellings else self.weights.keys

    def _harmless_fields(self) -> list[str]:
        """SimpleTuner notes when it keeps the halves of MiniMax H3's gated layer swapped, under diffusers' name."""
        return [] if any(".ff.net.0.proj." in key for key in self.shapes) else ["swiglu_gate_first"]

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

    def _is_published_alone(self, model: ModelTargets) -> bool:
        """Whether it is for a denoiser, whose adapters are shared as one file, and is not under PEFT's file name."""
        is_for_denoiser = model.layout.has_denoiser if model.layout else diffusion.adapter_family(self.shapes)
        return bool(is_for_denoiser) and not self.path.name.lower().startswith("adapter_model")


def _checked(
    adapter: OpenedAdapter,
    data: AdapterData,
    warnings: Sequence[Message],
    configured_prefixes: Sequence[str] = (),
    nearby_config: str = "",
    is_published_alone: bool = False,
) -> ResolvedAdapter:
    """`data` with what the trainer's header settles. Refuses it if a scale is still unknown."""
    label = str(adapter.path)
    data, header_doubts = apply_header(data, label, adapter.metadata)
    scale_doubts = check_adapter_scales(
        data,
        label,
        adapter.metadata,
        configured_prefixes=configured_prefixes,
        nearby_config=nearby_config,
        is_published_alone=is_published_alone,
    )
    return ResolvedAdapter(data, (*warnings, *header_doubts, *scale_doubts))


def _are_alike(first: Module, second: Module) -> bool:
    pairs = ((part, second.parts[suffix]) for suffix, part in first.parts.items())
    return first.parts.keys() == second.parts.keys() and all(are_equal(*pair) for pair in pairs)


def _header_configs(
    metadata: Mapping[str, Any], label: str, harmless: Sequence[str]
) -> tuple[dict[str, PeftConfig], str]:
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
    return {prefix: PeftConfig(Fields(where, values), budget, harmless) for prefix, values in with_alpha}, source


def _flat_value(text: object) -> object:
    """Header entries are strings, which writers make with `json.dumps` or with `str`."""
    if not isinstance(text, str):
        return text
    spelled = _PYTHON_CONSTANTS.get(text) or text.replace("'", '"')
    value = json_or_none(spelled)
    return text if value is None and spelled.strip() != "null" else value
