"""The programs that train adapters for language models. Where several rows fit a file, the first names it."""

from lorabake._adapters.trainers.schema import Trainer

LANGUAGE_TRAINERS: tuple[Trainer, ...] = ()
