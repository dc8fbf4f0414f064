"""PEFT's features, against float64 formulas."""

import json

import numpy as np
import pytest

import lorabake
from support.adapter_cases import Base, decoder
from support.files import lora_pair, normal, write_gguf, write_peft, write_safetensors

K = "model.layers.0.self_attn.k_proj"
EMBEDDING = "model.embed_tokens"
PAIR, PRODUCT = lora_pair(K, 8, 16)
# B·A is the change of the table's transpose.
TABLE_PAIR, TABLE_PRODUCT = lora_pair(EMBEDDING, 16, 24, suffixes=("lora_embedding_A", "lora_embedding_B"))


@pytest.fixture
def peft(tmp_path):
    return lambda tensors, **config: write_peft(tmp_path / "peft", tensors, **{"r": 4, "lora_alpha": 6} | config)


def is_tied(base):
    return json.loads((base.output / "config.json").read_text())["tie_word_embeddings"]


def test_dora(tmp_path, peft):
    base, magnitude = decoder(tmp_path), 1 + normal(1, 8)
    direction = base.weights[f"{K}.weight"] + 1.5 * PRODUCT
    expected = direction * (magnitude / np.linalg.norm(direction, axis=1))[:, None]
    base.check(peft(PAIR | {f"{K}.lora_magnitude_vector": magnitude}, use_dora=True), {}, {f"{K}.weight": expected})


def test_a_trained_bias_replaces_and_a_lora_bias_adds(tmp_path, peft):
    base, trained, added = decoder(tmp_path, more={f"{K}.bias": (8,)}), normal(1, 8), normal(2, 8)
    adapter = peft(PAIR | {f"{K}.base_layer.bias": trained, f"{K}.lora_B.bias": added}, bias="all", lora_bias=True)
    base.check(adapter, {f"{K}.weight": 1.5 * PRODUCT, f"{K}.bias": 1.5 * added}, {f"{K}.bias": trained})


@pytest.mark.parametrize(
    "respell",
    [
        lambda key: key.replace(".weight", ".default.weight"),
        lambda key: key.replace(".weight", ".my-run.weight"),
        lambda key: key.replace("0.", "0._checkpoint_wrapped_module."),
        lambda key: f"_orig_mod.{key}",
        lambda key: f"base_model.model.{key}",
    ],
)
def test_keys_of_a_state_dict_saved_by_hand(tmp_path, peft, respell):
    norm = normal(1, 16)
    copies = {"model.norm.modules_to_save.default.weight": norm, "model.norm.original_module.weight": norm * 2}
    adapter = peft({respell(key): tensor for key, tensor in PAIR.items()} | copies)
    decoder(tmp_path).check(adapter, {f"{K}.weight": 1.5 * PRODUCT}, {"model.norm.weight": norm})


def test_two_adapters_in_one_state_dict(tmp_path, peft):
    second = {key.replace(".weight", ".other.weight"): 2 * tensor for key, tensor in PAIR.items()}
    decoder(tmp_path).refuses(peft(PAIR | second), "invalid_file", "twice with different values")


def test_a_new_head_is_added_and_a_stray_module_is_not(tmp_path, peft):
    base, score = decoder(tmp_path), normal(1, 3, 16)
    stray = {"model.layers.7.norm.weight": normal(2, 16)}
    base.refuses(peft(PAIR | stray, modules_to_save=["norm"]), "unmatched_keys", "layers.7.norm")
    adapter = peft(PAIR | {"score.weight": score}, task_type="SEQ_CLS")
    base.check(adapter, {f"{K}.weight": 1.5 * PRODUCT}, {"score.weight": score})


@pytest.mark.parametrize("indices", [[20, 3], {"embed_tokens": [20, 3]}])
@pytest.mark.parametrize("tied", [False, True])
def test_trainable_tokens_replace_their_rows(tmp_path, peft, tied, indices):
    base, rows = decoder(tmp_path, tied), normal(1, 2, 16)
    table = base.weights[f"{EMBEDDING}.weight"].copy()
    table[[20, 3]] = rows
    tensors = {f"{EMBEDDING}.token_adapter.trainable_tokens_delta": rows}
    base.refuses(peft(tensors, trainable_token_indices=[1]), "invalid_config", "lists 1 tokens")
    base.refuses(peft(tensors, trainable_token_indices=[1, -1]), "invalid_config", "token numbers")
    base.check(peft(tensors, trainable_token_indices=indices), {}, {f"{EMBEDDING}.weight": table})
    assert is_tied(base) == tied


def test_trainable_tokens_leave_no_stale_copy_of_a_tied_head(tmp_path, peft):
    base, rows = decoder(tmp_path, is_tied=True), normal(1, 2, 16)
    table = base.weights["lm_head.weight"] = base.weights[f"{EMBEDDING}.weight"].copy()
    write_safetensors(base.file, {name: weight.astype(np.float32) for name, weight in base.weights.items()})
    table[[20, 3]] = rows
    adapter = peft({f"{EMBEDDING}.token_adapter.trainable_tokens_delta": rows}, trainable_token_indices=[20, 3])
    merged = base.merge(adapter)
    assert is_tied(base)
    np.testing.assert_allclose(merged[f"{EMBEDDING}.weight"], table, rtol=2e-6, atol=2e-8)
    assert "lm_head.weight" not in merged


def test_trainable_tokens_warn_where_a_gguf_may_have_lost_its_tie(tmp_path, peft):
    model = write_gguf(
        tmp_path / "m.gguf", {"token_embd.weight": normal(1, 24, 16), "output.weight": normal(2, 24, 16)}
    )
    adapter = peft({f"{EMBEDDING}.token_adapter.trainable_tokens_delta": normal(3, 1, 16)}, trainable_token_indices=[5])
    report = lorabake.apply_lora(model, adapter, tmp_path / "merged.gguf")
    assert [tensor.name for tensor in report.tensors] == ["token_embd.weight"]
    assert any("embedding alone" in warning for warning in report.warnings)


def test_one_side_of_a_tie_unties(tmp_path, peft):
    base = decoder(tmp_path, is_tied=True)
    table = base.weights[f"{EMBEDDING}.weight"]
    base.check(peft(TABLE_PAIR), {f"{EMBEDDING}.weight": 1.5 * TABLE_PRODUCT.T}, {"lm_head.weight": table})
    assert not is_tied(base)
    head_pair, head_product = lora_pair("lm_head", 24, 16)
    base.check(peft(head_pair), {"lm_head.weight": 1.5 * head_product}, {"lm_head.weight": table})
    assert not is_tied(base)


def test_a_delta_saved_for_both_sides_is_applied_once(tmp_path, peft):
    base, (down, up) = decoder(tmp_path, is_tied=True), TABLE_PAIR.values()
    head = {"lm_head.lora_A.weight": up.T, "lm_head.lora_B.weight": down.T}
    base.check(peft(TABLE_PAIR | head, ensure_weight_tying=True), {f"{EMBEDDING}.weight": 1.5 * TABLE_PRODUCT.T})
    assert is_tied(base)


def test_a_grown_table_under_a_lora_is_the_heads_too(tmp_path, peft):
    base, table = decoder(tmp_path, is_tied=True), normal(1, 26, 16)
    pair, product = lora_pair(EMBEDDING, 16, 26, suffixes=("lora_embedding_A", "lora_embedding_B"))
    replaced = {f"{EMBEDDING}.weight": table, "lm_head.weight": table}
    base.check(
        peft(pair | {f"{EMBEDDING}.base_layer.weight": table}), {f"{EMBEDDING}.weight": 1.5 * product.T}, replaced
    )


@pytest.mark.parametrize("are_equal", [False, True])
def test_saved_tables_stay_tied_only_if_they_are_equal(tmp_path, peft, are_equal):
    base, table = decoder(tmp_path, is_tied=True), normal(1, 26, 16)
    tensors = {f"{EMBEDDING}.weight": table, "lm_head.weight": table if are_equal else normal(2, 26, 16)}
    adapter = peft(tensors, modules_to_save=["embed_tokens", "lm_head"])
    base.check(adapter, {}, {f"{EMBEDDING}.weight": table} if are_equal else tensors)
    assert is_tied(base) == are_equal


@pytest.mark.parametrize(
    ("version", "factor"),
    [(None, 2), ("0.21.0", 2), ("0.21.1", 2), ("0.21.0.dev0", 2), ("0.21.1.dev0@abc", 1), ("0.22.0", 1)],
)
def test_multihead_attention(tmp_path, peft, version, factor):
    base = Base(tmp_path, {"attn.in_proj_weight": (24, 8), "attn.out_proj.weight": (8, 8)})
    inner, inner_product = lora_pair("attn", 24, 8)
    outer, outer_product = lora_pair("attn.base_layer.out_proj", 8, 8, seed=1)
    adapter = peft(inner | outer, peft_version=version, alpha_pattern={"attn": 2})
    base.check(adapter, {"attn.in_proj_weight": inner_product / 2, "attn.out_proj.weight": factor * outer_product / 2})


class TestUnknownModelStoredInOut:
    WIDE, WIDE_PRODUCT = lora_pair("block.wide", 24, 8)
    SQUARE, SQUARE_PRODUCT = lora_pair("block.square", 8, 8, seed=1)
    PLAIN, PLAIN_PRODUCT = lora_pair("head", 5, 8, seed=2)

    @pytest.fixture
    def base(self, tmp_path):
        return Base(tmp_path, {"block.wide.weight": (8, 24), "block.square.weight": (8, 8), "head.weight": (5, 8)})

    def test_the_flag_decides_for_a_square(self, base, peft):
        base.check(peft(self.SQUARE, fan_in_fan_out=True), {"block.square.weight": 1.5 * self.SQUARE_PRODUCT.T})
        base.check(peft(self.SQUARE), {"block.square.weight": 1.5 * self.SQUARE_PRODUCT})

    def test_shapes_decide_layer_by_layer(self, base, peft):
        changes = {"block.wide.weight": 1.5 * self.WIDE_PRODUCT.T, "head.weight": 1.5 * self.PLAIN_PRODUCT}
        base.check(peft(self.WIDE | self.PLAIN, fan_in_fan_out=True), changes)

    def test_a_square_in_a_mixed_model_is_refused(self, base, peft):
        base.refuses(peft(self.WIDE | self.SQUARE | self.PLAIN, fan_in_fan_out=True), "unsupported", "square")

    def test_a_transposed_fit_without_the_flag_is_a_misfit(self, base, peft):
        base.refuses(peft(self.WIDE | self.PLAIN), "shape_mismatch", "block.wide")

    def test_dora_keeps_its_norm_for_each_output(self, base, peft):
        magnitude = 1 + normal(3, 24)
        direction = base.weights["block.wide.weight"] + 1.5 * self.WIDE_PRODUCT.T
        adapter = peft(self.WIDE | {"block.wide.lora_magnitude_vector": magnitude}, fan_in_fan_out=True, use_dora=True)
        base.check(adapter, {}, {"block.wide.weight": direction * magnitude / np.linalg.norm(direction, axis=0)})


def test_lokr_takes_its_scale_from_the_config_even_with_whole_factors(tmp_path, peft):
    first, second = normal(1, 2, 4), normal(2, 4, 4)
    adapter = peft({f"{K}.lokr_w1": first, f"{K}.lokr_w2": second}, peft_type="LOKR", alpha=10)
    decoder(tmp_path).check(adapter, {f"{K}.weight": 2.5 * np.kron(first, second)})


def test_oft_from_before_its_formula_changed(tmp_path, peft):
    adapter = peft({f"{K}.oft_R.weight": normal(1, 4, 6)}, peft_type="OFT", oft_block_size=4)
    decoder(tmp_path).refuses(adapter, "unsupported", "before 0.18")
