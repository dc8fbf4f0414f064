"""What surrounds an adapter's tensors: containers, folders and configs. Yields named tensors and explicit scales."""

from lorabake.adapters._open import open_adapter
from lorabake.adapters._opened import OpenedAdapter

__all__ = ["OpenedAdapter", "open_adapter"]
