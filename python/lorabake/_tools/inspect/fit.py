"""Whether an adapter fits a model, and where it lands."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lorabake import _core
from lorabake._adapters import OpenedAdapter, ResolvedAdapter
from lorabake._base.adapter import Adapter
from lorabake._base.dtypes import is_decodable
from lorabake._base.errors import LorabakeError
from lorabake._base.remedies import worded
from lorabake._base.reports import UnmatchedKey
from lorabake._merge.bases import open_bases
from lorabake._merge.bind import Bound, NameMap, bind
from lorabake._merge.misfit import check_fit
from lorabake._merge.scales import Scales
from lorabake._models.files import Models
from lorabake._models.view import HIGH_NOISE_ROLE, ModelView
from lorabake._tools.inspect.blocks import BlockChange, by_block


@dataclass(frozen=True)
class Landing:
    role: str
    name: str
    type: str
    change: float | None  # |D| / |W|, for the change D to the weight W


@dataclass(frozen=True)
class Fit:
    model_name: str
    fits: bool
    problem: str | None  # what a merge would be refused with
    family: str | None = None
    tensors: list[Landing] = field(default_factory=list)
    blocks: list[BlockChange] = field(default_factory=list)  # of those relative changes, under the model's names
    unmatched: list[UnmatchedKey] = field(default_factory=list)


def try_on(adapter: OpenedAdapter, model: Models, name_map: NameMap) -> tuple[Fit, ResolvedAdapter | None, list[str]]:
    """Also gives the adapter as it is resolved for this model, and the warnings that a merge would have."""
    request = Adapter(adapter.files[0])
    models = list(open_bases(model).values())
    views, name = [opened.view for opened in models], models[0].title
    if [view.role for view in views] == [HIGH_NOISE_ROLE]:
        request = Adapter(request.source, role=HIGH_NOISE_ROLE)
    try:
        bound = bind(views, [request], name_map, strict=False)
    except LorabakeError as refusal:
        return Fit(name, False, refusal.message), None, []
    problem, tensors, (tried,) = None, [], bound.adapters
    try:
        tensors = _landings(bound, views)
        check_fit(request, tried.opened, tried.resolved, tried.binding, bound.layout, views, skip_unmatched=False)
    except LorabakeError as refusal:
        problem = refusal.message
    prefix = "{}: " if len(views) > 1 else ""
    blocks = by_block((prefix.format(one.role) + one.name, one.change) for one in tensors if one.change is not None)
    fit = Fit(name, problem is None, problem, bound.layout.family, tensors, blocks, bound.unmatched)
    # What a merge with --skip-unmatched would say of the skipped keys is `problem` already.
    texts = (worded(warning, "command") for warning in bound.warnings)
    warnings = [text for text in texts if not any(key.key in text for key in bound.unmatched[:1])]
    return fit, tried.resolved, warnings


def _landings(bound: Bound, views: Sequence[ModelView]) -> list[Landing]:
    """Takes the base itself for the merged tensor: all of the change is then missing, and is measured as noise."""
    scales = {view.role: Scales(view) for view in views}
    tasks = {}
    for (role, name), touched in bound.touched.items():
        tensor = bound.tensors[role][name]
        if touched.shape == tensor.shape and is_decodable(tensor.type):
            stored_scale = scales[role].read(tensor)
            scale = stored_scale.for_core() if stored_scale else None
            tasks[role, name] = _core.Task(role, name, compare=tensor, scale_in=scale, scale_out=scale)
    results = bound.model.run(list(tasks.values()), mode="sample").tensors
    changes = {key: result.noise for key, result in zip(tasks, results, strict=True)}
    return [
        Landing(role, name, bound.tensors[role][name].type, changes.get((role, name))) for role, name in bound.touched
    ]
