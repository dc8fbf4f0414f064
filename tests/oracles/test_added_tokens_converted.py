"""Merging added tokens into a GGUF equals merging in PEFT and then converting: in tensors and in the tokenizer."""

import io
import json
import shutil

import numpy as np
import peft
import pytest
import sentencepiece
import torch
import transformers
from sentencepiece import sentencepiece_model_pb2

from lorabake import apply_lora, verify
from support import tiny_transformers
from support.converter import convert_model
from support.files import read_tensors
from support.merging import gguf_metadata
from support.new_tokens import PRE_TOKENIZER, TAUGHT, byte_level_tokenizer

ADDED = [("<turn>", True), ("<pad>", True), ("<|tool|>", False), ("two▁words", False), ("plain", False)]


def save_sentencepiece(folder, added=(), pieces=(), **special):
    """The files of a tokenizer that SentencePiece itself runs, as transformers 4 saved them."""
    written, text = io.BytesIO(), iter([*TAUGHT, *TAUGHT.values()])
    options = {"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=text, model_writer=written, **options)
    model = sentencepiece_model_pb2.ModelProto.FromString(written.getvalue())
    for rank, piece in enumerate(pieces):
        model.pieces.add(piece=piece, score=-0.5 - rank)
    tokens = {0: ("<unk>", True), 1: ("<s>", True), 2: ("</s>", True), **dict(enumerate(added, len(model.pieces)))}
    decoder = {index: {"content": text, "special": is_special} for index, (text, is_special) in tokens.items()}
    config = {"tokenizer_class": "LlamaTokenizer", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | special | {"added_tokens_decoder": decoder}))
    (folder / "tokenizer.json").write_text(
        json.dumps({"added_tokens": [{"id": i, **one} for i, one in decoder.items()]})
    )
    return len(model.pieces) + len(added)


def save_tokenizer(kind, folder, is_tuned):
    """Returns the number of its tokens."""
    special = {"eos_token": "<turn>", "pad_token": "<pad>", "chat_template": "{{ tuned }}"} if is_tuned else {}
    added = ADDED if is_tuned else []
    if kind in ("SentencePiece", "more pieces"):
        return save_sentencepiece(folder, added, ["▁你好", "世界"] * (is_tuned and kind == "more pieces"), **special)
    if kind == "BPE":
        tokenizer = byte_level_tokenizer()
    else:
        save_sentencepiece(pieces := folder.with_name("pieces"))
        (pieces / "tokenizer.json").unlink()
        tokenizer = transformers.LlamaTokenizer.from_pretrained(pieces)
    tokenizer.add_tokens([transformers.AddedToken(text, special=is_special) for text, is_special in added])
    for name, value in special.items():
        setattr(tokenizer, name, value)
    tokenizer.save_pretrained(folder)
    (folder / "tokenizer.model").unlink(missing_ok=True)
    return len(tokenizer)


def converted(folder):
    return convert_model(folder, folder.with_suffix(".gguf"), with_vocabulary=True, stubs=PRE_TOKENIZER)


@pytest.mark.parametrize(
    ("kind", "class_name", "spare_rows", "how"),
    [
        ("BPE", "LlamaForCausalLM", 0, "tied tokens"),
        ("BPE", "LlamaForCausalLM", 0, "tied tokens alone"),
        ("BPE", "PhiForCausalLM", 2, "whole tables"),  # whose head has a bias
        ("BPE", "PhiForCausalLM", 20, "whole tables"),
        ("BPE", "LlamaForCausalLM", 20, "pairs"),
        ("BPE", "LlamaForCausalLM", 20, "not resized"),
        ("SentencePiece", "LlamaForCausalLM", 0, "whole tables"),
        ("SentencePiece", "LlamaForCausalLM", 20, "pairs"),
        ("more pieces", "LlamaForCausalLM", 0, "whole tables"),
        ("pieces in tokenizer.json", "LlamaForCausalLM", 0, "tied tokens"),
    ],
)
def test_merging_then_converting(tmp_path, kind, class_name, spare_rows, how):
    base, adapter, merged = (tmp_path / name for name in ("base", "adapter", "merged"))
    old, new = save_tokenizer(kind, base, False), save_tokenizer(kind, adapter, True)
    fields = {"vocab_size": old + spare_rows, "tie_word_embeddings": "tied" in how, "head_dim": 8, "pad_token_id": None}
    model = tiny_transformers.build(class_name, **tiny_transformers.DECODER | fields)
    model.save_pretrained(base)
    if how != "not resized":
        model.resize_token_embeddings(new, mean_resizing=False)
    options = {
        "whole tables": {"modules_to_save": ["embed_tokens", "lm_head"]},
        "pairs": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        "not resized": {},
    }.get(how, {"trainable_token_indices": [3, *range(old, new)]})
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "target_modules": ["q_proj"], **options}))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    shutil.copytree(adapter, merged)
    adapted.save_pretrained(adapter, save_embedding_layers=how not in ("tied tokens alone", "not resized"))
    adapted.merge_and_unload().save_pretrained(merged)

    base_file, theirs = converted(base), converted(merged)
    ours = apply_lora(base_file, adapter, tmp_path / "ours.gguf").output
    found, expected = (
        {k: v for k, v in gguf_metadata(path).items() if "token" in k or "vocab" in k} for path in (ours, theirs)
    )
    assert found == expected
    assert len(found["tokenizer.ggml.tokens"]) == (old + spare_rows if how == "not resized" else new)
    found, expected = read_tensors(ours), read_tensors(theirs)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(found[name].values, tensor.values, atol=1e-6, err_msg=name)
    assert verify(base_file, adapter, theirs).problems == []
    from_folder = converted(apply_lora(base, adapter, tmp_path / "folder").output)
    assert gguf_metadata(from_folder)["tokenizer.ggml.tokens"] == gguf_metadata(theirs)["tokenizer.ggml.tokens"]
