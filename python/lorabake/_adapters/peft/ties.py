"""An embedding table that is the output head too. The merge follows the forward pass of the unmerged model."""

from collections.abc import Sequence

from lorabake._adapters.peft.keys import PeftModule
from lorabake._adapters.targets import ModelTargets, lies_in
from lorabake._adapters.tensors import are_equal, transposed
from lorabake._base.names import GGUF_EMBEDDING, PEFT_PREFIX
from lorabake._core import Tensor
from lorabake._families.layout import Tie

_TOKEN_PARTS = ("token_rows", "token_indices")
# With `ensure_weight_tying`, the head's factors are the embedding's, transposed and exchanged.
_HEAD_FACTORS = {"lora_embedding_A": "lora_B.weight", "lora_embedding_B": "lora_A.weight"}


def resolve_tie(modules: list[PeftModule], tie: Tie, saved_modules: Sequence[str], model: ModelTargets) -> bool:
    """Returns whether both sides end up the same, in which case the head's keys are taken out of `modules`."""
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
    head.parts = {role: part for role, part in head.parts.items() if role == "bias"}
    head.scale = None
    return True


def lost_tie_warnings(modules: Sequence[PeftModule], model: ModelTargets, label: str) -> list[str]:
    """Trainable tokens are saved once for both sides, and some GGUFs of tied models store a head all the same."""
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
