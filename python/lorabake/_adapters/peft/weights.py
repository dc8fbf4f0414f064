"""PEFT's tensors as modules, and the steps that rewrite them in place into what the core reads."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lorabake._adapters.algorithms import ALGORITHMS
from lorabake._adapters.fields import is_index
from lorabake._adapters.modules import (
    Key,
    Module,
    are_equal,
    integers,
    renamed,
    scalar,
    strided,
    strides_of,
    transposed,
)
from lorabake._adapters.peft.config import ModulePatterns, PeftConfig
from lorabake._adapters.targets import ModelTargets, lies_in
from lorabake._base.errors import LorabakeError
from lorabake._base.names import CONV1D_LAYERS, GGUF_EMBEDDING, PEFT_PREFIX
from lorabake._core import Tensor
from lorabake._families.layout import Target, Tie

_BASE_LAYER = ".base_layer"
_BASE_LAYERS = re.compile(r"(\.base_layer)+$")
_TORCH_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

# A state dict that was saved by hand still has the adapter's name after each of these.
_NAMED_SUFFIXES = "|".join(suffix for row in ALGORITHMS.values() for suffix in row.named_suffixes)
_ADAPTER_NAME = re.compile(rf"(\.(?:{_NAMED_SUFFIXES}))\.(?!(?:weight|bias)$)[^.]+(?=(?:\.weight|\.bias)?$)")
_SAVED_COPY = re.compile(r"\.modules_to_save(?:\.[^.]+(?=\.))?(?=\.)")
_PREFIXES = re.compile(rf"^(?:module\.)?(?:{re.escape(PEFT_PREFIX)})+")
# The untrained copies that wrappers keep, and what MonteCLoRA and VeLoRA need only in training.
_UNUSED = re.compile(r"\.(original_module|trainable_tokens_original|lora_monteclora_sampler|lora_velora_embed)(\.|$)")

MAX_TOKEN_TABLES = 16
_DEFAULT_SERIES_TERMS = 5

_TOKEN_PARTS = ("token_rows", "token_indices")
# With `ensure_weight_tying`, the head's factors are the embedding's, transposed and exchanged.
_HEAD_FACTORS = {"lora_embedding_A": "lora_B.weight", "lora_embedding_B": "lora_A.weight"}


# Keys, without the levels that PEFT's wrappers and PyTorch's add to a module's path


@dataclass
class PeftModule(Module):
    depth: int = 0  # how many wrappers of the same module lie around this one
    is_attention_output: bool = False  # the `out_proj` inside a wrapped `nn.MultiheadAttention`
    is_saved_copy: bool = False  # its keys still have the level that `modules_to_save` adds

    @property
    def path(self) -> str:
        """What the config's names and patterns are compared with."""
        return self.name.removeprefix(PEFT_PREFIX)


def read_modules(tensors: Iterable[Tensor], label: str) -> list[PeftModule]:
    """Groups the trained tensors by module, under the names that `save_pretrained()` would give them."""
    modules: dict[tuple[str, int], PeftModule] = {}
    for tensor in tensors:
        if _UNUSED.search(tensor.name):
            continue
        wrapped_key = _tidied(tensor.name)
        key = _without(wrapped_key, ("base_layer", "token_adapter"))
        parsed = Key.parse(key)
        name, suffix = parsed.split()
        wrapped_name = (parsed if wrapped_key == key else Key.parse(wrapped_key)).module
        depth = (len(wrapped_name) - len(_BASE_LAYERS.sub("", wrapped_name))) // len(_BASE_LAYER)
        module = modules.setdefault((name, depth), PeftModule(name, depth=depth))
        module.is_attention_output |= wrapped_name.endswith(f"{_BASE_LAYER}.out_proj")
        module.is_saved_copy |= bool(_SAVED_COPY.search(tensor.name))
        if (earlier := module.parts.get(suffix)) and not are_equal(earlier, tensor):
            raise LorabakeError(
                "invalid_file",
                f"{label} holds {key} twice with different values, as a state dict of several adapters does. "
                "Save one adapter, with save_pretrained().",
            )
        module.parts[suffix] = renamed(tensor, key)
    return list(modules.values())


def _tidied(key: str) -> str:
    key = _PREFIXES.sub(PEFT_PREFIX, _without(key, _TORCH_WRAPPERS))
    return _ADAPTER_NAME.sub(r"\1", _SAVED_COPY.sub("", key))


def _without(key: str, components: tuple[str, ...]) -> str:
    if not any(map(key.__contains__, components)):
        return key
    return ".".join(component for component in key.split(".") if component not in components)


# Algorithms whose tensors cannot be read without the config


def resolve_algorithms(modules: Sequence[PeftModule], config: PeftConfig, model: ModelTargets) -> None:
    """Adds to each module's tensors what its algorithm keeps in the config."""
    _resolve_tokens(modules, config)
    _resolve_ia3(modules, config)
    if config.algorithm.peft_type == "OFT":
        _resolve_oft(modules, config, model)


def _resolve_ia3(modules: Sequence[PeftModule], config: PeftConfig) -> None:
    """Makes a convolution's vector a row or a column. It is saved as `[1, n, 1, ...]` for either axis."""
    name = "feedforward_modules"
    expression = config.fields.values.get(name)
    expressions = [f"^(?:{expression})"] if isinstance(expression, str) else []
    patterns = ModulePatterns(expressions, config.fields.label, config.budget)
    endings = () if isinstance(expression, str) else tuple(config.fields.names(name))
    for module in modules:
        if (vector := module.get("ia3_l")) and len(vector.shape) > 2 and math.prod(vector.shape) == vector.shape[1]:
            length, step = vector.shape[1], strides_of(vector)[1]
            scales_inputs = module.path.endswith(endings) or patterns.first_match(module.path)
            module.put("ia3_l", strided(vector, (1, length) if scales_inputs else (length, 1), (step, step)))


def _resolve_oft(modules: Sequence[PeftModule], config: PeftConfig, model: ModelTargets) -> None:
    """Adds the number of series terms, and repeats a shared block for every block of the layer."""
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


def _resolve_tokens(modules: Sequence[PeftModule], config: PeftConfig) -> None:
    """Adds the token numbers. Despite its name, row j of `trainable_tokens_delta` replaces row `indices[j]`."""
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
    name = "token_indices" if config.algorithm.peft_type == "TRAINABLE_TOKENS" else "trainable_token_indices"
    indices = config.fields.values.get(name)
    if isinstance(indices, dict):
        indices = next((value for layer, value in indices.items() if module.path.endswith(layer)), None)
    if not (isinstance(indices, list) and all(map(is_index, indices)) and len(set(indices)) == len(indices)):
        raise config.fields.invalid(name, f"the distinct token numbers of {module.path}")
    return indices


# Layers that transformers holds as [in, out], such as GPT-2's Conv1D. Their factors keep the usual shapes.


def orient_saved_weights(modules: Sequence[PeftModule], model: ModelTargets) -> None:
    """Transposes the saved weights that transformers held as `[in, out]`: a known family's targets never are."""
    assert model.layout
    suspects = [module for module in modules if model.layout.has_transposed_experts or module.leaf in CONV1D_LAYERS]
    for module in suspects:
        for suffix, tensor in module.parts.items():
            target = model.parameter(tensor.name) if len(tensor.shape) in (2, 3) else None
            if target and len(target.shape) == len(tensor.shape) and is_held_transposed(module, target, model):
                module.parts[suffix] = transposed(tensor)


def is_held_transposed(module: PeftModule, target: Target, model: ModelTargets) -> bool:
    assert model.layout
    if target.stacked:
        return model.layout.has_transposed_experts
    if module.leaf not in CONV1D_LAYERS or model.layout.is_generic:
        return False
    return model.layout.has_converted_conv1d or all(placement.transposed for placement in target.placements)


def orient_factors(modules: Sequence[PeftModule], config: PeftConfig, model: ModelTargets) -> None:
    """Transposes the changes to `[in, out]` layers, in a model of no known family, whose targets are as stored.

    PEFT decides layer by layer and saves one `fan_in_fan_out`, so shapes come first and the flag second.
    """
    is_flagged = config.fields.switch("fan_in_fan_out")
    if is_flagged and config.algorithm.needs_orientation:
        raise LorabakeError(
            "unsupported",
            f"{config.fields.label} sets fan_in_fan_out for {config.algorithm.peft_type}, on a model whose family is "
            "unknown. Merge into the model's folder, with its config.json, or merge it in PEFT.",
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


# An embedding table that is the output head too. The merge follows the forward pass of the unmerged model.


def resolve_tie(modules: list[PeftModule], tie: Tie, saved_modules: Sequence[str], model: ModelTargets) -> bool:
    """Gives both sides of a tie what they share. If they end up the same, drops the head's keys and returns true."""
    targets = [(module, model.weight(module.name)) for module in modules]
    embeddings = [module for module, target in targets if lies_in(target, tie.embedding)]
    heads = [module for module, target in targets if lies_in(target, tie.head)]
    if not (embeddings or heads) or len(embeddings) > 1 or len(heads) > 1:
        return False
    embedding = embeddings[0] if embeddings else _add_side(modules, heads[0], tie.embedding, model)
    head = heads[0] if heads else _add_side(modules, embedding, tie.head, model)
    # `modules_to_save` trains a copy. Any other saved table is loaded into the one parameter that both sides share.
    for source, other in ((embedding, head), (head, embedding)):
        if not any(f"{name}." in f"{source.path}." for name in saved_modules):
            _share(source, other, ("weight",))
    _share(embedding, head, _TOKEN_PARTS)
    if not _are_alike(embedding, head):
        return False
    head.parts = {suffix: part for suffix, part in head.parts.items() if suffix == "bias"}
    head.scale = None
    return True


def grow_for_tokens(modules: Sequence[PeftModule], model: ModelTargets) -> None:
    """Lets a table grow by trained tokens that were saved without it, if they fill every new row."""
    for module in modules:
        indices, target = module.get("token_indices"), model.weight(module.name)
        if indices and target and target.grows == "rows" and not module.get("weight"):
            rows, *others = target.shape
            new = [index for index in memoryview(indices.read_f32()).cast("f") if index >= rows]
            if new and max(new) + 1 == rows + len(new):
                module.put("reshape_weight", integers("shape", [rows + len(new), *others]))
            elif new:
                problem = (
                    f"{module.path} has {rows:,} rows, and the adapter holds only some of those up to {max(new):,.0f}"
                )
                raise LorabakeError("shape_mismatch", f"{problem}. Save it with save_embedding_layers=True.")


def lost_tie_warnings(modules: Sequence[PeftModule], model: ModelTargets, label: str) -> list[str]:
    """Warns where trained tokens, saved once for both sides of a tie, miss the head that a GGUF stores anyway."""
    with_tokens = [module for module in modules if module.get("token_rows")]
    if not (
        model.has_own_gguf_head and len(with_tokens) == 1 and lies_in(model.weight(with_tokens[0].name), GGUF_EMBEDDING)
    ):
        return []
    return [
        f"{label}: its trained tokens go into the embedding alone, since this GGUF has an output head of its own. "
        "If the original model has tie_word_embeddings, merge into that model's folder and convert the result."
    ]


def _add_side(modules: list[PeftModule], other: PeftModule, tensor: str, model: ModelTargets) -> PeftModule:
    names = [name for target in model.stored_in(tensor) for name in target.names]
    prefix = PEFT_PREFIX if other.name.startswith(PEFT_PREFIX) else ""
    modules.append(PeftModule(prefix + next(iter(names), tensor).removesuffix(".weight")))
    return modules[-1]


def _share(source: PeftModule, other: PeftModule, suffixes: Sequence[str]) -> None:
    for suffix in suffixes:
        if (part := source.get(suffix)) and not other.get(suffix):
            other.put(suffix, part)


def _are_alike(embedding: PeftModule, head: PeftModule) -> bool:
    pairs: list[tuple[Tensor | None, Tensor | None]] = [
        (embedding.get(suffix), head.get(suffix)) for suffix in ("weight", *_TOKEN_PARTS)
    ]
    for suffix, head_suffix in _HEAD_FACTORS.items():
        factor = head.get(head_suffix)
        pairs.append((embedding.get(suffix), transposed(factor) if factor and len(factor.shape) == 2 else factor))
    present = [pair for pair in pairs if any(pair)]
    # Anything else, such as DoRA's magnitudes, acts on one side alone.
    has_no_other_parts = len(embedding.parts) == len(head.parts.keys() - {"bias"}) == len(present) > 0
    return (
        has_no_other_parts
        and embedding.scale == head.scale
        and all(first and second and are_equal(first, second) for first, second in present)
    )
