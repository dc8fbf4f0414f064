"""A stack of LoRAs with the stock loader's two strengths, in lorabake's terms; and lorabake's words in the nodes'."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lorabake import Adapter, LorabakeError, Progress, Report, apply_lora, apply_to_copy

# A model and its text encoders are merged as one all-in-one checkpoint, under these prefixes.
MODEL_PREFIX, CLIP_PREFIX = "model.diffusion_model.", "text_encoders."

_ENCODERS = r"(text_encoders|cond_stage_model|conditioner|te)\."
_ALL_LEFT_OUT = "leave out every tensor"
_GIVE_MODEL = r'Give that model too, under the role "\w+"'
_CONNECT, _NOT_SAVED = "To bake them, connect that text encoder to clip", "Text encoders are not saved apart"
_REWORDINGS = {
    r"Merge into a file with apply_lora and merged_type=": "Use the Save node with merged_type=",
    r"Merge into a file with apply_lora, and load that": "Merge it with the lorabake command, or use the stock loader",
    r"skip_unmatched=True": "skip_unmatched",
}

_Callback = Callable[[Progress], object]


class Lora(NamedTuple):
    source: str | Mapping[str, Any]  # a file, or the tensors that a training node hands on
    strength_model: float
    strength_clip: float

    def adapter(self, has_clip: bool) -> Adapter | None:
        """None if it is switched off."""
        model, clip = self.strength_model, self.strength_clip if has_clip else self.strength_model
        metadata = None if isinstance(self.source, str) else {"name": "trained_lora"}
        if not model:
            return Adapter(self.source, clip, rules=[(f"^(?!{_ENCODERS})", 0)], metadata=metadata) if clip else None
        rules = [(f"^{_ENCODERS}", clip / model)] if clip != model else []
        return Adapter(self.source, model, rules=rules, metadata=metadata)


def bake(
    weights: Mapping[str, Any],
    metadata: Mapping[str, Any],
    loras: Sequence[Lora],
    skip_unmatched: bool,
    progress: _Callback | None = None,
) -> tuple[dict[str, Any], str]:
    """New arrays for the weights that the LoRAs change, and a summary for the user."""

    def merge(adapters: Sequence[Adapter], progress: _Callback | None) -> tuple[dict[str, Any], Report]:
        return apply_to_copy(weights, adapters, metadata=metadata, skip_unmatched=skip_unmatched, progress=progress)

    with _reworded_errors(_CONNECT):
        adapters = _in_effect(loras, any(name.startswith(CLIP_PREFIX) for name in weights), merge)
        if not adapters:
            return {}, "No LoRA is switched on."
        merged, report = merge(adapters, progress)
    return {name: array for name, array in merged.items() if array is not weights[name]}, _summary(report, _CONNECT)


def save(
    base: Path,
    has_clip: bool,
    loras: Sequence[Lora],
    output: Path,
    merged_type: str | None,
    skip_unmatched: bool,
    progress: _Callback | None = None,
) -> str:
    """Merges the LoRAs into the model's own file, and returns a summary for the user."""

    def merge(adapters: Sequence[Adapter], progress: _Callback | None) -> Report:
        return apply_lora(
            base, adapters, output, merged_type=merged_type, skip_unmatched=skip_unmatched, progress=progress
        )

    with _reworded_errors(_NOT_SAVED):
        report = merge(_in_effect(loras, has_clip, merge), progress)
    return f"Saved {output.name}, from {base.name}.\n{_summary(report, _NOT_SAVED)}"


def _reworded(message: str, for_absent_encoder: str) -> str:
    """With the remedies that the nodes have, in place of those of lorabake's Python functions."""
    for pattern, words in {**_REWORDINGS, _GIVE_MODEL: for_absent_encoder}.items():
        message = re.sub(pattern, words, message)
    return message


@contextmanager
def _reworded_errors(for_absent_encoder: str) -> Iterator[None]:
    try:
        yield
    except LorabakeError as error:
        raise LorabakeError(error.code, _reworded(str(error), for_absent_encoder)) from None


class _Started(Exception):
    """A merge has found work to do."""


def _stop(_: Progress) -> None:
    raise _Started


def _in_effect(
    loras: Sequence[Lora], has_clip: bool, merge: Callable[[Sequence[Adapter], _Callback], object]
) -> list[Adapter]:
    """A strength of 0 may switch off all that a LoRA has. lorabake would refuse that, where ComfyUI passes it over."""

    def changes_something(adapter: Adapter) -> bool:
        try:
            if any(factor == 0 for _, factor in adapter.rules):
                merge([adapter], _stop)
        except _Started:
            pass
        except LorabakeError as error:
            if _ALL_LEFT_OUT not in str(error):
                raise
            return False
        return True

    return [adapter for lora in loras if (adapter := lora.adapter(has_clip)) and changes_something(adapter)]


def _summary(report: Report, for_absent_encoder: str) -> str:
    lines = [
        f"{adapter.name}: {adapter.tensors} tensors" + ("" if adapter.kept is None else f", {adapter.kept:.0%} kept")
        for adapter in report.adapters
    ]
    return "\n".join([*lines, *(f"Warning: {_reworded(warning, for_absent_encoder)}" for warning in report.warnings)])
