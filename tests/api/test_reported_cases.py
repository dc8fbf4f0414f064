"""Faults that people met in other tools, each as its smallest input: bare files, with no more metadata than it needs.

Every merge runs through both `apply_lora` and the command, which must write the same bytes and leave the base intact.
The cases of switching adapters on resident weights are in test_switcher.py.
"""

import json
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest

import lorabake
from support.command import run, succeed
from support.diffusion_adapters import KOHYA_SUFFIXES
from support.files import kept, lora_pair, normal, read_tensors, write_gguf, write_peft, write_safetensors
from support.language_models import rope
from support.merging import gguf_metadata, safetensors_metadata
from support.usage import peak_of_merge

Q_PROJ = "model.layers.0.self_attn.q_proj"
FOUR_HEADS = {"llama.attention.head_count": 4, "llama.attention.head_count_kv": 4}


def shapes_of(tensors):
    return {name: tensor.values.shape for name, tensor in tensors.items()}


class Bench:
    def __init__(self, folder):
        self.folder = folder

    def gguf(self, tensors, architecture=None, metadata=None):
        self.model = write_gguf(self.folder / "base.gguf", tensors, architecture, metadata)
        self.base = read_tensors(self.model)

    def safetensors(self, tensors, metadata=None):
        self.model = write_safetensors(self.folder / "base.safetensors", tensors, metadata)
        self.base = read_tensors(self.model)

    def adapter(self, tensors, metadata=None, name="adapter"):
        return write_safetensors(self.folder / f"{name}.safetensors", tensors, metadata)

    def peft(self, tensors, **config):
        return write_peft(self.folder / "peft", tensors, **config)

    def merge(self, *adapters, suffix=None, **options):
        self.output = self.folder / f"out{suffix or self.model.suffix}"
        base = self.model.read_bytes()
        self.summary = succeed(*self._command(adapters, options), "--force").out
        by_command = self.output.read_bytes()
        self.report = lorabake.apply_lora(self.model, adapters, self.output, overwrite=True, **options)
        assert self.output.read_bytes() == by_command
        assert self.model.read_bytes() == base
        self.merged = read_tensors(self.output)
        assert shapes_of(self.merged) == shapes_of(self.base)

    def refusal(self, adapter):
        self.output = self.folder / f"refused{self.model.suffix}"
        outcome = run(*self._command([adapter], {}))
        assert (outcome.status, outcome.err.count("\n")) == (1, 1), outcome.err
        assert not self.output.exists()
        return outcome.err

    def assert_change(self, name, change):
        np.testing.assert_allclose(self.merged[name].values - self.base[name].values, change, rtol=0, atol=1e-6)

    def kept(self, name, change):
        assert self.merged[name].type == self.base[name].type
        return kept(self.base[name].values, self.merged[name].values, change)

    def _command(self, adapters, options):
        flags = [
            f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}") for key, value in options.items()
        ]
        return ["-m", self.model, *(f"--lora={adapter}" for adapter in adapters), "-o", self.output, *flags]


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def pair(module, rows=256, columns=256, rms=2e-3, rank=4, **options):
    """Factors whose product has about this root mean square, and that product."""
    return lora_pair(module, rows, columns, rank, deviation=(rms / rank**0.5) ** 0.5, **options)


def quantized(type_name, rows=256, columns=256):
    return normal(0, rows, columns), type_name


@pytest.mark.parametrize("type_name", ["Q4_0", "Q5_0"])
@pytest.mark.parametrize("strength", [0.25, 0.5, 1, 1.5])
def test_there_is_no_dead_zone_at_low_strength(bench, type_name, strength):
    bench.gguf({"transformer_blocks.0.attn.to_q.weight": quantized(type_name)})
    tensors, change = pair("transformer_blocks.0.attn.to_q", rms=2e-4)
    bench.merge(bench.adapter(tensors), strength=strength)
    assert bench.kept("transformer_blocks.0.attn.to_q.weight", strength * change) == pytest.approx(1, abs=0.15)


def test_a_lost_change_is_reported_with_a_wider_type(bench):
    bench.gguf({"x.weight": quantized("Q4_0")})
    tensors, change = pair("x", rms=5e-4)
    bench.merge(bench.adapter(tensors), rounding="nearest")
    (reported,), base = bench.report.tensors, bench.base["x.weight"].values
    error = np.linalg.norm(bench.merged["x.weight"].values - base - change) / np.linalg.norm(base)
    assert reported.kept == pytest.approx(bench.kept("x.weight", change), abs=0.05)
    assert reported.noise == pytest.approx(error, rel=0.1)
    assert 'merged_type="f16"' in bench.report.warnings[0]


def test_a_light_peft_adapter_survives_four_bits(bench):
    bench.gguf({"blk.0.attn_q.weight": quantized("Q4_0")}, "llama", FOUR_HEADS)
    tensors, change = pair(Q_PROJ, rms=1e-4)
    bench.merge(bench.peft(tensors, r=4, lora_alpha=8))
    assert bench.kept("blk.0.attn_q.weight", rope(2 * change, 4)) == pytest.approx(1, abs=0.1)
    base, inputs = bench.base["blk.0.attn_q.weight"].values, normal(5, 256, 1000)
    outputs = bench.merged["blk.0.attn_q.weight"].values @ inputs
    assert np.linalg.norm(outputs - (base + rope(2 * change, 4)) @ inputs) < np.linalg.norm(outputs - base @ inputs)


@pytest.mark.parametrize(("rounding", "mean"), [("auto", 1.01), ("stochastic", 1.01), ("nearest", 1)])
def test_fp8_takes_a_twelfth_of_a_step_unless_told_to_round_to_nearest(bench, rounding, mean):
    module = "double_blocks.0.img_attn.proj"
    bench.safetensors({f"{module}.weight": np.ones((256, 256), ml_dtypes.float8_e4m3fn)})
    factor = np.full((1, 256), 0.1, np.float32)
    adapter = bench.adapter({f"{module}.lora_A.weight": factor, f"{module}.lora_B.weight": factor.T})
    bench.merge(adapter, rounding=rounding)
    assert bench.merged[f"{module}.weight"].values.mean() == pytest.approx(mean, abs=1e-3)
    assert f"{rounding} rounding" in bench.summary


@pytest.mark.parametrize("block", ["middle_block_1", "mid_block_attentions_0"])
def test_a_float_checkpoint_becomes_a_quantized_gguf(bench, block):
    name = "model.diffusion_model.middle_block.1.transformer_blocks.0.attn1.to_q.weight"
    bench.safetensors({name: normal(0, 64, 64).astype(np.float16)})
    tensors, change = pair(f"lora_unet_{block}_transformer_blocks_0_attn1_to_q", 64, 64, 0.01, suffixes=KOHYA_SUFFIXES)
    bench.merge(bench.adapter(tensors), suffix=".gguf", type="q4_0")
    assert bench.merged[name].type == "Q4_0"
    assert kept(bench.base[name].values, bench.merged[name].values, change) == pytest.approx(1, abs=0.05)
    wanted, q4_0 = bench.base[name].values + change, gguf.GGMLQuantizationType.Q4_0
    rounded_once = gguf.dequantize(gguf.quantize(wanted.astype(np.float32), q4_0), q4_0)
    assert np.linalg.norm(bench.merged[name].values - wanted) < 1.01 * np.linalg.norm(rounded_once - wanted)


def test_a_flux_gguf_keeps_all_else(bench):
    image, text = "double_blocks.0.img_attn.proj", "double_blocks.0.txt_attn.proj"
    tensors = {
        f"{image}.weight": quantized("Q8_0"),
        f"{text}.weight": quantized("Q8_0"),
        f"{image}.bias": normal(1, 256),
    }
    bench.gguf(tensors, "flux", {"general.file_type": 7})
    bench.merge(bench.adapter(pair("lora_unet_double_blocks_0_img_attn_proj", suffixes=KOHYA_SUFFIXES)[0]))
    assert [name for name in tensors if bench.merged[name].data != bench.base[name].data] == [f"{image}.weight"]
    assert gguf_metadata(bench.output).items() >= gguf_metadata(bench.model).items()


@pytest.mark.parametrize("type_name", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_k_quants_merge_on_logical_shapes(bench, type_name):
    bench.gguf({"blocks.0.self_attn.q.weight": quantized(type_name)})
    tensors, change = pair("diffusion_model.blocks.0.self_attn.q")
    bench.merge(bench.adapter(tensors))
    assert bench.kept("blocks.0.self_attn.q.weight", change) == pytest.approx(1, abs=0.15)


def test_a_mix_of_types_needs_no_head_counts_or_config(bench):
    types = {"up": "Q4_K", "down": "Q6_K"}
    bench.gguf({f"blk.0.ffn_{x}.weight": quantized(types[x]) for x in types}, "llama", {"general.file_type": 15})
    pairs = {x: pair(f"model.layers.0.mlp.{x}_proj", seed=seed) for seed, x in enumerate(types)}
    adapter = bench.peft(pairs["up"][0] | pairs["down"][0], r=4, lora_alpha=8)
    bench.merge(adapter)
    for x, (_, change) in pairs.items():
        assert bench.kept(f"blk.0.ffn_{x}.weight", 2 * change) == pytest.approx(1, abs=0.1)
    assert gguf_metadata(bench.output)["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    bench.merge(adapter, merged_type="f16")
    assert gguf_metadata(bench.output)["general.file_type"] == gguf.LlamaFileType.MOSTLY_F16


def test_a_quantized_base_needs_no_download_and_disk_only_for_the_output(bench, monkeypatch):
    bench.gguf({"blk.0.ffn_up.weight": quantized("Q4_K")}, "llama")
    tensors, change = pair("model.layers.0.mlp.up_proj")
    adapter = bench.peft(tensors, r=4, lora_alpha=8, base_model_name_or_path="example/large-model")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.setenv("TMPDIR", str(bench.folder))
    monkeypatch.setattr("tempfile.tempdir", None)

    def disk():
        return sum(path.stat().st_size for path in bench.folder.rglob("*") if path.is_file())

    before, meanwhile = disk(), []
    output = bench.folder / "out.gguf"
    lorabake.apply_lora(bench.model, adapter, output, progress=lambda _: meanwhile.append(disk()))
    assert max(meanwhile) - before <= output.stat().st_size == disk() - before
    base, merged = (read_tensors(path)["blk.0.ffn_up.weight"].values for path in (bench.model, output))
    assert kept(base, merged, 2 * change) == pytest.approx(1, abs=0.1)


def test_an_all_in_one_checkpoint_stays_whole(bench):
    bench.safetensors(
        {"model.diffusion_model.x.weight": normal(0, 8, 16), "vae.decoder.y.weight": normal(1, 4)}, {"a": "b"}
    )
    tensors, change = pair("diffusion_model.x", 8, 16)
    bench.merge(bench.adapter(tensors))
    bench.assert_change("model.diffusion_model.x.weight", change)
    bench.assert_change("vae.decoder.y.weight", 0)
    assert safetensors_metadata(bench.output)["a"] == "b"


def test_a_gguf_adapter_leaves_a_model_that_stands_alone(bench):
    metadata = {"tokenizer.ggml.tokens": ["a", "b"], "tokenizer.chat_template": "{{ x }}"}
    bench.gguf({"blk.0.attn_q.weight": normal(0, 32, 64)}, "llama", metadata)
    tensors, change = pair("blk.0.attn_q.weight", 32, 64, suffixes=("lora_a", "lora_b"))
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 6.0}
    bench.merge(write_gguf(bench.folder / "adapter.gguf", tensors, "llama", keys))
    bench.assert_change("blk.0.attn_q.weight", 1.5 * change)
    written = gguf_metadata(bench.output)
    assert written.items() >= metadata.items()
    assert not written.keys() & keys.keys()


def test_four_adapters_are_rounded_once(bench):
    bench.gguf({"x.weight": quantized("Q8_0")})
    pairs = [pair("x", rank=rank, seed=rank) for rank in (2, 4, 8, 16)]
    bench.merge(*(bench.adapter(tensors, name=f"a{index}") for index, (tensors, _) in enumerate(pairs)))
    error = bench.merged["x.weight"].values - bench.base["x.weight"].values - sum(change for _, change in pairs)
    step = np.abs(bench.base["x.weight"].values).reshape(-1, 32).max(1).mean() / 127
    assert error.std() < 0.45 * step  # four roundings would leave 0.58 at the least
    assert bench.merged["x.weight"].type == "Q8_0"


def test_rank_one_leaves_the_size(bench):
    bench.gguf({"single_blocks.0.linear2.weight": quantized("Q4_0", 64, 320)})
    tensors, change = pair("transformer.single_transformer_blocks.0.proj_out", 64, 320, rank=1)
    bench.merge(bench.adapter(tensors))
    assert bench.kept("single_blocks.0.linear2.weight", change) == pytest.approx(1, abs=0.1)


def test_a_diffusers_key_lands_on_its_rows(bench):
    bench.safetensors({"double_blocks.0.img_attn.qkv.weight": normal(0, 96, 32)})
    tensors, change = pair("transformer.transformer_blocks.0.attn.to_k", 32, 32)
    bench.merge(bench.adapter(tensors))
    bench.assert_change("double_blocks.0.img_attn.qkv.weight", np.pad(change, ((32, 32), (0, 0))))


def test_underscores_inside_names_survive_flattening(bench):
    bench.safetensors({"layers.0.feed_forward.w1.weight": normal(0, 64, 32)})
    module, first, second = "lora_unet_layers_0_feed_forward_w1", normal(1, 4, 4), normal(2, 16, 8)
    bench.merge(bench.adapter({f"{module}.lokr_w1": first, f"{module}.lokr_w2": second}))
    bench.assert_change("layers.0.feed_forward.w1.weight", np.kron(first, second))


def test_wan_differences_reach_modulation_weight_and_bias(bench):
    keys = {"modulation": "diff_m", "norm3.weight": "norm3.diff", "norm3.bias": "norm3.diff_b"}
    changes = {name: normal(1, *((1, 6, 32) if name == "modulation" else (32,))) for name in keys}
    bench.safetensors({f"blocks.0.{name}": -3 * change for name, change in changes.items()})
    bench.merge(bench.adapter({f"diffusion_model.blocks.0.{keys[name]}": changes[name] for name in keys}))
    for name, change in changes.items():
        bench.assert_change(f"blocks.0.{name}", change)


@pytest.mark.parametrize(
    ("architecture", "name", "module"),
    [
        ("qwen2vl", "blk.0.attn_k.weight", "model.language_model.layers.0.self_attn.k_proj"),
        ("qwen3", "blk.0.attn_k.weight", "model.language_model.layers.0.self_attn.k_proj"),
        ("qwen35", "blk.0.attn_k.weight", "model.language_model.layers.0.self_attn.k_proj"),
        ("phi3", "blk.0.attn_qkv.weight", "model.layers.0.self_attn.qkv_proj"),
    ],
)
def test_the_architecture_alone_places_a_peft_adapter(bench, architecture, name, module):
    bench.gguf({name: normal(0, 96, 64)}, architecture)
    tensors, change = pair(module, 96, 64)
    bench.merge(bench.peft(tensors, r=4, lora_alpha=6))
    bench.assert_change(name, 1.5 * change)


def voice(folder, modules, seed=0, **groups):
    folder.mkdir()
    pairs = {name: pair(name, 96, 128, rank=64, seed=seed, suffixes=("lora_A", "lora_B")) for name in modules}
    write_safetensors(folder / "lora_weights.safetensors", {k: v for one, _ in pairs.values() for k, v in one.items()})
    (folder / "lora_config.json").write_text(json.dumps({"lora_config": {"r": 64, "alpha": 32, **groups}}))
    return folder, pairs[modules[0]][1]


def test_two_voices_make_two_models(bench):
    modules = [f"{root}.layers.0.self_attn.q_proj" for root in ("base_lm", "residual_lm")]
    bench.safetensors({f"{module}.weight": normal(0, 96, 128) for module in modules})
    for seed in (1, 2):
        adapter, change = voice(
            bench.folder / f"voice{seed}", modules, seed, enable_lm=True, target_modules_lm=["q_proj"]
        )
        bench.merge(adapter)
        bench.assert_change(f"{modules[0]}.weight", 0.5 * change)


@pytest.mark.parametrize(
    ("groups", "cause"),
    [({}, "targets no layer"), ({"enable_lm": True, "target_modules_lm": ["q_proj"]}, "under residual_lm")],
)
def test_a_voice_that_its_own_config_does_not_describe_is_refused(bench, groups, cause):
    """VoxCPM wraps only the groups that are switched on, and has both language models in one of them."""
    module = "base_lm.layers.0.self_attn.q_proj"
    bench.safetensors({f"{module}.weight": normal(0, 96, 128)})
    assert cause in bench.refusal(voice(bench.folder / "voice", [module], **groups)[0])


HEADER_CONFIG = {"transformer.lora_alpha": 64, "transformer.r": 16}


@pytest.mark.parametrize(
    "metadata",
    [{key: str(value) for key, value in HEADER_CONFIG.items()}, {"lora_adapter_metadata": json.dumps(HEADER_CONFIG)}],
)
def test_alpha_is_found_in_the_header(bench, metadata):
    bench.safetensors({"transformer_blocks.0.attn.to_q.weight": normal(0, 32, 64)})
    tensors, change = pair("transformer.transformer_blocks.0.attn.to_q", 32, 64, rank=16)
    bench.merge(bench.adapter(tensors, metadata))
    bench.assert_change("transformer_blocks.0.attn.to_q.weight", 4 * change)
    assert "header" in bench.report.adapters[0].scale_source
    assert bench.report.adapters[0].scale_source in bench.summary


def test_a_whole_lokr_names_both_readings(bench):
    bench.safetensors({"x.weight": normal(0, 32, 32)})
    tensors = {"lora_unet_x.lokr_w1": normal(1, 4, 4), "lora_unet_x.lokr_w2": normal(2, 8, 8)}
    adapter = bench.adapter(tensors | {"lora_unet_x.alpha": np.float32(1)}, {"ss_network_dim": "32"})
    bench.merge(adapter)
    bench.assert_change("x.weight", np.kron(*tensors.values()))
    assert "1/32" in bench.report.warnings[0]
    bench.merge(adapter, strength=1 / 32)
    bench.assert_change("x.weight", np.kron(*tensors.values()) / 32)


def test_linear_attention_value_heads_are_tiled(bench):
    sizes = {"qwen35.ssm.group_count": 2, "qwen35.ssm.time_step_rank": 4}
    bench.gguf({"blk.0.ssm_out.weight": normal(0, 16, 32)}, "qwen35", sizes)
    tensors, change = pair("model.layers.0.linear_attn.out_proj", 16, 32, rank=2)
    bench.merge(bench.peft(tensors, r=2, lora_alpha=3))
    bench.assert_change("blk.0.ssm_out.weight", 1.5 * change.reshape(16, 4, 8)[:, [0, 2, 1, 3]].reshape(16, 32))


@pytest.mark.parametrize("parent", ["", "model.layers.0.mlp."])
def test_every_expert_gets_its_own_slice(bench, parent):
    bench.safetensors({f"{parent}experts.down_proj": normal(0, 2, 64, 16)})
    tensors, _ = pair(f"{parent}experts", 64, 16)
    down, up = tensors.values()
    bench.merge(bench.peft(tensors, r=2, lora_alpha=3, target_parameters=["experts.down_proj"]))
    bench.assert_change(f"{parent}experts.down_proj", [1.5 * up[:, e::2] @ down[2 * e : 2 * e + 2] for e in (0, 1)])


@pytest.mark.parametrize("is_gguf", [True, False])
def test_a_larger_vocabulary_is_refused_without_a_folder(bench, is_gguf):
    if is_gguf:
        bench.gguf({"token_embd.weight": normal(0, 32, 16)}, "llama")
    else:
        bench.safetensors({"model.embed_tokens.weight": normal(0, 32, 16)})
    tables = {"model.embed_tokens.weight": normal(1, 34, 16), "lm_head.weight": normal(2, 34, 16)}
    message = bench.refusal(bench.peft(tables, modules_to_save=["embed_tokens", "lm_head"]))
    assert "larger vocabulary, and only a model's folder can grow" in message


@pytest.mark.parametrize("config", [{"init_lora_weights": "pissa"}, {"alora_invocation_tokens": [1, 2]}])
def test_what_has_no_plain_merge_is_refused(bench, config):
    bench.safetensors({f"{Q_PROJ}.weight": normal(0, 32, 64)})
    assert next(iter(config)) in bench.refusal(bench.peft(pair(Q_PROJ, 32, 64)[0], r=4, lora_alpha=8, **config))


def test_one_misfit_names_both_shapes_and_can_be_skipped(bench):
    bench.safetensors({"x_embedder.proj.1.weight": normal(0, 32, 68), "blocks.0.q.weight": normal(1, 32, 16)})
    fitting, change = pair("diffusion_model.blocks.0.q", 32, 16)
    adapter = bench.adapter(fitting | pair("diffusion_model.x_embedder.proj.1", 32, 72)[0])
    message = bench.refusal(adapter)
    assert "[32, 68]" in message
    assert "[32, 72]" in message
    bench.merge(adapter, skip_unmatched=True)
    bench.assert_change("blocks.0.q.weight", change)


def test_flux_1_on_flux_2_is_one_short_error(bench):
    """From the headers alone: whatever read these values would complain of them instead."""
    blocks = range(20)
    bench.gguf({f"single_blocks.{block}.linear2.weight": np.full((64, 256), np.nan, np.float16) for block in blocks})
    pairs = (pair(f"lora_unet_single_blocks_{block}_linear2", 32, 160, suffixes=KOHYA_SUFFIXES) for block in blocks)
    message = bench.refusal(bench.adapter({key: np.nan * factor for one, _ in pairs for key, factor in one.items()}))
    assert "Flux.1" in message
    assert "Flux.2" in message
    assert "40 of its 40 keys" in message
    assert len(message.replace(str(bench.folder), "")) < 400


def test_dora_rescales_the_rows_of_a_gguf(bench):
    bench.gguf({"blk.0.attn_q.weight": normal(0, 64, 32)}, "llama", FOUR_HEADS)
    tensors, change = pair(Q_PROJ, 64, 32)
    magnitudes = 0.1 + normal(1, 64)
    bench.merge(bench.peft(tensors | {f"{Q_PROJ}.lora_magnitude_vector": magnitudes}, r=4, lora_alpha=8, use_dora=True))
    base = bench.base["blk.0.attn_q.weight"].values
    moved = base + rope(2 * change, 4)
    rescaled = moved * (rope(magnitudes, 4) / np.linalg.norm(moved, axis=1))[:, None]
    bench.assert_change("blk.0.attn_q.weight", rescaled - base)


def test_memory_does_not_grow_with_the_layers(bench):
    def peak_kilobytes(layers):
        weights = {f"{layer}.weight": np.zeros((512, 1024), np.float16) for layer in range(layers)}
        model = write_safetensors(bench.folder / "base.safetensors", weights)
        adapter = bench.adapter({k: v for layer in range(layers) for k, v in pair(layer, 512, 1024)[0].items()})
        return peak_of_merge(model, adapter, bench.folder / "out.safetensors")

    assert peak_kilobytes(64) - peak_kilobytes(8) < 14_000  # a quarter of the further layers
