"""Tells from an adapter's config, header, keys and neighbouring files which trainers wrote it."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lorabake._adapters.fields import MAX_TEXT_LENGTH
from lorabake._adapters.trainers.image import IMAGE_TRAINERS
from lorabake._adapters.trainers.language import LANGUAGE_TRAINERS
from lorabake._adapters.trainers.schema import Sign, Trainer
from lorabake._base.json_files import object_or_empty

TRAINERS = (*LANGUAGE_TRAINERS, *IMAGE_TRAINERS)
SIDE_FILES = tuple(name for trainer in TRAINERS for name in trainer.side_files)
# All that lies beside an adapter's weights and bears on how they are read.
TELLING_FILES = tuple(dict.fromkeys(sign.file for trainer in TRAINERS for sign in trainer.all_signs if sign.file))


@dataclass(frozen=True)
class Evidence:
    """All that signs are compared with."""

    config: Mapping[str, Any]
    header: Mapping[str, Any]
    keys: Sequence[str]
    files: Collection[str]  # in lower case
    folder: str = ""

    def shows(self, sign: Sign) -> bool:
        return (
            (not sign.file or sign.file in self.files)
            and sign.folder in ("", self.folder)
            and not any(name in self.config for name in sign.lacks)
            and _has_entries(self.config, sign.config)
            and _has_entries(self.header, sign.header)
            and (not sign.key or any(map(re.compile(sign.key).fullmatch, self.keys)))
        )


def recognise(evidence: Evidence) -> tuple[Trainer, ...]:
    """The rows that fit, in the table's order. There can be several, since one trainer may run inside another."""
    return tuple(trainer for trainer in TRAINERS if any(map(evidence.shows, trainer.all_signs)))


def why_refused(evidence: Evidence, trainers: Sequence[Trainer]) -> str | None:
    refusals = (refusal for trainer in trainers for refusal in trainer.refusals)
    return next((refusal.reason for refusal in refusals if evidence.shows(refusal.sign)), None)


def _has_entries(entries: Mapping[str, Any], wanted: Mapping[str, str]) -> bool:
    values = ((_entry(entries, name), expression) for name, expression in wanted.items())
    return all(value is not None and re.fullmatch(form, str(value)[:MAX_TEXT_LENGTH]) for value, form in values)


def _entry(entries: Mapping[str, Any], name: str) -> object:
    if name in entries:
        return entries[name]
    outer, _, inner = name.partition(".")
    return _entry(object_or_empty(entries[outer]), inner) if inner and outer in entries else None
