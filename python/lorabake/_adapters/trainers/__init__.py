"""The table of trainers: one row for each program that writes adapters."""

from lorabake._adapters.trainers.recognition import (
    SIDE_FILES,
    TELLING_FILES,
    TRAINERS,
    Evidence,
    recognise,
    why_refused,
)
from lorabake._adapters.trainers.schema import Trainer

__all__ = ["SIDE_FILES", "TELLING_FILES", "TRAINERS", "Evidence", "Trainer", "recognise", "why_refused"]
