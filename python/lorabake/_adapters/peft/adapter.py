"""The steps from a PEFT folder to named tensors and explicit scales."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from lorabake._adapters.fields import Fields
from lorabake._adapters.modules import Key, renamed, scales_of, tensors_of
from lorabake._adapters.opened import OpenedAdapter, ResolvedAdapter
from lorabake._adapters.peft.announced import check_announced
from lorabake._adapters.peft.config import MODEL_DEPENDENT_FIELDS, PeftConfig
from lorabake._adapters.peft.experts import check_stacked_factors, resolve_parameters
from lorabake._adapters.peft.exported import other_names, take_model_names, with_own_factors, without_placeholders
from lorabake._adapters.peft.rope import check_order_is_known, possible_exporter, restore_rope_rows
from lorabake._adapters.peft.weights import (
    PeftModule,
    grow_for_tokens,
    lost_tie_warnings,
    orient_factors,
    orient_saved_weights,
    read_modules,
    resolve_algorithms,
    resolve_tie,
)
from lorabake._adapters.targets import ModelTargets
from lorabake._base.errors import LorabakeError
from lorabake._base.names import PEFT_PREFIX
from lorabake._base.patterns import Budget
from lorabake._core import AdapterData, Tensor

# Every language model has these, so one that is not found is a misfit, never a new head.
_NEVER_NEW = ("lm_head", "embed_out", "embed_tokens", "output", "shared")
_FACTOR = re.compile(r"lora_(down|up)\.weight|lora_embedding_[AB]|(hada|lokr)_\w+|oft_R\.weight")
_SIDE_PREFIX = re.compile(r"^(module\.)?base_model\.(model\.)?")


class PeftAdapter(OpenedAdapter):
    convention = "PEFT"
    takes_side_files = True

    @cached_property
    def _own_modules(self) -> Sequence[PeftModule]:
        return self._read_modules(self.tensors, self.files[0])

    @cached_property
    def _modules(self) -> Sequence[PeftModule]:
        """With the weights of the side files, whose keys come with all of PEFT's prefix, a part of it, or none."""
        if not self.side_files:
            return self._own_modules
        sides = (tensor for file in self.side_files for tensor in file.tensors)
        prefixed = (renamed(tensor, PEFT_PREFIX + _SIDE_PREFIX.sub("", tensor.name)) for tensor in sides)
        return self._read_modules([*self.tensors, *prefixed], self.path)

    def _read_modules(self, tensors: Sequence[Tensor], source: Path) -> Sequence[PeftModule]:
        return with_own_factors(without_placeholders(read_modules(tensors, str(source)), self.trainers))

    def _parsable_tensors(self) -> Sequence[Tensor]:
        return tensors_of(self._modules)

    def _resolve(self, model: ModelTargets) -> ResolvedAdapter:
        config = self._read_config()
        self._check_gathered()
        modules = [replace(module, parts=dict(module.parts)) for module in self._modules]  # the steps change them
        check_stacked_factors(modules, model, str(self.files[0]))
        take_model_names(modules, self.trainers, model)
        resolve_parameters(modules, config, self.trainers, model)
        layers = [module for module in modules if module.scale is None]
        for module in layers:
            if module.algorithm:
                module.scale = _layer_scale(module, config)
        check_announced(self._own_modules, config, self.trainers, model)
        if exporter := possible_exporter(modules, self.config, self.trainers):
            if exporter in self.trainers:
                restore_rope_rows(modules, exporter, model, str(self.path))
            else:
                check_order_is_known(exporter, model, str(self.config_path))
        resolve_algorithms(modules, config, model)
        warnings = _default_alpha_warnings(config)
        keeps_tied, new_tensors = False, []
        if model.layout:
            if model.layout.is_generic:
                orient_factors(layers, config, model)
            orient_saved_weights(modules, model)
            saved_modules = config.fields.names("modules_to_save")
            for tie in model.layout.ties:
                keeps_tied |= resolve_tie(modules, tie, saved_modules, model)
            grow_for_tokens(modules, model)
            warnings += lost_tie_warnings(modules, model, str(self.path))
            new_tensors = _take_new_heads(modules, config, model)
        scale_source = self.config_path.name + (" (rank-stabilised)" if config.fields.switch("use_rslora") else "")
        data = AdapterData(self.name, tensors_of(modules), scales_of(modules), scale_source)
        return ResolvedAdapter(data, tuple(warnings), keeps_tied, tuple(new_tensors))

    def why_needs_model(self, resolved: ResolvedAdapter) -> str | None:
        if field := next((name for name in MODEL_DEPENDENT_FIELDS if self.config.get(name)), None):
            return f"its config sets {field}"
        if stack := next((module for module in self._modules if module.stack_pair()), None):
            return f"the factors of {stack.path} have an axis of experts"
        if own := next((module for module in self._modules if other_names(module, self.trainers)), None):
            return f"{own.path} is its trainer's own name for a layer"
        if possible_exporter(self._modules, self.config, self.trainers):
            return "the order of its rows in q_proj and k_proj depends on the model"
        matrices = (tensor.name for tensor in resolved.data.tensors if len(tensor.shape) > 1)
        saved = next((name for name in matrices if Key.parse(name).suffix in ("", "set_weight")), None)
        return saved and f"it holds the whole of {saved}"

    def _read_config(self) -> PeftConfig:
        fields = Fields(str(self.config_path), self.config)
        if not self.config.keys() & {"peft_type", "lora_alpha"}:
            raise LorabakeError(
                "invalid_config",
                f"{fields.label} has neither PEFT's peft_type nor MLX's lora_parameters, so nothing says how its "
                "numbers make a scale. Merge it with the program that wrote it.",
            )
        return PeftConfig(fields, Budget(), [name for trainer in self.trainers for name in trainer.harmless_fields])

    def _check_gathered(self) -> None:
        if piece := next(filter(None, map(_sign_of_sharding, self._modules)), None):
            raise LorabakeError(
                "invalid_file",
                f"{self.path}: {piece}, as when a sharded training run saves without gathering the weights. Save the "
                "adapter again from the gathered model.",
            )


def _sign_of_sharding(module: PeftModule) -> str | None:
    for suffix, part in module.parts.items():
        if part.shape == (0,):
            return f"{part.name} is empty"
        if len(part.shape) == 1 and _FACTOR.fullmatch(suffix):
            return f"{part.name} is a flat run of {part.shape[0]:,} numbers where a matrix belongs"
    if (pair := module.matrix_pair()) and pair[0].shape[0] < pair[1].shape[1]:
        return f"{pair[0].name} has {pair[0].shape[0]} rows for the {pair[1].shape[1]} columns of its lora_B"
    return None


def _default_alpha_warnings(config: PeftConfig) -> list[str]:
    alpha_field = config.algorithm.alpha_field
    if config.algorithm.ranked_factors and alpha_field not in config.fields.values:
        return [f"{config.fields.label} has no {alpha_field}, so PEFT's default of 8 is used."]
    return []


def _layer_scale(module: PeftModule, config: PeftConfig) -> float:
    if not module.is_attention_output:
        return config.scale_of(module, module.path)
    # `out_proj` has the rank and alpha of the attention around it. Releases before 0.22 added its change twice.
    number, is_development = config.release
    was_added_twice = number < ((0, 21, 1) if is_development else (0, 22, 0))
    return config.scale_of(module, module.path.removesuffix(".out_proj")) * (2 if was_added_twice else 1)


def _check_head(tensors: Sequence[Tensor], config: PeftConfig) -> None:
    """Refuses an empty weight, which could claim any number of rows, and so of the model's labels."""
    for tensor in tensors:
        if tensor.name.endswith(".weight") and not (tensor.shape and tensor.nbytes):
            raise config.disagreement(f"saves a new head, but {tensor.name} has the shape {list(tensor.shape)}")


def _take_new_heads(modules: Sequence[PeftModule], config: PeftConfig, model: ModelTargets) -> list[Tensor]:
    """Takes out of `modules`, and returns, the tensors of saved top-level modules that the base lacks."""
    saved = config.saved_modules
    by_root: dict[str, list[PeftModule]] = {}
    for module in modules:
        by_root.setdefault(module.path.partition(".")[0], []).append(module)
    new_tensors = []
    for root, members in by_root.items():
        tensors = tensors_of(members)
        if not root.endswith(saved) or root in _NEVER_NEW or any(member.algorithm for member in members):
            continue
        if not any(model.parameter(tensor.name) for tensor in tensors):
            _check_head(tensors, config)
            new_tensors += [renamed(tensor, tensor.name.removeprefix(PEFT_PREFIX)) for tensor in tensors]
            for member in members:
                member.parts.clear()
    return new_tensors
