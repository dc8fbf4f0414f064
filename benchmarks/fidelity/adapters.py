"""The language models' adapters: trained here, or extracted from a fine-tuned model."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from .dialogues import Dialogue
from .samples import Samples, answers

BATCH, WINDOW, WARM_UP = 2, 128, 5


@dataclass(frozen=True)
class Recipe:
    rank: int
    alpha: int
    steps: int = 120
    learning_rate: float = 2e-4


def train(model_folder: Path, text: Path, recipe: Recipe, output: Path) -> None:
    """On random windows of the text."""
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    tokens = torch.tensor(tokenizer(text.read_text("utf-8")).input_ids)

    def batches() -> Iterator[Samples]:
        while True:
            starts = torch.randint(len(tokens) - WINDOW, (BATCH,))
            batch = torch.stack([tokens[start : start + WINDOW] for start in starts])
            yield Samples(batch, (torch.arange(WINDOW) < WINDOW - 1).expand_as(batch))

    _fit(model_folder, batches(), recipe, output)


def teach(model_folder: Path, dialogues: list[Dialogue], recipe: Recipe, output: Path) -> None:
    """On the dialogues' answers, shuffled for each epoch."""
    tokenizer = AutoTokenizer.from_pretrained(model_folder)

    def batches() -> Iterator[Samples]:
        while True:
            for chosen in torch.randperm(len(dialogues)).split(BATCH):
                yield answers(tokenizer, [dialogues[index] for index in chosen])

    _fit(model_folder, batches(), recipe, output)


def _fit(model_folder: Path, batches: Iterator[Samples], recipe: Recipe, output: Path) -> None:
    """AdamW; after the warm-up the rate falls linearly to a fifth."""
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    config = LoraConfig(
        r=recipe.rank,
        lora_alpha=recipe.alpha,
        target_modules="all-linear",
        fan_in_fan_out=base.config.model_type == "gpt2",
        task_type="CAUSAL_LM",
    )
    model = get_peft_model(base, config).eval()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=recipe.learning_rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / WARM_UP) * (1 - 0.8 * step / recipe.steps)
    )
    for batch in islice(batches, recipe.steps):
        cross_entropy(base.lm_head(batch.hidden_states(base)), batch.next_tokens).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(str(output))


def extract(base_folder: Path, tuned_folder: Path, rank: int, output: Path) -> None:
    """The best low-rank fit to what fine-tuning did to each linear layer."""
    torch.manual_seed(0)
    base = load_file(base_folder / "model.safetensors")
    tuned = load_file(tuned_folder / "model.safetensors")
    modules = [name.removesuffix(".weight") for name in base if name.endswith("_proj.weight")]
    factors = {}
    for module in modules:
        change = tuned[f"{module}.weight"].float() - base[f"{module}.weight"].float()
        left, singular, right = torch.svd_lowrank(change, q=rank)
        factors[f"base_model.model.{module}.lora_A.weight"] = right.T.contiguous()
        factors[f"base_model.model.{module}.lora_B.weight"] = (left * singular).contiguous()
    targets = sorted({module.rpartition(".")[2] for module in modules})
    LoraConfig(r=rank, lora_alpha=rank, target_modules=targets).save_pretrained(str(output))
    save_file(factors, output / "adapter_model.safetensors")
