"""What to tell the user about an adapter that does not fit its model: one cause, one count, one remedy."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from lorabake import _core, families
from lorabake._adapter import Adapter
from lorabake._errors import LorabakeError
from lorabake._layout import Layout
from lorabake._model import ModelView
from lorabake._wording import counted, sentence
from lorabake.adapters import OpenedAdapter

_HIGH_NOISE_ROLE = "high_noise_diffusion_model"
_CHECK_BASE = "Check that this is the model it was trained on"
_REMEDIES = {
    "unmatched_keys": _CHECK_BASE,
    "shape_mismatch": "Check that this is the model, and the size of it, that it was trained on",
    "incomplete_adapter": "Save or download the adapter again",
    "unsupported": "",
}


def check_fit(
    request: Adapter,
    adapter: OpenedAdapter,
    binding: _core.Binding,
    layout: Layout,
    views: Sequence[ModelView],
    skip_unmatched: bool,
) -> None:
    unmatched = binding.unmatched
    applied = binding.applied_keys + len(adapter.new_tensors)
    if applied and not unmatched:
        return
    model = " and ".join(view.label for view in views)
    if not unmatched:
        raise _nothing_applies(request, adapter, binding, model)
    # Sibling families share most of their modules, and the user may skip the rest. A few shared names are chance.
    family = families.adapter_family(adapter.shapes)
    is_foreign = family is not None and not _same_family(family, layout.family)
    if skip_unmatched and applied > (len(unmatched) if is_foreign else 0):
        return
    first = min(unmatched, key=lambda entry: entry.code == "unmatched_keys")  # a known cause says more
    count = f"{len(unmatched):,} of its {counted(applied + len(unmatched), 'key')} cannot be merged"
    cause = sentence(f"{count}, first {first.key}: {first.reason}")
    can_skip = applied > (len(unmatched) if is_foreign else 0)
    skip = " --skip-unmatched merges the rest." if can_skip else ""
    declared = f" (it names {adapter.declared_base})" if adapter.declared_base else ""
    advice = layout.mismatch_advice if not applied else None
    if is_foreign:
        problem = f"{adapter.path} is an adapter for {family}, and {model} is {layout.family}: {count}"
        raise LorabakeError("wrong_model", f"{problem}. {sentence(advice or _CHECK_BASE + declared)}{skip}")
    if not applied and first.code == "unmatched_keys":
        problem = f"{adapter.path} does not fit {model} ({layout.family}): {cause}"
        raise LorabakeError("wrong_model", f"{problem} {sentence(advice or _CHECK_BASE + declared)}")
    remedy = _REMEDIES[first.code] + (declared if first.code in ("unmatched_keys", "shape_mismatch") else "")
    raise LorabakeError(first.code, f"{adapter.path}: {cause}{remedy and f' {remedy}.'}{skip}")


def absent_warnings(adapter: OpenedAdapter, binding: _core.Binding) -> list[str]:
    warnings = [
        f"{adapter.name}: left out {counted(count, 'key')} for {component}, which no given file holds. "
        f"To merge that part too, give its model with {flag}."
        for component, flag, count in binding.absent
    ]
    if binding.unmatched:
        first = binding.unmatched[0]
        skipped = counted(len(binding.unmatched), "key")
        warnings.append(sentence(f"{adapter.name}: skipped {skipped}, first {first.key}: {first.reason}"))
    return warnings


def expert_warnings(
    layout: Layout, views: Sequence[ModelView], adapter: OpenedAdapter | None = None, roles: Collection[str] = ()
) -> list[str]:
    """Wan 2.2's two models have the same tensors, so only file names can tell that they were mixed up."""
    if "wan" not in layout.family.lower():
        return []
    by_role = {_HIGH_NOISE_ROLE: "high", "diffusion_model": "low"}
    if all(view.role != _HIGH_NOISE_ROLE for view in views):
        by_role = {}
    warnings = []
    for view in views:
        said, given_as = _noise_level(Path(view.label).name), by_role.get(view.role)
        if adapter is None and said and given_as and said != given_as:
            warnings.append(
                f"{view.label} is named as a {said}-noise model, but was given as the {given_as}-noise one."
            )
        wanted, level = adapter and _noise_level(adapter.name), said or given_as
        if adapter and view.role in roles and wanted and level and wanted != level:
            warnings.append(
                f"{adapter.name} is named as a {wanted}-noise adapter, but goes into the {level}-noise model "
                f"{view.label}. The tag <lora:|high_noise|NAME:1> sends an adapter to --high-noise-diffusion-model."
            )
    return warnings


def _noise_level(name: str) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    explicit = set(re.findall(r"(high|low)[-_. ]?noise", words))
    levels = explicit or set(re.findall(r"(?<![a-z])(high|low)(?![a-z])", words))
    return levels.pop() if len(levels) == 1 else None


def _same_family(adapter_family: str, model_family: str) -> bool:
    """An adapter's names may leave a choice: "SD1 or SD2"."""
    return any(choice in model_family for choice in re.split(r", | or ", adapter_family))


def _nothing_applies(request: Adapter, adapter: OpenedAdapter, binding: _core.Binding, model: str) -> LorabakeError:
    if binding.absent:
        component, flag, _ = binding.absent[0]
        problem = f"{adapter.path} changes only {component}, which {model} does not hold"
        return LorabakeError("wrong_model", f"{problem}. Give that model with {flag}.")
    if binding.excluded_keys:
        problem = f"{adapter.path} has nothing for the role {request.role!r}, to which it is confined"
        return LorabakeError("invalid_argument", f"{problem}. Name another role, or none.")
    return LorabakeError("invalid_file", f"{adapter.path} holds nothing that changes a model's weights.")
