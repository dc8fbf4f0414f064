"""Restores transformers' order to the rows of queries and keys, for a trainer whose export leaves some in another.

Within a head of D rows, transformers has the two halves apart: its row j·D/2 + i is the interleaved row 2i + j.
"""

from collections.abc import Mapping, Sequence

from lorabake._adapters.modules import copied, strides_of
from lorabake._adapters.peft.weights import PeftModule
from lorabake._adapters.targets import ModelTargets
from lorabake._adapters.trainers import TRAINERS, Trainer
from lorabake._base.errors import LorabakeError
from lorabake._core import Tensor
from lorabake._families.language.orders import SizeError, Sizes, divide

_HEAD_COUNTS = {"q_proj": "attention.head_count", "k_proj": "attention.head_count_kv"}


def possible_exporter(
    modules: Sequence[PeftModule], config: Mapping[str, object], trainers: Sequence[Trainer]
) -> Trainer | None:
    """The trainer with such an export that wrote this adapter's queries or keys, or may have."""
    if not any(module.leaf in _HEAD_COUNTS for module in modules):
        return None
    for row in TRAINERS:
        if export := row.rope_export:
            begins_alike = tuple(config)[: len(export.first_fields)] == export.first_fields
            if row in trainers or (begins_alike and "task_type" not in config):
                return row
    return None


def check_order_is_known(suspect: Trainer, model: ModelTargets, label: str) -> None:
    """Refuses an adapter that may or may not be this trainer's, where that makes a difference."""
    assert suspect.rope_export
    if model.architecture in suspect.rope_export.trained_in_halves:
        raise LorabakeError(
            "unsupported",
            f"{label} looks like {suspect.name}'s, whose export puts this model's rows of q_proj and k_proj in another "
            f'order. If {suspect.name} wrote it, add "trainer": "{suspect.name}" to it. If not, add "task_type": '
            '"CAUSAL_LM".',
        )


def restore_rope_rows(modules: Sequence[PeftModule], trainer: Trainer, model: ModelTargets, label: str) -> None:
    """The export has parted the halves of `lora_B` in every model, and those of DoRA's magnitudes in none."""
    assert trainer.rope_export
    is_in_halves = model.architecture in trainer.rope_export.trained_in_halves
    suffix = "lora_B.weight" if is_in_halves else "lora_magnitude_vector"
    try:
        for module in (module for module in modules if module.leaf in _HEAD_COUNTS and model.weight(module.name)):
            if model.architecture is None:
                raise SizeError("the model's architecture is unknown")
            if (tensor := module.get(suffix)) and tensor.shape:
                heads = _head_count(_HEAD_COUNTS[module.leaf], model)
                half = divide(tensor.shape[0], 2 * heads)
                module.put(suffix, _exchanged(tensor, heads, *((2, half) if is_in_halves else (half, 2))))
    except SizeError as error:
        raise LorabakeError(
            "unsupported",
            f"{label}: the order in which {trainer.name} saves the rows of q_proj and k_proj depends on the model, and "
            f"{error}. Merge into the model's folder, with its config.json.",
        ) from None


def _head_count(key: str, model: ModelTargets) -> int:
    view = next((view for view in model.views if view.gguf_architecture == model.architecture), model.views[0])
    sizes = Sizes(view.metadata, view.gguf_architecture) if view.gguf_architecture else Sizes(view.text_config)
    return sizes.find(key) or sizes[_HEAD_COUNTS["q_proj"]]


def _exchanged(tensor: Tensor, heads: int, outer: int, inner: int) -> Tensor:
    """Takes the rows as `[heads, outer, inner]`, and returns them as `[heads, inner, outer]`."""
    row, *others = strides_of(tensor)
    shape, strides = (heads, inner, outer, *tensor.shape[1:]), (outer * inner * row, row, inner * row, *others)
    return copied(tensor, shape, strides)
