"""Accounts for the other weights files in the folder of an adapter that has a config.

Each is a side file, which is merged; or harmless; or a stray, which is named in a refusal or a warning.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lorabake._adapters.files import WeightsFile, neighbours, read_weights, weights_files
from lorabake._adapters.targets import ModelTargets
from lorabake._adapters.trainers import Trainer
from lorabake._base.errors import LorabakeError
from lorabake._base.text import first_of

# Other steps and containers of the adapter, and whole models.
_HARMLESS = re.compile(
    r"(\d+_)?(adapter_model|adapters|weights|lora_weights)\.\w+|(pytorch_)?model\b.*|pytorch_model_fsdp.*"
    r"|consolidated.*|.*\d-of-\d.*|.*\.gguf"
)
_ANY_SIDE_FILE = "non_lora_trainables.bin"  # it may hold any weights, in any container
_COMPARED_PARTS = 4  # of a module's path: enough to reach the layer's number, and few enough to leave out prefixes


class Stray(NamedTuple):
    path: Path
    keys: Sequence[str]  # of its plain weights; none if it is a known head, or cannot be read


def find_side_files(weights: WeightsFile, trainers: Sequence[Trainer]) -> tuple[WeightsFile, ...]:
    """The files that these trainers' loaders apply together with the adapter."""
    entries = neighbours(weights.path)
    names = dict.fromkeys(name for trainer in trainers for name in trainer.side_files)
    return tuple(_read(entries[name]) for name in names if name in entries and entries[name] != weights.path)


def is_harmless(name: str) -> bool:
    """Whether a weights file's name shows that it holds nothing that was trained with the adapter."""
    return bool(_HARMLESS.fullmatch(name.lower()))


def find_strays(weights: WeightsFile, used: Collection[Path], trainers: Sequence[Trainer]) -> Iterator[Stray]:
    """The weights files that are neither `used`, nor a trainer's state, nor another adapter, nor a whole model."""
    heads = {name for trainer in trainers for name in trainer.separate_heads}
    for path in weights_files(neighbours(weights.path)):
        if path in used or is_harmless(path.name):
            continue
        try:
            other = None if path.name.lower() in heads else _read(path)
        except (LorabakeError, OSError):
            other = None
        if other is None:
            yield Stray(path, ())
        elif other.tensors and not _is_adapter(other) and not _holds_adapted_layer(other, weights):
            yield Stray(path, [tensor.name for tensor in other.tensors])


def check_strays(strays: Sequence[Stray], model: ModelTargets, takes_side_file: bool) -> list[str]:
    """Refuses a stray whose weights may belong in the model. Returns a warning for each other one."""
    given = {Path(view.label).absolute() for view in model.views}
    remedy = f"rename the file to {_ANY_SIDE_FILE}" if takes_side_file else "move them into the adapter's own file"
    warnings = []
    for path, keys in (stray for stray in strays if stray.path.absolute() not in given):
        if fitting := [key for key in keys if not model.layout or model.has_under_any_prefix(key)]:
            raise LorabakeError(
                "unsupported",
                f"{path} lies beside the adapter and holds whole weights ({first_of(fitting)}), and nothing tells "
                f"whether they were trained with it. If they were, {remedy}, and they are merged too. If not, move "
                "the file out of the folder.",
            )
        warnings.append(f"{path} is left out: it lies beside the adapter, but no weight of the model was found in it.")
    return warnings


def _read(path: Path) -> WeightsFile:
    if path.exists() and not path.is_file():  # the reader of a named pipe would wait for ever
        raise LorabakeError("invalid_file", f"{path} is not a regular file.")
    return read_weights(path, may_be_empty=True)  # as a side file is, where nothing else was trained


def _is_adapter(file: WeightsFile) -> bool:
    has_factors = any(key.suffix and not key.states_scale for key in file.keys)
    return has_factors or any(tensor.name.endswith(".lora_a") for tensor in file.tensors)


def _holds_adapted_layer(other: WeightsFile, adapter: WeightsFile) -> bool:
    """The sign of a whole model: a layer under an adapter is frozen, so no trainer saves it on the side."""
    adapted = {_ending(key.split()[0]) for key in adapter.keys if key.suffix or not key.module.endswith(".weight")}
    return any(key.split()[1] == "weight" and _ending(key.split()[0]) in adapted for key in other.keys)


def _ending(module: str) -> tuple[str, ...]:
    parts = [part for part in module.split(".") if part not in ("base_model", "model")]
    return tuple(parts[-_COMPARED_PARTS:])
