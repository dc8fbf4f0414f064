"""Opens an adapter's containers, folders and configs, and resolves it to named tensors and explicit scales."""

from lorabake._adapters.comfyui import comfyui_warnings
from lorabake._adapters.files import pytorch_keys
from lorabake._adapters.modules import Key, renamed
from lorabake._adapters.open import open_adapter
from lorabake._adapters.opened import OpenedAdapter, ResolvedAdapter
from lorabake._adapters.targets import ModelTargets, lies_in

__all__ = [
    "Key",
    "ModelTargets",
    "OpenedAdapter",
    "ResolvedAdapter",
    "comfyui_warnings",
    "lies_in",
    "open_adapter",
    "pytorch_keys",
    "renamed",
]
