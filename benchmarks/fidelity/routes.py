"""The ways of getting an adapter into a quantized model that the benchmark compares."""

from dataclasses import dataclass
from pathlib import Path

import lorabake

# lorabake keys its random draws by the patches' content, so this much strength is a new seed.
SEED_STEP = 1e-6


@dataclass(frozen=True)
class Route:
    name: str
    title: str
    rounding: str = ""  # empty if lorabake takes no part
    uses_imatrix: bool = False
    calibration: str = ""  # "auto", or "training" for what the adapter was trained on
    from_original: bool = False

    @property
    def is_random(self) -> bool:
        return self.rounding == "auto"

    def merge(self, model: Path, adapter: Path, output: Path, seed: int, **options: object) -> None:
        strength = 1 + seed * SEED_STEP
        lorabake.apply_lora(
            model, adapter, output, strength=strength, rounding=self.rounding, overwrite=True, **options
        )


LIVE = Route("live", "Live adapter")
NEAREST = Route("nearest", "`nearest`", "nearest")
AUTO = Route("auto", "`auto`", "auto")
AUTO_IMATRIX = Route("auto-imatrix", "`auto`, imatrix", "auto", uses_imatrix=True)
CALIBRATED = Route("calibrated", "Calibrated, auto", "auto", calibration="auto")
CALIBRATED_TRAINING = Route("calibrated-training", "Calibrated, training set", "auto", calibration="training")
FLOAT_ROUTE = Route("float", "Float route", from_original=True)
FLOAT_IMATRIX = Route("float-imatrix", "Float route, imatrix", uses_imatrix=True, from_original=True)
FLOAT_CALIBRATED = Route("float-calibrated", "From F16, calibrated", "auto", calibration="training", from_original=True)
ROUTES = (
    LIVE,
    NEAREST,
    AUTO,
    AUTO_IMATRIX,
    CALIBRATED,
    CALIBRATED_TRAINING,
    FLOAT_ROUTE,
    FLOAT_IMATRIX,
    FLOAT_CALIBRATED,
)
