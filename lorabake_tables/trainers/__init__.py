"""One row for each program that writes adapters, and for each algorithm of PEFT's, for csrc/trainers/."""

from lorabake_tables.trainers.image import IMAGE_TRAINERS
from lorabake_tables.trainers.language import LANGUAGE_TRAINERS

TRAINERS = (*LANGUAGE_TRAINERS, *IMAGE_TRAINERS)
