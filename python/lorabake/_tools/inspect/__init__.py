"""What an adapter or a model holds, as plain data. The command shows it."""

from pathlib import Path

from lorabake._adapters import open_adapter
from lorabake._adapters.hub import adapter_files
from lorabake._base.errors import LorabakeError
from lorabake._base.files import os_errors
from lorabake._base.names import MODEL_CONFIGS
from lorabake._core import OpenedAdapter, parse_key
from lorabake._merge.layouts import NameMap
from lorabake._models.files import Models
from lorabake._models.hub import Choice, Listing, locate
from lorabake._models.hub.models import model_files
from lorabake._models.ollama import ollama_name
from lorabake._tools.inspect.adapter import AdapterFacts, adapter_facts
from lorabake._tools.inspect.model import ModelFacts, model_facts

__all__ = ["AdapterFacts", "ModelFacts", "inspect"]


def inspect(source: str, model: Models | None = None, name_map: NameMap = None) -> AdapterFacts | ModelFacts:
    """Tells an adapter from a model by content. With `model`, the source must be an adapter, and is tried on it."""
    if model is None and ollama_name(source):
        return model_facts(source, name_map)
    path = locate(source, "input", _input_files)
    with os_errors(f"read {path}"):
        try:
            adapter = open_adapter(path)
        except LorabakeError as refusal:
            if model is not None or refusal.code not in ("invalid_file", "not_found"):
                raise
            return _as_model(path, name_map, refusal)
        if model is None and _is_model_with_some_factors(adapter):
            return model_facts(path, name_map)
        return adapter_facts(adapter, model, name_map)


def _input_files(folder: Listing, name: str | None) -> Choice:
    """Of a hub repository, before its content can tell which of the two it is."""
    try:
        adapter = adapter_files(folder, name)
    except LorabakeError:
        if not folder.matching([*MODEL_CONFIGS, "*.gguf", "*/*.gguf", "*.index.json"]):
            raise
        return model_files(folder, name)
    return Choice({*adapter.names, *model_files(folder, name).names}) if name else adapter


def _as_model(path: Path, name_map: NameMap, refusal_as_adapter: LorabakeError) -> ModelFacts:
    try:
        return model_facts(path, name_map)
    except LorabakeError:
        # Neither: give the reason that suits what it looks like.
        if any((path / marker).exists() for marker in MODEL_CONFIGS) or path.suffix.lower() in (".gguf", ".json"):
            raise
        raise refusal_as_adapter from None


def _is_model_with_some_factors(adapter: OpenedAdapter) -> bool:
    """Whether so few keys are an adapter's that this is a model with low-rank layers of its own."""
    suffixes = [parse_key(tensor.name)[1] for tensor in adapter.tensors]
    return not adapter.convention and 10 * sum(map(bool, suffixes)) < len(suffixes)
