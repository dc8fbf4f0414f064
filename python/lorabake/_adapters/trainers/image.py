"""The programs that train adapters for image and video models. Where several rows fit a file, the first names it."""

from lorabake._adapters.trainers.schema import Trainer

IMAGE_TRAINERS: tuple[Trainer, ...] = ()
