"""What surrounds an adapter's tensors: containers, folders and configs. Yields named tensors and explicit scales."""

from lorabake._adapters.open import open_adapter
from lorabake._adapters.opened import OpenedAdapter, ResolvedAdapter
from lorabake._adapters.targets import ModelTargets, lies_in
from lorabake._adapters.tensors import renamed
from lorabake._adapters.weights import pytorch_keys

__all__ = ["ModelTargets", "OpenedAdapter", "ResolvedAdapter", "lies_in", "open_adapter", "pytorch_keys", "renamed"]
