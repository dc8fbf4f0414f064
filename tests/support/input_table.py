"""One table of bad and doubtful inputs, and the four routes that each runs through.

tests/checks/test_input_table.py runs Python's two routes, and tests/native/test_c_input_table.py the C library's.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from lorabake import LorabakeError, apply_in_place, apply_lora
from support.files import lora_pair, normal, read_tensors, write_gguf, write_safetensors
from support.merging import contents
from support.resident import bytes_of, load

SHAPE = (16, 32)
WEIGHT = normal(1, *SHAPE)
FP8 = ml_dtypes.float8_e4m3fn
SCALED = (WEIGHT * (448 / np.abs(WEIGHT).max())).astype(FP8)
ONE = np.ones(1, np.float32)
PAIR, PRODUCT = lora_pair("layer", *SHAPE)
DOWN, UP = PAIR
ALPHA = {"layer.alpha": np.float32(6)}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 123\n"
ROTATION = {"quantization_config": {"quant_method": "compressed-tensors", "transform_config": {"R1": {}}}}

# Why a row cannot exist on a route.
NO_FILE = dict.fromkeys(("memory", "c_memory"), "a model in memory has no file")
NO_OUTPUT = dict.fromkeys(("memory", "c_memory"), "a merge in memory has no output file")
WHOLE_FILE = dict.fromkeys(("file", "c_file"), "no scale can be left out of a file by its caller")
KNOWN_ARCHITECTURE = dict.fromkeys(("file", "c_file"), "llama.cpp's files name their architecture")


class Files(NamedTuple):
    model: Path
    adapter: Path
    output: Path


@dataclass(frozen=True)
class Row:
    """A good merge, but for what is given."""

    code: str | None  # None: it merges
    words: str  # in the error's message or in a warning, on every route
    model: Mapping = field(default_factory=dict)  # tensors that join or replace the good ones; None removes one
    stem: str = "model"  # of a safetensors model's file
    architecture: str | None = None  # makes it a GGUF
    metadata: Mapping = field(default_factory=dict)
    config: Mapping | None = None
    adapter: Mapping = field(default_factory=lambda: PAIR | ALPHA)
    adapter_metadata: Mapping | None = None
    damage: Callable[[Files], object] | None = None
    output: str | None = None  # a field of Files
    absent: Mapping[str, str] = field(default_factory=dict)  # by route: why the row cannot exist there
    change: np.ndarray | None = None  # if it merges
    changed: str = "layer.weight"

    def write(self, folder):
        tensors = {"layer.weight": WEIGHT, "other.weight": normal(2, 8, 32), **self.model}
        tensors = {name: values for name, values in tensors.items() if values is not None}
        for name in ("base", "lora"):
            (folder / name).mkdir()
        if self.architecture:
            model = write_gguf(folder / "base/model.gguf", tensors, self.architecture, self.metadata)
        else:
            model = write_safetensors(folder / f"base/{self.stem}.safetensors", tensors, self.metadata or None)
        if self.config is not None:
            model.with_name("config.json").write_text(json.dumps(self.config))
        adapter = write_safetensors(folder / "lora/ink.safetensors", self.adapter, self.adapter_metadata)
        files = Files(model, adapter, folder / f"out{model.suffix}")
        if self.damage:
            self.damage(files)
        return files._replace(output=getattr(files, self.output or "output"))


def _note(**settings):
    return np.frombuffer(json.dumps(settings).encode(), np.uint8)


def _with(values, index, value):
    changed = values.copy()
    changed[index] = value
    return changed


def _filled(value):
    return {name: np.full_like(factor, value) for name, factor in PAIR.items()}


def _config(content):
    return lambda files: files.model.with_name("config.json").write_bytes(content)


def _download_rows(victim, absent):
    def row(code, words, damage):
        return Row(code, words, damage=lambda files: damage(getattr(files, victim)), absent=absent)

    rows = {
        "with aria2's control file": row("truncated", ".aria2", lambda path: Path(f"{path}.aria2").touch()),
        "still a .part": row("truncated", ".part is an unfinished", lambda path: path.rename(f"{path}.part")),
        "cut short": row("truncated", "cut short", lambda path: path.write_bytes(path.read_bytes()[:-8])),
        "a Git LFS pointer": row("invalid_file", "Git LFS", lambda path: path.write_bytes(POINTER)),
        "a web page": row("invalid_file", "web page", lambda path: path.write_bytes(b"\n<!DOCTYPE html>")),
        "all zeros": row("invalid_file", "zeros", lambda path: path.write_bytes(bytes(4096))),
        "missing": row("not_found", ".safetensors", Path.unlink),
    }
    return {f"{victim} {name}": row for name, row in rows.items()}


_PACKED = {"layer.weight": None, "layer.qweight": np.zeros((4, 16), np.int32), "layer.scales": normal(3, 1, 16)}
_FP8 = {"layer.weight": SCALED, "layer.weight_scale": 0.001 * ONE}
_BLOCK = "blk.0.ffn_up"

BAD = {
    # The base
    "adapter as the model": Row("invalid_file", "is an adapter, not a model", {"layer.weight": None, **PAIR}),
    "GGUF adapter as the model": Row(
        "invalid_file", "not a model", architecture="any", metadata={"general.type": "adapter"}
    ),
    "rotated, by metadata": Row("unsupported", "Hadamard", architecture="any", metadata={"prism.hadamard.size": 32}),
    "rotated, by config": Row("unsupported", "Hadamard", config=ROTATION),
    "rotated, by the config beside a shard": Row(
        "unsupported", "Hadamard", stem="model-00001-of-00001", config=ROTATION, absent=NO_FILE
    ),
    "rotated, by a config in UTF-16": Row(
        "unsupported", "Hadamard", damage=_config(json.dumps(ROTATION).encode("utf-16")), absent=NO_FILE
    ),
    "AWQ, by config": Row("unsupported", "AWQ", config={"quantization_config": {"quant_method": "awq"}}),
    "GPTQ, by names": Row("unsupported", "GPTQ", _PACKED | {"layer.g_idx": np.zeros(32, np.int32)}),
    "bitsandbytes, by names": Row(
        "unsupported", "bitsandbytes", {"layer.weight": np.zeros((256, 1), np.uint8), "layer.weight.absmax": ONE}
    ),
    "config cut short": Row("invalid_config", "config.json", damage=_config(b'{"quantization'), absent=NO_FILE),
    "config a Git LFS pointer": Row("invalid_config", "Git LFS", damage=_config(POINTER), absent=NO_FILE),
    "config no object": Row("invalid_config", "JSON object", damage=_config(b"[]"), absent=NO_FILE),
    "config too large": Row("invalid_config", "limit", damage=_config(b"{}".ljust(2**24 + 1)), absent=NO_FILE),
    # Downloads
    **_download_rows("model", NO_FILE),
    **_download_rows("adapter", {}),
    # Scale tensors
    "rotated, by ComfyUI's tensor": Row("unsupported", "convrot", {"layer.comfy_quant": _note(convrot=True)}),
    "rotated, by ComfyUI's header": Row(
        "unsupported",
        "convrot",
        metadata={"_quantization_metadata": '{"layers": {"layer": {"convrot": true}}}'},
    ),
    "ComfyUI's header unreadable": Row(
        "unsupported", "cannot be read", metadata={"_quantization_metadata": '{"layers'}
    ),
    "ComfyUI's nvfp4": Row("unsupported", "nvfp4", {"layer.comfy_quant": _note(format="nvfp4")}),
    "two scales": Row("unsupported", "weight_scale_2", _FP8 | {"layer.weight_scale_2": ONE}),
    "fp8 with a scale of unknown name": Row(
        "unsupported", ".scales", {"layer.weight": WEIGHT.astype(FP8), "layer.scales": ONE}
    ),
    "SDNQ without its config": Row(
        "unsupported", "SDNQ", {"layer.weight": SCALED, "layer.scale": np.full((16, 1), 0.001, np.float32)}
    ),
    "SDNQ's low-rank part": Row("unsupported", "svd_up", {"layer.svd_up": normal(3, 16, 2)}),
    "integer weights": Row("unsupported", "I8", {"layer.weight": WEIGHT.astype(np.int8)}),
    "fp8 without the scale of its config": Row(
        "unsupported",
        "cannot find",
        {"layer.weight": WEIGHT.astype(FP8)},
        config={"quantization_config": {"quant_method": "fp8"}},
    ),
    "fp8 with its scale left out": Row("unsupported", "has no scale", {"layer.weight": SCALED}, absent=WHOLE_FILE),
    "llama.cpp's scale without an architecture": Row(
        "unsupported",
        "architecture tells",
        {f"{_BLOCK}.weight": WEIGHT, f"{_BLOCK}.scale": ONE},
        adapter=lora_pair(_BLOCK, *SHAPE)[0],
        absent=KNOWN_ARCHITECTURE,
    ),
    "scale of no known shape": Row("unsupported", "no known scaling", _FP8 | {"layer.weight_scale": normal(3, 7)}),
    "NaN in a scale": Row("not_finite", "NaN", _FP8 | {"layer.weight_scale": np.nan * ONE}),
    "overflow of scaled fp8": Row("overflow", "too large", _FP8, adapter=_filled(1e20)),
    # The adapter and its scale
    "model as the adapter": Row("invalid_file", "not an adapter", adapter={"layer.weight": WEIGHT}),
    "adapter without tensors": Row("invalid_file", "no tensors", adapter={}),
    "adapter of a later lorabake": Row("unsupported", "later", adapter_metadata={"lorabake.adapter_version": "2"}),
    "PEFT's keys alone": Row("invalid_config", "PEFT", adapter=lora_pair("base_model.model.layer", *SHAPE)[0]),
    "VoxCPM's keys alone": Row("invalid_config", "VoxCPM", adapter=lora_pair("base_lm.layer", *SHAPE)[0]),
    "MLX's keys alone": Row(
        "invalid_config", "MLX", adapter=lora_pair("layer", *SHAPE, suffixes=("lora_a", "lora_b"))[0]
    ),
    "alpha in the header, perhaps folded": Row(
        "invalid_config", "Its scale is 2,", adapter=PAIR, adapter_metadata={"lora_alpha": "8"}
    ),
    "alpha in a trainer's config in the header": Row(
        "invalid_config", "Its scale is 2,", adapter=PAIR, adapter_metadata={"lora_config": '{"lora_alpha": 8}'}
    ),
    "ai-toolkit's DoRA without its alpha": Row(
        "invalid_config", "linear_alpha", adapter=PAIR | {"layer.magnitude": np.ones(16, np.float32)}
    ),
    # Binding
    "unknown tensor in a module": Row("unsupported", "layer.gate", adapter=PAIR | {"layer.gate": ONE}),
    "kohya's OFT for Flux": Row("unsupported", "OFT for Flux", adapter={"layer.oft_blocks.0": normal(3, 4, 4, 4)}),
    "wrong model": Row("wrong_model", "elsewhere", adapter=lora_pair("elsewhere", *SHAPE)[0]),
    "unmatched keys": Row("unmatched_keys", "elsewhere", adapter=PAIR | lora_pair("elsewhere", *SHAPE)[0]),
    "shape mismatch": Row("shape_mismatch", "layer", adapter=lora_pair("layer", 16, 24)[0]),
    "half a pair": Row("incomplete_adapter", "half a pair", adapter={DOWN: PAIR[DOWN]}),
    # Values
    "NaN in a factor": Row("not_finite", "NaN", adapter=PAIR | {UP: _with(PAIR[UP], (3, 1), np.nan)}),
    "infinite alpha": Row("not_finite", "alpha", adapter=PAIR | {"layer.alpha": np.float32(np.inf)}),
    "NaN in the model": Row("not_finite", "NaN", {"layer.weight": _with(WEIGHT, (5, 7), np.nan)}),
    "overflow of F32": Row("overflow", "too large", adapter=_filled(1e20)),
    "overflow of F16": Row("overflow", "too large", {"layer.weight": WEIGHT.astype(np.float16)}, adapter=_filled(200)),
    # The output
    "output is the model": Row("output_exists", "input", output="model", absent=NO_OUTPUT),
    "output is the adapter": Row("output_exists", "input", output="adapter", absent=NO_OUTPUT),
    "output exists": Row("output_exists", "exists", damage=lambda files: files.output.touch(), absent=NO_OUTPUT),
}

_LOKR = {"layer.lokr_w1": normal(4, 2, 4), "layer.lokr_w2": normal(5, 8, 8)}
_KRONECKER = np.kron(*(factor.astype(np.float64) for factor in _LOKR.values()))
_ROUTER = "blk.0.ffn_gate_inp"

# These merge rightly, with the warning whose words are given, or with none of these warnings.
DOUBTFUL = {
    "good": Row(None, "", change=1.5 * PRODUCT),
    "split_qkv": Row(
        None, "split_qkv", adapter_metadata={"ss_network_args": '{"split_qkv": "True"}'}, change=1.5 * PRODUCT
    ),
    "recorded alpha": Row(
        None, "strength by 0.25", adapter=PAIR, adapter_metadata={"ss_network_alpha": "1.0"}, change=PRODUCT
    ),
    "LoKr of whole factors": Row(
        None,
        "strength 0.1875",
        adapter=_LOKR | ALPHA,
        adapter_metadata={"ss_network_dim": "32"},
        change=_KRONECKER,
    ),
    "Gemma 4's own scale": Row(
        None,
        "",
        {"layer.weight": None, f"{_ROUTER}.weight": WEIGHT, f"{_ROUTER}.scale": 0.5 * ONE},
        architecture="gemma4",
        adapter=lora_pair(_ROUTER, *SHAPE)[0],
        change=PRODUCT,
        changed=f"{_ROUTER}.weight",
    ),
    "alpha in the header": Row(None, "here 1/4", adapter=PAIR, adapter_metadata={"alpha": "1"}, change=PRODUCT / 4),
    "trained scalar": Row(None, "", adapter=PAIR | ALPHA | {"layer.scalar": np.float32(-0.5)}, change=-0.75 * PRODUCT),
    "LoKr of whole factors with an infinite alpha": Row(
        None, "", adapter=_LOKR | {"layer.alpha": np.float16(np.inf)}, change=_KRONECKER
    ),
    "LoKr of whole factors with rs_lora": Row(
        None,
        "",
        adapter=_LOKR | {"layer.alpha": np.float32(64)},
        adapter_metadata={"ss_network_dim": "16", "ss_network_args": '{"rs_lora": "True"}'},
        change=4 * _KRONECKER,
    ),
    "compiled model": Row(None, "", adapter=lora_pair("_orig_mod.layer", *SHAPE)[0], change=PRODUCT),
    "config as Python writes it": Row(
        None, "", config={"limit": [0.0, float("inf")], "name": "é"}, change=1.5 * PRODUCT
    ),
    "config with a byte-order mark": Row(
        None, "", damage=_config('{"猫": 0, "狗": 1}'.encode("utf-8-sig")), absent=NO_FILE, change=1.5 * PRODUCT
    ),
}


def cases(table, *routes):
    """For `parametrize`: each row on each of these routes on which it can exist."""
    pairs = ((name, row, route) for name, row in table.items() for route in routes if route not in row.absent)
    return [pytest.param(row, route, id=f"{name}, {route}") for name, row, route in pairs]


def flags_in(message):
    """Command-line flags, apart from those in a whole command that is quoted for the user to run."""
    return re.findall(r"(?<![\w/.-])(?:--[a-z][a-z_-]+|-[a-z]\b)", re.sub(r"`(lorabake|llama-)[^`]*`", "", message))


def merge(row, route, files, library=None):
    """The merged weight and the warnings."""
    overwrite = row.output is not None
    metadata = {**row.metadata, **({"general.architecture": row.architecture} if row.architecture else {})}
    if route == "memory":
        weights = load(files.model)
        before = bytes_of(weights)
        try:
            warnings = apply_in_place(weights, files.adapter, metadata=metadata, config=row.config).warnings
        except LorabakeError:
            assert bytes_of(weights) == before
            raise
        return np.frombuffer(bytes_of(weights)[row.changed], np.float32).reshape(SHAPE), warnings
    if route == "c_memory":
        tensors = read_tensors(files.model)
        outcome = library.merge(tensors, files.adapter, tensors=tensors, metadata=metadata or None, config=row.config)
        return np.frombuffer(outcome.data[row.changed], np.float32).reshape(SHAPE), outcome.warnings
    if route == "c_file":
        warnings = library.merge(files.model, files.adapter, output=files.output, overwrite=overwrite).warnings
    else:
        warnings = apply_lora(*files, overwrite=overwrite).warnings
    return read_tensors(files.output)[row.changed].values, warnings


def assert_is_refused(row, route, folder, library=None):
    files = row.write(folder)
    before = contents(folder)
    with pytest.raises(LorabakeError) as caught:
        merge(row, route, files, library)
    message = caught.value.message.replace(str(folder), "")
    assert caught.value.code == row.code, message
    assert row.words in message
    assert flags_in(message) == [], message
    assert contents(folder) == before


def assert_merges(row, route, folder, library=None):
    merged, warnings = merge(row, route, row.write(folder), library)
    np.testing.assert_allclose(merged, WEIGHT + row.change, rtol=0, atol=1e-7)
    said = " ".join(warnings).replace(str(folder), "")
    doubts = {other.words for other in DOUBTFUL.values()} - {""}
    assert {words for words in doubts if words in said} == {row.words} - {""}
    assert flags_in(said) == [], said
