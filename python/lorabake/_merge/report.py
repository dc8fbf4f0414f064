"""Reading the core's measurements: is an adapter in the result, lost, or there twice?"""

from collections.abc import Callable, Mapping, Sequence

from lorabake import _core
from lorabake._base.dtypes import bits, is_quantized
from lorabake._base.reports import AdapterReport, Progress, Stage, TensorReport, Verdict
from lorabake._base.text import first_of
from lorabake._merge.bind import Bound

LOST_BELOW = 0.6
DOUBLED_ABOVE = 1.5
# Rounding noise moves `kept`, much so in a small tensor. A verdict must stand this many standard errors clear of it.
_STANDARD_ERRORS = 3
# Each language model that was measured above this lost a third or more of the adapter's effect: see docs/rounding.md.
_DROWNING_NOISE = 0.055

ProgressCallback = Callable[[Progress], object]


def verdict(share: _core.Share | None) -> Verdict | None:
    if share is None or share.kept is None:
        return None
    doubt = _STANDARD_ERRORS * (share.standard_error or 0)
    if share.kept + doubt < LOST_BELOW:
        return "lost"
    if share.kept - doubt > DOUBLED_ABOVE:
        return "doubled"
    # Present means that it can be told from both nothing and twice.
    is_clear = share.kept - doubt > 0 and share.kept + doubt < 2 and LOST_BELOW <= share.kept <= DOUBLED_ABOVE
    return "present" if is_clear else "inconclusive"


def affected_tensors(names: Sequence[str], shares: Sequence[_core.Share], finding: Verdict) -> list[str]:
    """The tensors with this verdict, if they are too many to be chance: one in twenty of those measured."""
    measured = [(name, found) for name, share in zip(names, shares, strict=True) if (found := verdict(share))]
    affected = [name for name, found in measured if found == finding]
    return affected if 20 * len(affected) >= len(measured) else []


def adapter_reports(bound: Bound, result: _core.RunResult | None) -> list[AdapterReport]:
    reports = []
    for index, adapter in enumerate(bound.adapters):
        request, opened, binding = adapter.request, adapter.opened, adapter.binding
        share = result.adapters[index] if result else None
        reports.append(
            AdapterReport(
                name=opened.name,
                path=str(opened.path),
                strength=request.strength,
                scale_source=", ".join(binding.scale_sources),
                algorithms=list(binding.algorithms),
                declared_base=opened.declared_base,
                tensors=sum(index in touched.adapters for touched in bound.touched.values()),
                kept=share.kept if share else None,
                verdict=verdict(share),
            )
        )
    return reports


def stage_callback(progress: ProgressCallback | None, stage: Stage) -> Callable[[str, int, int], object] | None:
    """The caller's callback, in the form that the core calls."""
    return None if progress is None else lambda tensor, done, total: progress(Progress(stage, tensor, done, total))


def loss_warnings(
    bound: Bound,
    measured: Mapping[tuple[str, str], _core.TensorResult],
    result: _core.RunResult,
    tensors: Sequence[TensorReport],
    rounding: str,
) -> list[str]:
    narrowest = min((bits(tensor.type_out) for tensor in tensors if tensor.kept is not None), default=0)
    wider = "f32" if narrowest >= 16 else "f16"
    remedy = f"Use {'--rounding auto, or ' if rounding != 'auto' else ''}a wider type: --merged-type {wider}."
    names, warnings = [name for _, name in measured], []
    for index, (adapter, share) in enumerate(zip(bound.adapters, result.adapters, strict=True)):
        name = adapter.opened.name
        if verdict(share) == "lost":
            warnings.append(f"{name} was largely lost in rounding: {share.kept:.0%} of its change is there. {remedy}")
        elif share.kept is None and _has_only_products(bound, index):
            warnings.append(f"{name} changes none of the measured rows. It may be untrained, with zero factors.")
        elif lost := affected_tensors(names, [tensor.adapters[index] for tensor in measured.values()], "lost"):
            warnings.append(f"{name} was largely lost in rounding in {first_of(lost)}. {remedy}")
    return warnings or ([] if bound.layout.has_denoiser else _noise_warnings(tensors))


def _noise_warnings(tensors: Sequence[TensorReport]) -> list[str]:
    """A large change all but quantizes the weights a second time, which `kept` does not show."""
    noises = sorted(tensor.noise if _stays_coarse(tensor) else 0 for tensor in tensors if tensor.kept and tensor.noise)
    if not noises or (median := noises[len(noises) // 2]) <= _DROWNING_NOISE:
        return []
    return [
        f"The change is large for so coarse a type, and rounding it in added noise of {median:.1%} of the weights. "
        "That much can drown an adapter's effect, even where all of its change is kept. Use --merged-type q8_0, or a "
        "finer base."
    ]


def _stays_coarse(tensor: TensorReport) -> bool:
    """Whoever narrows a type has asked for its noise."""
    before = tensor.type_in or tensor.type_out
    return is_quantized(before) and bits(before) <= bits(tensor.type_out) < bits("Q8_0")


def _has_only_products(bound: Bound, index: int) -> bool:
    """Other patches, such as a few trained tokens, may well change none of the rows that are measured."""
    is_applied = any(index in touched.adapters for touched in bound.touched.values())
    return is_applied and set(bound.adapters[index].binding.algorithms) <= {"LoRA", "LoHa", "LoKr"}
