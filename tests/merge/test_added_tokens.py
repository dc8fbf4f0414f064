"""Vocabularies that grow, shrink or gain tokens. tests/oracles compares the same with llama.cpp's converter."""

import json

import gguf
import numpy as np
import pytest

from lorabake import apply_lora, verify
from support.command import succeed
from support.files import normal, quantize, read_tensors, write_gguf, write_peft
from support.merging import WIDTH, gguf_metadata, hf_folder, hf_tensors, llama_tensors, refusal, up_adapter

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5
WORDS = list("abcdefgh")
TOKENS = [*WORDS, "<end>", "<spare>", "[PAD10]", "[PAD11]"]
TYPES = [NORMAL] * 8 + [CONTROL] * 2 + [UNUSED] * 2
TABLE = normal(1, 12, WIDTH)


def write_base(path, table="Q8_0", more=None, architecture="llama", **metadata):
    tokenizer = {"model": "gpt2", "tokens": TOKENS, "token_type": TYPES, "merges": ["a b"], "eos_token_id": 8}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (tokenizer | metadata).items()}
    tensors = llama_tensors() | {"token_embd.weight": (TABLE, table)} | (more or {})
    return write_gguf(path, tensors, architecture, metadata | {f"{architecture}.vocab_size": 12})


def add_tokenizer(folder, *more, words=WORDS, merges=(), **config):
    """The added tokens follow `words`, and those in angle brackets are special."""
    texts = more if "<end>" in more else ("<end>", "<spare>", *more)
    added = [{"id": id_, "content": text, "special": text[0] == "<"} for id_, text in enumerate(texts, 8)]
    vocabulary = {word: index if index < 8 else index + len(texts) for index, word in enumerate(words)}
    model = {"vocab": vocabulary, "merges": [["a", "b"], *merges]}
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": added, "normalizer": None, "model": model}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", **config}))
    return folder


def resized(rows, seed=7):
    return np.concatenate([TABLE, normal(seed, 8, WIDTH)])[:rows]


def table_adapter(folder, rows):
    """As PEFT saves a tied table that was resized, and not trained."""
    return up_adapter(folder, more={EMBEDDING: resized(rows), HEAD: resized(rows)})[0]


def rows_adapter(folder, indices):
    rows = {"model.embed_tokens.token_adapter.trainable_tokens_delta": resized(20)[indices]}
    return up_adapter(folder, more=rows, trainable_token_indices=indices)[0]


def tokenizer_of(path):
    found = gguf_metadata(path).items()
    return {key.removeprefix("tokenizer.ggml."): value for key, value in found if key.startswith("tokenizer.ggml.")}


@pytest.fixture
def base(tmp_path):
    return write_base(tmp_path / "base.gguf")


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_K", "Q6_K", "F16"])
@pytest.mark.parametrize("saves_table", [True, False])
def test_a_gguf_grows_and_its_rows_keep_their_bytes(tmp_path, type_name, saves_table):
    base = write_base(tmp_path / "base.gguf", type_name)
    adapter = table_adapter(tmp_path / "style", 14) if saves_table else rows_adapter(tmp_path / "style", [13, 12])
    add_tokenizer(adapter, "<q>", "▁word", "<a>", "<pad>", pad_token="<pad>")
    report = apply_lora(base, adapter, tmp_path / "out.gguf")
    before, after = read_tensors(base), read_tensors(report.output)
    assert after.keys() == before.keys()
    assert after["token_embd.weight"].data.startswith(before["token_embd.weight"].data)
    error = after["token_embd.weight"].values[12:] - resized(14)[12:]
    assert np.linalg.norm(error) < 0.1 * np.linalg.norm(resized(14)[12:])
    assert tokenizer_of(report.output) == tokenizer_of(base) | {
        "tokens": [*TOKENS[:10], "<q>", " word", "<a>", "<pad>"],
        "token_type": [*TYPES[:10], CONTROL, USER_DEFINED, CONTROL, CONTROL],
        "padding_token_id": 13,
    }
    assert any("4 added tokens" in warning and "padding token <pad>" in warning for warning in report.warnings)
    metadata = gguf_metadata(report.output)
    (record,) = json.loads(metadata["lorabake.merged"])["adapters"]
    assert (metadata["llama.vocab_size"], record["vocabulary"]) == (14, {"before": 12, "after": 14})
    assert record["tokenizer"] == ["tokens", "special_tokens"]
    assert verify(base, adapter, report.output).problems == []


def test_head_and_bias_grow_with_the_embedding_or_not_at_all(tmp_path):
    base = write_base(tmp_path / "base.gguf", more={"output.weight": TABLE, "output.bias": normal(2, 12)})
    tables = {EMBEDDING: resized(13), HEAD: resized(13, seed=8), "lm_head.bias": normal(3, 13)}
    adapter = add_tokenizer(write_peft(tmp_path / "all", tables, modules_to_save=["embed_tokens", "lm_head"]))
    merged = read_tensors(apply_lora(base, adapter, tmp_path / "merged.gguf").output)
    np.testing.assert_allclose(merged["output.weight"].values, tables[HEAD], atol=1e-8)
    np.testing.assert_allclose(merged["output.bias"].values, tables["lm_head.bias"], atol=1e-8)
    assert tokenizer_of(tmp_path / "merged.gguf")["tokens"][-1] == "[PAD12]"
    assert "output.weight has 12" in refusal(tmp_path, "unsupported", base, rows_adapter(tmp_path / "rows", [12]))
    assert "output.bias has 12" in refusal(tmp_path, "unsupported", base, table_adapter(tmp_path / "two", 13))


def test_new_rows_need_values(tmp_path, base):
    assert "save_embedding_layers" in refusal(tmp_path, "shape_mismatch", base, rows_adapter(tmp_path / "gap", [13]))


def test_new_rows_need_names_or_become_padding(tmp_path, base):
    adapter = table_adapter(tmp_path / "style", 13)
    assert "keep_tokenizer=True" in refusal(tmp_path, "unsupported", base, adapter)
    (other := tmp_path / "tokenizer").mkdir()
    named = apply_lora(base, adapter, tmp_path / "named.gguf", tokenizer_from=add_tokenizer(other, *"xyz")).output
    assert tokenizer_of(named)["tokens"][10:] == ["x", "y", "z"]
    kept = apply_lora(base, add_tokenizer(adapter, *"xyz"), tmp_path / "kept.gguf", keep_tokenizer=True).output
    assert (tokenizer_of(kept)["tokens"], tokenizer_of(kept)["token_type"]) == ([*TOKENS, "[PAD12]"], [*TYPES, UNUSED])
    assert verify(base, adapter, kept).problems == ["The merged model's tokenizer lacks style's token x and 2 more."]


def test_verify_finds_a_tokenizer_that_did_not_grow(tmp_path, base):
    adapter = write_peft(tmp_path / "style", {EMBEDDING: resized(13), HEAD: resized(13)})
    merged = write_base(tmp_path / "merged.gguf", more={"token_embd.weight": (resized(13), "Q8_0")})
    assert verify(base, adapter, merged).problems == [
        "The merged model gives its vocabulary as 12 tokens, and needs 13."
    ]


def test_tokens_take_spare_rows_and_reserved_places(tmp_path, base):
    adapter = add_tokenizer(up_adapter(tmp_path / "style")[0], "<end>", "<turn>", "<q>", eos_token="<turn>")
    output = apply_lora(base, adapter, tmp_path / "out.gguf").output
    assert tokenizer_of(output) == tokenizer_of(base) | {
        "tokens": [*WORDS, "<end>", "<turn>", "<q>", "[PAD11]"],
        "token_type": [*TYPES[:10], CONTROL, UNUSED],
        "eos_token_id": 9,
    }
    assert read_tensors(output)["token_embd.weight"].data == read_tensors(base)["token_embd.weight"].data
    kept = verify(base, adapter, apply_lora(base, adapter, tmp_path / "kept.gguf", keep_tokenizer=True).output)
    assert (kept.ok, ["lacks style's token <turn>" in warning for warning in kept.warnings]) == (True, [True])


def test_a_token_that_is_not_utf8_keeps_its_bytes(tmp_path):
    base = write_base(tmp_path / "base.gguf", tokens=[*TOKENS[:9], "@@", *TOKENS[10:]])
    base.write_bytes(base.read_bytes().replace(b"@@", b"\xff\xfe", 1))
    output = apply_lora(base, table_adapter(tmp_path / "style", 13), tmp_path / "out.gguf", keep_tokenizer=True).output
    field = gguf.GGUFReader(output).fields["tokenizer.ggml.tokens"]
    assert field.parts[field.data[9]].tobytes() == b"\xff\xfe"


def test_an_extended_vocabulary_brings_its_merges(tmp_path, base):
    adapter = add_tokenizer(table_adapter(tmp_path / "style", 13), words=[*WORDS, "cd", "ef", "gh"], merges=["c d"])
    tokenizer = tokenizer_of(apply_lora(base, adapter, tmp_path / "out.gguf").output)
    assert (tokenizer["tokens"][10:], tokenizer["token_type"][10:]) == (["cd", "ef", "gh"], [NORMAL] * 3)
    assert tokenizer["merges"] == ["a b", "c d"]
    (adapter / "tokenizer.json").write_text((adapter / "tokenizer.json").read_text().replace('"merges"', '"other"'))
    (adapter / "merges.txt").write_bytes(b"#version: 0.2\ra b \r \r# #\r")
    assert tokenizer_of(apply_lora(base, adapter, tmp_path / "older.gguf").output)["merges"] == ["a b", "# #"]


@pytest.mark.parametrize(("words", "more", "cause"), [(WORDS[::-1], "x", "token h as 0"), (WORDS, "a", "two ids")])
def test_another_models_tokenizer_is_not_taken(tmp_path, base, words, more, cause):
    grown = add_tokenizer(table_adapter(tmp_path / "grown", 13), more, words=words)
    assert cause in refusal(tmp_path, "unsupported", base, grown)
    plain = add_tokenizer(up_adapter(tmp_path / "plain")[0], more, words=words)
    assert cause in refusal(tmp_path, "unsupported", base, plain, tokenizer_from=plain)
    (warning,) = apply_lora(base, plain, tmp_path / "out.gguf").warnings
    assert cause in warning
    assert tokenizer_of(tmp_path / "out.gguf") == tokenizer_of(base)


def test_a_token_without_a_row_is_left_out_unless_the_template_needs_it(tmp_path, base):
    adapter = add_tokenizer(up_adapter(tmp_path / "style")[0], "x", "y", "<pad>", pad_token="<pad>")
    report = apply_lora(base, adapter, tmp_path / "out.gguf")
    assert "leaves out the token <pad>" in report.warnings[0]
    assert "padding_token_id" not in tokenizer_of(report.output)
    (adapter / "chat_template.jinja").write_text("<pad>{{ text }}")
    assert "save_embedding_layers" in refusal(tmp_path, "unsupported", base, adapter, "x.gguf", tokenizer_from=adapter)


def test_a_gguf_shrinks_by_its_padding_alone(tmp_path, base):
    adapter = add_tokenizer(table_adapter(tmp_path / "style", 11), "<q>")
    output = apply_lora(base, adapter, tmp_path / "merged.gguf").output
    assert read_tensors(output)["token_embd.weight"].data == quantize(TABLE[:11], "Q8_0").tobytes()
    assert (tokenizer_of(output)["tokens"], tokenizer_of(output)["token_type"]) == (
        [*TOKENS[:10], "<q>"],
        [*TYPES[:10], CONTROL],
    )
    assert gguf_metadata(output)["llama.vocab_size"] == 11
    assert verify(base, adapter, output).problems == []
    assert json.loads(succeed("inspect", adapter, "-m", base, "--json").out)["fit"]["fits"]
    assert "smaller vocabulary" in refusal(tmp_path, "shape_mismatch", base, table_adapter(tmp_path / "other", 9))


@pytest.mark.parametrize("tied", [True, False])
def test_a_folder_shrinks_by_its_padding_alone(tmp_path, tied):
    base, adapter = hf_folder(tmp_path / "base", tied=tied), table_adapter(tmp_path / "style", 10)
    assert "smaller vocabulary" in refusal(tmp_path, "shape_mismatch", base, adapter, "out")  # no tokenizer tells
    output = apply_lora(add_tokenizer(base), adapter, tmp_path / "merged").output
    merged = read_tensors(output / "model.safetensors")
    assert merged.keys() == hf_tensors(tied).keys()
    for name in merged.keys() & {EMBEDDING, HEAD}:
        np.testing.assert_allclose(merged[name].values, TABLE[:10], atol=1e-8)
    assert json.loads((output / "config.json").read_text())["vocab_size"] == 10
    assert verify(base, adapter, output).problems == []
    refusal(tmp_path, "shape_mismatch", base, table_adapter(tmp_path / "other", 9), "out")


def test_a_folder_grows_by_trained_tokens_that_were_saved_alone(tmp_path):
    base = add_tokenizer(hf_folder(tmp_path / "base", tied=True))
    adapter = add_tokenizer(rows_adapter(tmp_path / "style", [12]), *"xyz")
    output = apply_lora(base, adapter, tmp_path / "out").output
    np.testing.assert_allclose(read_tensors(output / "model.safetensors")[EMBEDDING].values, resized(13), atol=1e-8)
    assert (output / "tokenizer.json").read_bytes() == (adapter / "tokenizer.json").read_bytes()


def test_tokens_in_the_padding_that_gemmas_converter_cut(tmp_path):
    rows = 262_144
    table = np.zeros((rows + 64, 1), np.float32)
    table[rows : rows + 2] = [[2], [3]]
    tokenizer = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": WORDS}
    base = write_gguf(tmp_path / "base.gguf", {"token_embd.weight": table[:rows]}, "gemma3", tokenizer)
    adapter = write_peft(tmp_path / "style", {EMBEDDING: table})
    for more, length in (({}, rows), ({"<q>": rows + 1}, rows + 64)):
        (adapter / "added_tokens.json").write_text(json.dumps({"<image>": rows, **more}))
        (adapter / "tokenizer_config.json").write_text('{"image_token": "<image>"}')
        output = apply_lora(base, adapter, tmp_path / "out.gguf", overwrite=True).output
        assert output.read_bytes().rstrip(b"\0").endswith(table[rows : min(length, rows + 2)].tobytes())
        assert (b"<q>" in output.read_bytes()) == bool(more)
