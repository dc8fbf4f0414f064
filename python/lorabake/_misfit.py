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
from lorabake.families import diffusion

_HIGH_NOISE_ROLE = "high_noise_diffusion_model"
# A UNet of unusual widths is only known as one of these.
_KINDS = {"Stable Diffusion": ("SD1", "SD2", "SDXL")}
# The family whose adapters fit a model key for key, and mean nothing to it.
_LOOKALIKES = {"HunyuanVideo": "Flux.1"}
_SIGNS_OF_ANOTHER_MODEL = ("unmatched_keys", "shape_mismatch")
_REMEDIES = {
    "unmatched_keys": "Check that this is the model it was trained on",
    "shape_mismatch": "Check that this is the model, and the size of it, that it was trained on",
    "incomplete_adapter": "Save or download the adapter again.",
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
    first = min(unmatched, key=lambda entry: entry.code == "unmatched_keys")  # a known cause says more
    is_foreign = first.code in _SIGNS_OF_ANOTHER_MODEL and _is_for_another_family(adapter, layout)
    # Sibling families share most of their modules, and the user may skip the rest. A few shared names are chance.
    can_skip = applied > (len(unmatched) if is_foreign else 0)
    if skip_unmatched and can_skip:
        return
    count = f"{len(unmatched):,} of its {counted(applied + len(unmatched), 'key')} cannot be merged"
    cause = sentence(f"{count}, first {first.key}: {first.reason}")
    remedy = _REMEDIES[first.code]
    if first.code in _SIGNS_OF_ANOTHER_MODEL:
        remedy += f" (it names {adapter.declared_base})." if adapter.declared_base else "."
        remedy = sentence(layout.mismatch_advice) if layout.mismatch_advice and not applied else remedy
    advice = f"{cause} {remedy}".rstrip() + (" --skip-unmatched merges the rest." if can_skip else "")
    if not is_foreign and (applied or first.code != "unmatched_keys"):
        raise LorabakeError(first.code, f"{adapter.path}: {advice}")
    family = families.adapter_family(adapter.shapes)
    kind = f" ({family} adapter)" if family else ""
    raise LorabakeError("wrong_model", f"{adapter.path}{kind} does not fit {model} ({layout.family}): {advice}")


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


def lookalike_warnings(adapter: OpenedAdapter, layout: Layout) -> list[str]:
    """No refusal, since an adapter for only the early blocks of the right family looks the same."""
    lookalike = _LOOKALIKES.get(layout.family)
    if lookalike is None or diffusion.adapter_family(adapter.shapes) != lookalike:
        return []
    problem = f"{adapter.name} has the layers of a {lookalike} adapter, which fit {layout.family} too"
    return [f"{problem}. Check that it was trained for {layout.family}."]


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


def _is_for_another_family(adapter: OpenedAdapter, layout: Layout) -> bool:
    """Only image and video adapters show their family exactly; language models share their names."""
    family = diffusion.adapter_family(adapter.shapes)
    return not layout.is_generic and family not in (None, layout.family, *_KINDS.get(layout.family, ()))


def _nothing_applies(request: Adapter, adapter: OpenedAdapter, binding: _core.Binding, model: str) -> LorabakeError:
    if binding.absent:
        component, flag, _ = binding.absent[0]
        problem = f"{adapter.path} changes only {component}, which {model} does not hold"
        return LorabakeError("wrong_model", f"{problem}. Give that model with {flag}.")
    if binding.excluded_keys:
        problem = f"{adapter.path} has nothing for the role {request.role!r}, to which it is confined"
        return LorabakeError("invalid_argument", f"{problem}. Name another role, or none.")
    return LorabakeError("invalid_file", f"{adapter.path} holds nothing that changes a model's weights.")
