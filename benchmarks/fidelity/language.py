"""Effect kept on language models: 1 - KL(live || merged) / KL(live || base).

SmolLM2's rows do not fit K-quants, so GPT-2 covers those. The light adapters and GPT-2's heavy one are trained by
`RECIPES`. SmolLM2's heavy one is the low-rank fit to its instruction tuning, and is merged into the untuned model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from . import adapters, weights
from .cache import Cache
from .llama_cpp import LlamaCpp
from .routes import FLOAT_ROUTE, Route

WINDOW = 256
SMOLLM2, INSTRUCT, GPT2 = "smollm2", "smollm2-instruct", "gpt2"
HUB_NAMES = {
    SMOLLM2: "HuggingFaceTB/SmolLM2-135M",
    INSTRUCT: "HuggingFaceTB/SmolLM2-135M-Instruct",
    GPT2: "openai-community/gpt2",
}
DOWNLOADED_FILES = ["*.json", "model.safetensors", "merges.txt"]
SMOLLM2_TYPES = ("Q4_0", "Q5_0", "Q8_0", "IQ4_NL")
GPT2_TYPES = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")
RECIPES = {
    (INSTRUCT, "light"): adapters.Recipe(rank=16, alpha=16),
    (GPT2, "light"): adapters.Recipe(rank=8, alpha=16),
    (GPT2, "heavy"): adapters.Recipe(rank=32, alpha=64, steps=40, learning_rate=2e-3),
}
EXTRACTED_RANK = 64


@dataclass(frozen=True)
class Inputs:
    """Makes, on first use, the files that the cells share."""

    cache: Cache
    llama: LlamaCpp
    training_text: Path
    held_out_text: Path
    windows: int
    given_adapter: Path | None = None

    def folder(self, model: str) -> Path:
        def download(output: Path) -> None:
            if model == GPT2:
                # Saving again leaves out the attention masks that its published file holds.
                for kind in (AutoModelForCausalLM, AutoTokenizer):
                    kind.from_pretrained(HUB_NAMES[model]).save_pretrained(output)
            else:
                snapshot_download(HUB_NAMES[model], allow_patterns=DOWNLOADED_FILES, local_dir=output)

        return self.cache.path(f"{model}-hf", download)

    def original(self, model: str) -> Path:
        return self.cache.path(f"{model}-f16.gguf", lambda output: self.llama.convert(self.folder(model), output))

    def base(self, model: str, type_name: str) -> Path:
        return self.cache.path(
            f"{model}-{type_name}.gguf",
            lambda output: self.llama.quantize(self.original(model), type_name, output),
        )

    def imatrix(self, model: str) -> Path:
        return self.cache.path(
            f"{model}-imatrix.gguf",
            lambda output: self.llama.imatrix(self.base(model, "Q8_0"), self.training_text, output),
        )

    def adapter(self, model: str, weight: str) -> Path:
        if self.given_adapter and (model, weight) == (INSTRUCT, "light"):
            return self.given_adapter

        def make(output: Path) -> None:
            folder = self.folder(model)
            if model == SMOLLM2:
                adapters.extract(folder, self.folder(INSTRUCT), EXTRACTED_RANK, output)
            else:
                adapters.train(folder, self.training_text, RECIPES[model, weight], output)

        return self.cache.path(f"{model}-{weight}-lora", make)


@dataclass
class LanguageCell:
    inputs: Inputs
    model: str
    weight: str
    type_name: str

    @property
    def labels(self) -> tuple[str, str, str]:
        return "GPT-2" if self.model == GPT2 else "SmolLM2", self.weight, self.type_name

    def measure(self, route: Route, seed: int, scratch: Path) -> dict[str, float]:
        inputs, merged = self.inputs, scratch / "merged.gguf"
        adapter = inputs.adapter(self.model, self.weight)
        if route is FLOAT_ROUTE:
            merged_f16 = scratch / "merged-f16.gguf"
            original = inputs.original(self.model)
            weights.merge_into_f16(self._network.config, original, adapter, merged_f16)
            inputs.llama.quantize(merged_f16, self.type_name, merged)
        else:
            base = inputs.base(self.model, self.type_name)
            imatrix = inputs.imatrix(self.model) if route.uses_imatrix else None
            route.merge(base, adapter, merged, seed, imatrix)
        return {"effect_kept": self.effect_kept(merged)}

    def effect_kept(self, merged: Path) -> float:
        live, whole_effect, adapted = self._reference
        weights.load(self._network, merged, only=adapted)
        return 1 - _divergence(live, self._predict(self._hidden_states())) / whole_effect

    @cached_property
    def _network(self) -> PreTrainedModel:
        folder = self.inputs.folder(self.model)
        network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        weights.load(network.requires_grad_(False), self.inputs.base(self.model, self.type_name))
        return network

    @cached_property
    def _windows(self) -> torch.Tensor:
        """Evenly spaced over the held-out text."""
        tokenizer = AutoTokenizer.from_pretrained(self.inputs.folder(self.model))
        tokens = torch.tensor(tokenizer(self.inputs.held_out_text.read_text("utf-8")).input_ids)
        starts = torch.linspace(0, len(tokens) - WINDOW, self.inputs.windows).long()
        return torch.stack([tokens[start : start + WINDOW] for start in starts])

    @cached_property
    def _reference(self) -> tuple[list[torch.Tensor], float, set[str]]:
        """The live log-probabilities, their divergence from the base, and the adapted names."""

        def run(output: Path) -> None:
            change = weights.changes(self.inputs.adapter(self.model, self.weight))
            base = self._hidden_states()
            weights.add(self._network, change)
            live = self._hidden_states()
            effect = _divergence(self._predict(live), self._predict(base))
            torch.save((live, effect, list(change)), output)

        name = f"{self.model}-{self.weight}-{self.type_name}-live-{self.inputs.windows}.pt"
        live, effect, adapted = torch.load(self.inputs.cache.path(name, run))
        return self._predict(live), effect, set(adapted)

    def _hidden_states(self) -> torch.Tensor:
        return self._network.base_model(self._windows, use_cache=False).last_hidden_state

    def _predict(self, hidden_states: torch.Tensor) -> list[torch.Tensor]:
        return [self._network.lm_head(window).log_softmax(-1) for window in hidden_states]


def language_cells(inputs: Inputs) -> Iterator[LanguageCell]:
    for model, weight, types in (
        (INSTRUCT, "light", SMOLLM2_TYPES),
        (GPT2, "light", GPT2_TYPES),
        (SMOLLM2, "heavy", SMOLLM2_TYPES),
        (GPT2, "heavy", GPT2_TYPES),
    ):
        for type_name in types:
            yield LanguageCell(inputs, model, weight, type_name)


def _divergence(reference: list[torch.Tensor], other: list[torch.Tensor]) -> float:
    pairs = zip(reference, other, strict=True)
    return sum(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs) / len(reference)
