"""What is known of one model file or folder, before the models of a run are put into one layout."""

from collections.abc import Sequence
from typing import NamedTuple

from lorabake._families.layout import Component, Tie


class Description(NamedTuple):
    family: str
    component: Component
    architecture: str | None = None
    ties: Sequence[Tie] = ()
    is_generic: bool = False
    has_transposed_experts: bool = False
    mismatch_advice: str | None = None
