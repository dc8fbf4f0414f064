"""What the core needs of Python to open an adapter: the hub, PyTorch's pickles, and dicts of arrays."""

from lorabake._adapters.open import open_adapter, pytorch_keys

__all__ = ["open_adapter", "pytorch_keys"]
