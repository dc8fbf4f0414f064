"""Adapters for the models of `diffusion_models`, and the check that a merge changed what it should and no more."""

import math
import zlib

import numpy as np

import lorabake
from support.files import lora_pair, normal, read_tensors, write_safetensors

KOHYA_SUFFIXES = ("lora_down.weight", "lora_up.weight")


def kohya_pair(module, shape, rank=2, alpha=3.0):
    """The tensors for a weight of this shape, convolutions included, and the scaled change."""
    rows, columns = shape[0], math.prod(shape[1:])
    pair, product = lora_pair(module, rows, columns, rank, zlib.crc32(module.encode()), 0.1, KOHYA_SUFFIXES)
    down, up = pair
    pair[down] = pair[down].reshape(rank, *shape[1:])
    pair[up] = pair[up].reshape(rows, rank, *[1] * (len(shape) - 2))
    return pair | {f"{module}.alpha": np.float32(alpha)}, (alpha / rank * product).reshape(shape)


def adapt_everything(shapes, prefix):
    """A pair on every layer and a difference on every other parameter; with each parameter's change.

    A prefix that ends in an underscore flattens the paths, as kohya does.
    """
    tensors, changes = {}, {}
    for name, shape in shapes.items():
        path = name.removesuffix(".weight").removesuffix(".bias")
        module = prefix + (path.replace(".", "_") if prefix.endswith("_") else path)
        if name.endswith(".weight") and len(shape) > 1:
            pair, changes[name] = kohya_pair(module, shape)
            tensors |= pair
        else:
            changes[name] = normal(zlib.crc32(name.encode()), *shape)
            tensors[module + (".diff_b" if name.endswith(".bias") else ".diff")] = changes[name]
    return tensors, changes


def merge(folder, model, adapter, **options):
    """Merges tensors or files, and returns the report and the output's tensors."""
    if isinstance(model, dict):
        model = write_safetensors(folder / "model.safetensors", model)
    if isinstance(adapter, dict):
        adapter = write_safetensors(folder / "adapter.safetensors", adapter)
    output = folder / f"merged{model.suffix}"
    report = lorabake.apply_lora(model, adapter, output, overwrite=True, **options)
    return report, read_tensors(output)


def assert_changed_by(merged, base, changes):
    """Every F32 tensor is its base plus its change, and those without a change keep their bytes."""
    assert merged.keys() == base.keys()
    assert changes.keys() <= base.keys()
    for name, values in base.items():
        if name in changes:
            expected = values.astype(np.float64) + np.reshape(changes[name], values.shape)
            np.testing.assert_allclose(merged[name].values, expected, rtol=0, atol=1e-6, err_msg=name)
        else:
            assert merged[name].data == values.tobytes(), name


def assert_same_effect(actual, expected, plain):
    """Of three outputs of a model: the adapter clearly changes it, and the merge does the same."""
    effect = np.linalg.norm(expected - plain)
    assert effect > 0.05 * np.linalg.norm(plain)
    assert np.linalg.norm(actual - expected) < 1e-4 * effect
