"""A model's folder: which of the files beside its weights belong in a copy of it."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from lorabake._core import INDEX_SUFFIX

MAX_DEPTH = 8  # of subfolders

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
