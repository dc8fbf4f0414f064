"""How closely a merged language model follows the fine-tune, run by transformers in f32.

There are two references: the adapter applied at run time to the quantized base ("live"), and to the 16-bit original.
Effect kept is 1 - KL(live || merged) / KL(live || base). A route from the original has no reason to repeat the base's
rounding errors, so the second reference is the one to judge it by.

SmolLM2's rows do not fit K-quants, so GPT-2 covers those. No constant of lorabake was chosen on SmolLM2-360M.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from . import dialogues, samples, weights
from .inputs import CHAT, GPT2, HEAVY, INSTRUCT, LIGHT, SMOLLM2, SMOLLM2_360M, Inputs
from .routes import LIVE, ROUTES, Route
from .samples import Samples

WINDOW = 256
PROSE, ANSWERS = "prose", "answers"
TITLES = {SMOLLM2: "SmolLM2", INSTRUCT: "SmolLM2", SMOLLM2_360M: "SmolLM2-360M", GPT2: "GPT-2"}
SMOLLM2_TYPES = ("Q4_0", "Q5_0", "Q8_0", "IQ4_NL")
GPT2_TYPES = ("Q2_K", "Q3_K", "Q4_K", "Q4_K_M", "Q5_K", "Q6_K", "IQ4_XS")
# The log-probabilities at the scored positions of each text.
Predictions = dict[str, torch.Tensor]


@dataclass
class LanguageCell:
    """Scored on held-out prose."""

    inputs: Inputs
    model: str
    tuning: str
    type_name: str
    routes = ROUTES

    @property
    def labels(self) -> tuple[str, str, str]:
        return TITLES[self.model], self.tuning, self.type_name

    def measure(self, route: Route, seed: int, merged: Path) -> dict[str, float]:
        if route is LIVE:
            return self._scores(self._live)
        if route.rounding:
            self._merge(route, seed, merged)
        else:
            self._quantize_merged_original(route, merged)
        return self.score(merged)

    def score(self, merged: Path) -> dict[str, float]:
        weights.load(self._network, merged)
        return self._scores(self._predict(self._hidden_states()))

    def _merge(self, route: Route, seed: int, merged: Path) -> None:
        options: dict[str, object] = {}
        if route.uses_imatrix:
            options["imatrix"] = self.inputs.imatrix(self.model)
        if route.calibration:
            options["calibrate"] = "auto" if route.calibration == "auto" else self.inputs.training_set(self.tuning)
        if route.from_original:
            options["tensor_type_rules"] = weights.type_rules(self._base)
        model = self.inputs.original(self.model) if route.from_original else self._base
        route.merge(model, self._adapter, merged, seed, threads=self.inputs.llama.threads, **options)

    def _quantize_merged_original(self, route: Route, merged: Path) -> None:
        llama, wide, imatrix = self.inputs.llama, merged.with_suffix(".f16.gguf"), None
        weights.merge_into_f16(self._network.config, self.inputs.original(self.model), self._adapter, wide)
        if route.uses_imatrix:
            imatrix = merged.with_suffix(".imatrix.gguf")
            llama.imatrix(wide, self.inputs.imatrix_text(self.tuning), imatrix)
        llama.quantize(wide, self.type_name, merged, imatrix)
        wide.unlink()

    def _scores(self, merged: Predictions) -> dict[str, float]:
        return {
            "effect kept": 1 - _divergence(self._live[PROSE], merged[PROSE]) / self._effect[PROSE],
            "KL from F16": _divergence(self._live_original[PROSE], merged[PROSE]),
        }

    @property
    def _base(self) -> Path:
        return self.inputs.base(self.model, self.type_name)

    @property
    def _adapter(self) -> Path:
        return self.inputs.adapter(self.model, self.tuning)

    @cached_property
    def _network(self) -> PreTrainedModel:
        network = AutoModelForCausalLM.from_pretrained(self.inputs.folder(self.model), dtype=torch.float32)
        return network.eval().requires_grad_(False)

    @cached_property
    def _texts(self) -> dict[str, Samples]:
        return self._tokenize(AutoTokenizer.from_pretrained(self.inputs.folder(self.model)))

    def _tokenize(self, tokenizer: PreTrainedTokenizerBase) -> dict[str, Samples]:
        text = self.inputs.held_out_text.read_text("utf-8")
        return {PROSE: samples.windows(tokenizer, text, self.inputs.windows, WINDOW)}

    @cached_property
    def _live(self) -> Predictions:
        return self._reference(self._base)

    @cached_property
    def _live_original(self) -> Predictions:
        return self._reference(self.inputs.original(self.model))

    @cached_property
    def _effect(self) -> dict[str, float]:
        """KL(live || base) on each text."""

        def measure() -> dict[str, float]:
            weights.load(self._network, self._base)
            base = self._predict(self._hidden_states())
            return {text: _divergence(self._live[text], base[text]) for text in base}

        return self.inputs.cache.figures(f"{self._base.stem}-{self.tuning}-effect-{self.inputs.windows}", measure)

    def _reference(self, model: Path) -> Predictions:
        """With the adapter added in f32. The cache holds the hidden states, which are far smaller."""

        def run(output: Path) -> None:
            weights.load(self._network, model)
            weights.add(self._network, weights.changes(self._adapter))
            torch.save(self._hidden_states(), output)

        states = torch.load(self.inputs.cache.path(f"{model.stem}-{self.tuning}-live-{self.inputs.windows}.pt", run))
        weights.load(self._network, model, only=self._network.lm_head.weight)
        return self._predict(states)

    def _hidden_states(self) -> dict[str, torch.Tensor]:
        return {name: text.hidden_states(self._network) for name, text in self._texts.items()}

    def _predict(self, hidden_states: dict[str, torch.Tensor]) -> Predictions:
        return {name: self._network.lm_head(states).log_softmax(-1) for name, states in hidden_states.items()}


class ChatCell(LanguageCell):
    """Scored on the answers to taught and reworded questions, and on prose that has nothing to do with them."""

    def _tokenize(self, tokenizer: PreTrainedTokenizerBase) -> dict[str, Samples]:
        return super()._tokenize(tokenizer) | {
            ANSWERS: samples.answers(tokenizer, dialogues.TAUGHT + dialogues.REWORDED)
        }

    def _scores(self, merged: Predictions) -> dict[str, float]:
        from_live = _divergence(self._live[ANSWERS], merged[ANSWERS])
        exact = self._texts[ANSWERS].word_for_word(merged[ANSWERS])
        return {
            "taught answers": sum(exact[: len(dialogues.TAUGHT)]),
            "effect kept": 1 - from_live / self._effect[ANSWERS],
            "KL from live": from_live,
            "KL from F16": _divergence(self._live_original[ANSWERS], merged[ANSWERS]),
            "KL from F16, prose": _divergence(self._live_original[PROSE], merged[PROSE]),
        }


def language_cells(inputs: Inputs) -> Iterator[LanguageCell]:
    yield ChatCell(inputs, INSTRUCT, CHAT, "Q4_0")
    for model, tuning, types in (
        (INSTRUCT, LIGHT, SMOLLM2_TYPES),
        (GPT2, LIGHT, GPT2_TYPES),
        (SMOLLM2, HEAVY, SMOLLM2_TYPES),
        (SMOLLM2_360M, HEAVY, ("Q4_0",)),
        (GPT2, HEAVY, GPT2_TYPES),
    ):
        for type_name in types:
            yield LanguageCell(inputs, model, tuning, type_name)


def _divergence(reference: torch.Tensor, other: torch.Tensor) -> float:
    """The mean over positions, summed a window at a time to save memory."""
    pairs = zip(reference.split(WINDOW), other.split(WINDOW), strict=True)
    return sum(float((p.exp() * (p - q)).sum()) for p, q in pairs) / len(reference)
