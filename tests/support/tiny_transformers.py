"""Tiny transformers models with random weights, and PEFT adapters that touch all that they can."""

import copy
import json
import re
import warnings
from unittest import mock

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from support import shrunk

# No two of these sizes are equal, and the heads together are wider than the model.
DECODER = {
    "vocab_size": 72,
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def build(class_name, **fields):
    """Every parameter is random, norms and biases included."""
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**copy.deepcopy(fields)))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return model.eval()


def save(model, folder, renamed=None, **extra_config):
    """With the side files that llama.cpp's converter reads even when it skips the vocabulary.

    `renamed` leads from the names that transformers writes to the published ones, by regular expressions. A tensor
    whose name becomes empty is left out.
    """
    with shrunk.unvalidated(getattr(model, "config", None)):
        model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | extra_config
    (folder / "config.json").write_text(json.dumps({key: one for key, one in config.items() if one is not ...}))
    if config["model_type"] == "gemma3":  # published checkpoints have a level that transformers no longer writes
        renamed = {"vision_tower": "vision_tower.vision_model"}
    if renamed:
        tensors = load_file(folder / "model.safetensors")
        for old, new in renamed.items():
            tensors = {re.sub(old, new, name, count=1): one for name, one in tensors.items()}
        tensors = {name: one.clone() for name, one in tensors.items() if name}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    size = (config | (config.get("text_config") or {})).get("vocab_size", 0)
    vocabulary = {"type": "WordPiece", "vocab": {str(token): token for token in range(size)}}
    added = [{"id": 3, "content": "[IMG_BREAK]"}] if "vision_config" in config else []
    (folder / "tokenizer.json").write_text(json.dumps({"model": vocabulary, "added_tokens": added}))
    (folder / "tokenizer_config.json").write_text("{}")
    image = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"longest_edge": 16}}
    image |= {"min_pixels": 16, "max_pixels": 256, "max_patches": 4, "min_num_patches": 1, "max_num_patches": 4}
    image |= {"norm_mean": image["image_mean"], "norm_std": image["image_std"], "resample": 2}
    image["size"]["shortest_edge"] = 4
    (folder / "preprocessor_config.json").write_text(json.dumps(image))
    return folder


def adapt(model, skip=(), *, pairs_only=False, **lora_fields):
    """A pair on every linear layer, convolution, embedding and expert stack; trained biases and norms.

    Modules whose name holds one of `skip` are left alone. The model is changed in place.
    """
    modules = {name: one for name, one in model.named_modules() if not any(part in name for part in skip)}
    kinds = (torch.nn.Linear, Conv1D, *(() if pairs_only else (torch.nn.Embedding, torch.nn.Conv2d, torch.nn.Conv3d)))
    layers = [name for name, one in modules.items() if isinstance(one, kinds)]
    bare = [
        f"{name}.{key}"
        for name, one in modules.items()
        for key, value in one.named_parameters(recurse=False)
        if name not in layers
        and value.ndim in (2, 3)
        and name.endswith(("experts", ".gate", "router", "wg"))
        and "bias" not in key
    ]
    norms = [name for name, one in modules.items() if "Norm" in type(one).__name__ and list(one.parameters())]
    extras = {} if pairs_only else {"target_parameters": bare or None, "modules_to_save": norms, "bias": "all"}
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=layers, **extras | lora_fields)
    # PEFT declines Mamba's `out_proj`, since fused kernels would bypass the adapter. Other trainers adapt it.
    with warnings.catch_warnings(), mock.patch("peft.tuners.tuners_utils._check_lora_target_modules_mamba"):
        warnings.simplefilter("ignore")
        adapted = peft.get_peft_model(model, config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    return adapted.eval()


def as_torch(arrays):
    return {name: torch.tensor(values, dtype=torch.float32) for name, values in arrays.items()}
