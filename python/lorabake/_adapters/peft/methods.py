"""What IA3, OFT and trainable tokens need from the config before the core can read their tensors."""

import math
from collections.abc import Sequence

from lorabake._adapters.fields import is_index
from lorabake._adapters.peft.config import PeftConfig
from lorabake._adapters.peft.keys import PeftModule
from lorabake._adapters.peft.patterns import Patterns
from lorabake._adapters.targets import ModelTargets
from lorabake._adapters.tensors import integers, scalar, strided, strides_of
from lorabake._base.errors import LorabakeError

MAX_TOKEN_TABLES = 16
_DEFAULT_SERIES_TERMS = 5


def resolve_ia3(modules: Sequence[PeftModule], config: PeftConfig) -> None:
    """A convolution's vector is `[1, n, 1, ...]` for either axis: only `feedforward_modules` tells which."""
    name = "feedforward_modules"
    expression = config.fields.values.get(name)
    expressions = [f"^(?:{expression})"] if isinstance(expression, str) else []
    patterns = Patterns(expressions, config.fields.label, config.budget)
    endings = () if isinstance(expression, str) else tuple(config.fields.names(name))
    for module in modules:
        if (vector := module.get("ia3_l")) and len(vector.shape) > 2 and math.prod(vector.shape) == vector.shape[1]:
            length, step = vector.shape[1], strides_of(vector)[1]
            scales_inputs = module.path.endswith(endings) or patterns.first_match(module.path)
            module.put("ia3_l", strided(vector, (1, length) if scales_inputs else (length, 1), (step, step)))


def resolve_oft(modules: Sequence[PeftModule], config: PeftConfig, model: ModelTargets) -> None:
    terms = _series_terms(config)
    for module in modules:
        if not (triangles := module.get("oft_R.weight")):
            continue
        module.put("oft_series_terms", scalar("terms", terms))
        target = model.weight(module.name)
        if config.fields.switch("block_share") and target and len(triangles.shape) == 2 and triangles.shape[0] == 1:
            entries = triangles.shape[1]  # b·(b − 1)/2
            block = (1 + math.isqrt(1 + 8 * entries)) // 2
            blocks = math.prod(target.shape[1:]) // block
            module.put("oft_R.weight", strided(triangles, (blocks, entries), (0, strides_of(triangles)[1])))


def _series_terms(config: PeftConfig) -> int:
    fields = config.fields
    uses_series = "use_cayley_neumann" not in fields.values or fields.switch("use_cayley_neumann")
    if "oft_block_size" not in fields.values or (uses_series and config.release.number < (0, 18, 0)):
        raise LorabakeError(
            "unsupported",
            f"{fields.label} is from a PEFT before 0.18, whose OFT computed other rotations from the same numbers. "
            "Merge it with the release that trained it.",
        )
    return fields.count("num_cayley_neumann_terms", _DEFAULT_SERIES_TERMS) if uses_series else 0


def resolve_tokens(modules: Sequence[PeftModule], config: PeftConfig) -> None:
    """Despite its name, row j of `trainable_tokens_delta` replaces the row of token `indices[j]`."""
    if sum(bool(module.get("trainable_tokens_delta")) for module in modules) > MAX_TOKEN_TABLES:
        message = f"{config.fields.label}: its weights are over the limit of {MAX_TOKEN_TABLES} tables of tokens."
        raise LorabakeError("invalid_file", message)
    for module in modules:
        if rows := module.pop("trainable_tokens_delta"):
            indices = _token_indices(module, config)
            if rows.shape[:1] != (len(indices),):
                raise config.disagreement(f"lists {len(indices)} tokens, but {rows.name} is {list(rows.shape)}")
            module.put("token_rows", rows)
            module.put("token_indices", integers("indices", indices))


def _token_indices(module: PeftModule, config: PeftConfig) -> list[int]:
    name = "token_indices" if config.method == "TRAINABLE_TOKENS" else "trainable_token_indices"
    indices = config.fields.values.get(name)
    if isinstance(indices, dict):
        indices = next((value for layer, value in indices.items() if module.path.endswith(layer)), None)
    if not (isinstance(indices, list) and all(map(is_index, indices)) and len(set(indices)) == len(indices)):
        raise config.fields.invalid(name, f"the distinct token numbers of {module.path}")
    return indices
