"""A model's folder: which files are its weights, and which of the others belong in a copy of it."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from lorabake._config import read_json
from lorabake._errors import LorabakeError
from lorabake._wording import listed
from lorabake.files._series import Series

INDEX_SUFFIX = ".safetensors.index.json"

# In the order in which transformers and diffusers look for them.
STANDARD_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
)

# The same weights for other runtimes. In the output they would be the unmerged model under the merged one's name.
OTHER_COPIES = (
    *("pytorch_model*", "diffusion_pytorch_model*.bin*", "consolidated*", "tf_model*", "model*.pt", "model*.pth"),
    *("*.gguf", "*.onnx", "*.onnx_data", "*.msgpack", "*.ot", "*.tflite", "*.mlmodel", "*.mlpackage", "*.nemo"),
    *("original/*", "onnx/*", "openvino/*", "coreml/*", "metal/*", "checkpoint-*/*"),
)
# transformers would apply an adapter that it finds in the folder, on top of the merged one.
_NOT_CARRIED = (*OTHER_COPIES, f"*{INDEX_SUFFIX}", "*.safetensors.index.*.json", "adapter_*", "optimizer.*")


class Index(NamedTuple):
    path: Path
    document: dict[str, Any]

    @property
    def weight_map(self) -> dict[str, str]:
        return dict(self.document["weight_map"])


def find_weights(folder: Path) -> Path:
    """The index, the only weights file, or the first of a numbered series."""
    for name in STANDARD_WEIGHTS:
        if (folder / name).exists() or (folder / name).is_symlink():
            return folder / name
    names = sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith((".", "audiovae.")))
    for suffix in (INDEX_SUFFIX, ".safetensors", ".gguf"):
        found = sorted({_first_of_series(name) for name in names if name.lower().endswith(suffix)})
        if len(found) == 1:
            return folder / found[0]
        if found:
            raise LorabakeError("invalid_file", f"{folder} holds several models ({listed(found)}). Name one of them.")
    if any(name.startswith(("pytorch_model", "diffusion_pytorch_model")) for name in names):
        remedy = "Load the model and save it again with `save_pretrained`, which writes safetensors"
        raise LorabakeError("unsupported", f"{folder} has its weights in PyTorch's format only. {remedy}.")
    remedy = "For a hub repository of GGUF files, name one: ORG/NAME/FILE.gguf"
    raise LorabakeError("not_found", f"{folder} holds no safetensors or GGUF model. {remedy}.")


def read_index(path: Path) -> Index:
    document = read_json(path)
    weight_map = document.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(v, str) for v in weight_map.values()):
        raise LorabakeError("invalid_config", f'{path} must have a "weight_map" from tensor names to file names.')
    for name in set(weight_map.values()):
        windows = PureWindowsPath(name)  # reads both separators, and drive letters
        if not windows.parts or windows.anchor or ".." in windows.parts or "\0" in name:
            message = f"{path} names the shard {name!r:.100}, which is not a file inside the model's folder."
            raise LorabakeError("invalid_config", message)
    document["weight_map"] = {tensor: PurePosixPath(name).as_posix() for tensor, name in weight_map.items()}
    return Index(path, document)


def side_files(folder: Path, own: set[Path], is_copy: Callable[[Path], bool]) -> tuple[list[str], list[str]]:
    """The files to carry over and the ones to leave, relative to the folder, apart from the model's `own`."""
    carried: list[str] = []
    left: list[str] = []
    for path in _walk(folder, lambda sub: _is_other_model(sub, own, is_copy), left):
        name = path.relative_to(folder).as_posix()
        if path not in own:
            is_stale = any(fnmatchcase(name.lower(), pattern) for pattern in _NOT_CARRIED) or is_copy(path)
            (left if is_stale else carried).append(name)
    return carried, sorted({name.split("/")[0] for name in left})


def _is_other_model(folder: Path, own: set[Path], is_copy: Callable[[Path], bool]) -> bool:
    if any(folder in path.parents for path in own):
        return False
    return (folder / "adapter_config.json").exists() or any(map(is_copy, folder.glob("*.safetensors")))


def _walk(folder: Path, is_skipped: Callable[[Path], bool], skipped: list[str]) -> Iterator[Path]:
    # Hidden entries are Git's and the hub client's records. Links to files are followed: the hub's cache is all links.
    for entry in sorted(entry for entry in folder.iterdir() if not entry.name.startswith(".")):
        if entry.is_file():
            yield entry
        elif not entry.is_dir() or entry.is_symlink() or is_skipped(entry):
            skipped.append(entry.name)
        else:
            yield from _walk(entry, is_skipped, skipped)


def _first_of_series(name: str) -> str:
    series = Series.parse(name)
    return series.names()[0] if series else name
