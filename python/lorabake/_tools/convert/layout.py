"""A layout file, with which a native app overrides the C library's own."""

from dataclasses import dataclass

from lorabake._base.remedies import worded
from lorabake._merge.bases import open_bases
from lorabake._merge.layers import dequantized
from lorabake._merge.layouts import NameMap, build_layout
from lorabake._models.files import Models
from lorabake._output.staging import write_safely
from lorabake._tools.convert.outputs import input_files, output_path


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
    # An app has nowhere to put a second table.
    layout = build_layout([dequantized(opened.view) for opened in models], name_map).refusing_ties()
    content = layout.to_json().encode()
    path = output_path(output, f"{models[0].name}.layout.json")
    inputs = input_files(models, name_map)
    with write_safely(path, overwrite=overwrite, inputs=inputs, size=len(content)) as file:
        file.write(content)
    parameters = sum(len(component.targets) for component in layout.components)
    warnings = [worded(warning, "command") for warning in layout.warnings]
    return LayoutFile(str(path), models[0].title, layout.family, parameters, len(content), warnings)
