"""A PyTorch module's weights as lorabake takes them, and a twin of the module that holds other weights.

ComfyUI-GGUF's tensors are bytes, tagged with `tensor_type` and `tensor_shape`. A weight of ComfyUI's own quantized
formats is a wrapper, whose layer gives and takes its codes and scales as a state dict.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from functools import partial
from types import MethodType
from typing import Any

import torch

from lorabake import Blocks

_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
# Attributes that can lead to a layer. All others are shared, since some of ComfyUI's objects cannot be copied.
_COPIED = (torch.nn.Module, dict, list, tuple, set, MethodType, partial)


def read_weights(module: torch.nn.Module, prefix: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Views of the weights, with `prefix` before their names, and the metadata that goes with them."""
    weights, metadata = {}, {}
    for path, layer in _layers(module, prefix):
        tensors = layer.state_dict() if _is_wrapped(layer) else _own_tensors(layer)
        for name, tensor in tensors.items():
            weights[path + name] = array = _as_array(tensor)
            if isinstance(array, Blocks) and array.shape != tuple(tensor.tensor_shape):
                metadata[_ORIGINAL_SHAPE + path + name] = list(tensor.tensor_shape)
    return weights, metadata


def twin_with(module: torch.nn.Module, prefix: str, changed: Mapping[str, Any]) -> torch.nn.Module:
    """A copy that has the `changed` arrays, and shares the memory of the others. `module` stays as it is.

    Each parameter is a new object even so, since moving a module to a device changes its parameters in place.
    """
    replacements: dict[int, Any] = {}
    for path, layer in _layers(module, prefix):
        replacements |= {id(value): value for value in vars(layer).values() if not isinstance(value, _COPIED)}
        for name, tensor in _own_tensors(layer).items():
            if hasattr(tensor, "state_dict"):  # its layer makes a new one for every move
                replacements[id(tensor)] = tensor
            elif path + name in changed or id(tensor) not in replacements:
                replacements[id(tensor)] = _like(tensor, changed.get(path + name, tensor))
    twin = copy.deepcopy(module, replacements)
    for path, layer in _layers(twin, prefix):
        state = layer.state_dict() if _is_wrapped(layer) else {}
        if any(path + name in changed for name in state):
            layer.load_state_dict({name: changed.get(path + name, old) for name, old in state.items()}, assign=True)
    return twin


def _layers(module: torch.nn.Module, prefix: str) -> Iterator[tuple[str, torch.nn.Module]]:
    for name, layer in module.named_modules(remove_duplicate=False):
        yield f"{prefix}{name}." if name else prefix, layer


def _own_tensors(layer: torch.nn.Module) -> dict[str, torch.Tensor]:
    """`state_dict` would not do: ComfyUI-GGUF fills it with stand-ins."""
    return dict([*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)])


def _is_wrapped(layer: torch.nn.Module) -> bool:
    return any(hasattr(tensor, "state_dict") for tensor in layer.parameters(recurse=False))


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor).detach()


def _as_array(tensor: torch.Tensor) -> Any:
    data = _plain(tensor)
    if getattr(tensor, "tensor_type", None) is None or data.dtype != torch.uint8:
        return data
    rows = data.shape[:-1]
    return Blocks(data, tensor.tensor_type, (*rows, math.prod(tensor.tensor_shape) // math.prod(rows)))


def _like(tensor: torch.Tensor, array: Any) -> torch.Tensor:
    """The array's memory, with the tensor's class and tags."""
    new = _plain(array.data if isinstance(array, Blocks) else array).as_subclass(type(tensor))
    vars(new).update(vars(tensor))
    return new
