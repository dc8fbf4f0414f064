"""A merged model must predict like the base with the adapter live, which no figure of the weights shows.

A small Llama learns prose byte by byte, and its adapters learn the same prose in capitals. llama.cpp quantizes it, and
transformers and PEFT run it. Effect kept is 1 - KL(live || merged) / KL(live || base).
"""

import copy
import subprocess
from functools import cache
from pydoc_data.topics import topics

import gguf
import peft
import pytest
import torch
import transformers

import lorabake
from support import converter, llama_cpp

TEXT = " ".join(topics["specialnames"].split()).encode("ascii", "ignore").decode()
TRAINING_TEXT, HELD_OUT_TEXT = TEXT[:-4096].upper(), TEXT[-4096:].upper()
SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")
TYPES = ("Q4_0", "Q4_K")
WINDOW, BATCH = 64, 6
# Steps and learning rate.
RECIPES = {"base": (150, 1e-3), "light": (20, 2e-4), "heavy": (40, 5e-3)}


def windows(text):
    """A token for each byte, at the place of its code."""
    return torch.tensor(list(text.encode())[: len(text) // WINDOW * WINDOW]).view(-1, WINDOW)


def write_vocabulary(self):
    tokens = [*SPECIAL_TOKENS, *(f"<0x{code:02X}>" for code in range(len(SPECIAL_TOKENS), 256))]
    types = [gguf.TokenType.CONTROL if token in SPECIAL_TOKENS else gguf.TokenType.BYTE for token in tokens]
    tokens[ord(" ")], types[ord(" ")] = "\N{LOWER ONE EIGHTH BLOCK}", gguf.TokenType.NORMAL
    self.gguf_writer.add_tokenizer_model("llama")
    self.gguf_writer.add_token_list(tokens)
    self.gguf_writer.add_token_types(types)
    self.gguf_writer.add_add_space_prefix(False)


def train(model, text, recipe):
    steps, rate = RECIPES[recipe]
    optimizer, data = torch.optim.AdamW(model.parameters(), lr=rate), windows(text)
    for _ in range(steps):
        batch = data[torch.randint(len(data), (BATCH,))]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def predict(model):
    return model.eval()(windows(HELD_OUT_TEXT)).logits.log_softmax(-1)


def divergence(reference, other):
    return float((reference.exp() * (reference - other)).sum(-1).mean())


def load(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the base in each type, and the adapters."""
    folder = tmp_path_factory.mktemp("effect")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
    )
    model = train(transformers.LlamaForCausalLM(config), TEXT[:-4096] + TRAINING_TEXT[:4096], "base")
    model.save_pretrained(folder / "base")
    stubs = {"set_vocab": write_vocabulary}
    original = converter.convert_model(
        folder / "base", folder / "F16.gguf", "--outtype", "f16", with_vocabulary=True, stubs=stubs
    )
    for type_name in TYPES:
        command = [llama_cpp.program("llama-quantize"), "--pure", original, folder / f"{type_name}.gguf", type_name]
        subprocess.run(command, check=True, capture_output=True)
    for recipe in ("light", "heavy"):
        adapted = peft.get_peft_model(
            copy.deepcopy(model), peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        )
        train(adapted, TRAINING_TEXT, recipe).save_pretrained(folder / recipe)
    return folder


@cache
def references(base, adapter):
    """The live predictions, and their divergence from the base's."""
    model = load(base)
    plain = predict(model)
    live = predict(peft.PeftModel.from_pretrained(model, adapter))
    return live, divergence(live, plain)


def effect_kept(folder, type_name, recipe, **options):
    base, adapter, merged = folder / f"{type_name}.gguf", folder / recipe, folder / "merged.gguf"
    lorabake.apply_lora(base, adapter, merged, overwrite=True, **options)
    live, effect = references(base, adapter)
    return 1 - divergence(live, predict(load(merged))) / effect


@pytest.mark.parametrize("type_name", TYPES)
@pytest.mark.parametrize(("recipe", "least"), [("light", 0.985), ("heavy", 0.998)])
def test_the_default_keeps_the_effect(folder, type_name, recipe, least):
    """The bounds allow about twice the loss that was measured."""
    assert effect_kept(folder, type_name, recipe) > least


@pytest.mark.parametrize("type_name", TYPES)
def test_nearest_loses_the_light_adapter(folder, type_name):
    """Otherwise the adapter would be too heavy to guard anything."""
    assert effect_kept(folder, type_name, "light", rounding="nearest") < 0.3


@pytest.mark.parametrize(("type_name", "recipe"), [("Q4_K", "light"), ("Q4_0", "heavy")])
def test_calibration_halves_the_loss(folder, type_name, recipe):
    text = folder / "training.txt"
    text.write_text(TRAINING_TEXT, "utf-8")
    calibrated = effect_kept(folder, type_name, recipe, calibrate=text, calibrate_tokens=2048, threads=1)
    assert 1 - calibrated < (1 - effect_kept(folder, type_name, recipe)) / 2
