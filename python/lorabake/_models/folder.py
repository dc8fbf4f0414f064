"""A model's folder: which files are its weights, and which of the others belong in a copy of it."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from lorabake._base.errors import LorabakeError
from lorabake._base.files import real_path
from lorabake._base.json_files import read_json
from lorabake._base.text import listed, quoted
from lorabake._core import check_no_partial_download
from lorabake._models.shards import first_of_series

MAX_INDEX_BYTES = 48 * 2**20
MAX_INDEX_ENTRIES = 400_000
MAX_SHARDS = 4096
MAX_DEPTH = 8  # of subfolders

INDEX_SUFFIX = ".safetensors.index.json"

# In the order in which transformers and diffusers look for them.
STANDARD_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
)

# Of weights in other formats. A model may need further files of these kinds, such as a vocoder or a projection.
OTHER_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".h5", ".hdf5", ".keras", ".npz", ".pb", ".pkl", ".pdparams", ".sft")
# The same weights for other runtimes. In the output they would be the unmerged model under the merged one's name.
_OTHER_COPIES = (
    *("pytorch_model*", "diffusion_pytorch_model*.bin*", "consolidated*", "tf_model*", "model*.pt", "model*.pth"),
    *("*.gguf", "*.onnx", "*.onnx_data", "*.msgpack", "*.ot", "*.tflite", "*.mlmodel", "*.mlpackage", "*.nemo"),
    *(f"{stem}{part}{suffix}" for stem in ("model", "weights") for part in ("", "[.-]*") for suffix in OTHER_SUFFIXES),
    *("model.ckpt[.-]*", "model_state.pdparams", "ggml-*.bin", "openvino_model.*", "*.onnx.data"),
    *("saved_model.pb", "variables/*"),
    *("original/*", "onnx/*", "openvino/*", "coreml/*", "metal/*", "checkpoint-*/*"),
)
# transformers would apply an adapter that it finds in the folder, on top of the merged one.
_NOT_CARRIED = (*_OTHER_COPIES, f"*{INDEX_SUFFIX}", "*.safetensors.index.*.json", "adapter_*", "optimizer.*")


class Index(NamedTuple):
    path: Path
    document: dict[str, Any]

    @property
    def weight_map(self) -> dict[str, str]:
        weight_map: dict[str, str] = self.document["weight_map"]
        return weight_map


def find_weights(folder: Path) -> Path:
    """The index, the only weights file, or the first of a numbered series."""
    for name in STANDARD_WEIGHTS:  # in any letter case, where the file system ignores it
        if (folder / name).exists():
            return folder / name
    names = sorted(entry.name for entry in folder.iterdir())
    if found := weights_among(folder, names):
        return folder / found
    check_no_partial_download(folder)
    raise no_model(folder, names)


def weights_among(folder: PurePath, names: Collection[str]) -> str | None:
    """The one of a folder's entries that stands for its model. Refuses several, and PyTorch's format."""
    if len(found := [name for name in STANDARD_WEIGHTS if name in names][:1] or _models_among(names)) > 1:
        raise LorabakeError("invalid_file", f"{folder} holds several models ({listed(found)}). Name one of them.")
    if not found and any(name.startswith(("pytorch_model", "diffusion_pytorch_model")) for name in names):
        remedy = "Load the model and save it again with `save_pretrained`, which writes safetensors"
        raise LorabakeError("unsupported", f"{folder} has its weights in PyTorch's format only. {remedy}.")
    return found[0] if found else None


def no_model(folder: PurePath, names: Collection[str]) -> LorabakeError:
    if steps := [name for name in names if re.fullmatch(r"checkpoint-\d+", name)]:
        last = folder / max(steps, key=lambda name: (len(name), name))
        message = f"{folder} holds a trainer's checkpoints, and no model of its own. Give one, such as the last: {last}"
        return LorabakeError("invalid_file", message)
    return LorabakeError("not_found", f"{folder} holds no safetensors or GGUF model.")


def would_open_otherwise(folder: Path, new_names: Collection[str]) -> bool:
    """Whether `find_weights` would find other weights, or several, once the folder has these files too."""

    def found(names: Collection[str]) -> list[str]:
        return [name for name in STANDARD_WEIGHTS if name in names][:1] or _models_among(names)

    names = {entry.name.lower() for entry in folder.iterdir()}  # some file systems ignore the case
    return found(names) != found(names | {name.lower() for name in new_names})


def _models_among(names: Iterable[str]) -> list[str]:
    """The files of the first kind that there are any of, each series by its first."""
    shown = [name for name in names if not name.startswith((".", "audiovae."))]
    for suffix in (INDEX_SUFFIX, ".safetensors", ".gguf"):
        if found := {first_of_series(name) for name in shown if name.lower().endswith(suffix)}:
            return sorted(found)
    return []


def read_index(path: Path) -> Index:
    document = read_json(path, MAX_INDEX_BYTES, MAX_INDEX_ENTRIES)
    weight_map = document.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(v, str) for v in weight_map.values()):
        problem = f'{path} is no index of shards, which has a "weight_map" from tensor names to file names'
        raise LorabakeError("invalid_config", f"{problem}. Give the model's folder, or its weights file.")
    if len(given := set(weight_map.values())) > MAX_SHARDS:
        raise LorabakeError("invalid_config", f"{path} is over the limit of {MAX_SHARDS:,} shards.")
    shards = {name: _shard_name(path, name) for name in given}
    if any(name != shard for name, shard in shards.items()):
        document["weight_map"] = {tensor: shards[name] for tensor, name in weight_map.items()}
    return Index(path, document)


def _shard_name(index: Path, name: str) -> str:
    """The shard itself may be a link, as in the hub's cache, since only the tensors that the index lists are taken."""
    if len(name) <= 255 and name.isprintable() and name.count("/") <= MAX_DEPTH:
        windows, shard = PureWindowsPath(name), PurePosixPath(name)  # the first reads both separators, and drives
        # Windows drops dots and spaces from the end of a name.
        is_relative = windows.parts and not windows.anchor and all(part.rstrip(". ") for part in windows.parts)
        folder = index.parent
        if is_relative and (not shard.parts[1:] or real_path(folder / shard.parent).is_relative_to(real_path(folder))):
            return shard.as_posix()
    message = f"{index} names the shard {quoted(name)}, which is not a file inside the model's folder."
    raise LorabakeError("invalid_config", message)


def side_files(folder: Path, own: set[Path], is_copy: Callable[[Path], bool]) -> tuple[list[str], list[str]]:
    """The files to carry over and the ones to leave, relative to the folder, apart from the model's `own`."""
    carried: list[str] = []
    left: list[str] = []
    for path in _walk(folder, lambda sub: _is_other_model(sub, own, is_copy), left):
        name = path.relative_to(folder).as_posix()
        if path not in own:
            (left if is_stale(name) or is_copy(path) else carried).append(name)
    return carried, sorted({name.split("/")[0] for name in left})


def is_stale(name: str) -> bool:
    """Whether a file of this path in a model's folder would be out of date beside the merged weights."""
    return any(fnmatchcase(name.lower(), pattern) for pattern in _NOT_CARRIED)


def _is_other_model(folder: Path, own: set[Path], is_copy: Callable[[Path], bool]) -> bool:
    if any(folder in path.parents for path in own):
        return False
    return (folder / "adapter_config.json").exists() or any(map(is_copy, folder.glob("*.safetensors")))


def _walk(folder: Path, is_skipped: Callable[[Path], bool], skipped: list[str], depth: int = 0) -> Iterator[Path]:
    # Hidden entries are Git's and the hub client's records. Links to files are followed: the hub's cache is all links.
    for entry in sorted(entry for entry in folder.iterdir() if not entry.name.startswith(".")):
        if entry.is_file():
            yield entry
        elif not entry.is_dir() or entry.is_symlink() or depth == MAX_DEPTH or is_skipped(entry):
            skipped.append(entry.name)
        else:
            yield from _walk(entry, is_skipped, skipped, depth + 1)
