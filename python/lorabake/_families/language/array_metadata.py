"""The GGUF metadata and the config that a caller gives with a model's arrays."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from lorabake._base.errors import LorabakeError
from lorabake._families.language.architectures import BY_MODEL_TYPE
from lorabake._families.language.checkpoint import text_config
from lorabake._families.language.orders import SizeError, Sizes
from lorabake._models.arrays import Array

ARCHITECTURE = "general.architecture"

_SIZES = ("attention.head_count", "attention.head_count_kv", "ssm.group_count", "ssm.time_step_rank", "ssm.state_size")


def plain(given: Any, what: str) -> dict[str, Any]:
    """A dict of Python's own values, from a mapping or from a transformers config."""
    values = given.to_dict() if hasattr(given, "to_dict") else given
    if not isinstance(values, Mapping) or not all(isinstance(key, str) for key in values):
        raise LorabakeError("invalid_argument", f"The {what} must be a dict with names as keys, not {given!r:.60}.")
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in values.items()}


def has_gguf_names(names: Iterable[str]) -> bool:
    return any(name.startswith(("blk.", "token_embd.")) for name in names)


def converted_metadata(config: Mapping[str, Any]) -> dict[str, Any]:
    """As much of what llama.cpp's converter writes for this config as decides names and row orders."""
    fields = _language_fields(config)
    name = _architecture(fields)
    if name is None:
        return {}
    sizes = {"block_count": fields.get("num_hidden_layers"), "attention.key_length": fields.get("head_dim")}
    for key in _SIZES:
        with suppress(SizeError):  # a tensor that needs the size is then refused
            sizes[key] = Sizes(fields).find(key)
    return {ARCHITECTURE: name} | {f"{name}.{key}": size for key, size in sizes.items() if size}


def check_head_counts(arrays: Mapping[str, Array], metadata: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """A missing count of key heads means "as many as of query heads", which would put rows in the wrong order."""
    heads = f"{metadata.get(ARCHITECTURE)}.attention.head_count"
    if heads in metadata and _has_fewer_keys(arrays, "attn_q.weight", "attn_k.weight"):
        _require(metadata, f"{heads}_kv")
    fields = _language_fields(config)
    is_known = "num_attention_heads" in fields and _architecture(fields)
    if is_known and _has_fewer_keys(arrays, "q_proj.weight", "k_proj.weight"):
        _require(fields, "num_key_value_heads")


def _language_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**config, **text_config(config)}


def _architecture(config: Mapping[str, Any]) -> str | None:
    return BY_MODEL_TYPE.get(str(config.get("model_type")))


def _has_fewer_keys(arrays: Mapping[str, Array], query: str, key: str) -> bool:
    name = next((name for name in arrays if name.endswith(query)), "")
    keys = arrays.get(name.removesuffix(query) + key)
    return bool(name and keys and keys.shape < arrays[name].shape)


def _require(values: Mapping[str, Any], key: str) -> None:
    if values.get(key) is None:
        problem = f"The model has fewer key heads than query heads, and {key} is missing"
        raise LorabakeError("invalid_argument", f"{problem}. Give the whole of its metadata or config.")
