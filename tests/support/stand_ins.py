"""Models whose code transformers lacks, as PyTorch modules that have the checkpoint's names and shapes but do not run.

PEFT and llama.cpp's converter need no more than that.
"""

import json
import re

import torch
from safetensors.torch import save_file

LAYERS, EXPERTS = 2, 4
_EMBEDDING = re.compile(r"(embed_tokens|embeddings|wte|\bencoder)$")


class Norm(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(size))


class StandIn(torch.nn.Module):
    """`shapes` has each module's weight by name, where `#` is each layer and `*` each expert.

    A number is a norm, a pair a linear layer or an embedding, a third entry asks for a bias, and a list is a bare
    parameter.
    """

    def __init__(self, shapes, fields):
        super().__init__()
        self.fields = fields
        for template, shape in shapes.items():
            for layer in range(LAYERS if "#" in template else 1):
                for expert in range(EXPERTS if "*" in template else 1):
                    self._add(template.replace("#", str(layer)).replace("*", str(expert)), shape)
        torch.manual_seed(0)
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter, std=0.1)

    def _add(self, name, shape):
        *path, leaf = name.split(".")
        parent = self
        for level in path:
            parent = parent._modules.setdefault(level, torch.nn.Module())
        if isinstance(shape, list):
            parent.register_parameter(leaf, torch.nn.Parameter(torch.empty(shape)))
        elif isinstance(shape, int):
            parent.add_module(leaf, Norm(shape))
        elif _EMBEDDING.search(name):
            parent.add_module(leaf, torch.nn.Embedding(*shape))
        else:
            parent.add_module(leaf, torch.nn.Linear(shape[1], shape[0], bias=len(shape) == 3))

    def save_pretrained(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        save_file(self.state_dict(), folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self.fields))


def below(parent, **shapes):
    """`__` in a keyword stands for a dot."""
    return {f"{parent}.{name.replace('__', '.')}": shape for name, shape in shapes.items()}
