"""LoRA on bare parameters (`target_parameters`), which are mostly stacks of experts.

With E experts, A is `[E·r, in]` and B is `[out, E·r]`. Expert e has rows `e·r ...` of A, but columns `e::E` of B:
PEFT's order is `rank_major`. Some trainers have saved B `grouped_by_expert`, with its columns `e·r ...` too.
"""

from collections.abc import Sequence

from lorabake._adapters.fields import Fields
from lorabake._adapters.modules import strided, strides_of
from lorabake._adapters.peft.config import EXPERT_ORDER_FIELD, PeftConfig
from lorabake._adapters.peft.weights import PeftModule, is_held_transposed
from lorabake._adapters.targets import ModelTargets
from lorabake._adapters.trainers import Trainer
from lorabake._adapters.trainers.schema import ExpertPacking
from lorabake._base.errors import LorabakeError
from lorabake._base.text import listed

# Keys do not name the parameter. Wrappers nest in the order that the module declares its parameters, first innermost.
_DECLARATION_ORDER = ("gate_up_proj", "gate_up_proj_bias", "gate_proj", "up_proj", "down_proj", "down_proj_bias")

_GROUPED, _RANK_MAJOR = "grouped_by_expert", "rank_major"


def check_stacked_factors(modules: Sequence[PeftModule], model: ModelTargets, label: str) -> None:
    """Refuses factors with an axis of experts, which exporters write, where a slice may be stored either way round."""
    if not (model.layout and (model.layout.is_generic or model.layout.has_transposed_experts)):
        return
    if stack := next((module for module in modules if module.stack_pair() and model.weight(module.name)), None):
        raise LorabakeError(
            "unsupported",
            f"{label}: the factors of {stack.name} have an axis of experts, and in this model nothing tells how their "
            "rows lie in the stored experts. Merge it with the program that trained it.",
        )


def resolve_parameters(
    modules: Sequence[PeftModule], config: PeftConfig, trainers: Sequence[Trainer], model: ModelTargets
) -> None:
    """Gives each pair on a bare parameter that parameter's name, its scale, and an axis of experts if it has one."""
    targeted = config.fields.names("target_parameters")
    wrappers: dict[str, list[PeftModule]] = {}
    for module in modules:
        if module.matrix_pair():
            wrappers.setdefault(module.name, []).append(module)
    stacks = []
    for nested in wrappers.values():
        nested.sort(key=lambda module: -module.depth)
        parameters = _parameters_of(nested, targeted, config, model)
        for module, parameter in zip(nested, parameters, strict=False):
            if _bind(module, parameter, config, model):
                stacks.append(module)
    if stacks and model.layout:
        _arrange(stacks, config, next((row for row in trainers if row.expert_packing), None), model)


def _parameters_of(
    nested: Sequence[PeftModule], targeted: Sequence[str], config: PeftConfig, model: ModelTargets
) -> list[str]:
    module = nested[0]
    names = {name.rpartition(".")[2] for name in targeted if _is_parameter_of(module, name, model)}
    if not names and len(nested) == 1:
        return []
    if len(names) != len(nested):
        raise config.disagreement(f"targets {len(names)} parameters of {module.name}, which has {len(nested)} pairs")
    if len(names) == 1:
        return list(names)
    if not names.issubset(_DECLARATION_ORDER):
        raise LorabakeError(
            "unsupported",
            f"{config.fields.label} targets several parameters of {module.name} ({listed(names)}), and only the "
            "model's code tells which pair belongs to which. Merge it in PEFT, with merge_and_unload().",
        )
    return sorted(names, key=_DECLARATION_ORDER.index)


def _is_parameter_of(module: PeftModule, targeted: str, model: ModelTargets) -> bool:
    owner, _, parameter = targeted.rpartition(".")
    if owner:
        return f".{module.path}".endswith(f".{owner}")
    # A lone name fits any module that has such a parameter, and not one that has such a layer.
    return module.leaf == "experts" or parameter == "weight" or bool(model.parameter(f"{module.name}.{parameter}"))


def _bind(module: PeftModule, parameter: str, config: PeftConfig, model: ModelTargets) -> bool:
    """Returns whether the parameter is a stack."""
    pair = module.matrix_pair()
    assert pair
    down, up = pair
    path = f"{module.path}.{parameter}"
    rank = config.rank_for(path)
    experts, remainder = divmod(down.shape[0], rank)
    target = model.parameter(f"{module.name}.{parameter}")
    expected = experts if target is None else target.shape[0] if len(target.shape) == 3 else 1
    if remainder or experts != expected:
        each = f" for each of {expected} experts" if expected > 1 else ""
        raise config.disagreement(f"gives {path} the rank {rank}{each}, but its lora_A has {down.shape[0]} rows")
    if up.shape[1] != down.shape[0]:
        raise LorabakeError("shape_mismatch", f"{down.name} {list(down.shape)} does not fit its B {list(up.shape)}.")
    module.scale = config.scale_for(path, rank)
    if parameter != "weight":
        module.rename(f"{module.name}.{parameter}")
    if experts == 1 and (target is None or len(target.shape) != 3):
        # On a bare matrix, B·A has the shape that transformers holds it in.
        if target and is_held_transposed(module, target, model):
            module.transpose_product()
        return False
    (down_row, down_column), (up_row, up_column) = strides_of(down), strides_of(up)
    module.put("lora_A.weight", strided(down, (experts, rank, down.shape[1]), (rank * down_row, down_row, down_column)))
    module.put("lora_B.weight", strided(up, (experts, up.shape[0], rank), (up_column, up_row, experts * up_column)))
    return True


def _arrange(stacks: Sequence[PeftModule], config: PeftConfig, trainer: Trainer | None, model: ModelTargets) -> None:
    """Gives each expert its own columns of B, and turns B·A the way of the expert's slice.

    B·A is the change of a slice, or its transpose. One adapter does it one way, so any oblong stack tells.
    """
    packing = trainer.expert_packing if trainer else None
    evidence = {verdict for module in stacks if (verdict := _is_transposed_by_shape(module, model)) is not None}
    if not evidence and not any(model.weight(module.name) for module in stacks):
        return
    is_transposed = evidence == {True} if evidence else None
    orders = [_recorded_order(module, config, packing) for module in stacks]
    for module, order in zip(stacks, orders, strict=True):
        if order == _GROUPED:
            _regroup(module)
        elif order is None and trainer and packing and _may_be_grouped(module, packing, is_transposed, model):
            raise LorabakeError(
                "unsupported",
                f"{config.fields.label} does not say in which order {trainer.name} saved the experts of {module.name}, "
                f'and the wrong one would scramble them, in PEFT too. Set "{EXPERT_ORDER_FIELD}" in it to "{_GROUPED}" '
                f'if {packing.when_grouped}, and to "{_RANK_MAJOR}" otherwise.',
            )
    if is_transposed is None:
        goes_by_order = packing is not None and packing.groups_if_transposed
        is_transposed = _GROUPED in orders if goes_by_order else _is_transposed_by_release(stacks[0], config, model)
    for module in stacks if is_transposed else ():
        module.transpose_product()


def _recorded_order(module: PeftModule, config: PeftConfig, packing: ExpertPacking | None) -> str | None:
    """The config's word for the order of this stack. It may stand for each parameter or for all, and in two places."""
    places: list[Fields] = []
    for fields in (config.fields, config.fields.section("auto_mapping")):
        if packing and packing.record:
            places.append(fields.section(packing.record).section("parameters").section(module.leaf))
        places.append(fields)
    orders = [(fields, order) for fields in places if (order := fields.text(EXPERT_ORDER_FIELD))]
    for fields, order in orders:
        if order == "mixed":
            problem = f"{fields.label}: the layers differ in the order of their experts, and it does not say how"
            raise LorabakeError("unsupported", f"{problem}. Merge it in the process that trained it.")
        if order not in (_GROUPED, _RANK_MAJOR):
            raise fields.invalid(EXPERT_ORDER_FIELD, f'"{_GROUPED}" or "{_RANK_MAJOR}"')
        if order != orders[0][1]:
            raise config.disagreement(f"gives the experts of {module.name} both values of {EXPERT_ORDER_FIELD}")
    return orders[0][1] if orders else None


def _may_be_grouped(
    module: PeftModule, packing: ExpertPacking, is_transposed: bool | None, model: ModelTargets
) -> bool:
    if packing.groups_if_transposed and not is_transposed:
        return is_transposed is None
    up = module.get("lora_B.weight")
    assert up
    experts, _, rank = up.shape
    return min(experts, rank) > 1 and model.architecture not in packing.spared_architectures


def _regroup(module: PeftModule) -> None:
    up = module.get("lora_B.weight")
    assert up
    column, row, _ = strides_of(up)
    module.put("lora_B.weight", strided(up, up.shape, (up.shape[2] * column, row, column)))


def _is_transposed_by_shape(module: PeftModule, model: ModelTargets) -> bool | None:
    target, down, up = model.weight(module.name), module.get("lora_A.weight"), module.get("lora_B.weight")
    if not (target and down and up) or up.shape[1] == down.shape[2]:
        return None
    product, wanted = (up.shape[1], down.shape[2]), tuple(target.shape[1:])
    return wanted != product if wanted in (product, product[::-1]) else None


def _is_transposed_by_release(module: PeftModule, config: PeftConfig, model: ModelTargets) -> bool:
    """Up to 0.18 PEFT adds the transpose to the slice that transformers holds; since, only in flagged modules."""
    assert model.layout
    release = config.release
    is_early = release.number < (0, 19, 0)
    is_flagged = model.layout.flags_experts
    is_between_releases = is_early and release.is_development and release.number > (0, 18, 0) and not is_flagged
    is_unknown_model = not is_early and model.layout.is_generic and not any(view.model_type for view in model.views)
    if is_between_releases or is_unknown_model:
        doubt = "the model's kind is unknown" if is_unknown_model else "a development build of PEFT saved it"
        remedy = "Merge into its folder, or merge it" if is_unknown_model else "Merge it"
        raise LorabakeError(
            "unsupported",
            f"{config.fields.label}: the experts of {module.name} are square and {doubt}, so nothing tells whether "
            f"the change is transposed. {remedy} with the build of PEFT that trained it.",
        )
    return (is_early or is_flagged) != model.layout.has_transposed_experts
