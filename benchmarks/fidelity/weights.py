"""A transformers model's parameters, read from and written to a GGUF with the `gguf` package."""

import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file
from transformers import PretrainedConfig, PreTrainedModel

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "gpt2": gguf.MODEL_ARCH.GPT2}
ROTARY = ("q_proj.weight", "k_proj.weight")
TRANSPOSED = ("c_attn.weight", "c_proj.weight", "c_fc.weight")


class TensorReader(gguf.GGUFReader):
    """Steps over arrays of strings and numbers, which for a tokenizer take seconds to decode."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        view = memoryview(self.data)

        def integer(offset: int, size: int) -> int:
            return int.from_bytes(view[offset : offset + size], "little")

        item_type, count, end = integer(orig_offs, 4), integer(orig_offs + 4, 8), orig_offs + 12
        if item_type == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + integer(end, 8)
        else:
            end += count * self.gguf_scalar_to_np[item_type]().itemsize
        return end - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]


def load(model: PreTrainedModel, path: Path, only: torch.Tensor | None = None) -> None:
    """Overwrite parameters with the file's values, undoing the converter's layout changes."""
    tensors = _tensors(model.config, TensorReader(path), dict(model.named_parameters()))
    for name, parameter in model.named_parameters():
        if only is not None and parameter is not only:
            continue
        value = torch.tensor(gguf.dequantize(tensors[name].data, tensors[name].tensor_type))
        if name.endswith(ROTARY):
            value = value.view(-1, model.config.head_dim // 2, 2, value.shape[1]).transpose(1, 2)
        elif name.endswith(TRANSPOSED):
            value = value.T
        parameter.data.copy_(value.reshape(parameter.shape))


def type_rules(path: Path) -> str:
    """lorabake's rules for giving each matrix the type that it has in this file."""
    matrices = (tensor for tensor in TensorReader(path).tensors if len(tensor.shape) > 1)
    return ",".join(f"^{re.escape(tensor.name)}$={tensor.tensor_type.name}" for tensor in matrices)


def changes(adapter: Path) -> dict[str, torch.Tensor]:
    """Each parameter's change, alpha / rank * B A, as [outputs, inputs]."""
    config = json.loads((adapter / "adapter_config.json").read_text())
    factors = load_file(adapter / "adapter_model.safetensors")
    scale = config["lora_alpha"] / config["r"]
    return {
        key.removeprefix("base_model.model.").replace(".lora_A", ""): scale
        * factors[key.replace("lora_A", "lora_B")].float()
        @ down.float()
        for key, down in factors.items()
        if "lora_A" in key
    }


def add(model: PreTrainedModel, change: dict[str, torch.Tensor]) -> None:
    for name, delta in change.items():
        model.get_parameter(name).data += delta.T if name.endswith(TRANSPOSED) else delta


def merge_into_f16(config: PretrainedConfig, original: Path, adapter: Path, output: Path) -> None:
    shutil.copyfile(original, output)
    change = changes(adapter)
    tensors = _tensors(config, TensorReader(output, "r+"), change)
    for name, delta in change.items():
        stored = delta
        if name.endswith(ROTARY):
            stored = delta.view(-1, 2, config.head_dim // 2, delta.shape[1]).transpose(1, 2)
        tensors[name].data[:] = tensors[name].data + stored.reshape(delta.shape).numpy()


def _tensors(
    config: PretrainedConfig, reader: gguf.GGUFReader, parameters: Iterable[str]
) -> dict[str, gguf.ReaderTensor]:
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in reader.tensors}
    return {name: stored[names.get_name(name, try_suffixes=(".weight", ".bias"))] for name in parameters}
