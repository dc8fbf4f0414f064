"""PEFT's keys, without the levels that its wrappers and PyTorch's add to a module's path."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from lorabake._adapters.modules import Module, split_key
from lorabake._adapters.tensors import are_equal, renamed
from lorabake._base.errors import LorabakeError
from lorabake._base.names import PEFT_PREFIX
from lorabake._core import Tensor, parse_key

_BASE_LAYER = ".base_layer"
_BASE_LAYERS = re.compile(r"(\.base_layer)+$")
_TORCH_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

# A state dict that was saved by hand still has the adapter's name after each of these.
_NAMED_PARTS = r"lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|hada_\w+|lokr_\w+|ia3_l|oft_R|trainable_tokens_\w+"
_ADAPTER_NAME = re.compile(rf"(\.(?:{_NAMED_PARTS}))\.(?!(?:weight|bias)$)[^.]+(?=(?:\.weight|\.bias)?$)")
_SAVED_COPY = re.compile(r"\.modules_to_save(?:\.[^.]+(?=\.))?(?=\.)")
_PREFIXES = re.compile(rf"^(?:module\.)?(?:{re.escape(PEFT_PREFIX)})+")
# The untrained copies that wrappers keep, and what MonteCLoRA and VeLoRA need only in training.
_UNUSED = re.compile(r"\.(original_module|trainable_tokens_original|lora_monteclora_sampler|lora_velora_embed)(\.|$)")


@dataclass
class PeftModule(Module):
    depth: int = 0  # how many wrappers of the same module lie around this one
    is_attention_output: bool = False  # the `out_proj` inside a wrapped `nn.MultiheadAttention`

    @property
    def path(self) -> str:
        """What the config's names and patterns are compared with."""
        return self.name.removeprefix(PEFT_PREFIX)


def read_modules(tensors: Iterable[Tensor], label: str) -> list[PeftModule]:
    modules: dict[tuple[str, int], PeftModule] = {}
    for tensor in tensors:
        if _UNUSED.search(tensor.name):
            continue
        wrapped_key = _tidied(tensor.name)
        key = _without(wrapped_key, ("base_layer", "token_adapter"))
        name, role = split_key(key)
        wrapped_name = parse_key(wrapped_key)[0]  # of a bare parameter, the whole key
        depth = (len(wrapped_name) - len(_BASE_LAYERS.sub("", wrapped_name))) // len(_BASE_LAYER)
        module = modules.setdefault((name, depth), PeftModule(name, depth=depth))
        module.is_attention_output |= wrapped_name.endswith(f"{_BASE_LAYER}.out_proj")
        if (earlier := module.parts.get(role)) and not are_equal(earlier, tensor):
            raise LorabakeError(
                "invalid_file",
                f"{label} holds {key} twice with different values, as a state dict of several adapters does. "
                "Save one adapter, with save_pretrained().",
            )
        module.parts[role] = renamed(tensor, key)
    return list(modules.values())


def _tidied(key: str) -> str:
    key = _PREFIXES.sub(PEFT_PREFIX, _without(key, _TORCH_WRAPPERS))
    return _ADAPTER_NAME.sub(r"\1", _SAVED_COPY.sub("", key))


def _without(key: str, components: tuple[str, ...]) -> str:
    if not any(map(key.__contains__, components)):
        return key
    return ".".join(component for component in key.split(".") if component not in components)
