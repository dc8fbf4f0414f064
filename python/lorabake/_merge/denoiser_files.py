"""What a denoiser's file must be like for ComfyUI-GGUF and stable-diffusion.cpp to load it.

Both take the true shapes, so those stay: leading axes of size 1, and five axes, which the latter folds itself.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from lorabake import _core
from lorabake._base.dtypes import is_decodable
from lorabake._base.names import ARCHITECTURE_KEY
from lorabake._merge.bind import Bound
from lorabake._merge.tensors import ModelPlan

_PLAIN_TYPES = ("F32", "F16")


class _Denoiser(NamedTuple):
    """The last three are the fields of its family's `Gguf` in the tables."""

    prefix: str
    shapes: Mapping[str, tuple[int, ...]]  # by name without the prefix
    architecture: str
    original: str
    floats: str


def make_loadable(plan: ModelPlan, bound: Bound) -> None:
    """Edits the planned types and metadata of a denoiser's GGUF. Refuses a file that its readers would misread."""
    is_joined = bool(plan.view.config) and plan.files is not None and not plan.is_folder
    is_changed = plan.is_converted or is_joined or any(tensor.is_retyped for tensor in plan.tensors.values())
    if not (bound.layout.has_denoiser and is_changed):
        return
    view = plan.view.for_core()
    if not plan.is_folder:
        _core.check_order_needs_no_config(view)
    for part in map(_Denoiser._make, _core.denoisers(view)):
        if plan.format == "gguf":
            _keep_floats(plan, part)
        if plan.format == "gguf" and plan.is_converted and part.architecture:
            _name_architecture(plan, part)


def _keep_floats(plan: ModelPlan, part: _Denoiser) -> None:
    """ComfyUI-GGUF unpacks blocks and BF16 only in linear layers and 2-D convolutions; the rest it takes as stored."""
    floats = part.floats
    for name, shape in part.shapes.items():
        tensor = plan.tensors.get(part.prefix + name)
        if tensor is None or tensor.type in _PLAIN_TYPES or not (plan.is_converted or tensor.is_retyped):
            continue
        is_unpacked = name.endswith(".weight") and len(shape) in (2, 4) and not (floats and re.search(floats, name))
        if not is_unpacked and tensor.content is None and is_decodable(tensor.type):
            tensor.type = tensor.source.type if tensor.source.type in _PLAIN_TYPES else "F32"


def _name_architecture(plan: ModelPlan, part: _Denoiser) -> None:
    plan.metadata[ARCHITECTURE_KEY] = part.architecture
    if not any(map(re.compile(part.original).search, part.shapes)):
        plan.warnings.append(
            f"{plan.view.label} has diffusers' names, which its GGUF keeps, and ComfyUI-GGUF needs the original ones. "
            "For ComfyUI, merge into a single-file checkpoint instead."
        )
