"""A layer's experts, stored in one of four ways and adapted in any of them.

separate   experts.N.gate_proj.weight                                [out, in]
paired     experts.N.gate_up_proj.weight                             [2·out, in], gate rows first
stacks     switch_mlp.gate_proj.weight (GGUF and MLX)                [experts, out, in]
fused      experts.gate_up_proj, experts.down_proj (transformers)    [experts, 2·out, in], gate rows first
"""

import re
from collections.abc import Iterator, Sequence

from lorabake._families.hints import Hints
from lorabake._families.language.orders import evens_then_odds
from lorabake._families.layout import Target
from lorabake._families.placements import (
    Parameters,
    add_aliases,
    concatenate,
    inverse,
    refused,
    split,
    stack,
    take_rows,
    transpose,
    unstack,
)

# Each part with its name in Mixtral's checkpoints.
_PARTS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_STACKS = ("switch_mlp.{}.weight", "experts.{}.weight", "experts.{}", "experts.switch_glu.{}.weight")
_GATE_UP = ("experts.gate_up_proj", "experts.gate_up_proj.weight", "input_linear.weight")
_DOWN = ("experts.down_proj", "experts.down_proj.weight", "output_linear.weight")

_LAYER = re.compile(r"(|.*?\.)(?:experts|switch_mlp|input_linear|output_linear)\.")
_ANY_EXPERT_KEY = r"(?<!shared_)experts|switch_mlp|_exps|put_linear"
_SEPARATE_EXPERT_KEY = r"experts[._]\d"
_PAIRED_EXPERT_KEY = r"experts[._](\d+[._]gate_up_proj|(gate_up|down)_projs)"
_ALTERNATING = (
    "this checkpoint alternates the gate and up rows of its experts, so only an adapter for experts.gate_up_proj as "
    "a whole can be merged. Merge this one into the model's GGUF"
)
_UNKNOWN_ORDER = (
    "this model alternates the gate and up rows of its experts, and a trainer that saves them under this name may "
    "not. Merge it with the program that trained it"
)


def are_stored_transposed(parameters: Parameters) -> bool | None:
    """Whether fused experts are `[experts, in, out]`. The two shapes of a layer always tell; None without a pair."""
    for name, gate_up in parameters.items():
        if gate_up.stacked and name.endswith(_GATE_UP[0]):
            down = parameters.get(name.removesuffix(_GATE_UP[0]) + _DOWN[0])
            if down and down.stacked:
                return gate_up.shape[2] == 2 * down.shape[1]
    return None


def transpose_stacks(parameters: Parameters) -> None:
    """Transposes every matrix of every stack."""
    for name, target in parameters.items():
        if target.stacked:
            parameters[name] = stack([transpose(expert) for expert in unstack(target)])


def add_experts(parameters: Parameters, hints: Hints, is_alternating: bool) -> None:
    """Adds the experts in each way that an adapter may reach them. All ways would be tens of thousands of targets."""
    if not hints.may_reach(_ANY_EXPERT_KEY):
        return
    with_separate = hints.may_reach(_SEPARATE_EXPERT_KEY)
    # Only for an adapter that has them, since they would put the largest models' layout files over their limit.
    with_paired = bool(hints.shapes) and hints.may_reach(_PAIRED_EXPERT_KEY)
    parents = dict.fromkeys(
        match[1]
        for name, target in parameters.items()
        if (target.stacked or "experts.0." in name) and (match := _LAYER.match(name))
    )
    for parent in parents:
        add_aliases(parameters, list(_spellings(parameters, parent, is_alternating, with_separate, with_paired)))


def _spellings(
    parameters: Parameters, parent: str, is_alternating: bool, with_separate: bool, with_paired: bool
) -> Iterator[tuple[str, Target]]:
    parts = {part: found for part in _PARTS if (found := _stored_part(parameters, parent, part))}
    paired = _separate(parameters, parent, "gate_up_proj")
    gate_up = stack(paired) if paired else _first_stack(parameters, parent, _GATE_UP)
    if gate_up and gate_up.shape[1] % 2 == 0:
        parts = _halves(gate_up, is_alternating) | parts
    elif (gates := parts.get("gate_proj")) and (ups := parts.get("up_proj")) and _same_shapes(gates, ups):
        gate_up = stack([_fused(gate, up, is_alternating) for gate, up in zip(gates, ups, strict=True)])
    if gate_up:
        yield from ((parent + name, gate_up) for name in _GATE_UP[::2])
    if gate_up and with_paired:
        lists = {"{}.gate_up_proj": unstack(refused(gate_up, _UNKNOWN_ORDER) if is_alternating else gate_up)}
        if is_alternating:  # Unsloth's lists for gpt-oss, whose rows are in the checkpoint's order
            lists |= {"gate_up_projs.{}": unstack(gate_up), "down_projs.{}": parts.get("down_proj", [])}
        for form, experts in lists.items():
            yield from ((f"{parent}experts.{form.format(index)}.weight", one) for index, one in enumerate(experts))

    for part, experts in parts.items():
        stacked = stack(experts)
        names = [name.format(part) for name in _STACKS]
        yield from ((parent + name, stacked) for name in ([*names, *_DOWN[::2]] if part == "down_proj" else names))
        if with_separate:
            # Only Mixtral and its kin use the numbered names, and they alone use this parent.
            spellings = (part, _PARTS[part]) if parent.endswith("block_sparse_moe.") else (part,)
            for name in spellings:
                yield from ((f"{parent}experts.{index}.{name}.weight", one) for index, one in enumerate(experts))


def _stored_part(parameters: Parameters, parent: str, part: str) -> list[Target]:
    names = [name.format(part) for name in _STACKS]
    if stacked := _first_stack(parameters, parent, [*names, *_DOWN] if part == "down_proj" else names):
        return unstack(stacked)
    return _separate(parameters, parent, part) or _separate(parameters, parent, _PARTS[part])


def _separate(parameters: Parameters, parent: str, name: str) -> list[Target]:
    """Each expert's matrix of this name, if they are all alike."""
    experts: list[Target] = []
    while expert := parameters.get(f"{parent}experts.{len(experts)}.{name}.weight"):
        experts.append(expert)
    return experts if all(len(one.shape) == 2 and one.shape == experts[0].shape for one in experts) else []


def _first_stack(parameters: Parameters, parent: str, names: Sequence[str]) -> Target | None:
    return next((target for name in names if (target := parameters.get(parent + name)) and target.stacked), None)


def _halves(gate_up: Target, is_alternating: bool) -> dict[str, list[Target]]:
    half = gate_up.shape[1] // 2
    # Every second row is no rectangle, and a placement for each row would be millions.
    experts = unstack(refused(gate_up, _ALTERNATING) if is_alternating else gate_up)
    gates, ups = zip(*(split(expert, (half, half)) for expert in experts), strict=True)
    return {"gate_proj": list(gates), "up_proj": list(ups)}


def _same_shapes(gates: Sequence[Target], ups: Sequence[Target]) -> bool:
    return len(gates) == len(ups) and gates[0].shape == ups[0].shape


def _fused(gate: Target, up: Target, is_alternating: bool) -> Target:
    both = concatenate([gate, up])
    return take_rows(both, inverse(evens_then_odds(both.shape[0]))) if is_alternating else both
