"""Inputs that can be merged, but may not be what the user thinks; and whose fault a refusal is."""

import subprocess
import sys

import numpy as np
import pytest

from lorabake import Adapter, _core, apply_lora
from support.adapter_cases import Base, decoder
from support.command import SAMPLE_ADAPTER, SAMPLE_MODEL, run
from support.diffusion_adapters import KOHYA_SUFFIXES
from support.files import lora_pair, normal, read_tensors, write_peft, write_safetensors
from support.merging import HF_UP, hf_folder, hf_tensors, refusal, up_adapter

PROJECTION = "double_blocks.0.img_attn.proj"
Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def flux(tmp_path):
    return Base(tmp_path, {f"{PROJECTION}.weight": (8, 16)})


def single_file(path, module=PROJECTION, rows=8):
    tensors, product = lora_pair(module, rows, 16)
    return write_safetensors(path, tensors), product


def test_peft_keys_alone_merge_into_a_denoiser_at_scale_one(tmp_path, flux):
    adapter, product = single_file(tmp_path / "ink.safetensors", f"base_model.model.{PROJECTION}")
    flux.check(adapter, {f"{PROJECTION}.weight": product})
    assert flux.warns("PEFT's keys and no alpha")
    assert "scale 1" in run("inspect", adapter).err


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_model (1).safetensors"])
def test_peft_keys_under_the_trainer_s_file_name_need_their_config(tmp_path, flux, name):
    adapter, _ = single_file(tmp_path / name, f"base_model.model.{PROJECTION}")
    flux.refuses(adapter, "invalid_config", "config that is missing")


def test_peft_keys_for_a_language_model_need_their_config(tmp_path):
    adapter, _ = single_file(tmp_path / "tuned.safetensors", f"base_model.model.{Q_PROJ}", 16)
    decoder(tmp_path).refuses(adapter, "invalid_config", "config that is missing")


def test_a_config_that_may_be_the_adapter_s_is_never_passed_over_in_silence(tmp_path, flux):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 32}')
    plain, product = single_file(tmp_path / "plain.safetensors")
    prefixed, _ = single_file(tmp_path / "prefixed.safetensors", f"base_model.model.{PROJECTION}")
    flux.refuses(prefixed, "invalid_config", "folder of their own")
    flux.check(plain, {f"{PROJECTION}.weight": product})
    assert flux.warns("adapter_config.json")


def test_a_copy_of_a_layer_under_another_prefix_is_merged_once(tmp_path, flux):
    first, product = lora_pair(f"diffusion_model.{PROJECTION}", 8, 16)
    second, _ = lora_pair("lora_unet_double_blocks_0_img_attn_proj", 8, 16, suffixes=KOHYA_SUFFIXES)
    flux.check(write_safetensors(tmp_path / "ink.safetensors", first | second), {f"{PROJECTION}.weight": product})
    assert flux.warns("merged once")


@pytest.mark.parametrize(
    "module", ["lora_unet_double_blocks_0_img_attn_proj", "transformer.transformer_blocks.0.attn.to_out.0"]
)
def test_two_different_changes_to_one_layer_are_refused(tmp_path, flux, module):
    tensors = lora_pair(f"diffusion_model.{PROJECTION}", 8, 16)[0] | lora_pair(module, 8, 16, seed=1)[0]
    flux.refuses(write_safetensors(tmp_path / "ink.safetensors", tensors), "unsupported", "might double it")


def test_kohya_s_split_qkv_is_a_warning(tmp_path, flux):
    metadata = {"ss_network_args": '{"split_qkv": "True"}'}
    flux.merge(write_safetensors(tmp_path / "ink.safetensors", lora_pair(PROJECTION, 8, 16)[0], metadata))
    assert flux.warns("split_qkv")


def test_an_untrained_adapter_is_a_warning(tmp_path, flux):
    tensors, _ = lora_pair(PROJECTION, 8, 16)
    flux.merge(write_safetensors(tmp_path / "a.safetensors", tensors))
    assert flux.report.warnings == []
    tensors[f"{PROJECTION}.lora_B.weight"][:] = 0
    flux.check(write_safetensors(tmp_path / "a.safetensors", tensors))
    assert flux.warns("may be untrained")


def test_a_rule_that_matches_no_tensor_is_a_warning(tmp_path, flux):
    adapter, _ = single_file(tmp_path / "ink.safetensors")
    flux.merge(Adapter(adapter, rules=[("lora_te", 0), ("img_attn", 0.5)]), tensor_type_rules="img_atn=f16,proj=f32")
    first, second = flux.report.warnings
    assert "lora_te matches no tensor" in first
    assert "img_atn matches no tensor" in second


def test_a_dict_of_strengths_is_not_taken_for_a_list(tmp_path, flux):
    adapter, _ = single_file(tmp_path / "ink.safetensors")
    flux.refuses({adapter: 0.5}, "invalid_argument", r"Adapter\(path, strength\)")


def test_type_rules_may_be_a_dict(tmp_path, flux):
    flux.merge(single_file(tmp_path / "ink.safetensors")[0], tensor_type_rules={"proj": "f16"})
    assert flux.report.tensors[0].type_out == "F16"


def test_bundled_embeddings_are_reported_under_the_adapter_s_name(tmp_path, flux):
    tensors = lora_pair(PROJECTION, 8, 16)[0] | {"bundle_emb.ink.clip_l": normal(0, 2, 8)}
    flux.merge(write_safetensors(tmp_path / "ink.safetensors", tensors))
    assert flux.report.warnings[0].startswith("ink: it bundles")


SIGNS = {
    "Qwen-Image": {"transformer_blocks.0.img_mod.1.weight": (2, 2)},
    "HunyuanVideo": {"context_embedder.token_refiner.refiner_blocks.0.norm1.weight": (2,)},
    "Flux.1": {"single_transformer_blocks.0.proj_mlp.weight": (2, 2)},
}


@pytest.mark.parametrize(
    ("family", "blocks", "layer", "is_suspect"),
    [
        ("Qwen-Image", 19, "attn.to_q", True),
        ("Qwen-Image", 20, "attn.to_q", False),
        ("Qwen-Image", 60, "attn.to_q", False),
        ("Qwen-Image", 19, "img_mlp.net.2", False),
        ("HunyuanVideo", 19, "attn.to_q", True),
        ("HunyuanVideo", 20, "attn.to_q", False),
        ("Flux.1", 19, "attn.to_q", False),
    ],
)
def test_flux_attention_is_suspected_where_it_fits_another_family(tmp_path, family, blocks, layer, is_suspect):
    tensors = {}
    for module in (f"transformer_blocks.{n}.{name}" for n in range(blocks) for name in ("attn.to_k", layer)):
        tensors |= lora_pair(f"transformer.{module}", 2, 3072, rank=1)[0]
    model = Base(tmp_path, {"transformer_blocks.0.attn.to_k.weight": (2, 3072), **SIGNS[family]})
    model.merge(write_safetensors(tmp_path / "ink.safetensors", tensors), skip_unmatched=True)
    assert model.report.family == family
    assert model.warns(f"layers of a Flux.1 adapter, which fit {family}") == is_suspect
    assert _core.adapter_family({key: values.shape for key, values in tensors.items()}) != "Flux.1"


def test_a_smaller_vocabulary_is_explained(tmp_path):
    tensors, _ = lora_pair("lm_head", 20, 16)
    decoder(tmp_path).refuses(write_peft(tmp_path / "a", tensors, r=4, lora_alpha=8), "shape_mismatch", "resize_token")


@pytest.mark.parametrize(
    "arguments",
    [
        ("-m", SAMPLE_ADAPTER, "--lora", SAMPLE_MODEL),
        ("-m", SAMPLE_MODEL, "--lora", SAMPLE_MODEL),
        ("-m", SAMPLE_MODEL, "--lora", SAMPLE_ADAPTER, "-o", SAMPLE_MODEL),
        ("-m", SAMPLE_MODEL, "--lora", SAMPLE_ADAPTER, "--rules", ".=0"),
    ],
)
def test_a_sound_command_line_never_exits_as_bad_usage(arguments):
    assert run(*arguments, "--dry-run").status == 1


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on open files")
def test_more_shards_than_the_limit_on_open_files(tmp_path):
    tensors = {f"layer{number}.weight": np.zeros((8, 16), np.float32) for number in range(40)}
    model = hf_folder(tmp_path / "model", shards=40, tensors=tensors)
    adapter, _ = single_file(tmp_path / "ink.safetensors", "layer39")
    script = (
        "import resource as r, sys, lorabake\n"
        "r.setrlimit(r.RLIMIT_NOFILE, (24, r.getrlimit(r.RLIMIT_NOFILE)[1]))\n"
        "lorabake.apply_lora(*sys.argv[1:])\n"
        "assert lorabake.verify(*sys.argv[1:]).ok"
    )
    subprocess.run([sys.executable, "-c", script, model, adapter, tmp_path / "merged"], check=True)
    assert len(list((tmp_path / "merged").glob("*.safetensors"))) == 40


def test_an_adapter_of_many_experts_for_another_model(tmp_path):
    base, experts = hf_folder(tmp_path / "base"), {}
    for number in range(30):
        experts |= lora_pair(f"model.layers.{number // 10}.mlp.experts.{number % 10}.up_proj", 8, 16)[0]
    foreign = write_peft(tmp_path / "foreign", experts, r=4, lora_alpha=8)
    assert "60 of its 60 keys" in refusal(tmp_path, "wrong_model", base, foreign, "out")
    mixed, change = up_adapter(tmp_path / "mixed", more=experts)
    assert "60 of its 62 keys" in refusal(tmp_path, "unmatched_keys", base, mixed, "out")
    output = apply_lora(base, mixed, tmp_path / "out.safetensors", skip_unmatched=True).output
    name = f"{HF_UP}.weight"
    np.testing.assert_allclose(read_tensors(output)[name].values, hf_tensors()[name] + change, rtol=0, atol=1e-8)
