"""A diffusers pipeline's folder: model_index.json, and one sub-folder for each component."""

from collections.abc import Collection, Iterator
from pathlib import Path

from lorabake._base.errors import LorabakeError
from lorabake._base.files import check_inside, real_path
from lorabake._base.json_files import read_json
from lorabake._models.view import DENOISER_ROLE, HIGH_NOISE_ROLE

PIPELINE_INDEX = "model_index.json"


def pipeline_folders(folder: Path) -> dict[str, Path]:
    """The components that adapters change, by role. Empty if this is no pipeline."""
    if not (folder / PIPELINE_INDEX).is_file():
        return {}
    entries = read_json(folder / PIPELINE_INDEX).items()
    classes = {name: str(entry[1]) for name, entry in entries if isinstance(entry, list) and entry[1:] and entry[1]}
    roles = {DENOISER_ROLE: "unet" if "unet" in classes else "transformer"}
    if "transformer_2" in classes:  # Wan 2.2, whose first transformer takes the high-noise steps
        roles = {DENOISER_ROLE: "transformer_2", HIGH_NOISE_ROLE: "transformer"}
    for name, clip_role in (("text_encoder", "clip_l"), ("text_encoder_2", "clip_g"), ("text_encoder_3", None)):
        if "T5Encoder" in classes.get(name, ""):
            roles["t5xxl"] = name
        elif clip_role and classes.get(name, "").startswith("CLIPText"):
            roles[clip_role] = name
    if not (folder / roles[DENOISER_ROLE]).is_dir():
        raise LorabakeError("not_found", f"The pipeline {folder} has no folder {roles[DENOISER_ROLE]}.")
    return {role: folder / name for role, name in roles.items() if (folder / name).is_dir()}


def component_names(folder: Path) -> set[str]:
    """The names that a pipeline's subfolders may have."""
    return set(read_json(folder / PIPELINE_INDEX))


def lies_in_component(folder: Path, path: Path) -> bool:
    """Whether a real path is, or lies in, the folder of one of the pipeline's components, present or not."""
    home = real_path(folder)
    parts = path.relative_to(home).parts if path.is_relative_to(home) else ()
    return bool(parts) and parts[0] in component_names(folder)


def other_files(folder: Path, merged: Collection[Path]) -> Iterator[str]:
    """The index and the files of the remaining components. Single-file checkpoints beside them would be stale."""
    check_inside(folder / PIPELINE_INDEX, folder)
    yield PIPELINE_INDEX
    components = component_names(folder)
    for entry in sorted(folder.iterdir()):
        if entry.name in components and entry.is_dir() and entry not in merged:
            check_inside(entry, folder)
            for path in sorted(path for path in entry.rglob("*") if path.is_file()):
                check_inside(path, folder)
                yield path.relative_to(folder).as_posix()
