"""Arrays that cannot take a change, and arrays that share memory. A refusal leaves every byte as it was."""

import re

import numpy as np
import pytest

from lorabake import Adapter, Blocks, LorabakeError, Switcher, apply_in_place
from support.files import lora_pair, normal, write_peft, write_safetensors
from support.merging import HF_UP, INNER, VOCABULARY, WIDTH, hf_tensors, up_adapter
from support.resident import assert_refused, bytes_of, pairs

SHAPE = (48, 32)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def both(tmp_path):
    return pairs(tmp_path / "both.safetensors", {"first": SHAPE, "last": SHAPE})[0]


@pytest.fixture
def first(tmp_path):
    return pairs(tmp_path / "first.safetensors", {"first": SHAPE})[0]


class Foreign:
    """An array of some other library."""

    shape = SHAPE

    def tobytes(self):
        return b""


UNUSABLE = {
    "is read-only": lambda: np.frombuffer(normal(2, *SHAPE).tobytes(), np.float32).reshape(SHAPE),
    "read-only. Give": lambda: Blocks(bytes(48 * 18), "Q4_0", SHAPE),
    "is not contiguous": lambda: normal(2, 32, 48).T,
    "not contiguous. Give": lambda: normal(2, *SHAPE)[::-1],
    "not contiguous": lambda: Blocks(np.zeros((48, 36), np.uint8)[:, ::2], "Q4_0", SHAPE),
    "has the type >f4": lambda: normal(2, *SHAPE).astype(">f4"),
    "has the type complex64": lambda: normal(2, *SHAPE).astype(np.complex64),
    "is of the class Foreign": Foreign,
}


@pytest.mark.parametrize("words", UNUSABLE)
def test_an_unusable_array_matters_only_where_an_adapter_touches_it(both, first, words):
    weights = {"first.weight": normal(1, *SHAPE), "last.weight": UNUSABLE[words]()}
    assert_refused(weights, both, "invalid_argument", f"last.weight, which .*{words}")
    assert [tensor.name for tensor in apply_in_place(weights, first).tensors] == ["first.weight"]


@pytest.mark.parametrize(
    ("last", "code", "words"),
    [
        (np.ones(SHAPE, np.int8), "unsupported", "I8"),
        (np.ones(SHAPE, np.float64), "unsupported", "F64"),
        (np.ones((48, 40), np.float32), "shape_mismatch", "last"),
        (np.float32(np.arange(48 * 32) == 1535).reshape(SHAPE) * 65504, "overflow", "last.weight"),
        (np.where(np.arange(48 * 32) == 1535, np.nan, 0).astype(np.float32).reshape(SHAPE), "not_finite", "last"),
    ],
)
def test_a_fault_in_the_last_tensor_spares_the_first(tmp_path, last, code, words):
    weights = {"first.weight": normal(1, *SHAPE), "last.weight": last.astype("f2") if code == "overflow" else last}
    change = np.full(SHAPE, 100, np.float32)
    adapter = write_safetensors(tmp_path / "adapter.safetensors", {"first.diff": change, "last.diff": change})
    assert_refused(weights, adapter, code, words, threads=1)


def test_nan_in_the_adapter_changes_nothing(tmp_path):
    tensors = lora_pair("first", *SHAPE)[0] | lora_pair("last", *SHAPE)[0]
    tensors["last.lora_B.weight"][-1, -1] = np.nan
    weights = {"first.weight": normal(1, *SHAPE), "last.weight": normal(2, *SHAPE)}
    assert_refused(weights, write_safetensors(tmp_path / "nan.safetensors", tensors), "not_finite", "last", threads=1)


def test_unmatched_keys_are_skipped_only_on_request(both):
    weights = {"first.weight": normal(1, *SHAPE)}
    assert_refused(weights, both, "unmatched_keys", "last")
    assert len(apply_in_place(weights, both, skip_unmatched=True).unmatched) == 3


def test_nothing_grows_and_nothing_is_added(tmp_path):
    flux = {"img_in.weight": normal(1, 48, 64), "double_blocks.0.img_attn.proj.weight": normal(2, 48, 48)}
    control, _ = pairs(tmp_path / "control.safetensors", {"diffusion_model.img_in": (48, 128)})
    assert_refused(flux, control, "unsupported", r"grow from \[48, 64\] to \[48, 128\]")
    head, _ = up_adapter(tmp_path / "head", more={"score.weight": normal(3, 2, WIDTH)}, task_type="SEQ_CLS")
    assert_refused(hf_tensors(), head, "unsupported", "score.weight, a module that the model lacks")
    tokens = {EMBEDDING: normal(4, VOCABULARY + 2, WIDTH)}
    larger, _ = up_adapter(tmp_path / "larger", more=tokens, modules_to_save=["embed_tokens"])
    assert_refused(hf_tensors(), larger, "shape_mismatch", "embed_tokens")


class Lazy(dict):
    """Like the result of `numpy.load`, it makes a new array at each access."""

    def items(self):
        return [(name, self.get(name)) for name in self]

    def get(self, name):
        return self[name].copy()


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ("model.gguf", "not a str"),
        ({}, "an empty one"),
        ({1: normal(1, 2)}, "must be strings"),
        ({"first.weight": [[1.0]]}, "class list"),
        ({"unet": {"first.weight": normal(1, 2)}}, "'unet' is not a role"),
        ({"first.weight": Blocks(bytearray(48 * 18 - 1), "Q4_0", SHAPE)}, "863 bytes, but .* take 864"),
        ({"first.weight": Blocks(None, "Q4_0", SHAPE)}, "not a buffer"),
        (Lazy({"first.weight": normal(1, *SHAPE)}), "would not reach the model"),
    ],
)
def test_what_is_not_a_model_is_refused(first, weights, words):
    with pytest.raises(LorabakeError, match=words) as raised:
        apply_in_place(weights, first)
    assert raised.value.code == "invalid_argument"


@pytest.mark.parametrize(
    ("type_name", "shape", "words"),
    [("Q4_K_M", (1, 256), "not a tensor type"), ("Q4_K", (256, 48), "comes last"), ("F16", 4, "sequence of sizes")],
)
def test_blocks_check_their_description(type_name, shape, words):
    with pytest.raises(LorabakeError, match=words):
        Blocks(bytearray(), type_name, shape)


def test_views_of_one_buffer_may_lie_side_by_side_but_not_overlap(tmp_path):
    adapter, changes = pairs(tmp_path / "adapter.safetensors", {"first": SHAPE, "last": SHAPE})
    buffer = normal(1, 96, 32)
    parts = {"first.weight": buffer[:48], "last.weight": buffer[48:]}
    assert_refused(parts | {"last.weight": buffer[47:95]}, adapter, "unsupported", "first.weight overlaps last.weight")
    assert_refused(parts | {"fused.weight": buffer}, adapter, "unsupported", "overlaps fused.weight")
    assert_refused(parts | {"turned.weight": buffer[:48].T}, adapter, "unsupported", "overlaps turned.weight")
    apply_in_place(parts, adapter)
    np.testing.assert_allclose(buffer, normal(1, 96, 32) + np.vstack(list(changes.values())), rtol=0, atol=1e-6)


def test_one_array_under_two_names_takes_neither_one_change_nor_two(both, first):
    weights = dict.fromkeys(("first.weight", "last.weight"), normal(1, *SHAPE))
    for adapter in (first, both):
        assert_refused(weights, adapter, "unsupported", "share their memory")


def tied_model(head):
    weights = hf_tensors(tied=True)
    heads = {"shared": weights[EMBEDDING], "copied": weights[EMBEDDING].copy()}
    return weights | ({HEAD: heads[head]} if head in heads else {})


def tied_adapter(folder):
    """As PEFT saves it with `ensure_weight_tying`."""
    down, up = normal(1, 4, VOCABULARY, deviation=0.2), normal(2, WIDTH, 4, deviation=0.2)
    tensors = {"model.embed_tokens.lora_embedding_A": down, "model.embed_tokens.lora_embedding_B": up}
    tensors |= {"lm_head.lora_A.weight": up.T, "lm_head.lora_B.weight": down.T}
    return write_peft(folder, tensors, r=4, lora_alpha=6), 1.5 * (up.astype(np.float64) @ down).T


@pytest.mark.parametrize("config", [None, {"model_type": "llama", "tie_word_embeddings": True}])
@pytest.mark.parametrize("head", ["shared", "absent"])
def test_a_tied_embedding_changes_once_and_only_on_both_sides(tmp_path, head, config):
    weights, (adapter, change) = tied_model(head), tied_adapter(tmp_path / "tied")
    base, expected = bytes_of(weights), weights[EMBEDDING] + change
    head_only, _ = pairs(tmp_path / "head.safetensors", {"lm_head": (VOCABULARY, WIDTH)})
    assert_refused(weights, head_only, "unsupported", "ties the two together", config=config)
    with Switcher(weights, config=config) as switcher:
        for adapters in ([adapter], [adapter, up_adapter(tmp_path / "up")[0]]):
            switcher.set(adapters)
            np.testing.assert_allclose(weights[EMBEDDING], expected, rtol=0, atol=1e-6)
    assert bytes_of(weights) == base
    apply_in_place(weights, adapter, config=config)
    np.testing.assert_allclose(weights[EMBEDDING], expected, rtol=0, atol=1e-6)


def test_memory_and_config_must_agree_about_a_tie(tmp_path):
    adapter, _ = tied_adapter(tmp_path / "tied")
    head_only, changes = pairs(tmp_path / "head.safetensors", {"lm_head": (VOCABULARY, WIDTH)})
    untied = {"tie_word_embeddings": False}
    assert_refused(tied_model("copied"), adapter, "unsupported", "go stale", config={"tie_word_embeddings": True})
    assert_refused(tied_model("shared"), head_only, "unsupported", "share their memory", config=untied)
    weights = tied_model("copied")
    apply_in_place(weights, head_only, config=untied)
    np.testing.assert_allclose(weights[HEAD] - weights[EMBEDDING], changes["lm_head"], rtol=0, atol=1e-6)


def test_a_tie_does_not_hinder_other_adapters(tmp_path):
    weights, (adapter, change) = tied_model("shared"), up_adapter(tmp_path / "up")
    apply_in_place(weights, adapter)
    np.testing.assert_allclose(weights[f"{HF_UP}.weight"], normal(3, INNER, WIDTH) + change, rtol=0, atol=1e-7)


def test_the_table_of_an_encoder_decoder_changes_once_under_its_four_names(tmp_path):
    table, trained = normal(1, *SHAPE), normal(2, *SHAPE)
    names = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", HEAD)
    weights = dict.fromkeys(names, table) | {"decoder.final_layer_norm.weight": normal(3, 32)}
    adapter = write_peft(tmp_path / "adapter", {"shared.weight": trained}, r=4, lora_alpha=6)
    for factor in (0, 2):
        assert_refused(weights, Adapter(adapter, rules=[("^encoder", factor)]), "unsupported", "share their memory")
    apply_in_place(weights, adapter, strength=0.5)
    np.testing.assert_allclose(table, (normal(1, *SHAPE) + trained) / 2, rtol=0, atol=1e-7)


def test_adapters_have_an_order_and_rules_are_text(first, both):
    assert_refused({"first.weight": normal(1, *SHAPE)}, {first, both}, "invalid_argument", "not as a set")
    for pattern in (b"first", re.compile("first")):
        with pytest.raises(LorabakeError, match="as text"):
            Adapter(first, rules=[(pattern, 1)])
