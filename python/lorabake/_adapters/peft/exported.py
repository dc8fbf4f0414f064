"""Adapters in PEFT's form that PEFT did not save: a trainer's own module names, and factors that experts share.

A shared factor is stored once, with 1 as its axis of experts. The other factor is either a stack beside it, or one
matrix in each of the modules `experts.N.NAME`.
"""

import re
from collections.abc import Sequence

from lorabake._adapters.modules import strided, strides_of
from lorabake._adapters.peft.weights import PeftModule
from lorabake._adapters.targets import ModelTargets
from lorabake._adapters.trainers import Trainer

_FACTORS = ("lora_A.weight", "lora_B.weight")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+\.")


def without_placeholders(modules: Sequence[PeftModule], trainers: Sequence[Trainer]) -> list[PeftModule]:
    """Leaves out the empty pairs that a trainer saves for layers that the model does not have."""
    names = tuple(name for trainer in trainers for name in trainer.placeholders)
    return [
        module
        for module in modules
        if not (module.name.endswith(names) and all(0 in part.shape for part in module.parts.values()))
    ]


def with_own_factors(modules: Sequence[PeftModule]) -> list[PeftModule]:
    """Gives each expert a view of the factor that it shares with the others."""
    lone: dict[str, PeftModule] = {}
    for module in (module for module in modules if module.name.rpartition(".")[0].endswith(".experts")):
        factors = {side: factor for side in _FACTORS if (factor := module.get(side)) and len(factor.shape) == 3}
        count = max((factor.shape[0] for factor in factors.values()), default=0)
        if count == 1 and len(module.parts) == 1:
            lone[module.name] = module
        for side, factor in factors.items():
            if factor.shape[0] == 1 < count:
                module.put(side, strided(factor, (count, *factor.shape[1:]), (0, *strides_of(factor)[1:])))
    taken = set()
    for module in modules if lone else ():
        shared = lone.get(_EXPERT_NUMBER.sub("", module.name))
        for side in _FACTORS:
            if shared and (factor := shared.get(side)) and not module.get(side):
                module.put(side, strided(factor, factor.shape[1:], strides_of(factor)[1:]))
                taken.add(shared.name)
    return [module for module in modules if module.name not in taken]


def take_model_names(modules: Sequence[PeftModule], trainers: Sequence[Trainer], model: ModelTargets) -> None:
    """Gives each pair that has a trainer's own name the model's."""
    for module in modules:
        if name := next(filter(model.weight, other_names(module, trainers)), None):
            module.rename(name)


def other_names(module: PeftModule, trainers: Sequence[Trainer]) -> list[str]:
    """What models call the layer that a trainer saves this pair for, if they call it otherwise."""
    prefix = module.name.removesuffix(module.path)
    renames = (rename for trainer in trainers for rename in trainer.renames) if module.get(_FACTORS[0]) else ()
    return [prefix + found.expand(new) for old, new in renames if (found := re.fullmatch(old, module.path))]
