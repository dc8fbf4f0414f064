"""Writes the models and the adapters, once, with the `gguf` and `safetensors` packages."""

import itertools
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from .. import workloads
from .adapters import Adapter
from .models import INT8, Model, Weight

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TENSORS_IN_A_SHARD = 160


@dataclass(frozen=True)
class Inputs:
    folder: Path

    def model(self, model: Model) -> Path:
        write = {".gguf": _write_gguf, ".safetensors": _write_comfy}.get(Path(model.name).suffix, _write_folder)
        return self._kept(model.name, lambda path: write(path, model))

    def adapter(self, model: Model, adapter: Adapter) -> Path:
        write = _write_peft if adapter.dialect == "peft" else _write_single_file
        return self._kept(adapter.file_name(model), lambda path: write(path, model, adapter))

    def gguf_adapter(self, model: Model, adapter: Adapter) -> Path:
        """Of the same size, in the only format that llama.cpp's tools read."""
        name = replace(adapter, dialect="gguf").file_name(model)
        return self._kept(name, lambda path: _write_gguf_adapter(path, model, adapter))

    def _kept(self, name: str, write: Callable[[Path], None]) -> Path:
        path = self.folder / name
        if not path.exists():
            partial = self.folder / "partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            write(partial / name)
            (partial / name).rename(path)
            partial.rmdir()
        return path


@cache
def _bytes(shape: tuple[int, ...], type_name: str) -> np.ndarray:
    return workloads.encoded(int(np.prod(shape[:-1])), shape[-1], type_name).reshape(*shape[:-1], -1)


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    _bytes.cache_clear()


def _write_gguf(path: Path, model: Model) -> None:
    writer = gguf.GGUFWriter(path, model.architecture)
    for key, value in model.metadata.items():
        writer.add_uint32(key, value)
    if model.layers:
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_tokenizer_model("gpt2" if model.tokens else "none")
    if model.tokens:
        _add_tokenizer(writer, model.tokens)
    for name, shape, type_name, _ in model.weights:
        writer.add_tensor(name, _bytes(shape, type_name), raw_dtype=gguf.GGMLQuantizationType[type_name])
    _finish(writer)


def _add_tokenizer(writer: gguf.GGUFWriter, count: int) -> None:
    """Tokens and merges are repeated up to the count, with a number that keeps them distinct."""
    from huggingface_hub import hf_hub_download

    def read(name: str) -> dict:
        return json.loads(Path(hf_hub_download(TOKENIZER, name)).read_text("utf-8"))

    def repeated(texts: list[str]) -> list[str]:
        return list(itertools.islice((f"{text}{turn or ''}" for turn in itertools.count() for text in texts), count))

    fields = read("tokenizer.json")
    tokenizer, controls = fields["model"], {token["id"] for token in fields["added_tokens"]}
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(repeated(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get)))
    writer.add_token_types([gguf.TokenType["CONTROL" if i in controls else "NORMAL"].value for i in range(count)])
    writer.add_token_merges(repeated([m if isinstance(m, str) else " ".join(m) for m in tokenizer["merges"]]))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(read("tokenizer_config.json")["chat_template"])


@cache
def _int8_parts(shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """By suffix. Gaussian weights stay Gaussian under the rotation, so it can be left out."""
    rows, columns = shape
    weights = workloads.normal(0, 256, columns)
    scales = np.abs(weights).max(axis=1, keepdims=True) / 127
    settings = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256})
    return {
        "weight": np.resize(np.rint(weights / scales).astype(np.int8), shape),
        "weight_scale": np.resize(scales, (rows, 1)),
        "comfy_quant": np.frombuffer(settings.encode(), np.uint8),
    }


def _write_comfy(path: Path, model: Model) -> None:
    tensors = {}
    for name, shape, type_name, _ in model.weights:
        if type_name == INT8:
            tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in _int8_parts(shape).items()}
        else:
            tensors[name] = _bytes(shape, type_name).view(ml_dtypes.bfloat16)
    save_file(tensors, path)
    _int8_parts.cache_clear()


def _write_folder(folder: Path, model: Model) -> None:
    def array(weight: Weight) -> np.ndarray:
        return _bytes(weight.shape, weight.type).view({"F16": np.float16, "BF16": ml_dtypes.bfloat16}[weight.type])

    folder.mkdir()
    starts, homes = range(0, len(model.weights), TENSORS_IN_A_SHARD), {}
    for number, start in enumerate(starts, 1):
        name = f"model-{number:05}-of-{len(starts):05}.safetensors"
        tensors = {weight.name: array(weight) for weight in model.weights[start : start + TENSORS_IN_A_SHARD]}
        save_file(tensors, folder / name, {"format": "pt"})
        homes |= dict.fromkeys(tensors, name)
    index = {"metadata": {"total_size": sum(2 * weight.size for weight in model.weights)}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = {
        "model_type": "llama",
        "hidden_size": workloads.WIDTH,
        "intermediate_size": workloads.FEED_FORWARD,
        "num_attention_heads": workloads.HEADS,
        "num_key_value_heads": workloads.KEY_VALUE_HEADS,
        "num_hidden_layers": model.layers,
        "vocab_size": workloads.VOCABULARY,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))


def _write_single_file(path: Path, model: Model, adapter: Adapter) -> None:
    save_file(dict(adapter.tensors(model)), path)


def _write_peft(folder: Path, model: Model, adapter: Adapter) -> None:
    folder.mkdir()
    _write_single_file(folder / "adapter_model.safetensors", model, adapter)
    config = {
        "peft_type": "LORA",
        "r": adapter.rank,
        "lora_alpha": 2 * adapter.rank,
        "use_dora": adapter.algorithm == "DoRA",
        "target_modules": sorted({weight.modules[0].name.rpartition(".")[2] for weight in adapter.weights(model)}),
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))


def _write_gguf_adapter(path: Path, model: Model, adapter: Adapter) -> None:
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 2 * adapter.rank)
    for weight in adapter.weights(model):
        *experts, rows, columns = weight.shape
        for suffix, factor in zip("ab", workloads.factors(rows, columns, adapter.rank, adapter.seed), strict=True):
            writer.add_tensor(f"{weight.name}.lora_{suffix}", np.tile(factor, (*experts, 1, 1)))
    _finish(writer)
