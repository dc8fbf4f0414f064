"""A small model to merge adapters into, for tests of what surrounds an adapter's tensors."""

import json

import numpy as np
import pytest

import lorabake
from support.files import normal, read_tensors, write_safetensors


class Base:
    """A safetensors model of the given shapes, in a folder if it has a config."""

    def __init__(self, folder, shapes, config=None, dtype=np.float32):
        self.folder = folder
        tensors = {name: normal(seed, *shape).astype(dtype) for seed, (name, shape) in enumerate(shapes.items(), 100)}
        self.weights = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
        (folder / "base").mkdir()
        self.file = write_safetensors(folder / "base" / "model.safetensors", tensors)
        self.path = self.file.parent if config else self.file
        self.output = folder / ("merged" if config else "merged.safetensors")
        if config:
            (self.path / "config.json").write_text(json.dumps(config))

    def merge(self, adapter, **options):
        """The merged tensors, in float64. The report is left in `self.report`."""
        self.report = lorabake.apply_lora(self.path, adapter, self.output, overwrite=True, **options)
        file = self.output / "model.safetensors" if self.output.is_dir() else self.output
        return {name: stored.values for name, stored in read_tensors(file).items()}

    def check(self, adapter, changes=None, replaced=None, **options):
        """The merge adds `changes`, sets `replaced`, and leaves all else as it was."""
        expected = self.weights | (replaced or {})
        expected |= {name: expected[name] + change for name, change in (changes or {}).items()}
        merged = self.merge(adapter, **options)
        assert merged.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(merged[name], values, rtol=2e-6, atol=2e-8, err_msg=name)

    def refuses(self, adapter, code, pattern, **options):
        with pytest.raises(lorabake.LorabakeError, match=pattern) as raised:
            self.merge(adapter, **options)
        assert raised.value.code == code
        assert not self.output.exists()

    def warns(self, text):
        return any(text in warning for warning in self.report.warnings)


def decoder(folder, is_tied=False, model_type="llama", more=None, **config):
    """A one-layer decoder's folder, of width 16 and with 24 tokens."""
    shapes = {
        "model.embed_tokens.weight": (24, 16),
        "model.layers.0.self_attn.q_proj.weight": (16, 16),
        "model.layers.0.self_attn.k_proj.weight": (8, 16),
        "model.layers.0.self_attn.v_proj.weight": (8, 16),
        "model.layers.0.self_attn.o_proj.weight": (16, 16),
        "model.norm.weight": (16,),
        **({} if is_tied else {"lm_head.weight": (24, 16)}),
        **(more or {}),
    }
    sizes = {"vocab_size": 24, "hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = {"model_type": model_type, "tie_word_embeddings": is_tied, "num_hidden_layers": 1, **sizes, **config}
    return Base(folder, shapes, config)
