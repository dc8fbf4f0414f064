"""Layers that transformers holds as `[in, out]`, such as GPT-2's `Conv1D`. Their factors keep the usual shapes."""

from collections.abc import Sequence

from lorabake._adapters.peft.config import PeftConfig
from lorabake._adapters.peft.keys import PeftModule
from lorabake._adapters.targets import ModelTargets
from lorabake._adapters.tensors import transposed
from lorabake._base.errors import LorabakeError
from lorabake._base.names import CONV1D_LAYERS
from lorabake._families.layout import Target


def orient_saved_weights(modules: Sequence[PeftModule], model: ModelTargets) -> None:
    """A saved weight is as transformers held it, while a known family's targets are all `[out, in]`."""
    assert model.layout
    suspects = [module for module in modules if model.layout.has_transposed_experts or module.leaf in CONV1D_LAYERS]
    for module in suspects:
        for role, tensor in module.parts.items():
            target = model.parameter(tensor.name) if len(tensor.shape) in (2, 3) else None
            if target and len(target.shape) == len(tensor.shape) and is_held_transposed(module, target, model):
                module.parts[role] = transposed(tensor)


def is_held_transposed(module: PeftModule, target: Target, model: ModelTargets) -> bool:
    assert model.layout
    if target.stacked:
        return model.layout.has_transposed_experts
    if module.leaf not in CONV1D_LAYERS or model.layout.is_generic:
        return False
    return model.layout.has_converted_conv1d or all(placement.transposed for placement in target.placements)


def orient_factors(modules: Sequence[PeftModule], config: PeftConfig, model: ModelTargets) -> None:
    """For a model of no known family, whose targets are as they are stored.

    PEFT decides layer by layer and saves one `fan_in_fan_out`, so shapes come first and the flag second.
    """
    is_flagged = config.fields.switch("fan_in_fan_out")
    if is_flagged and config.method in ("IA3", "OFT"):
        raise LorabakeError(
            "unsupported",
            f"{config.fields.label} sets fan_in_fan_out for {config.method}, on a model whose family is unknown. "
            "Merge into the model's folder, with its config.json, or merge it in PEFT.",
        )
    shapes = [(module, shape) for module in modules if (shape := _fitting_product(module, model))]
    by_shape = [(module, shape != _stored_shape(module, model)) for module, shape in shapes if shape[0] != shape[1]]
    verdicts = [(module, swap) for module, swap in by_shape if not swap or is_flagged or module.leaf in CONV1D_LAYERS]
    evidence: dict[str, set[bool]] = {}
    for module, swap in verdicts:
        evidence.setdefault(module.leaf, set()).add(swap)
    overall = {is_flagged}.union(*evidence.values())
    for module, shape in shapes:
        if shape[0] == shape[1]:
            verdicts.append((module, _only_verdict(evidence.get(module.leaf, overall), module, config)))
    for module, swap in verdicts:
        if swap:
            _transpose_change(module)


def _stored_shape(module: PeftModule, model: ModelTargets) -> tuple[int, ...]:
    target = model.weight(module.name)
    return tuple(target.shape) if target else ()


def _fitting_product(module: PeftModule, model: ModelTargets) -> tuple[int, int] | None:
    """The shape of B·A, if the stored weight has that shape or its transpose."""
    if not (pair := module.matrix_pair()):
        return None
    shape = (pair[1].shape[0], pair[0].shape[1])
    return shape if _stored_shape(module, model) in (shape, shape[::-1]) else None


def _only_verdict(verdicts: set[bool], module: PeftModule, config: PeftConfig) -> bool:
    if len(verdicts) > 1:
        raise LorabakeError(
            "unsupported",
            f"{config.fields.label}: fan_in_fan_out does not hold for all of this model's layers, and {module.name} "
            "is square, so nothing tells which way round it is stored. Merge it in PEFT, with merge_and_unload().",
        )
    return True in verdicts


def _transpose_change(module: PeftModule) -> None:
    if not module.get("lora_magnitude_vector"):
        module.transpose_product()
        return
    # An embedding's pair means just this: the transposed product, with DoRA's norms down the columns.
    for side in "AB":
        if factor := module.pop(f"lora_{side}.weight"):
            module.put(f"lora_embedding_{side}", factor)
