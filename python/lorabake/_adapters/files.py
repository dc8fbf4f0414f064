"""Finds an adapter's weights file and its config, and reads the headers of the weights."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, TypeVar

from lorabake._adapters.modules import Key
from lorabake._adapters.trainers import SIDE_FILES
from lorabake._base.errors import LorabakeError
from lorabake._base.names import ADAPTER_CONFIGS, MODEL_CONFIGS
from lorabake._base.open_inputs import open_input
from lorabake._base.remedies import Remedy, advise
from lorabake._base.text import listed
from lorabake._core import Header, Tensor, check_download_finished, check_no_partial_download, read_header
from lorabake._models.hub import cached_name

# The names that trainers give their weights, best first, and the config that each writes beside them.
CONFIG_BY_WEIGHTS = {
    "adapter_model.safetensors": "adapter_config.json",
    "adapter_model.bin": "adapter_config.json",
    "adapters.safetensors": "adapter_config.json",
    "lora_weights.safetensors": "lora_config.json",
    "lora_weights.ckpt": "lora_config.json",
    "pytorch_lora_weights.safetensors": None,
    "pytorch_lora_weights.bin": None,
}
_MLX_STEP = re.compile(r"^\d+_(?=adapters\.safetensors$)")
_WEIGHTS_SUFFIXES = (".safetensors", ".sft", ".gguf", ".pt", ".pth", ".ckpt", ".bin")
_TRAINER_STATE = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state|random_states|recipe_state|\.")

_Path = TypeVar("_Path", bound=PurePath)  # on the disk, or on the hub

_ZIP_SIGNATURE = b"PK\3\4"
# The number that PyTorch before 1.6 pickles first.
_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


# Finding the files


def find_weights(folder: Path) -> Path:
    """The weights file of the adapter in a folder. Refuses a folder that has none, or several."""
    entries = _entries(folder)
    if weights := weights_among(folder, entries):
        return weights
    check_no_partial_download(folder)
    inner = [path for path in entries.values() if _is_folder(path) and _entries(path).keys() & CONFIG_BY_WEIGHTS]
    raise no_weights(folder, entries, inner)


def weights_among(folder: _Path, entries: Mapping[str, _Path]) -> _Path | None:
    """The adapter among a folder's entries, which are by lower-case name. Refuses several, and a whole model."""
    if standard := next((name for name in CONFIG_BY_WEIGHTS if name in entries), None):
        return entries[standard]
    candidates = _candidates(entries)
    if any(name in entries for name in MODEL_CONFIGS) and not any(name in entries for name in ADAPTER_CONFIGS):
        raise LorabakeError("invalid_file", advise(f"{folder} is a whole model, not an adapter", Remedy("swap_inputs")))
    if len(candidates) > 1:
        names = listed(path.name for path in candidates)
        raise LorabakeError("invalid_file", f"{folder} holds several weights files. Give the one to merge: {names}.")
    return candidates[0] if candidates else None


def is_displaced(weights: Path, new_names: Collection[str], is_by_folder: bool) -> bool:
    """Whether new files beside these weights would be found in their place, or would part them from their config."""
    own, new = weights.name.lower(), {name.lower() for name in new_names} - _entries(weights.parent).keys()
    if own in CONFIG_BY_WEIGHTS:
        return is_by_folder and next(name for name in CONFIG_BY_WEIGHTS if name in {own, *new}) != own
    return (is_by_folder or not own_config(weights)) and bool(weights_files({name: Path(name) for name in new}))


def config_name(weights_name: str) -> str | None:
    """The name of the config that a trainer writes with weights of this name."""
    return CONFIG_BY_WEIGHTS.get(_MLX_STEP.sub("", weights_name.lower()))


def own_config(weights: Path) -> Path | None:
    """The config that the trainer wrote with this file, going by the file's name."""
    name = config_name(weights.name)
    return _entries(weights.parent).get(name) if name else None


def unclaimed_config(weights: Path) -> Path | None:
    """The config beside a renamed file, unless the folder holds other weights, to which it may belong."""
    entries = _entries(weights.parent)
    if any(other.name != weights.name for other in _candidates(entries)):
        return None
    return next((entries[name] for name in ADAPTER_CONFIGS if name in entries), None)


def doubtful_config(weights: Path) -> Path | None:
    """A PEFT config beside this file, for which no file of a trainer's own name is there."""
    entries = _entries(weights.parent)
    is_taken = any(CONFIG_BY_WEIGHTS.get(name) == "adapter_config.json" for name in entries)
    return None if is_taken else entries.get("adapter_config.json")


def neighbours(weights: Path) -> Mapping[str, Path]:
    """All that lies in the folder of these weights, by lower-case name."""
    return _entries(weights.parent)


def display_name(weights: Path) -> str:
    """The adapter's name: its file's, or its folder's where the file has a trainer's standard name."""
    if weights.name.lower() not in CONFIG_BY_WEIGHTS:
        return weights.stem if weights.suffix.lower() in _WEIGHTS_SUFFIXES else weights.name
    folder = Path(os.path.normpath(weights.absolute())).parent  # not resolved: the hub's cache links to hashes
    return cached_name(folder) or folder.name or weights.stem


def _entries(folder: Path) -> dict[str, Path]:
    """A folder's entries by lower-case name. One that cannot be listed may still let known files be read."""
    try:
        names = sorted(path.name for path in folder.iterdir())
    except OSError:
        names = [name for name in (*CONFIG_BY_WEIGHTS, *ADAPTER_CONFIGS) if os.access(folder / name, os.F_OK)]
    return {name.lower(): folder / name for name in names}


def _candidates(entries: Mapping[str, _Path]) -> list[_Path]:
    """The files that could be an adapter."""
    return [path for path in weights_files(entries) if path.name.lower() not in SIDE_FILES]


def weights_files(entries: Mapping[str, _Path]) -> list[_Path]:
    """Those of a folder's entries that are named like weights, and not like the state of a training run."""
    return [
        path
        for name, path in entries.items()
        if name.endswith(_WEIGHTS_SUFFIXES) and not _TRAINER_STATE.match(name) and not _is_folder(path)
    ]


def _is_folder(path: PurePath) -> bool:
    return os.path.isdir(path)  # noqa: PTH112, since Path.is_dir raises where permission is denied


def no_weights(folder: PurePath, entries: Collection[str], inner: Sequence[PurePath]) -> LorabakeError:
    """The refusal of a folder without an adapter. `inner` are its subfolders that have one."""
    if inner:
        last = max(inner, key=lambda path: [int(digits) for digits in re.findall(r"\d+", path.name)])
        names = listed(path.name for path in inner)
        message = f"{folder} holds adapters in its subfolders ({names}). Give one of them, such as the last: {last}"
        return LorabakeError("invalid_file", message)
    if config := next((name for name in ADAPTER_CONFIGS if name in entries), None):
        expected = next(weights for weights, its_config in CONFIG_BY_WEIGHTS.items() if its_config == config)
        return LorabakeError("not_found", f"{folder} has {config} but no weights. Put {expected} beside it.")
    return LorabakeError("not_found", f"{folder} holds no adapter: no safetensors, GGUF or PyTorch file is in it.")


# Reading the weights


@dataclass(frozen=True)
class WeightsFile:
    """A file of tensors, in whichever container its first bytes show."""

    path: Path
    container: str
    tensors: Sequence[Tensor]
    metadata: Mapping[str, Any] = field(default_factory=dict)
    gguf_header: Header | None = None
    warnings: Sequence[str] = ()

    @cached_property
    def keys(self) -> Sequence[Key]:
        """The tensors' names, parsed, in the order of `tensors`."""
        return [Key.parse(tensor.name) for tensor in self.tensors]


def pytorch_keys(path: Path) -> list[str]:
    """The names of a PyTorch file's tensors. Empty for any other file, or one that cannot be read."""
    try:
        is_zip = open_input(path).read(0, len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
        return [tensor.name for tensor in read_weights(path).tensors] if is_zip else []
    except LorabakeError:
        return []


def read_weights(path: Path, *, may_be_empty: bool = False) -> WeightsFile:
    check_download_finished(path)
    source = open_input(path)
    start = source.read(0, min(source.size, 32))
    if start.startswith(_ZIP_SIGNATURE):
        from lorabake._adapters.torch_file import read_torch_zip

        tensors, warnings = read_torch_zip(path, source, may_be_empty=may_be_empty)
        return WeightsFile(path, "PyTorch", tensors, warnings=warnings)
    if start.startswith(b"\x80") and _OLD_TORCH_MAGIC in start:
        raise LorabakeError(
            "unsupported",
            f"{path} is in the format of PyTorch before 1.6. Load it with torch.load(..., weights_only=True) and "
            "save it again, as safetensors or with a current PyTorch.",
        )
    header = read_header(source)
    if header.format == "gguf":
        return WeightsFile(path, "GGUF", header.tensors, header.metadata, header)
    return WeightsFile(path, "safetensors", header.tensors, header.metadata)
