"""Fused and separate q, k and v, either way round, and MiniMax H3's two row orders."""

import json

import numpy as np
import pytest

from lorabake import LorabakeError, apply_in_place, apply_lora
from support.algorithms import ALGORITHMS, make_case
from support.command import succeed
from support.diffusion_adapters import assert_changed_by, merge
from support.diffusion_models import HEAD, WIDTH, random_weights
from support.files import in_rows, lora_pair, read_tensors, write_gguf, write_safetensors
from support.merging import hf_folder
from support.recent_denoisers import RECENT_DENOISERS, minimax_h3

# A block of each family, its fused layer, and that layer's parts.
LAYERS = {
    "MiniMax H3": ("blocks.0.attn.", "qkv_proj", "to_q to_k to_v"),
    "LTX-2": ("transformer_blocks.0.attn1.", "to_qkv", "to_q to_k to_v"),
    "Krea 2": ("blocks.0.attn.", "to_qkv", "wq wk wv"),
    "FLUX.3": ("single_blocks.0.", "qkv", "q_proj k_proj v_proj"),
    "Anima": ("blocks.0.", "attn1.to_qkv", "self_attn.q_proj self_attn.k_proj self_attn.v_proj"),
    "Ideogram 4": ("layers.0.attention.", "qkv", "to_q to_k to_v"),
    "AuraFlow": ("double_layers.0.attn.", "to_qkv", "w2q w2k w2v"),
    "ACE-Step 1.5": ("decoder.layers.0.self_attn.", "to_qkv", "q_proj k_proj v_proj"),
    "HunyuanVideo 1.5": ("double_blocks.0.", "img_attn.qkv", "img_attn_q img_attn_k img_attn_v"),
    "MOSS-Image": ("layers.0.proj.", "qkv", "q k v"),
    "HiDream": ("double_stream_blocks.0.block.attn1.", "to_qkv", "to_q to_k to_v"),
    "ERNIE-Image": ("layers.0.self_attention.", "to_qkv", "to_q to_k to_v"),
    "Kandinsky 5": ("visual_transformer_blocks.0.self_attention.", "to_qkv", "to_query to_key to_value"),
    "Lens": ("transformer_blocks.0.attn.", "img_qkv", "to_q to_k to_v"),
}
QKV, ROWS = "blocks.0.attn.qkv_proj", 9 * HEAD
DIFFSYNTH = ("lora_A.default.weight", "lora_B.default.weight")


def both_forms(family):
    """The family's model with that layer fused, the same with it apart, and the names of the layer and its parts."""
    path, fused, parts = LAYERS[family]
    fused, parts = f"{path}{fused}.weight", [f"{path}{part}.weight" for part in parts.split()]
    rest = {name: shape for name, shape in RECENT_DENOISERS[family]().items() if not name.endswith(".bias")}
    rest = random_weights(rest)
    pieces = np.split(rest.pop(fused), 3) if fused in rest else [rest.pop(part) for part in parts]
    return rest | {fused: np.concatenate(pieces)}, rest | dict(zip(parts, pieces, strict=True)), fused, parts


def kohya(name):
    return "lora_unet_" + name.removesuffix(".weight").replace(".", "_")


@pytest.mark.parametrize("family", LAYERS)
def test_either_way_round(tmp_path, family):
    together, apart, fused, parts = both_forms(family)
    query_rows, key_rows = (len(apart[part]) for part in parts[:2])

    lokr = make_case("lokr-factored", together[fused].shape)
    pieces = np.split(lokr.merged(together[fused]) - together[fused], [query_rows, query_rows + key_rows])
    _, merged = merge(tmp_path, apart, lokr.named(kohya(fused)))
    assert_changed_by(merged, apart, dict(zip(parts, pieces, strict=True)))

    dora = make_case("dora-rows", apart[parts[1]].shape)
    change = in_rows(dora.merged(apart[parts[1]]) - apart[parts[1]], query_rows, len(together[fused]))
    _, merged = merge(tmp_path, together, dora.named(kohya(parts[1])))
    assert_changed_by(merged, together, {fused: change})


def by_head(stacked):
    return stacked.reshape(3, -1, HEAD, WIDTH).swapaxes(0, 1).reshape(-1, WIDTH)


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    """The weights, stacked, and the folder that holds them head by head."""
    weights = random_weights({f"{QKV}.weight": (ROWS, WIDTH), "blocks.0.attn.q_norm.weight": (HEAD,)})
    stored = weights | {f"{QKV}.weight": by_head(weights[f"{QKV}.weight"])}
    folder = hf_folder(tmp_path_factory.mktemp("h3") / "transformer", tensors=stored)
    (folder / "config.json").write_text(json.dumps({"_class_name": "MiniMaxH3DiTModel"}))
    return weights, folder


@pytest.mark.parametrize("algorithm", [name for name in ALGORITHMS if "tucker" not in name])
def test_official_h3_takes_a_stacked_adapter_head_by_head(tmp_path, official, algorithm):
    weights, folder = official
    case = make_case(algorithm, (ROWS, WIDTH))
    adapter = write_safetensors(tmp_path / "adapter.safetensors", case.named(f"diffusion_model.{QKV}"))

    report = apply_lora(folder, adapter, tmp_path / "merged")

    merged = read_tensors(tmp_path / "merged" / "model.safetensors")[f"{QKV}.weight"].values
    np.testing.assert_allclose(merged, by_head(case.merged(weights[f"{QKV}.weight"])), rtol=0, atol=2e-6)
    assert not any("row orders" in warning for warning in report.warnings)


def test_official_h3_takes_a_part_and_stays_a_folder(tmp_path, official):
    weights, folder = official
    tensors, product = lora_pair("transformer.transformer_blocks.0.attn.to_k", ROWS // 3, WIDTH)
    adapter = write_safetensors(tmp_path / "adapter.safetensors", tensors)

    for name in ("joined.safetensors", "converted.gguf"):
        with pytest.raises(LorabakeError, match=r"head by head.*Give a folder"):
            apply_lora(folder, adapter, tmp_path / name)
    apply_lora(folder, adapter, tmp_path / "merged")

    merged = read_tensors(tmp_path / "merged" / "model.safetensors")[f"{QKV}.weight"].values
    expected = by_head(weights[f"{QKV}.weight"] + in_rows(product, ROWS // 3, ROWS))
    np.testing.assert_allclose(merged, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("order", ["by_head", "stacked"])
def test_diffsynth_s_h3_adapter_needs_its_order_named(tmp_path, order):
    base = random_weights(minimax_h3())
    model = write_gguf(tmp_path / "h3.gguf", base, "wan")
    tensors, product = lora_pair(QKV, ROWS, WIDTH, suffixes=DIFFSYNTH)
    adapter = write_safetensors(tmp_path / "adapter.safetensors", tensors)
    succeed("convert", "--lora", adapter, "-o", tmp_path / "copy.safetensors")

    for each in (adapter, tmp_path / "copy.safetensors"):
        with pytest.raises(LorabakeError, match="does not record which") as refusal:
            merge(tmp_path, model, each)
    with pytest.raises(LorabakeError, match="does not record which"):
        apply_in_place(base, adapter)
    advised = refusal.value.message.partition("name map ")[2].partition(" if ")[0]
    report, merged = merge(tmp_path, model, adapter, name_map=json.loads(advised.replace("by_head", order)))

    stacked = product.reshape(-1, 3, HEAD, WIDTH).swapaxes(0, 1) if order == "by_head" else product
    assert_changed_by(merged, base, {f"{QKV}.weight": stacked})
    assert not report.warnings


def test_pruned_h3_is_known_to_be_stacked_and_lacks_the_modulation_layers(tmp_path):
    base = random_weights(minimax_h3() | {"adaln_t_table": (9, 8), "blocks.0.adaln_proj.linear.weight": (576, 8)})
    adapter, product = lora_pair(f"diffusion_model.{QKV}", ROWS, WIDTH)
    adapter |= lora_pair("diffusion_model.blocks.0.adaln_proj.linear", 576, 24)[0]

    with pytest.raises(LorabakeError, match=r"A pruned model.*skip_unmatched"):
        merge(tmp_path, base, adapter)
    report, merged = merge(tmp_path, base, adapter, skip_unmatched=True)

    assert_changed_by(merged, base, {f"{QKV}.weight": product})
    assert not any("row orders" in warning for warning in report.warnings)


def test_simpletuner_s_swapped_halves_are_refused_only_where_they_matter(tmp_path):
    base = random_weights(minimax_h3())
    header = {"lora_adapter_metadata": json.dumps({"transformer.lora_alpha": 4, "transformer.swiglu_gate_first": True})}
    attention, product = lora_pair("transformer.transformer_blocks.0.attn.to_q", ROWS // 3, WIDTH)
    gated, _ = lora_pair("transformer.transformer_blocks.0.ff.net.0.proj", 96, WIDTH)

    _, merged = merge(tmp_path, base, write_safetensors(tmp_path / "attention.safetensors", attention, header))
    with pytest.raises(LorabakeError, match="swiglu_gate_first"):
        merge(tmp_path, base, write_safetensors(tmp_path / "gated.safetensors", gated, header))

    assert_changed_by(merged, base, {f"{QKV}.weight": in_rows(product, 0, ROWS)})
