"""Arrays that share memory. Each byte may be written once, and only with a change that all its names are to get."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from lorabake._base.adapter import rule_factor
from lorabake._base.errors import LorabakeError
from lorabake._families.layout import Tie
from lorabake._merge.bind import Bound
from lorabake._models.arrays import Array

Key: TypeAlias = tuple[str, str]  # role and name

_UNTIE = "give the head memory of its own, and set tie_word_embeddings to false in the config"


class Sharing:
    def __init__(self, arrays: Mapping[Key, Array]) -> None:
        self._arrays = arrays
        self._overlapping: dict[Key, list[Key]] = {}
        reaching: list[Key] = []
        for key in sorted((key for key in arrays if arrays[key].size), key=lambda key: arrays[key].address):
            start = arrays[key].address
            reaching = [other for other in reaching if arrays[other].address + arrays[other].size > start]
            for other in reaching:
                self._overlapping.setdefault(key, []).append(other)
                self._overlapping.setdefault(other, []).append(key)
            reaching.append(key)

    def aliases(self, key: Key) -> list[Key]:
        """All the names of one array, this one first."""
        return [key, *(other for other in self._overlapping.get(key, ()) if self._is_alias(key, other))]

    def written_once(self, bound: Bound) -> list[Key]:
        """The touched tensors, each under one of its names. Refuses a change that would reach further than meant."""
        self._check_ties(bound)
        written: dict[Key, None] = {}
        for key in bound.touched:
            others = self._overlapping.get(key, ())
            if not any(other in written for other in others):
                self.check_confined(key, _meant_alike(key, bound) if others else ())
                written[key] = None
        return list(written)

    def check_confined(self, key: Key, meant: Sequence[Key] = ()) -> None:
        """Writing this tensor must change no other, unless that is `meant` to change alike."""
        for other in self._overlapping.get(key, ()):
            if not self._is_alias(key, other):
                problem = f"{key[1]} overlaps {other[1]} in memory, which would change with it"
                raise LorabakeError("unsupported", f"{problem}. Give only one of the two views, or separate them.")
            if other not in meant:
                raise LorabakeError(
                    "unsupported",
                    f"{key[1]} and {other[1]} share their memory, and the adapters change them apart. Give each its "
                    "own memory; or, if the change of one is meant for both, leave the other out.",
                )

    def _is_alias(self, key: Key, other: Key) -> bool:
        first, second = self._arrays[key], self._arrays[other]
        return first.is_same(second) and first.problem == second.problem

    def _check_ties(self, bound: Bound) -> None:
        broken = bound.broken_ties()
        for tie in bound.layout.ties:
            embedding, head = (tie.role, tie.embedding), (tie.role, tie.head)
            if tie in broken:
                raise _cannot_untie(tie, bound)
            if embedding in bound.touched and head in self._arrays and head not in self.aliases(embedding):
                problem = f"{tie.head} is tied to {tie.embedding}, but is a copy of it that would go stale"
                raise LorabakeError("unsupported", f"{problem}. Give one array under both names.")


def _meant_alike(key: Key, bound: Bound) -> list[Key]:
    """The head that is tied to this tensor, and the other copies of a parameter that a model stores several times."""
    role, name = key
    alike = {name}
    for component in bound.layout.components:
        for target in component.targets if component.role == role else ():
            places = target.placements
            is_copied = len(places) > 1 and all(place[1:] == places[0][1:] for place in places)
            if is_copied and any(place.tensor == name for place in places):
                alike.update(place.tensor for place in places if _changes_alike(key, (role, place.tensor), bound))
    heads = [tie.head for tie in bound.layout.ties if tie.role == role and tie.embedding in alike]
    return [(role, other) for other in (*alike, *heads)]


def _changes_alike(first: Key, second: Key, bound: Bound) -> bool:
    """Rules go by the name, so they can still set two copies apart."""
    if second not in bound.touched or bound.touched[first].adapters != bound.touched[second].adapters:
        return False
    factors = filter(None, (rule_factor(adapter.request) for adapter in bound.adapters_of(*first)))
    return all(factor(first[1]) == factor(second[1]) for factor in factors)


def _cannot_untie(tie: Tie, bound: Bound) -> LorabakeError:
    changer = bound.adapters_of_tie(tie)[0].opened.name
    problem = f"{changer} makes {tie.embedding} differ from {tie.head}, and the model ties the two together"
    return LorabakeError("unsupported", f"{problem}. If it can run with a separate head, {_UNTIE}.")
