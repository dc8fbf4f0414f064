"""Merge LoRA-family adapters into GGUF and safetensors models, quantized ones included."""

from lorabake._adapter import Adapter
from lorabake._api import apply_lora
from lorabake._core import __version__
from lorabake._errors import LorabakeError
from lorabake._report import Progress, Report, Verification
from lorabake._verify import verify

__all__ = ["Adapter", "LorabakeError", "Progress", "Report", "Verification", "__version__", "apply_lora", "verify"]
