"""A calibrated merge: record the layers' inputs, round with them, and measure the result on other text."""

import hashlib
import json
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from lorabake import _core
from lorabake._base.dtypes import bits, is_quantized
from lorabake._base.errors import LorabakeError
from lorabake._base.files import scratch_folder
from lorabake._base.remedies import Message, Remedy, advise
from lorabake._base.reports import Effect, Report
from lorabake._base.text import first_of
from lorabake._calibrate import child, stand_ins
from lorabake._calibrate.activations import BYTES_PER_VALUE, Rows, read_inputs
from lorabake._calibrate.effect import bytes_to_measure, measure_effect, token_progress
from lorabake._calibrate.hessian import attach_hessians, wants_hessian
from lorabake._calibrate.llama import ModelFile
from lorabake._calibrate.recording import Recording
from lorabake._calibrate.samples import (
    ChatFrame,
    Sample,
    TextFormat,
    Tokenizer,
    check_enough,
    count_tokens,
    pieces_of,
    take,
)
from lorabake._calibrate.texts import Corpus, Dialogue, read_corpus
from lorabake._merge.plan import Plan
from lorabake._merge.tensor_types import widened
from lorabake._merge.tensors import PlannedTensor
from lorabake._models.files import OpenedModel, open_model
from lorabake._models.view import MAIN_ROLE
from lorabake._output.destination import Destination

DEFAULT_TOKENS = 8192

_SHARE_OF_FILE = 0.75  # at most; the model's own text is the rest, so that a narrow file spoils no other subject
_MOST_FILE_WEIGHT = 25  # a short file's tokens count up to so many times, to make up its share
_PIECE_CHARACTERS = 2048  # a long text is sampled in such pieces
_RECORDING_TYPE = "Q8_0"
_SHARES_AN_INPUT = re.compile(r"\.(attn_[kv]|ffn_gate\w*)\.weight$")  # with attn_q, or with ffn_up

_POOR, _GOOD = 0.8, 0.9  # effect kept
_WIDER_TYPES = ("Q3_K", "Q4_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0")


class _Text(NamedTuple):
    seen: list[Sample]
    unseen: list[Sample]  # empty if the file has too little left over
    frame: ChatFrame | None


@dataclass(frozen=True)
class _Tokenizing:
    file: ModelFile
    text_format: TextFormat
    corpus: Corpus | None
    seen_tokens: int
    unseen_tokens: int

    def __call__(self, advance: child.Advance) -> _Text:
        tokenizer = Tokenizer(self.file, self.text_format)
        samples = tokenizer.samples(self.corpus) if self.corpus else iter(())
        seen = take(samples, self.seen_tokens)
        unseen = take(samples, self.unseen_tokens, scored_only=True)
        is_enough = 2 * count_tokens(unseen) >= self.unseen_tokens
        return _Text(seen, unseen if is_enough else [], tokenizer.chat_frame())


class Calibration:
    """Making one reads the text and the model's vocabulary, and raises every refusal that can be foreseen."""

    def __init__(self, plan: Plan, models: Mapping[str, OpenedModel], destination: Destination) -> None:
        self._plan, self._destination, options = plan, destination, plan.options
        self._base = stand_ins.runnable(models, "Calibration")
        self._model = next(model for model in plan.models if model.role == MAIN_ROLE)
        self._tensors = list(filter(wants_hessian, self._model.tensors.values()))
        if not self._tensors:
            problem = f"Calibration rounds to quantized types, and this merge writes none of {self._base.view.label}"
            raise LorabakeError("unsupported", advise(f"{problem} in one", "do without it", Remedy("type", "q4_0")))
        if others := [t.name for t in plan.tensors() if t.role != MAIN_ROLE and wants_hessian(t)]:
            self._model.warnings.append(f"Only the language model is calibrated, and not {first_of(others)}.")
        self._tokens = options.calibrate_tokens or DEFAULT_TOKENS
        self._unseen_tokens = min(max(self._tokens // 16, 128), 1024)
        self._format = stand_ins.text_format(self._base.view, self._model.metadata)
        corpus = None if options.calibration_file is None else _shuffled(read_corpus(options.calibration_file))
        self._path = corpus.path if corpus else None
        share = int(self._tokens * _SHARE_OF_FILE)
        with stand_ins.vocabulary_of(self._model, self._base, options) as file:
            self._text = child.call(_Tokenizing(file, self._format, corpus, share, self._unseen_tokens), file.label)
        if corpus:
            check_enough(self._text.seen, corpus, Remedy("calibrate_auto"))
        self._effect: Effect | None = None
        self._warnings: list[Message] = []
        if options.dry_run:
            self._check_space()

    @property
    def record(self) -> dict[str, Any]:
        """For the provenance: the number of tokens, and the hash of those that came from the file."""
        seen = [sample.tokens for sample in self._text.seen]
        return {
            "tokens": self._tokens,
            "text": hashlib.sha256(json.dumps(seen).encode()).hexdigest() if seen else "auto",
        }

    @contextmanager
    def around_writing(self, root: Path) -> Iterator[None]:
        """Calibrates the plan before the block writes it into `root`, and measures the result after.

        The temporary files lie in `root`: on the output's disk, and where the next run clears them if this is killed.
        """
        plan = self._plan
        self._check_space()
        with scratch_folder(root) as factors:
            with scratch_folder(root) as inputs:
                unseen = self._record(inputs)
                self._attach(read_inputs(inputs), factors)
            yield
            for tensor in self._tensors:
                tensor.hessians = ()  # closes their file, which Windows cannot remove while it is open
        with scratch_folder(root) as folder:
            merged = open_model(root / self._destination.places[MAIN_ROLE].weights[0])
            merged = replace(merged, view=replace(merged.view, label=self._destination.path.name))
            path = self._path if self._text.unseen else None
            self._effect = measure_effect(self._base, plan.bound, merged, unseen, path, folder, plan.options)
            del merged  # Windows cannot move an open file
        self._warnings += _loss_warnings(plan, self._effect)

    def completed(self, report: Report) -> Report:
        warnings = [*report.warnings, *self._plan.options.worded(self._warnings)]
        return replace(report, effect=self._effect, warnings=warnings)

    def _record(self, folder: Path) -> list[Sample]:
        """Records the inputs in `folder`, and returns the text to measure on."""
        text, options = self._text, self._plan.options
        seen = count_tokens(text.seen)
        own = max(self._tokens - seen, int(self._tokens * (1 - _SHARE_OF_FILE)))
        due = own * _SHARE_OF_FILE / (1 - _SHARE_OF_FILE)
        weight = min(due / max(sum(sum(sample.weights) for sample in text.seen), 1), _MOST_FILE_WEIGHT)
        unseen = 0 if text.unseen else self._unseen_tokens
        advance = token_progress(options, "running", seen + own + unseen)
        names = [tensor.name for tensor in self._tensors]
        with stand_ins.stand_in(self._base, self._plan.bound, _RECORDING_TYPE, folder, options) as file:
            length = self._format.context_length
            job = Recording(file, folder, names, text.seen, weight, own, unseen, text.frame, length)
            return child.call(job, file.label, advance) or text.unseen

    def _attach(self, inputs: Mapping[str, list[Rows]], folder: Path) -> None:
        if not inputs:
            problem = f"No input reached the tensors that this merge quantizes, such as {self._tensors[0].name}"
            raise LorabakeError("unsupported", f"{problem}, so there is nothing to calibrate. Merge without it.")
        if idle := [tensor.name for tensor in self._tensors if tensor.name not in inputs]:
            self._warnings.append(f"No input reached {first_of(idle)}, so the rounding there is not calibrated.")
        attach_hessians(self._plan, inputs, folder)

    def _check_space(self) -> None:
        view = self._base.view
        used = view.metadata.get(f"{view.gguf_architecture}.expert_used_count")
        experts = used if isinstance(used, int) else 1
        owners = (tensor for tensor in self._tensors if not _SHARES_AN_INPUT.search(tensor.name))
        columns = sum(tensor.shape[-1] * (experts if "down_exps" in tensor.name else 1) for tensor in owners)
        recording = stand_ins.stand_in_bytes(view, _RECORDING_TYPE) + self._tokens * columns * BYTES_PER_VALUE
        output = sum(tensor.nbytes for tensor in self._plan.tensors())
        needed = max(recording, bytes_to_measure(view, self._unseen_tokens)) + output
        stand_ins.check_space(self._destination.path.parent, needed, "Write the output to a disk with more room")


def _shuffled(corpus: Corpus) -> Corpus:
    """The passages in a fixed random order, with long texts in pieces, so that the first few stand for them all."""
    passages: list[str | Dialogue] = []
    for passage in corpus.passages:
        passages += pieces_of(passage, _PIECE_CHARACTERS) if isinstance(passage, str) else [passage]
    numbers = random.Random(0)  # of its methods, only `random` is the same in every version of Python
    return corpus._replace(passages=sorted(passages, key=lambda _: numbers.random()))


def _loss_warnings(plan: Plan, effect: Effect) -> list[Message]:
    """If the effect is poor, names the smallest type that would do. The loss goes with the square of the noise."""
    if effect.kept is None or effect.kept >= _POOR:
        return []
    tensors = [t for t in plan.tensors() if (t.is_touched or t.is_retyped) and is_quantized(t.type)]
    allowed = _noise_power(plan, tensors) * (1 - _GOOD) / (1 - effect.kept)

    def stored_as(name: str) -> list[PlannedTensor]:
        return [replace(tensor, type=widened(tensor, name)) for tensor in tensors]

    sizes = {name: sum(tensor.nbytes for tensor in stored_as(name)) for name in (*_WIDER_TYPES, "F16")}
    now = sum(tensor.nbytes for tensor in tensors)
    larger = sorted((name for name in _WIDER_TYPES if sizes[name] > now), key=sizes.__getitem__)
    wider = next((name for name in larger if _noise_power(plan, stored_as(name)) <= allowed), "F16")
    size = sum(tensor.nbytes for tensor in plan.tensors()) - now + sizes[wider]
    problem = f"The merged model keeps {max(effect.kept, 0):.0%} of the adapter's effect"
    if is_narrowed := any(bits(tensor.type) < bits(tensor.source.type) for tensor in tensors):
        problem += ", counting as lost all that quantizing the model changes"
    problem += f". The smallest type that is estimated to keep {_GOOD:.0%} is {wider}, at {size / 1e6:,.1f} MB"
    return [advise(problem, Remedy("type" if is_narrowed else "merged_type", wider.lower()))]


def _noise_power(plan: Plan, tensors: list[PlannedTensor]) -> float:
    """The sum of the squares of the tensors' noise in a plain merge, on a sample of their rows."""
    tasks = [_core.Task(t.role, t.name, type=t.type, importance=t.importance, scale_in=t.scale_in) for t in tensors]
    result = plan.bound.model.run(tasks, mode="sample", threads=plan.options.thread_count)
    return sum((tensor.noise or 0) ** 2 for tensor in result.tensors)
