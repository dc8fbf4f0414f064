"""Compares a model's predictions with the live adapter's. Runs in the child process, a row of logits at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lorabake._base.errors import LorabakeError
from lorabake._calibrate.activations import Floats
from lorabake._calibrate.child import Advance
from lorabake._calibrate.llama import Model, ModelFile
from lorabake._calibrate.samples import Sample

BYTES_PER_LOGIT = 2

_LOWEST = -1000.0  # below the top logit; its probability is zero, and F16 holds it


class Score(NamedTuple):
    kl: float  # KL(live || this model), per token
    agreement: float  # the share of tokens at which the two have the same top token
    perplexity: float
    exact_answers: int
    vocabulary_size: int


@dataclass(frozen=True)
class Scoring:
    """A job for the child. The first writes the live adapter's logits to `reference`, and later ones read them.

    They are stored in F16, less their maximum, and normalised on reading. That moves a KL by about 1e-7.
    """

    file: ModelFile
    samples: Sequence[Sample]
    reference: Path
    vocabulary_size: int | None  # of the reference; None for the run that writes it

    def __call__(self, advance: Advance) -> Score:
        model, is_live = Model(self.file), self.vocabulary_size is None
        if self.vocabulary_size not in (None, model.vocabulary_size):
            raise LorabakeError("wrong_model", f"{self.file.label} has another vocabulary than the base.")
        divergences, agreements, surprises, exact_answers = [], [], [], 0
        longest = max(len(sample.tokens) for sample in self.samples)
        with model.context(1, longest) as context, self.reference.open("wb" if is_live else "rb") as reference:
            for sample in self.samples:
                scored, foreseen = set(sample.scored), set()
                for start, batch in context.read(sample.tokens):
                    for position in sorted(scored.intersection(range(start, start + len(batch)))):
                        logits = batch[position - start]
                        logits = np.maximum(logits - logits.max(), np.float32(_LOWEST))
                        own, top = _normalised(logits), logits.argmax()
                        if is_live:
                            reference.write(logits.astype(np.float16).data)
                        else:
                            stored = np.frombuffer(reference.read(BYTES_PER_LOGIT * len(own)), np.float16)
                            live = _normalised(stored.astype(np.float32))
                            divergences.append(float(np.sum(np.exp(live) * (live - own))))
                            agreements.append(top == live.argmax())
                        for following in sample.tokens[position + 1 : position + 2]:
                            surprises.append(-float(own[following]))
                            foreseen |= {position + 1} if top == following else set()
                    advance(len(batch))
                # Greedy decoding gives an answer exactly if each of its tokens is the top one after those before it.
                exact_answers += sum(foreseen.issuperset(answer) for answer in sample.answers or ())
        kl, agreement = (0.0, 1.0) if is_live else (max(float(np.mean(divergences)), 0.0), float(np.mean(agreements)))
        perplexity = float(np.exp(min(float(np.mean(surprises or [0.0])), 700)))
        return Score(kl, agreement, perplexity, exact_answers, model.vocabulary_size)


def _normalised(logits: Floats) -> Floats:
    """Log-probabilities, from logits whose maximum is zero."""
    return logits - np.float32(np.log(np.exp(logits).sum()))
