"""The targets, as ratios within one run. One whose figures were not measured is left out."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

from .peers import BOTH, EXPORT, PEFT, QUANTIZE
from .results import Results, Row

MEGABYTE = 1e6
_RELATIONS = {"at least": operator.ge, "at most": operator.le, "over": operator.gt, "under": operator.lt}

# The least lead over a peer, where it is more than being ahead.
_LEADS = {("q4", BOTH): 50, ("bf16", EXPORT): 10, ("convert", QUANTIZE): 1}
# The greatest distance from the floor, where it is not 2. A change of types has none.
_DISTANCES = {"q4": 1.5, "bf16": 1.5, "convert": None}


class Target(NamedTuple):
    work: str
    quantity: str
    measured: float
    relation: str
    bound: float
    unit: str = "×"

    @property
    def is_met(self) -> bool:
        return _RELATIONS[self.relation](self.measured, self.bound)


def targets(results: Results) -> Iterator[Target]:
    for name, row in results.rows.items():
        yield from _speed(name, row)
        yield from _memory(name, row)
    if {"q4", "layers"} <= results.rows.keys():
        yield from _growth(results.rows["q4"], results.rows["layers"])
    if seconds := results.start_up:
        quantity = "time against `python -c 'import numpy'`"
        yield Target("`lorabake --version`", quantity, seconds["version"] / seconds["numpy"], "at most", 1)
        yield Target("Dry run, 150,000 tokens", quantity, seconds["dry_run"] / seconds["numpy"], "at most", 3)


def _speed(name: str, row: Row) -> Iterator[Target]:
    if distance := _DISTANCES.get(name, 2):
        yield Target(row.title, "time against the floor", row.over_floor, "at most", distance)
    named = [peer for peer in row.peers if (name, peer) in _LEADS]
    for peer in named:
        yield Target(row.title, f"lead over {peer}", row.lead_over(peer), "at least", _LEADS[name, peer])
    if others := [peer for peer in row.peers if peer not in named]:
        nearest = min(others, key=row.lead_over)
        yield Target(row.title, f"lead over {nearest}", row.lead_over(nearest), "over", 1)


def _memory(name: str, row: Row) -> Iterator[Target]:
    peak = row.lorabake.peak_bytes
    if PEFT in row.peers:
        yield Target(row.title, "peak memory against PEFT's", peak / row.peers[PEFT].peak_bytes, "at most", 0.1)
    if limit := {"q4": 400, "layers": 500, "shards": 500}.get(name):
        yield Target(row.title, "peak memory", peak / MEGABYTE, "under", limit, " MB")


def _growth(small: Row, large: Row) -> Iterator[Target]:
    times = large.lorabake.seconds / small.lorabake.seconds
    yield Target(large.title, "time against 16 layers", times, "at most", 11)
    memory = (large.lorabake.peak_bytes - small.lorabake.peak_bytes) / MEGABYTE
    adapter = (large.adapter_bytes - small.adapter_bytes) / MEGABYTE
    yield Target(large.title, "growth of peak memory, against the adapter's", memory, "at most", adapter, " MB")
