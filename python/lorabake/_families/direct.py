"""What every model answers to: its tensors' own names, with or without the wrappers that trainers put around it."""

import re
from collections.abc import Iterable, Sequence

from lorabake import _core
from lorabake._base.names import PEFT_PREFIX
from lorabake._families.layout import Component
from lorabake._families.placements import Parameters, add_aliases, named_targets, whole
from lorabake._models.view import ModelView

# Where transformers keeps a model's trunk. A checkpoint or an adapter may have any of these, or none. Longest first.
ROOTS = (
    "model.language_model.model.",
    "model.language_model.",
    "language_model.model.",
    "model.text_model.",
    "language_model.",
    "transformer.",
    "distilbert.",
    "gpt_neox.",
    "roberta.",
    "model.",
    "bert.",
)

_ROOT = re.compile("|".join(map(re.escape, ROOTS)))
_EXPERT_STACK = re.compile(r"(^|\.)(experts|switch_mlp|input_linear|output_linear)\.|(_exps|attn_[kv]_b)\.weight$")
# nn.MultiheadAttention holds its packed projection as bare parameters, and PEFT adapts it under the module's name.
_ATTENTION_PARAMETERS = {".in_proj_weight": ".weight", ".in_proj_bias": ".bias"}


def own_parameters(view: ModelView) -> Parameters:
    """Each stored tensor as it is, under its own name."""
    parameters: Parameters = {}
    for name in view.tensors:
        shape = view.original_shape(name)
        is_stack = len(shape) == 3 and 0 not in shape and _EXPERT_STACK.search(name) is not None
        parameters[name] = whole(name, shape, is_stack)
    return parameters


def add_attention_names(parameters: Parameters) -> None:
    """Adds PEFT's names for the packed projection of `nn.MultiheadAttention`."""
    aliases = [
        (name.removesuffix(ending) + suffix, target)
        for ending, suffix in _ATTENTION_PARAMETERS.items()
        for name, target in parameters.items()
        if name.endswith(ending)
    ]
    add_aliases(parameters, aliases)


def without_root(name: str) -> str:
    """The name without the first of `ROOTS` that begins it."""
    root = _ROOT.match(name)
    return name[root.end() :] if root else name


def add_rootless_names(parameters: Parameters) -> None:
    add_aliases(parameters, [(without_root(name), target) for name, target in parameters.items()])


def wrapped(roots: Iterable[str]) -> list[str]:
    """Each root, without PEFT's prefix and with it."""
    return [wrapper + root for root in roots for wrapper in ("", PEFT_PREFIX)]


def component(view: ModelView, parameters: Parameters, roots: Sequence[str] = ROOTS) -> Component:
    """The whole model as one component, which adapters may address below any of `roots`."""
    # Shortest first, so that a tensor's own name is tried before a shortened one.
    prefixes = sorted(dict.fromkeys([*_core.DIRECT_PREFIXES, *wrapped(["", *roots])]), key=len)
    return Component(view.role, view.role, prefixes, named_targets(parameters))
