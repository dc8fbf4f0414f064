"""The table of trainers: one row for each program that writes adapters."""

from lorabake._adapters.trainers.recognition import TRAINERS, Evidence, recognise
from lorabake._adapters.trainers.schema import Trainer

__all__ = ["TRAINERS", "Evidence", "Trainer", "recognise"]
