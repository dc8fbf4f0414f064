"""Made-up language models, and a merge whose result is compared tensor by tensor."""

import json

import numpy as np
import pytest

import lorabake
from support.files import lora_pair, normal, read_tensors, write_gguf, write_peft, write_safetensors


def weights(shapes):
    return {name: normal(seed, *shape) for seed, (name, shape) in enumerate(shapes.items())}


def gguf_model(folder, shapes, architecture="llama", name="base.gguf", **metadata):
    """`metadata` has its keys below the architecture, with `__` for a dot."""
    keys = {f"{architecture}.{key.replace('__', '.')}": value for key, value in metadata.items()}
    return write_gguf(folder / name, weights(shapes), architecture, keys)


def checkpoint(folder, shapes, **config):
    """A folder if there is a config, and otherwise a bare file."""
    if not config:
        return write_safetensors(folder / "base.safetensors", weights(shapes))
    (folder / "base").mkdir()
    write_safetensors(folder / "base" / "model.safetensors", weights(shapes))
    (folder / "base" / "config.json").write_text(json.dumps(config))
    return folder / "base"


def peft_adapter(folder, shapes, whole=None):
    """Pairs of rank 4 and alpha 6 on modules of these shapes, and the change of each."""
    pairs = {
        module: lora_pair(module, *shape, seed=seed, deviation=0.2)
        for seed, (module, shape) in enumerate(shapes.items())
    }
    tensors = {key: value for factors, _ in pairs.values() for key, value in factors.items()}
    path = write_peft(folder / "adapter", tensors | (whole or {}), r=4, lora_alpha=6)
    return path, [1.5 * product for _, product in pairs.values()]


def stored(path):
    return {
        name: one.values for name, one in read_tensors(path / "model.safetensors" if path.is_dir() else path).items()
    }


def merge(model, adapter, **options):
    output = model.with_name(f"merged{model.suffix}")
    lorabake.apply_lora(model, adapter, output, overwrite=True, **options)
    return output


def assert_changes(base, merged, expected):
    """Exactly the tensors of `expected` have changed, and by that much."""
    before, after = stored(base), stored(merged)
    assert after.keys() == before.keys() >= expected.keys()
    for name, values in after.items():
        tolerance = 1e-6 if name in expected else 0
        np.testing.assert_allclose(values, before[name] + expected.get(name, 0), rtol=0, atol=tolerance, err_msg=name)


def assert_refused(model, adapter, code, words, **options):
    with pytest.raises(lorabake.LorabakeError, match=words) as raised:
        merge(model, adapter, **options)
    assert raised.value.code == code
    assert not model.with_name(f"merged{model.suffix}").exists()


def rope(values, heads):
    """The row order of llama.cpp's queries and keys."""
    return values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
