"""Any of transformers' models at a tiny size, from its own default config."""

import dataclasses
import re
import zlib
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import transformers
from accelerate import init_empty_weights
from transformers import PreTrainedConfig

LAYERS = 4  # enough for one period of most hybrid models
MOST_WEIGHTS = 8_000_000
# Qwen4-Exp's defaults leave these out.
QWEN4_INDEXER = {f"indexer_{name}": 2 for name in ("n_heads", "budget", "compress_ratio")}
QWEN4_INDEXER |= {"indexer_kv_heads": 1, "indexer_head_dim": 8}

# By the whole name of a field; the first that fits. Sizes differ, so that a transposed or swapped tensor cannot fit.
_SIZES = {
    r"\w*vocab_size\w*": 72,
    r"hidden_size|d_model|n_embd|embed_dim|dim": 48,
    r"intermediate_size|n_inner|d_ff": 56,
    r"moe_intermediate_size": 20,
    r"num_hidden_layers|n_layers?|num_layers|depth": LAYERS,
    r"(swa_)?(num_attention_heads|n_heads?|num_heads)": 4,
    r"(swa_)?num_key_value_heads": 2,
    r"(swa_)?head_dim": 16,
    r"(swa_)?qk_rope_head_dim": 4,
    r"linear_num_key_heads": 2,
    r"linear_num_value_heads": 6,
    r"(moe_)?num_(local_|routed_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|n_shared_experts": 1,
    r"num_nextn_predict_layers|num_mtp_layers|num_kv_shared_layers": 0,
    r"pad_token_id": 0,
    r"max_pos_emb|(mask_|fpn_)feature_size|codebook_size": 64,
    r"base_channels": 32,
    r"num_filters": 2,
}
_OFTEN_UNSET = ("vocab_size", "head_dim", "n_routed_experts", "n_shared_experts", "num_experts_per_tok")
_LAYER_COUNT = re.compile(r"layers$|depths?$|num_blocks")
_NOT_A_SIZE = re.compile(r"theta|base|rate|period|scal|factor|patch_size|image_size|kernel|stride")


def build(class_name, is_tied=None, **fields):
    """`fields` replace those of the shrunk config, and a dict amends a nested config. Every weight is random."""
    model_class = getattr(transformers, class_name)
    default = (
        transformers.AutoConfig.for_model(fields["model_type"])
        if "model_type" in fields
        else model_class.config_class()
    )
    with unvalidated(default), init_empty_weights():
        model = model_class(type(default)(**_shrunk(default, fields, is_tied)))
    sizes = {name: weight.numel() for name, weight in model.state_dict().items()}
    assert sum(sizes.values()) < MOST_WEIGHTS, f"{max(sizes, key=sizes.get)} is not shrunk"
    model.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    for weight in model.state_dict().values():
        weight.normal_(std=0.1) if weight.is_floating_point() else weight.zero_()
    model.config.architectures = [class_name]
    return model.eval()


@contextmanager
def unvalidated(config):
    """Switches off the checks that a config's sizes agree, which matter only to a model that is run."""
    with ExitStack() as patches:
        if isinstance(config, PreTrainedConfig):
            patches.enter_context(mock.patch.object(type(config), "__class_validators__", [], create=True))
            for nested in vars(config).values():
                patches.enter_context(unvalidated(nested))
        yield


def _shrunk(config, given, is_tied):
    inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    layers = getattr(config, "num_hidden_layers", None)
    fields = {}
    for field in dataclasses.fields(config):
        name, value = field.name, vars(config).get(config.attribute_map.get(field.name, field.name))
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        nested = given.get(name) or {}
        if isinstance(value, PreTrainedConfig) or _is_config(nested):
            if "model_type" in nested:
                value = transformers.AutoConfig.for_model(nested["model_type"])
            if value.model_type == "timm_backbone":
                value = transformers.ResNetConfig()
            fields[name] = {"model_type": value.model_type} | _shrunk(value, nested, is_tied)
        elif value is None and name in _OFTEN_UNSET:
            fields[name] = size
        elif name in inherited or value is None:
            continue
        elif size is not None and type(value) is int:
            fields[name] = size
        elif field.default is None and not (type(value) is int or name.endswith("sizes")):
            continue  # derived from the others
        elif isinstance(value, list | tuple):
            fields[name] = [_smaller(name, one) for one in (value[:LAYERS] if len(value) == layers else value)]
        else:
            fields[name] = _smaller(name, value)
    if is_tied is not None:
        fields["tie_word_embeddings"] = is_tied
    return fields | {name: value for name, value in given.items() if not _amends(config, name, value)}


def _amends(config, name, value):
    return _is_config(value) or (isinstance(value, dict) and isinstance(vars(config).get(name), PreTrainedConfig))


def _is_config(value):
    return isinstance(value, dict) and "model_type" in value


def _smaller(name, value):
    if type(value) is not int or _NOT_A_SIZE.search(name):
        return value
    if _LAYER_COUNT.search(name):
        return min(value, 2)
    if "heads" in name:
        return min(value, 4)
    # Equal sizes of one name stay equal.
    return value if value < 64 else 8 * (2 + zlib.crc32(f"{name}{value}".encode()) % 7)
