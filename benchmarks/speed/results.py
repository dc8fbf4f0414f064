"""What a run found, and its JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .timing import Measure


@dataclass
class Row:
    title: str
    model_bytes: int
    adapter_bytes: int
    lorabake: Measure
    copy: Measure
    product_seconds: float
    kept: float  # the least share of an adapter that was found in an output
    runs: list[tuple[float, float]]  # the seconds of lorabake and of the copy, in each turn
    peers: dict[str, Measure] = field(default_factory=dict)

    @property
    def floor(self) -> float:
        return max(self.copy.seconds, self.product_seconds)

    @property
    def over_floor(self) -> float:
        return self.lorabake.seconds / self.floor

    def lead_over(self, peer: str) -> float:
        return self.peers[peer].seconds / self.lorabake.seconds


@dataclass
class Results:
    machine: dict[str, Any]
    rows: dict[str, Row] = field(default_factory=dict)
    start_up: dict[str, float] = field(default_factory=dict)  # seconds of "numpy", "version" and "dry_run"
    failures: dict[str, str] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1), "utf-8")

    @classmethod
    def load(cls, path: Path) -> "Results":
        results = json.loads(path.read_text("utf-8"))
        for name, row in results["rows"].items():
            row |= {tool: Measure(*row[tool]) for tool in ("lorabake", "copy")}
            row["peers"] = {peer: Measure(*measure) for peer, measure in row["peers"].items()}
            results["rows"][name] = Row(**row)
        return cls(**results)
