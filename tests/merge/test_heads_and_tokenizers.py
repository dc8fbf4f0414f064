"""Tied embeddings, grown vocabularies, new heads, and the chat format that goes with an adapter."""

import json

import numpy as np
import pytest

from lorabake import apply_lora, verify
from support.files import lora_pair, normal, read_tensors, write_peft, write_safetensors
from support.merging import (
    TOKENS,
    VOCABULARY,
    WIDTH,
    contents,
    gguf_metadata,
    hf_folder,
    hf_tensors,
    llama_gguf,
    refusal,
    up_adapter,
)

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def read_json(path):
    return json.loads(path.read_text())


@pytest.fixture
def head_adapter(tmp_path):
    factors, product = lora_pair("lm_head", VOCABULARY, WIDTH, deviation=0.05)
    return write_peft(tmp_path / "head", factors, r=4, lora_alpha=8), 2 * product


def test_change_to_the_head_alone_unties_a_folder(tmp_path, head_adapter):
    base, (adapter, change) = hf_folder(tmp_path / "base", shards=2, tied=True), head_adapter
    report = apply_lora(base, adapter, tmp_path / "out")
    shard = read_json(report.output / "model.safetensors.index.json")["weight_map"][HEAD]
    tensors, table = read_tensors(report.output / shard), hf_tensors()[EMBEDDING]
    np.testing.assert_array_equal(tensors[EMBEDDING].values, table)
    np.testing.assert_allclose(tensors[HEAD].values, table + change, atol=1e-8)
    assert read_json(report.output / "config.json")["tie_word_embeddings"] is False
    assert [(tensor.name, tensor.type_in) for tensor in report.tensors] == [(HEAD, None)]
    assert verify(base, adapter, report.output).ok
    assert "folder" in refusal(tmp_path, "unsupported", base, adapter, "out.safetensors")
    (report.output / "config.json").write_bytes((base / "config.json").read_bytes())
    assert verify(base, adapter, report.output).adapters[0].verdict == "lost", "a head that is marked as tied is unused"


def test_stored_head_keeps_its_bytes_though_the_config_says_tied(tmp_path):
    base = hf_folder(tmp_path / "base", tied=True, tensors=hf_tensors(tied=False))
    output = apply_lora(base, up_adapter(tmp_path / "style")[0], tmp_path / "out").output
    np.testing.assert_array_equal(read_tensors(output / "model.safetensors")[HEAD].values, hf_tensors()[HEAD])


def test_one_change_for_both_sides_keeps_the_tie(tmp_path, head_adapter):
    base = hf_folder(tmp_path / "base", tied=True)
    rows = normal(7, 1, WIDTH)
    tensors = {"model.embed_tokens.token_adapter.trainable_tokens_delta": rows}
    adapter = write_peft(tmp_path / "tokens", tensors, trainable_token_indices=[3])
    output = apply_lora(base, adapter, tmp_path / "merged").output
    merged = read_tensors(output / "model.safetensors")
    np.testing.assert_allclose(merged[EMBEDDING].values[3:4], rows, atol=1e-8)
    assert (HEAD in merged, read_json(output / "config.json")["tie_word_embeddings"]) == (False, True)
    assert "Merge tokens first" in refusal(tmp_path, "unsupported", base, [adapter, head_adapter[0]], "out")


def test_tie_stays_when_neither_side_changes(tmp_path):
    base = hf_folder(tmp_path / "base", tied=True)
    output = apply_lora(base, up_adapter(tmp_path / "style")[0], tmp_path / "out").output
    assert HEAD not in read_tensors(output / "model.safetensors")
    assert read_json(output / "config.json")["tie_word_embeddings"] is True


def test_change_to_the_embedding_alone_gives_a_gguf_its_own_head(tmp_path):
    base = llama_gguf(tmp_path / "base.gguf")
    factors = {"lora_embedding_A": normal(0, 4, VOCABULARY), "lora_embedding_B": normal(1, WIDTH, 4)}
    adapter = write_peft(tmp_path / "style", {f"model.embed_tokens.{k}": v for k, v in factors.items()}, r=4)
    after = read_tensors(apply_lora(base, adapter, tmp_path / "merged.gguf").output)
    assert (
        after["output.weight"].data == read_tensors(base)["token_embd.weight"].data != after["token_embd.weight"].data
    )
    gemma = llama_gguf(tmp_path / "gemma.gguf", architecture="gemma2")
    assert "always uses the embedding" in refusal(tmp_path, "unsupported", gemma, adapter)


@pytest.mark.parametrize("stated", [VOCABULARY, str(VOCABULARY), None])
def test_vocabulary_grows_on_both_sides_or_not_at_all(tmp_path, stated):
    base = hf_folder(tmp_path / "base", tied=True, vocab_size=stated)
    tables = {EMBEDDING: normal(7, VOCABULARY + 2, WIDTH), HEAD: normal(8, VOCABULARY + 2, WIDTH)}
    adapter = write_peft(tmp_path / "both", tables, modules_to_save=["embed_tokens", "lm_head"])
    report = apply_lora(base, adapter, tmp_path / "merged")
    for name, table in tables.items():
        np.testing.assert_allclose(read_tensors(report.output / "model.safetensors")[name].values, table, atol=1e-8)
    config = read_json(report.output / "config.json")
    assert (config["vocab_size"], config["tie_word_embeddings"]) == (VOCABULARY + 2, False)
    assert any("tokenizer_from=" in warning for warning in report.warnings)
    one_side = write_peft(tmp_path / "one", {EMBEDDING: tables[EMBEDDING]}, modules_to_save=["embed_tokens"])
    assert HEAD in refusal(tmp_path, "unsupported", base, one_side, "out")


def test_widened_input_layer_is_recorded_in_the_config(tmp_path):
    base = tmp_path / "flux"
    base.mkdir()
    names = ("x_embedder", "transformer_blocks.0.attn.to_q", "single_transformer_blocks.0.norm.linear")
    write_safetensors(base / "diffusion_pytorch_model.safetensors", {f"{n}.weight": normal(0, 32, 64) for n in names})
    (base / "config.json").write_text(
        '{"_class_name": "FluxTransformer2DModel", "in_channels": 64, "out_channels": null}'
    )
    adapter = write_safetensors(tmp_path / "control.safetensors", lora_pair("transformer.x_embedder", 32, 128)[0])
    config = read_json(apply_lora(base, adapter, tmp_path / "out").output / "config.json")
    assert (config["in_channels"], config["out_channels"]) == (128, 64)


def test_new_classifier_is_stored_with_its_label_count(tmp_path):
    score = normal(9, 3, WIDTH)
    adapter, _ = up_adapter(tmp_path / "style", more={"score.weight": score}, modules_to_save=["classifier", "score"])
    output = apply_lora(hf_folder(tmp_path / "base"), adapter, tmp_path / "out").output
    np.testing.assert_array_equal(read_tensors(output / "model.safetensors")["score.weight"].values, score)
    assert len(read_json(output / "config.json")["id2label"]) == 3
    assert verify(tmp_path / "base", adapter, tmp_path / "base").missing == ["score.weight"]


def add_tokenizer(folder, end, template=None, **config):
    added = {str(TOKENS.index(token)): {"content": token} for token in ("<end>", "<turn>")}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": end, "added_tokens_decoder": added, **config})
    )
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def tokenizer_metadata(path):
    return {key: value for key, value in gguf_metadata(path).items() if key.startswith("tokenizer.")}


def test_gguf_takes_another_chat_format_unless_that_is_declined(tmp_path):
    base = llama_gguf(tmp_path / "base.gguf", **{"tokenizer.chat_template.rag": "{{ old }}"})
    adapter = add_tokenizer(up_adapter(tmp_path / "style")[0], {"content": "<turn>"}, "{{ tuned }}")
    (warning,) = apply_lora(base, adapter, tmp_path / "plain.gguf").warnings
    assert all(part in warning for part in ("chat template", "<turn>", "keep_tokenizer=True"))
    assert apply_lora(base, adapter, tmp_path / "kept.gguf", keep_tokenizer=True).warnings == []
    assert tokenizer_metadata(tmp_path / "kept.gguf") == tokenizer_metadata(base)
    refusal(tmp_path, "invalid_argument", base, adapter, keep_tokenizer=True, tokenizer_from=adapter)

    report = apply_lora(base, adapter, tmp_path / "out.gguf", tokenizer_from=adapter)
    assert report.warnings == []
    assert tokenizer_metadata(report.output) == tokenizer_metadata(tmp_path / "plain.gguf")
    assert tokenizer_metadata(report.output) == {
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.eos_token_id": TOKENS.index("<turn>"),
        "tokenizer.chat_template": "{{ tuned }}",
    }


def test_same_chat_format_is_no_warning(tmp_path):
    adapter = add_tokenizer(up_adapter(tmp_path / "style")[0], "<end>", chat_template="{{ base }}\n")
    assert apply_lora(llama_gguf(tmp_path / "base.gguf"), adapter, tmp_path / "out.gguf").warnings == []


def test_gguf_takes_named_templates(tmp_path):
    templates = [{"name": "default", "template": "a"}, {"name": "tool use", "template": "b"}]
    adapter = add_tokenizer(up_adapter(tmp_path / "style")[0], "<end>", chat_template=templates)
    report = apply_lora(llama_gguf(tmp_path / "base.gguf"), adapter, tmp_path / "out.gguf", tokenizer_from=adapter)
    metadata = gguf_metadata(report.output)
    assert [metadata[f"tokenizer.chat_template{end}"] for end in ("", ".tool_use", "s")] == ["a", "b", ["tool_use"]]


def test_tokenizer_that_a_gguf_cannot_take(tmp_path):
    base, (adapter, _) = llama_gguf(tmp_path / "base.gguf"), up_adapter(tmp_path / "style")
    assert "no tokenizer" in refusal(tmp_path, "not_found", base, adapter, tokenizer_from=adapter)
    assert "<stop>" in refusal(tmp_path, "unsupported", base, adapter, tokenizer_from=add_tokenizer(adapter, "<stop>"))
    add_tokenizer(adapter, "<end>", added_tokens_decoder={"3": {"content": "<think>"}})
    assert "<think>" in refusal(tmp_path, "unsupported", base, adapter, tokenizer_from=adapter)


def test_folder_takes_the_whole_tokenizer_and_stops_at_its_end_token(tmp_path):
    base = add_tokenizer(hf_folder(tmp_path / "base"), "<end>", "{{ base }}")
    (base / "vocab.json").write_text("{}")
    (base / "generation_config.json").write_text('{"eos_token_id": 10, "top_k": 5}')
    adapter = add_tokenizer(up_adapter(tmp_path / "style")[0], "<turn>", chat_template="{{ tuned }}")
    (adapter / "tokenizer.json").write_text('{"added_tokens": []}')
    output = apply_lora(base, adapter, tmp_path / "out", tokenizer_from=adapter).output
    assert (output / "chat_template.jinja").read_text() == "{{ tuned }}"
    assert (output / "tokenizer.json").read_bytes() == (adapter / "tokenizer.json").read_bytes()
    assert not (output / "vocab.json").exists()
    assert read_json(output / "generation_config.json") == {"eos_token_id": [11, 10], "top_k": 5}


def test_run_with_another_tokenizer_replaces_the_first(tmp_path):
    base = add_tokenizer(hf_folder(tmp_path / "base"), "<end>", "{{ base }}")
    (base / "merges.txt").write_text("a b")
    adapter = add_tokenizer(up_adapter(tmp_path / "style")[0], "<turn>", "{{ tuned }}")
    (adapter / "tokenizer.json").write_text('{"added_tokens": []}')
    assert "keep_tokenizer=" in apply_lora(base, adapter, tmp_path / "out").warnings[0]
    second = apply_lora(base, adapter, tmp_path / "out", tokenizer_from=adapter, overwrite=True).output
    assert contents(second) == contents(apply_lora(base, adapter, tmp_path / "fresh", tokenizer_from=adapter).output)
    assert not (second / "merges.txt").exists()


def test_folder_takes_a_chat_format_unasked_and_keeps_its_vocabulary_files(tmp_path):
    base = add_tokenizer(hf_folder(tmp_path / "base"), "<end>", "{{ base }}", model_max_length=7)
    (base / "tokenizer.model").write_bytes(b"pieces")
    (base / "special_tokens_map.json").write_text('{"eos_token": "<end>", "bos_token": "t0"}')
    adapter = add_tokenizer(up_adapter(tmp_path / "style")[0], "<turn>", "{{ tuned }}", pad_token="<end>")
    (adapter / "tokenizer.json").write_text('{"added_tokens": []}')
    output, special = apply_lora(base, adapter, tmp_path / "out").output, {"eos_token": "<turn>", "pad_token": "<end>"}
    assert contents(output).keys() == contents(base).keys()
    assert (output / "chat_template.jinja").read_text() == "{{ tuned }}"
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        assert read_json(output / name) == read_json(base / name) | special
    assert read_json(output / "config.json")["eos_token_id"] == TOKENS.index("<turn>")
    kept = apply_lora(base, adapter, tmp_path / "kept", keep_tokenizer=True).output
    assert contents(kept) | {"model.safetensors": None} == contents(base) | {"model.safetensors": None}


def test_adapters_with_different_templates_leave_the_choice_to_the_user(tmp_path):
    base = llama_gguf(tmp_path / "base.gguf")
    first, second = (add_tokenizer(up_adapter(tmp_path / name)[0], "<end>", name) for name in "ab")
    (warning,) = apply_lora(base, [first, second], tmp_path / "out.gguf").warnings
    assert "tokenizer_from=" in warning
    assert tokenizer_metadata(tmp_path / "out.gguf") == tokenizer_metadata(base)
    assert apply_lora(base, [first, second], tmp_path / "b.gguf", tokenizer_from=second).warnings == []
    assert gguf_metadata(tmp_path / "b.gguf")["tokenizer.chat_template"] == "b"


def test_the_token_that_ends_a_turn_goes_on_ending_it(tmp_path):
    base = llama_gguf(tmp_path / "base.gguf", **{"tokenizer.chat_template": "{{ text }}<end>"})
    adapter = add_tokenizer(up_adapter(tmp_path / "style")[0], "<turn>")
    metadata = gguf_metadata(apply_lora(base, adapter, tmp_path / "out.gguf").output)
    assert [TOKENS[metadata[f"tokenizer.ggml.{role}_token_id"]] for role in ("eos", "eot")] == ["<turn>", "<end>"]


def with_tokens(folder, *more):
    """A whole tokenizer, whose added tokens follow the first eight of `TOKENS`."""
    added = [{"id": index, "content": token} for index, token in enumerate(("<pad>", *more), 8)]
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": added}))
    return folder


def growing_adapter(folder):
    tables = {EMBEDDING: normal(7, VOCABULARY + 2, WIDTH), HEAD: normal(8, VOCABULARY + 2, WIDTH)}
    return write_peft(folder, tables, modules_to_save=["embed_tokens", "lm_head"])


@pytest.mark.parametrize("case", ["grown", "spare rows", "SentencePiece"])
def test_folder_takes_the_tokenizer_of_an_adapter_with_added_tokens(tmp_path, case):
    base = with_tokens(hf_folder(tmp_path / "base"))
    (base / "tokenizer.model").write_bytes(b"few pieces")
    adapter = up_adapter(tmp_path / "style")[0] if case == "spare rows" else growing_adapter(tmp_path / "style")
    with_tokens(adapter, *{"grown": "abcde", "spare rows": "ab", "SentencePiece": ""}[case])
    if case == "SentencePiece":
        (adapter / "tokenizer.model").write_bytes(b"few pieces, and more")
    for options in ({}, {"tokenizer_from": adapter, "overwrite": True}):
        report = apply_lora(base, adapter, tmp_path / "out", **options)
        theirs = {name: data for name, data in contents(adapter).items() if name.startswith("tokenizer")}
        assert {name: data for name, data in contents(report.output).items() if "tokenizer" in name} == theirs
        assert any("has the tokenizer in" in warning for warning in report.warnings) == (not options)


@pytest.mark.parametrize(("more", "strength", "words"), [("", 1, ""), ("ab", 0, ""), ("abcd", 1, "no place for")])
def test_folder_keeps_its_tokenizer_unless_added_tokens_apply_and_fit(tmp_path, more, strength, words):
    base, adapter = with_tokens(hf_folder(tmp_path / "base")), with_tokens(up_adapter(tmp_path / "style")[0], *more)
    report = apply_lora(base, adapter, tmp_path / "out", strength=strength)
    assert (report.output / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()
    assert [words in warning for warning in report.warnings if "token" in warning] == [True] * bool(words)


def test_adapters_with_different_added_tokens_are_refused(tmp_path):
    base = with_tokens(hf_folder(tmp_path / "base"))
    first, second, both = (with_tokens(up_adapter(tmp_path / more)[0], *more) for more in ("a", "b", "ab"))
    assert "tokens of their own" in refusal(tmp_path, "unsupported", base, [first, second], "out")
    output = apply_lora(base, [first, both], tmp_path / "out").output
    assert (output / "tokenizer.json").read_bytes() == (both / "tokenizer.json").read_bytes()


@pytest.mark.parametrize(
    ("name", "template", "encoding"),
    [("chat_template.jinja", "Réponse : {{ x }}", "cp1252"), ("tokenizer_config.json", "你是助手 {{ x }}", "gbk")],
)
def test_template_in_another_encoding_is_refused_until_it_is_saved_as_utf8(tmp_path, name, template, encoding):
    base, (adapter, _) = llama_gguf(tmp_path / "base.gguf"), up_adapter(tmp_path / "style")
    is_file = name.endswith(".jinja")
    text = template if is_file else json.dumps({"chat_template": template}, ensure_ascii=False)
    source = adapter / name if is_file else adapter
    (adapter / name).write_bytes(text.encode(encoding))
    assert "Save it as UTF-8" in refusal(tmp_path, "invalid_config", base, adapter, tokenizer_from=source)
    (adapter / name).write_bytes(text.encode())
    output = apply_lora(base, adapter, tmp_path / "out.gguf", tokenizer_from=source).output
    assert gguf_metadata(output)["tokenizer.chat_template"] == template
