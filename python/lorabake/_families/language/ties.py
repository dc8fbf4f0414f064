"""Embeddings and output heads of checkpoints: which are one tensor, and which may grow with the vocabulary.

This is the one place where a layout depends on a model's bytes: a stored head is tied only if it is a copy.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from lorabake._base.names import TEXT_CONFIGS
from lorabake._base.remedies import Message, advise
from lorabake._families.hints import Hints
from lorabake._families.layout import Tie
from lorabake._families.placements import Parameters, add_aliases, refused, whole
from lorabake._models.view import ModelView


class _Vocabulary(NamedTuple):
    embedding: str
    head: str
    trunk_end: str  # a tensor that only a whole model of this kind has
    refusal: Message | None = None


_SCALED_HEAD = "T5 scales its output only while the head is tied, so a separate head would change every logit"
_THREE_WAY = "its encoder, decoder and head share one table, and untying would separate all three"
_TIED_BIAS = "the bias of its masked-LM head is tied as well, and transformers would lose it once untied"
_UNKNOWN_HEAD = advise(
    "lorabake does not know what this model calls a separate head", "apply the adapter at run time instead"
)

_VOCABULARIES = (
    _Vocabulary("model.embed_tokens", "lm_head", "model.norm"),
    _Vocabulary("language_model.model.embed_tokens", "language_model.lm_head", "language_model.model.norm"),
    _Vocabulary("model.language_model.embed_tokens", "lm_head", "model.language_model.norm"),
    _Vocabulary("model.text_model.embed_tokens", "lm_head", "model.text_model.norm"),
    _Vocabulary("embed_tokens", "lm_head", "lm_head"),
    _Vocabulary("transformer.wte", "lm_head", "transformer.ln_f"),
    _Vocabulary("wte", "lm_head", "ln_f"),
    _Vocabulary("transformer.word_embeddings", "lm_head", "transformer.ln_f"),
    _Vocabulary("word_embeddings", "lm_head", "ln_f"),
    _Vocabulary("gpt_neox.embed_in", "embed_out", "gpt_neox.final_layer_norm"),
    _Vocabulary("backbone.embeddings", "lm_head", "backbone.norm_f"),
    _Vocabulary("shared", "lm_head", "decoder.final_layer_norm", _SCALED_HEAD),
    _Vocabulary("model.shared", "lm_head", "model.decoder.layernorm_embedding", _THREE_WAY),
    _Vocabulary("model.decoder.embed_tokens", "lm_head", "model.decoder.final_layer_norm"),
    _Vocabulary("decoder.model.decoder.embed_tokens", "decoder.lm_head", "decoder.model.decoder.layer_norm"),
    _Vocabulary(
        "bert.embeddings.word_embeddings", "cls.predictions.decoder", "cls.predictions.transform.dense", _TIED_BIAS
    ),
    _Vocabulary("roberta.embeddings.word_embeddings", "lm_head.decoder", "lm_head.dense", _TIED_BIAS),
)
# A checkpoint's parameters that have a row for each token.
VOCABULARY_SIZED = re.compile(r"embed_tokens|embed_in|embed_out|word_embeddings|wte|lm_head|^shared\.|predictions\.")
_TOKEN_TABLE = re.compile(r"(^|\.)((tok|token|word)_embed\w*|embed_tokens|embeddings?|wte)\.weight$")
_VOCABULARY_KEY = r"emb|head|wte|shared|proj_out|predictions|^output\."
# A masked-LM head holds its bias under two names, and a checkpoint stores the first.
_HEAD_BIASES = {"cls.predictions.bias": "cls.predictions.decoder.bias", "lm_head.bias": "lm_head.decoder.bias"}
# Models with these have a bias for each token, which would not grow with the tables.
_FIXED_WITH_VOCABULARY = ("final_logits_bias", "cls.predictions.bias", "lm_head.dense.weight")
_CLASSES_WITH_HEAD = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "MaskedLM", "EncoderDecoderModel")

_NO_CONFIG = advise("a separate head needs tie_word_embeddings switched off in config.json", "give the model's folder")
_ONE_SIDE = (
    "the encoder and the decoder share one embedding table, which cannot hold a change to just one of them. "
    "Train the adapter without the embeddings"
)


def add_vocabulary(view: ModelView, parameters: Parameters, hints: Hints, head_module: str | None) -> list[Tie]:
    """Returns the model's tie, if it has one. Adds the tied head to the parameters, and lets a folder's tables grow."""
    add_shared_embedding(parameters)
    found = next((entry for entry in _VOCABULARIES if f"{entry.embedding}.weight" in parameters), None)
    if found is None:
        return _tie_of_unknown_kind(view, parameters)
    module = head_module or found.head
    embedding, head = f"{found.embedding}.weight", f"{module}.weight"
    is_tied = _is_tied(view.config, head in parameters, f"{found.trunk_end}.weight" in parameters)
    if is_tied and head in parameters:
        # Some tied checkpoints store a copy. Where it differs, transformers ignores the config and keeps both.
        is_tied = hints.may_reach(_VOCABULARY_KEY) and view.are_copies(embedding, head)
    if is_tied:
        parameters.setdefault(head, whole(head, parameters[embedding].shape))
    add_aliases(parameters, [(second, parameters[name]) for name, second in _HEAD_BIASES.items() if name in parameters])
    has_copies = len(parameters[embedding].placements) > 1
    if view.is_folder and not has_copies and not any(name in parameters for name in _FIXED_WITH_VOCABULARY):
        for name in (embedding, head, f"{module}.bias"):
            if name in parameters:
                parameters[name] = parameters[name]._replace(grows="rows")
    refusal = found.refusal or (None if view.is_folder else _NO_CONFIG)
    return [Tie(view.role, embedding, head, refusal)] if is_tied else []


def add_shared_embedding(parameters: Parameters) -> None:
    """Extends an encoder-decoder's one table to the copies that its sides store, and refuses a change to one side."""
    for root in ("", "model."):
        shared = parameters.get(f"{root}shared.weight")
        if shared and any(name.startswith(f"{root}decoder.") for name in parameters):
            sides = [f"{root}{side}.embed_tokens.weight" for side in ("encoder", "decoder")]
            copies = [
                shared,
                *(copy for name in sides if (copy := parameters.get(name)) and copy.shape == shared.shape),
            ]
            placements = tuple(placement for copy in copies for placement in copy.placements)
            parameters[f"{root}shared.weight"] = shared._replace(placements=placements)
            parameters.update(dict.fromkeys(sides, refused(shared, _ONE_SIDE)))


def _tie_of_unknown_kind(view: ModelView, parameters: Parameters) -> list[Tie]:
    """The tie of a model outside `_VOCABULARIES`: a token table beside which no other tensor could be the head."""
    tables = [name for name, target in parameters.items() if len(target.shape) == 2 and _TOKEN_TABLE.search(name)]
    if not tables or not _is_tied(view.config, has_head=False, is_whole_model=False):
        return []
    embedding = max(tables, key=lambda name: math.prod(parameters[name].shape))  # a tower may have a small one
    head, shape = "lm_head.weight", parameters[embedding].shape
    if head in parameters or sum(target.shape == shape for target in parameters.values()) > 1:
        return []
    parameters[head] = whole(head, shape)
    return [Tie(view.role, embedding, head, _UNKNOWN_HEAD)]


def _is_tied(config: Mapping[str, Any], has_head: bool, is_whole_model: bool) -> bool:
    """Whether transformers would tie the head to the embedding. `has_head` says that the checkpoint stores one."""
    sections = [section for section in (config, *map(config.get, TEXT_CONFIGS)) if isinstance(section, Mapping)]
    stated = [flag for section in sections if (flag := section.get("tie_word_embeddings")) is not None]
    if has_head:
        # transformers 4 leaves the flag out of config.json where it is true.
        return bool(config) and all(stated)
    if stated and not any(stated):
        return False
    classes = config.get("architectures")
    if isinstance(classes, list) and classes:
        return any(str(name).endswith(_CLASSES_WITH_HEAD) for name in classes)
    return bool(stated) or is_whole_model
