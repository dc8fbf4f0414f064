"""The layout file that a native app ships."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from lorabake import _families
from lorabake._base.remedies import worded
from lorabake._families.layout import Component, Layout
from lorabake._merge.bases import open_bases
from lorabake._merge.bind import NameMap
from lorabake._models.files import Models
from lorabake._output.staging import write_safely
from lorabake._tools.convert.outputs import input_files, output_path

_TIED = (
    "this model's embedding and output head are one tensor, which cannot be untied in memory. "
    "Merge the adapter into the model's file with the lorabake command"
)


@dataclass(frozen=True)
class LayoutFile:
    output: str
    model_name: str
    family: str
    parameters: int
    bytes_out: int
    warnings: list[str]


def write_layout(model: Models, output: str | None, name_map: NameMap, overwrite: bool) -> LayoutFile:
    models = list(open_bases(model).values())
    layout = _refusing_ties(_families.build_layout([opened.view for opened in models], name_map))
    content = layout.to_json().encode()
    path = output_path(output, f"{models[0].name}.layout.json")
    inputs = input_files(models, name_map)
    with write_safely(path, overwrite=overwrite, inputs=inputs, size=len(content)) as file:
        file.write(content)
    parameters = sum(len(component.targets) for component in layout.components)
    warnings = [worded(warning, "command") for warning in layout.warnings]
    return LayoutFile(str(path), models[0].title, layout.family, parameters, len(content), warnings)


def _refusing_ties(layout: Layout) -> Layout:
    """The layout with a refusal on both sides of each tie: an app has nowhere to put a second table."""
    tied = {(tie.role, name) for tie in layout.ties for name in (tie.embedding, tie.head)}
    return replace(layout, components=[_refusing(component, tied) for component in layout.components])


def _refusing(component: Component, tied: Collection[tuple[str, str]]) -> Component:
    targets = []
    for target in component.targets:
        is_tied = any((component.role, placement.tensor) in tied for placement in target.placements)
        targets.append(target._replace(refusal=target.refusal or _TIED) if is_tied else target)
    return replace(component, targets=targets)
