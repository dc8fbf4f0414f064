"""The language models' files: each is downloaded, converted or trained on first use.

An adapter in `RECIPES` is trained. Any other is the low-rank fit to a model's instruction tuning, and is merged into
the untuned model.
"""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from . import adapters, dialogues
from .cache import Cache
from .llama_cpp import LlamaCpp

SMOLLM2, INSTRUCT, SMOLLM2_360M, GPT2 = "smollm2", "smollm2-instruct", "smollm2-360m", "gpt2"
HUB_NAMES = {
    SMOLLM2: "HuggingFaceTB/SmolLM2-135M",
    INSTRUCT: "HuggingFaceTB/SmolLM2-135M-Instruct",
    SMOLLM2_360M: "HuggingFaceTB/SmolLM2-360M",
    f"{SMOLLM2_360M}-instruct": "HuggingFaceTB/SmolLM2-360M-Instruct",
    GPT2: "openai-community/gpt2",
}
DOWNLOADED_FILES = ["*.json", "model.safetensors", "merges.txt"]
LIGHT, HEAVY, CHAT = "light", "heavy", "chat"
RECIPES = {
    (INSTRUCT, LIGHT): adapters.Recipe(rank=16, alpha=16),
    (INSTRUCT, CHAT): adapters.Recipe(rank=16, alpha=32, steps=192),
    (GPT2, LIGHT): adapters.Recipe(rank=8, alpha=16),
    (GPT2, HEAVY): adapters.Recipe(rank=32, alpha=64, steps=40, learning_rate=2e-3),
}
EXTRACTED_RANK = 64


@dataclass(frozen=True)
class Inputs:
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

    def adapter(self, model: str, tuning: str) -> Path:
        if self.given_adapter and (model, tuning) == (INSTRUCT, LIGHT):
            return self.given_adapter

        def make(output: Path) -> None:
            folder, recipe = self.folder(model), RECIPES.get((model, tuning))
            if not recipe:
                adapters.extract(folder, self.folder(f"{model}-instruct"), EXTRACTED_RANK, output)
            elif tuning == CHAT:
                adapters.teach(folder, dialogues.TAUGHT, recipe, output)
            else:
                adapters.train(folder, self.training_text, recipe, output)

        return self.cache.path(f"{model}-{tuning}-lora", make)

    def training_set(self, tuning: str) -> Path:
        """For an extracted adapter, whose own is not at hand, the training prose stands in."""
        return self.cache.path("taught.jsonl", dialogues.write_training_set) if tuning == CHAT else self.training_text

    def imatrix_text(self, tuning: str) -> Path:
        """The training set as llama-imatrix reads it. The dialogues are few, so prose fills the remaining chunks."""

        def write(output: Path) -> None:
            tokenizer = AutoTokenizer.from_pretrained(self.folder(INSTRUCT))
            taught = tokenizer.apply_chat_template(dialogues.TAUGHT, tokenize=False)
            output.write_text("".join(taught) + self.training_text.read_text("utf-8"), "utf-8")

        return self.cache.path("taught.txt", write) if tuning == CHAT else self.training_text
