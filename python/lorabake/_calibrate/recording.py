"""Runs the adapted model and records its layers' inputs, on given samples and on text that it writes itself."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lorabake._calibrate.activations import Floats, Recorder
from lorabake._calibrate.child import Advance
from lorabake._calibrate.graph import InputObserver
from lorabake._calibrate.llama import Model, ModelFile, Step
from lorabake._calibrate.samples import WINDOW, ChatFrame, Sample

# Plain text starts from words that commit it to no subject, so that the adapter's own subject can show.
_OPENINGS = (
    *("The", "In", "A", "This", "When", "If", "For", "It", "To", "We", "There", "One", "You", "After", "Each", "I"),
    *("Some", "As", "Note", "1.", "#", "What", "She", "On", "By", "Example", "Most", "Here", "While", "An", "How"),
)
_FEWEST_SEQUENCES, _MOST_SEQUENCES = 4, 32  # written side by side, so that one pass over the weights serves them all
_STEPS = 128
_CHAT_EVERY = 4  # one sequence in so many is a dialogue, if there is a template
_LONGEST_QUESTION = 48


@dataclass(frozen=True)
class Recording:
    """A job for the child. It returns `unseen_tokens` of the model's own text, whose inputs were not recorded."""

    file: ModelFile
    folder: Path
    names: Sequence[str]  # of the weights
    samples: Sequence[Sample]
    sample_weight: float  # what their tokens count, beside those of its own text
    own_tokens: int
    unseen_tokens: int
    frame: ChatFrame | None
    context_length: int

    def __call__(self, advance: Advance) -> list[Sample]:
        model, recorder = Model(self.file), Recorder(self.folder)
        observer = InputObserver(self.names, recorder)
        if self.samples:
            with model.context(1, max(len(sample.tokens) for sample in self.samples), observer) as context:
                for sample in self.samples:
                    observer.count_as([self.sample_weight * weight for weight in sample.weights])
                    for _, logits in context.read(sample.tokens):
                        advance(len(logits))
        writer = _Writer(model, self.frame, min(WINDOW, self.context_length))
        writer.write(self.own_tokens, observer, advance)
        recorder.finish()
        return writer.write(self.unseen_tokens, None, advance)


@dataclass
class _Draft:
    forced: deque[int]  # what comes next, whatever the model predicts
    question_ends: int | None = None  # the length at which the user's turn is cut off, while that is being written
    tokens: list[int] = field(default_factory=list)


class _Writer:
    """Samples at temperature 1, from a fixed seed. In a dialogue the model writes the question too."""

    def __init__(self, model: Model, frame: ChatFrame | None, length: int) -> None:
        self._model, self._length = model, length
        self._frame = frame if frame and 2 * len(frame.before) < length else None
        self._random = np.random.RandomState(0)  # whose stream no version of NumPy changes
        self._drafts = self._new_drafts()

    def write(self, tokens: int, observer: InputObserver | None, advance: Advance) -> list[Sample]:
        if not tokens:
            return []
        count = min(max(tokens // _STEPS, _FEWEST_SEQUENCES), _MOST_SEQUENCES)
        drafts = list(itertools.islice(self._drafts, count))
        written = list(drafts)
        if observer:
            observer.count_as([1] * min(math.ceil(tokens / count), self._length))
        with self._model.context(count, self._length, observer) as context:
            for done in range(0, tokens, count):
                active = drafts[: tokens - done]
                for draft in active:
                    draft.tokens.append(draft.forced.popleft())
                steps = [Step(draft.tokens[-1], len(draft.tokens) - 1, index) for index, draft in enumerate(active)]
                for index, logits in enumerate(context.decode(steps)):
                    if not self._continue(drafts[index], logits):
                        context.forget(index)
                        drafts[index] = next(self._drafts)
                        written.append(drafts[index])
                advance(len(steps))
        return [Sample(draft.tokens) for draft in written if draft.tokens]

    def _new_drafts(self) -> Iterator[_Draft]:
        for number, opening in enumerate(itertools.cycle(_OPENINGS), 1):
            if self._frame and number % _CHAT_EVERY == 0:
                yield _Draft(deque(self._frame.before), len(self._frame.before) + _LONGEST_QUESTION)
            else:
                yield _Draft(deque(self._model.tokenize(opening) or [0]))

    def _continue(self, draft: _Draft, logits: Floats) -> bool:
        """Chooses the draft's next token. False if it is finished."""
        if not draft.forced:
            totals = np.cumsum(np.exp(logits - logits.max()), dtype=np.float64)
            token = int(np.searchsorted(totals, self._random.random_sample() * totals[-1], side="right"))
            is_end = self._model.ends_turn(token)
            if self._frame and draft.question_ends and (is_end or len(draft.tokens) >= draft.question_ends):
                draft.forced, draft.question_ends = deque(self._frame.between), None
            elif not is_end:
                draft.forced.append(token)
        return bool(draft.forced) and len(draft.tokens) < self._length
