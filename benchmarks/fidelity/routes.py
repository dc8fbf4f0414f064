"""The ways of getting an adapter into a quantized file that the benchmark compares."""

from dataclasses import dataclass
from pathlib import Path

import lorabake

# lorabake keys its random draws by the patches' content, so this much strength is a new seed.
SEED_STEP = 1e-6


@dataclass(frozen=True)
class Route:
    name: str
    title: str
    rounding: str = ""
    is_random: bool = False
    uses_imatrix: bool = False

    def merge(self, base: Path, adapter: Path, output: Path, seed: int, imatrix: Path | None) -> None:
        strength = 1 + seed * SEED_STEP
        options = {"rounding": self.rounding, "imatrix": imatrix, "overwrite": True}
        lorabake.apply_lora(base, adapter, output, strength=strength, **options)


FLOAT_ROUTE = Route("float", "Float route")
NEAREST = Route("nearest", "`nearest`", "nearest")
AUTO = Route("auto", "`auto`", "auto", is_random=True)
AUTO_IMATRIX = Route("auto-imatrix", "`auto`, imatrix", "auto", is_random=True, uses_imatrix=True)
ROUTES = (NEAREST, FLOAT_ROUTE, AUTO, AUTO_IMATRIX)
