"""Opens an adapter: checks its files, and tells which trainer's convention they follow."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lorabake._adapters.fields import MAX_CONFIG_VALUES
from lorabake._adapters.files import (
    WeightsFile,
    display_name,
    find_weights,
    neighbours,
    own_config,
    read_weights,
    unclaimed_config,
)
from lorabake._adapters.hub import adapter_files
from lorabake._adapters.in_memory import name_in, read_tensors
from lorabake._adapters.mlx import MlxAdapter
from lorabake._adapters.neighbours import find_side_files, find_strays
from lorabake._adapters.opened import OpenedAdapter
from lorabake._adapters.peft import PeftAdapter
from lorabake._adapters.single_file import LlamaCppAdapter, SingleFileAdapter
from lorabake._adapters.trainers import Evidence, Trainer, recognise, why_refused
from lorabake._adapters.voxcpm import VoxCpmAdapter
from lorabake._base.adapter import Tensors
from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike, os_errors
from lorabake._base.json_files import read_json
from lorabake._base.text import quoted
from lorabake._core import check_adapter_header, check_adapter_keys
from lorabake._models.hub import locate

MAX_NAME_PARTS = 32  # every ending of a key is looked up

# Where trainers and converters name the base, the most exact first.
_BASE_FIELDS = (
    "base_model_name_or_path",
    "base_model",
    "model",
    "general.base_model.0.name",
    "general.base_model.0.repo_url",
    "ss_sd_model_name",
    "ss_base_model_version",
    "modelspec.architecture",
)


def open_adapter(source: PathLike | Tensors, metadata: Mapping[str, Any] | None = None) -> OpenedAdapter:
    """Reads the headers and the config of the adapter that a file, a folder or a hub id names, or takes its tensors."""
    if isinstance(source, Mapping):
        return _open_tensors(source, metadata)
    path = locate(source, "adapter", adapter_files)
    with os_errors(f"read {path}"):
        return _open(path)


def _open(path: Path) -> OpenedAdapter:
    weights = read_weights(_weights_path(path))
    _check_weights(weights)
    config_path = _config_path(weights)
    config = _read_config(config_path) if config_path else {}
    keys = [tensor.name for tensor in weights.tensors]
    folder = Path(os.path.normpath(weights.path.absolute())).parent.name if config_path else ""
    evidence = Evidence(config, weights.metadata, keys, neighbours(weights.path) if config_path else (), folder)
    trainers = recognise(evidence)
    convention = _convention(weights, config_path, config, trainers)
    side_files = find_side_files(weights, trainers) if convention.takes_side_files else ()
    files = (weights.path, *([config_path] if config_path else []), *(file.path for file in side_files))
    return convention(
        name=display_name(weights.path),
        path=weights.path.parent if config_path else weights.path,
        files=files,
        weights=weights,
        config=config,
        declared_base=_declared_base(config, weights.metadata),
        trainers=trainers,
        side_files=side_files,
        strays=tuple(find_strays(weights, files, trainers)) if config_path else (),
        refusal=why_refused(evidence, trainers),
    )


def _open_tensors(tensors: Tensors, metadata: Mapping[str, Any] | None) -> OpenedAdapter:
    weights = read_tensors(tensors, metadata or {})
    _check_weights(weights)
    check_adapter_keys(str(weights.path), weights.tensors)
    evidence = Evidence({}, weights.metadata, list(tensors), (), "")
    trainers = recognise(evidence)
    return SingleFileAdapter(
        name=name_in(weights.metadata),
        path=weights.path,
        files=(),
        weights=weights,
        config={},
        declared_base=_declared_base(weights.metadata),
        trainers=trainers,
        refusal=why_refused(evidence, trainers),
        lacks_header=metadata is None,
    )


def _weights_path(source: Path) -> Path:
    try:
        if source.is_dir():
            return find_weights(source)
        source.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise LorabakeError("not_found", f"The adapter {source} does not exist.") from None
    except OSError as error:
        raise LorabakeError("io_error", f"Cannot read {source}: {error.strerror}.") from None
    return find_weights(source.parent) if source.name.lower().endswith("_config.json") else source


def _check_weights(weights: WeightsFile) -> None:
    check_adapter_header(str(weights.path), len(weights.tensors), weights.metadata)
    if deep := next((tensor for tensor in weights.tensors if tensor.name.count(".") >= MAX_NAME_PARTS), None):
        problem = f"the key {quoted(deep.name)} is over the limit of {MAX_NAME_PARTS} dotted parts"
        raise LorabakeError("invalid_file", f"{weights.path}: {problem}.")


def _read_config(path: Path) -> dict[str, Any]:
    if path.exists() and not path.is_file():  # an archive can bring a named pipe, whose reader would wait for ever
        raise LorabakeError("invalid_config", f"{path} is not a regular file.")
    return read_json(path, max_values=MAX_CONFIG_VALUES)


def _config_path(weights: WeightsFile) -> Path | None:
    if weights.container == "GGUF":
        return None
    if config := own_config(weights.path):
        return config
    has_own_scales = any(key.states_scale for key in weights.keys)
    return None if has_own_scales else unclaimed_config(weights.path)


def _convention(
    weights: WeightsFile, config_path: Path | None, config: Mapping[str, Any], trainers: Sequence[Trainer]
) -> type[OpenedAdapter]:
    if config_path:
        if config_path.name.lower() == "lora_config.json" and "peft_type" not in config:
            return VoxCpmAdapter
        # A config may have the fields of both MLX and PEFT. Then the keys decide.
        has_mlx_fields = bool(config.keys() & {"lora_parameters", "fine_tune_type"})
        is_mlx = has_mlx_fields and ("peft_type" not in config or _has_lower_case_pairs(weights))
        return MlxAdapter if is_mlx or any(trainer.convention == "MLX" for trainer in trainers) else PeftAdapter
    if weights.gguf_header and (weights.metadata.get("general.type") == "adapter" or _has_lower_case_pairs(weights)):
        return LlamaCppAdapter
    check_adapter_keys(str(weights.path), weights.tensors)
    return SingleFileAdapter


def _has_lower_case_pairs(weights: WeightsFile) -> bool:
    return any(tensor.name.endswith((".lora_a", ".lora_b")) for tensor in weights.tensors)


def _declared_base(*sources: Mapping[str, Any]) -> str | None:
    values = (source.get(name) for source in sources for name in _BASE_FIELDS)
    return next((value for value in values if isinstance(value, str) and value), None)
