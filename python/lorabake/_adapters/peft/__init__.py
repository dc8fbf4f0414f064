"""Adapters as PEFT saves them: `adapter_config.json` beside tensors that hold no scale."""

from lorabake._adapters.peft.adapter import PeftAdapter
from lorabake._adapters.peft.config import PeftConfig

__all__ = ["PeftAdapter", "PeftConfig"]
