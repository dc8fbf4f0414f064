"""A PEFT config: the scale of each module, and the release that wrote it."""

import math
import re
from typing import NamedTuple

from lorabake._adapters.fields import Fields
from lorabake._adapters.modules import Module
from lorabake._adapters.peft.patterns import Patterns
from lorabake._adapters.peft.refusals import check_mergeable
from lorabake._base.errors import LorabakeError
from lorabake._base.patterns import Budget

_DEFAULT_RANK = _DEFAULT_ALPHA = 8
_VERSION = re.compile(r"(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?(\.?dev)?")


class Release(NamedTuple):
    number: tuple[int, int, int]  # (0, 0, 0) before 0.18, which first recorded it
    is_development: bool = False


class PeftConfig:
    def __init__(self, fields: Fields, budget: Budget) -> None:
        """All the configs of one adapter share a budget for their patterns."""
        self.fields, self.budget = fields, budget
        self.method = (fields.text("peft_type") or "LORA").strip().upper().removeprefix("PEFTTYPE.")
        check_mergeable(fields, self.method)
        self.alpha_field = "alpha" if self.method in ("LOHA", "LOKR") else "lora_alpha"
        if self.alpha_field not in fields.values and fields.values.keys() & {"alpha", "lora_alpha"}:
            raise fields.invalid(self.alpha_field, f"the alpha of a {self.method} adapter")
        self._ranks, self._alphas = fields.section("rank_pattern"), fields.section("alpha_pattern")
        self._rank_patterns = Patterns(self._ranks.values, self._ranks.label, budget)
        self._alpha_patterns = Patterns(self._alphas.values, self._alphas.label, budget)

    @property
    def release(self) -> Release:
        text = self.fields.text("peft_version")
        if text is None:
            return Release((0, 0, 0))
        if not (match := _VERSION.match(text)):
            raise self.fields.invalid("peft_version", 'a version, such as "0.22.0"')
        return Release((int(match[1]), int(match[2]), int(match[3] or 0)), bool(match[4]))

    def rank_for(self, path: str, default: int = _DEFAULT_RANK) -> int:
        pattern = self._rank_patterns.first_match(path)
        return self.fields.count("r", default) if pattern is None else self._ranks.count(pattern)

    def scale_for(self, path: str, rank: int) -> float:
        pattern = self._alpha_patterns.first_match(path)
        alpha = (
            self.fields.number(self.alpha_field, _DEFAULT_ALPHA) if pattern is None else self._alphas.number(pattern)
        )
        return alpha / (math.sqrt(rank) if self.fields.switch("use_rslora") else rank)

    def scale_of(self, module: Module, path: str, *, rank_is_optional: bool = False) -> float:
        """The scale of a module that has one, once its tensors are seen to be those that the config describes."""
        if module.algorithm != self.method:
            raise self.disagreement(f"is for {self.method}, but {module.name} is a {module.algorithm}")
        rank = self.rank_for(path, (rank_is_optional and module.rank) or _DEFAULT_RANK)
        if module.rank not in (rank, None):
            raise self.disagreement(f"gives {module.name} the rank {rank}, but its factors have rank {module.rank}")
        if self.fields.switch("use_dora") and not (module.get("lora_magnitude_vector") or module.get("dora_scale")):
            raise self.disagreement(f"sets use_dora, but {module.name} has no lora_magnitude_vector")
        return self.scale_for(path, rank)

    def disagreement(self, finding: str) -> LorabakeError:
        return LorabakeError(
            "invalid_config",
            f"{self.fields.label} {finding}, so it does not describe these weights. Put the adapter_config.json "
            "that was saved with them beside them, or correct it.",
        )
