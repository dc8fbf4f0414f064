"""Judges each tensor of a merged model against what its own size and types allow.

For base W, intended change D and result M, the error is E = M - W - D. Two things are asked of it: that it is no
larger than rounding leaves, in the tensor and in each row; and that it holds no multiple of D. docs/rounding.md derives
the limits, and the rate of false alarms that they share.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from lorabake import _core
from lorabake._core import DOUBLED_ABOVE, LOST_BELOW, STANDARD_ERRORS
from lorabake._tools.verify.pairs import Pair

Fault: TypeAlias = Literal["lost", "too weak", "too strong", "lost in some rows", "too strong in some rows"]

# For a whole file, in equal parts for the tests of strength, of runs of rows, and of size.
FALSE_ALARMS = 1e-3
# Error feedback leaves up to this many times the noise of a plain rounding.
_FEEDBACK_NOISE = 2.0
# No tensor's limit is lower, since the noise of a type is known only to a quarter.
_LEAST_LIMIT = 2.5
# One block may hold all of a row's noise.
_BLOCK_WEIGHTS = 32
_TOO_STRONG_ABOVE = 1.25
# A least-error fit to four values keeps 0.9, and no good rounding of a large change keeps less.
_LEAST_KEPT = 0.85
_STRENGTH_TOLERANCE = 0.05
# Half a step of BF16, relative to the weight. Arithmetic in BF16 loses a change in proportion as it is smaller.
_BF16_ERROR = 2**-8
# Rounding errors of neighbouring rows agree in at most 2.2% of the pairs, and those of a low-rank change in far more.
_MOST_CORRELATED = 0.2
_LEAST_CORRELATED_PAIRS = 16
# Relative to the weights. Zeros are off by 1, and other weights by more.
_UNRELATED_ERROR = 0.9


class Sums(NamedTuple):
    """Over some rows, in the order of `residual_sum` in csrc/merge/task.h."""

    change: float
    error: float
    weights: float
    error_change: float
    error_weights: float
    change_weights: float
    seen_variance: float
    flip_variance: float
    merged_noise: float
    base_noise: float


class Limits(NamedTuple):
    """What chance does not exceed anywhere in a good file, but for `FALSE_ALARMS`."""

    strength: float  # in standard errors
    run: float  # the same, for a run of rows
    exponent: float  # of the chance of each test of size

    @classmethod
    def of(cls, tensors: Sequence["Measurement"], adapter_count: int) -> "Limits":
        def exponent(tests: float) -> float:
            return math.log(3 * max(tests, 1) / FALSE_ALARMS)

        counts = [len(tensor.segments) for tensor in tensors]
        runs = sum(count * count.bit_length() for count in counts)
        rows = sum(math.prod(tensor.pair.shape[:-1]) + 2 for tensor in tensors)
        strengths = (len(tensors) + 1) * adapter_count
        return cls(math.sqrt(2 * exponent(2 * strengths)), math.sqrt(2 * exponent(2 * runs)), exponent(rows))

    def size(self, weights: int) -> float:
        """The largest error of so many weights, in units of a plain rounding's (Laurent and Massart's bound)."""
        part = self.exponent / max(weights, _BLOCK_WEIGHTS)
        return max(_LEAST_LIMIT, _FEEDBACK_NOISE * math.sqrt(1 + 2 * math.sqrt(part) + 2 * part))


class Origin(NamedTuple):
    """What the file as a whole allows of how it was made."""

    may_have_base_noise: bool  # merged into the finer weights that the base was rounded from
    may_be_from_bf16: bool = False  # rounded to BF16 on the way, which loses a small change in part


class Strength(NamedTuple):
    """How much of one adapter's change is there, and how far rounding can have moved that figure."""

    kept: float
    standard_error: float
    bias: float
    size: float  # |D|
    relative_size: float  # |D| / |W|

    def is_below(self, value: float, standard_errors: float) -> bool:
        return self.kept + standard_errors * self.standard_error + self.bias < value

    def is_above(self, value: float, standard_errors: float) -> bool:
        return self.kept - standard_errors * self.standard_error - self.bias > value

    def fault(self, limits: Limits, excuses_bf16: bool = False) -> Fault | None:
        least = max(LOST_BELOW, _LEAST_KEPT * min(1, self.relative_size / (2 * _BF16_ERROR)))
        if excuses_bf16:
            least *= min(1, self.relative_size / _BF16_ERROR)
        if self.kept < LOST_BELOW and self.is_below(least, limits.strength):
            return "lost"
        return "too strong" if self.is_above(_TOO_STRONG_ABOVE, limits.strength) else None

    @property
    def is_present(self) -> bool:
        """Whether it can be told from both nothing and twice."""
        is_clear = self.is_above(0, STANDARD_ERRORS) and self.is_below(2, STANDARD_ERRORS)
        return is_clear and LOST_BELOW <= self.kept <= DOUBLED_ABOVE


class Measurement:
    """One tensor's figures. `reference` is a plain rounding of the values that replace it, if any do."""

    def __init__(self, pair: Pair, result: _core.TensorResult, reference: _core.TensorResult | None = None) -> None:
        self.pair, self.result, self.reference, self.residual = pair, result, reference, result.residual
        self.segments = np.frombuffer(self.residual.segments).reshape(-1, len(Sums._fields))
        with np.errstate(invalid="ignore"):
            self.sums = Sums(*self.segments.sum(axis=0).tolist())
        self.is_finite = all(map(math.isfinite, self.sums))

    def noise(self, has_base_noise: bool) -> float:
        """|E| of a plain rounding, with that of the base's own if the merge started from the base's original."""
        return math.sqrt(self.sums.merged_noise + has_base_noise * self.sums.base_noise)

    def most_error(self, limits: Limits, has_base_noise: bool) -> float:
        return limits.size(math.prod(self.pair.shape)) * self.noise(has_base_noise)

    def rest(self, most_excess: float = math.inf) -> float:
        """|E|, less the multiple of D that it holds."""
        sums = self.sums
        excess = max(-most_excess, min(most_excess, sums.error_change / sums.change)) if sums.change else 0
        return math.sqrt(max(0, sums.error - 2 * excess * sums.error_change + excess**2 * sums.change))

    def is_within(self, limits: Limits, has_base_noise: bool) -> bool:
        residual = self.residual
        worst_row = residual.worst_row_with_base if has_base_noise else residual.worst_row
        are_rows_within = worst_row <= limits.size(_BLOCK_WEIGHTS) and not residual.collapsed_rows
        return are_rows_within and self.rest(_TOO_STRONG_ABOVE - 1) <= self.most_error(limits, has_base_noise)

    @property
    def is_correlated(self) -> bool:
        residual = self.residual
        return residual.correlated_pairs >= max(_LEAST_CORRELATED_PAIRS, _MOST_CORRELATED * residual.row_pairs)

    @property
    def reaches_base_noise(self) -> bool:
        """Whether E is large enough to be the base's own rounding error, which outliers make hard to predict."""
        gaussian = 2 ** (1 - self.pair.base.bits) * math.sqrt(self.sums.weights)
        expected = math.sqrt(self.sums.base_noise)
        return 4 * self.rest() >= (min(gaussian, expected) if self.pair.base.is_quantized else expected)

    def shrinkage(self, has_base_noise: bool) -> float:
        """The part of W that rounding took away. It moves `kept` where D points along W, as DoRA's does."""
        most = (_FEEDBACK_NOISE * self.noise(has_base_noise)) ** 2
        return 1.5 * min(abs(self.sums.error_weights), most) / self.sums.weights if self.sums.weights else 0

    def strengths(self, has_base_noise: bool) -> Iterator[tuple[int, Strength]]:
        """For each adapter that changes the tensor, with its index."""
        weights = math.sqrt(self.sums.weights)
        for index, (share, sums) in enumerate(zip(self.result.adapters, self.residual.adapters, strict=False)):
            if share.kept is None or not sums.change:
                continue
            # The errors that are there understate the doubt where chance flipped few quants, or none.
            standard_error = max(share.standard_error or 0, math.sqrt(sums.flip_variance) / sums.change)
            bias, size = self.shrinkage(has_base_noise) * abs(sums.change_weights) / sums.change, math.sqrt(sums.change)
            yield index, Strength(share.kept, standard_error, bias, size, size / weights if weights else math.inf)


@dataclass
class Finding:
    is_altered: bool = False  # its error is no rounding's, and no multiple of a change
    is_undecided: bool = False
    faults: dict[int, Fault] = field(default_factory=dict)  # by adapter
    strengths: dict[int, Strength] = field(default_factory=dict)


def may_start_from_original(tensors: Sequence[Measurement]) -> bool:
    """Whether these tensors may come from the finer weights that the base was rounded from, and so differ from the
    base by its rounding error. It is so for all of a file, so those in which it would show decide by majority."""
    telling = [one for one in tensors if one.is_finite and one.sums.base_noise > 16 * one.sums.merged_noise]
    votes = [one.reaches_base_noise for one in telling]
    return not votes or 2 * sum(votes) > len(votes)


def may_be_from_bf16(tensors: Sequence[Measurement]) -> bool:
    """Whether a tenth of these tensors clearly hold a part of their change, as arithmetic in BF16 leaves them."""
    strengths = [strength for one in tensors if one.is_finite for _, strength in one.strengths(True)]
    partial = [one.is_above(0, STANDARD_ERRORS) and one.is_below(1, STANDARD_ERRORS) for one in strengths]
    return sum(partial) >= max(2, len(partial) / 10)


def is_requantized(tensors: Sequence[Measurement]) -> bool:
    """Whether most of these tensors are as far from the base as another quantization of its original would be."""
    votes = [one.reaches_base_noise for one in tensors if one.is_finite and one.pair.base.is_quantized]
    return bool(votes) and median(votes) > 0.5


def judge(tensor: Measurement, limits: Limits, origin: Origin) -> Finding:
    may_have_base_noise = origin.may_have_base_noise
    if not tensor.is_finite:
        pair = tensor.pair
        return Finding(is_altered=pair.is_touched or pair.base.tensor.read_f32() != pair.merged.tensor.read_f32())
    finding = Finding(strengths=dict(tensor.strengths(may_have_base_noise)))
    excess = sum(abs(strength.kept - 1) * strength.size for strength in finding.strengths.values())
    for index, strength in finding.strengths.items():
        if tensor.pair.is_replaced:
            fault, is_decided = _judge_replacement(tensor, index, strength, limits)
        else:
            fault, is_decided = _judge_strength(tensor, strength, limits, origin)
        finding.is_undecided |= not is_decided
        if fault:
            finding.faults[index] = fault

    if tensor.is_within(limits, has_base_noise=False):
        # More than a plain rounding leaves, and alike from row to row: error feedback, or a small undeclared change.
        plain = (1.2 if tensor.pair.merged.is_quantized else 0.8) * tensor.noise(False)
        finding.is_undecided |= tensor.is_correlated and tensor.rest() > max(plain, 2 * excess)
    elif not (may_have_base_noise and tensor.is_within(limits, has_base_noise=True) and not tensor.is_correlated):
        is_explained = math.sqrt(tensor.sums.error) <= excess + tensor.most_error(limits, may_have_base_noise)
        finding.is_altered = not (finding.faults and is_explained)

    is_sound = not finding.faults and not finding.is_altered
    if is_sound and not tensor.pair.is_replaced and (fault := _fault_in_rows(tensor, limits, may_have_base_noise)):
        finding.faults = dict.fromkeys(finding.strengths, fault)
    finding.is_undecided &= not finding.faults and not finding.is_altered
    return finding


def allowing_for_calibration(tensor: Measurement, finding: Finding) -> Finding:
    """Calibration gives up any accuracy in columns that its text hardly uses. So only values that are unrelated to the
    base's, or a wrong strength in a whole tensor, are still a fault; any other finding is left undecided."""
    sums, pair = tensor.sums, tensor.pair
    is_rounded = pair.merged.is_quantized and (pair.is_touched or pair.merged.type != pair.base.type)
    is_related = tensor.is_finite and sums.error < _UNRELATED_ERROR**2 * sums.weights
    if not (is_rounded and is_related) or tensor.residual.collapsed_rows:
        return finding
    faults = {index: fault for index, fault in finding.faults.items() if not fault.endswith("rows")}
    is_undecided = not faults and (finding.is_undecided or finding.is_altered or bool(finding.faults))
    return Finding(is_undecided=is_undecided, faults=faults, strengths=finding.strengths)


def pooled(kept: float, standard_error: float, strengths: Sequence[Strength]) -> Strength:
    """One adapter's strength in all of its tensors, whose joint fit gave `kept`."""
    change = sum(one.size**2 for one in strengths)
    weights = sum((one.size / one.relative_size) ** 2 for one in strengths)
    deviation = math.hypot(*(one.standard_error * one.size**2 for one in strengths)) / change
    bias = sum(one.bias * one.size**2 for one in strengths) / change
    relative_size = math.sqrt(change / weights) if weights else math.inf
    return Strength(kept, max(standard_error, deviation), bias, math.sqrt(change), relative_size)


def _judge_strength(
    tensor: Measurement, strength: Strength, limits: Limits, origin: Origin
) -> tuple[Fault | None, bool]:
    """The fault, and whether the measurement decides the matter."""
    if fault := strength.fault(limits, excuses_bf16=origin.may_be_from_bf16 or _is_bf16(tensor)):
        return fault, True
    is_weak = strength.is_below(1 - _STRENGTH_TOLERANCE, limits.strength)
    is_strong = strength.is_above(1 + _STRENGTH_TOLERANCE, limits.strength)
    excess = abs(strength.kept - 1)
    if not (is_weak or is_strong) or excess * strength.size <= tensor.most_error(limits, origin.may_have_base_noise):
        return None, strength.is_present
    if excess * strength.relative_size > _BF16_ERROR:
        return "too weak" if is_weak else "too strong", True
    return None, False


def _is_bf16(tensor: Measurement) -> bool:
    """Whether it holds floats with the digits of BF16, in which case the core took that type's noise."""
    return tensor.pair.merged.bits >= 16 and tensor.noise(False) > _BF16_ERROR / 2 * math.sqrt(tensor.sums.weights)


def _judge_replacement(
    tensor: Measurement, index: int, strength: Strength, limits: Limits
) -> tuple[Fault | None, bool]:
    """As `_judge_strength`. Here D includes the base's rounding error, which rounding anew brings back. So a good
    result holds only as much of D as the reference does."""
    if tensor.reference is None:
        return None, strength.is_present
    expected = tensor.reference.adapters[index].kept or 0
    if expected < _STRENGTH_TOLERANCE:  # the base already holds these values as well as the type can
        return None, True
    if strength.is_above(_TOO_STRONG_ABOVE, limits.strength):
        return "too strong", True
    # Another quantizer may find the base's quants for the same values. It would not be much further from them.
    is_further = (tensor.result.noise or math.inf) > 1.3 * (tensor.reference.noise or 0)
    if is_further and strength.is_below(LOST_BELOW * expected, limits.strength):
        return "lost", True
    return None, strength.kept >= expected / 2 and strength.is_above(0, STANDARD_ERRORS)


def _fault_in_rows(tensor: Measurement, limits: Limits, has_base_noise: bool) -> Fault | None:
    """Looks at every run of 1, 2, 4 and so on segments, for a part that a tool skipped: an expert, say."""
    runs, length, shrinkage = tensor.segments, 1, tensor.shrinkage(has_base_noise)
    while len(runs) and tensor.sums.change:
        sums = dict(zip(Sums._fields, runs.T, strict=True))
        change = sums["change"]
        held = change + sums["error_change"]
        deviation = np.sqrt(np.maximum(sums["seen_variance"], sums["flip_variance"]))
        doubt = limits.run * deviation + shrinkage * np.abs(sums["change_weights"])
        with np.errstate(divide="ignore", invalid="ignore"):
            least = LOST_BELOW * np.fmin(1, np.sqrt(change / sums["weights"]) / _BF16_ERROR)
        if np.any(held + doubt < least * change):
            return "lost in some rows"
        if np.any(held - doubt > DOUBLED_ABOVE * change):
            return "too strong in some rows"
        runs, length = runs[:-length] + runs[length:], 2 * length
    return None
