"""Completes and checks the GGUF metadata and the config that a caller gives with a model's arrays."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lorabake._base.errors import LorabakeError
from lorabake._base.names import ARCHITECTURE_KEY
from lorabake._families.language.architectures import ARCHITECTURES, of_model_type
from lorabake._families.language.orders import CONFIG_FIELDS, SizeError, Sizes
from lorabake._models.view import ModelView

_TOWER_PREFIXES = ("v.", "a.")


def completed(view: ModelView) -> ModelView:
    """The view of some arrays, with the format "gguf" if they come with an architecture or their config implies one.

    Raises if a head count that row orders depend on is missing.
    """
    metadata = dict(view.metadata)
    fields = {**view.config, **view.text_config}
    is_tower = any(name.startswith(_TOWER_PREFIXES) for name in view.tensors)  # the fields are the language model's
    if ARCHITECTURE_KEY not in metadata and view.kind == "llama.cpp" and not is_tower:
        metadata = _converted_metadata(fields) | metadata
    _check_head_counts(view, metadata, fields)
    return replace(view, format="gguf", metadata=metadata) if ARCHITECTURE_KEY in metadata else view


def _converted_metadata(fields: Mapping[str, Any]) -> dict[str, Any]:
    """As much of what llama.cpp's converter writes for this config as decides names and row orders."""
    name = _architecture(fields)
    if name is None:
        return {}
    sizes = {"block_count": fields.get("num_hidden_layers")}
    for key in CONFIG_FIELDS:
        with suppress(SizeError):  # a tensor that needs the size is then refused
            sizes[key] = Sizes(fields).find(key)
    variants = ARCHITECTURES[name].variants.items()
    sizes |= {key: True for key, variant in variants if fields.get("model_type") in variant.model_types}
    return {ARCHITECTURE_KEY: name} | {f"{name}.{key}": size for key, size in sizes.items() if size}


def _check_head_counts(view: ModelView, metadata: Mapping[str, Any], fields: Mapping[str, Any]) -> None:
    """Requires the count of key heads where they are fewer: without it, they count as many as the query heads."""
    heads = f"{metadata.get(ARCHITECTURE_KEY)}.attention.head_count"
    if heads in metadata and _has_fewer_keys(view, "attn_q.weight", "attn_k.weight"):
        _require(metadata, f"{heads}_kv")
    is_known = "num_attention_heads" in fields and _architecture(fields)
    if is_known and _has_fewer_keys(view, "q_proj.weight", "k_proj.weight"):
        _require(fields, "num_key_value_heads")


def _architecture(config: Mapping[str, Any]) -> str | None:
    return of_model_type(config.get("model_type"))[0]


def _has_fewer_keys(view: ModelView, query: str, key: str) -> bool:
    name = next((name for name in view.tensors if name.endswith(query)), "")
    keys = view.tensors.get(name.removesuffix(query) + key)
    return bool(name and keys and keys.shape < view.tensors[name].shape)


def _require(values: Mapping[str, Any], key: str) -> None:
    if values.get(key) is None:
        problem = f"The model has fewer key heads than query heads, and {key} is missing"
        raise LorabakeError("invalid_argument", f"{problem}. Give the whole of its metadata or config.")
