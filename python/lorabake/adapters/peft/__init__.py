"""Adapters as PEFT saves them: `adapter_config.json` beside tensors that hold no scale."""

from lorabake.adapters.peft._adapter import PeftAdapter
from lorabake.adapters.peft._config import PeftConfig
from lorabake.adapters.peft._refusals import ACTIVATED_LORA

__all__ = ["ACTIVATED_LORA", "PeftAdapter", "PeftConfig"]
