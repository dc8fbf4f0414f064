"""What surrounds an adapter's tensors: containers, folders and configs. Yields named tensors and explicit scales."""

from lorabake.adapters._open import open_adapter
from lorabake.adapters._opened import OpenedAdapter
from lorabake.adapters._targets import ModelTargets, lies_in
from lorabake.adapters._tensors import renamed
from lorabake.adapters._weights import pytorch_keys

__all__ = ["ModelTargets", "OpenedAdapter", "lies_in", "open_adapter", "pytorch_keys", "renamed"]
