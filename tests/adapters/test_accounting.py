"""Each tensor and each file of an adapter is used, harmless or named; so are a change of zero and another base."""

import hashlib
import json
import os

import numpy as np
import pytest

from lorabake import Adapter, Switcher, apply_lora
from lorabake._adapters import open_adapter
from support.adapter_cases import decoder
from support.files import lora_pair, normal, write_gguf, write_peft, write_safetensors
from support.merging import safetensors_metadata
from support.torch_files import write_torch

K, PROJECTOR = "model.layers.0.self_attn.k_proj", "model.mm_projector.0.weight"
PAIR, PRODUCT = lora_pair(K, 8, 16)
CHANGE, TRAINED = {f"{K}.weight": 1.5 * PRODUCT}, normal(7, 16, 10)


@pytest.fixture
def base(tmp_path):
    return decoder(tmp_path, more={PROJECTOR: (16, 10), f"{K}.bias": (8,)})


@pytest.fixture
def peft(tmp_path):
    defaults = {"r": 4, "lora_alpha": 6, "modules_to_save": None}
    return lambda tensors=PAIR, **config: write_peft(tmp_path / "peft", tensors, **defaults | config)


# Files


@pytest.mark.parametrize(
    ("name", "write", "prefix", "trainer"),
    [
        ("non_lora_trainables.bin", write_torch, "base_model.model.", "LLaVA"),
        ("non_lora_trainables.bin", write_torch, "", "LLaVA"),
        ("vit.safetensors", write_safetensors, "base_model.model.", "ms-swift"),
    ],
)
def test_a_side_file_is_merged_and_recorded(base, peft, name, write, prefix, trainer):
    adapter = peft()
    write(adapter / name, {prefix + PROJECTOR: TRAINED})
    base.check(adapter, CHANGE, {PROJECTOR: TRAINED})
    assert (base.report.adapters[0].trainer, base.report.warnings) == (trainer, [])
    files = open_adapter(adapter).files
    assert [path.name for path in files] == ["adapter_model.safetensors", "adapter_config.json", name]
    (entry,) = json.loads(safetensors_metadata(base.output / "model.safetensors")["lorabake.merged"])["adapters"]
    recorded = [entry["sha256"], entry["config_sha256"], entry["side_files_sha256"][name]]
    assert recorded == [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]


def test_a_switcher_sees_a_side_file_change(base, peft):
    weights, side = {name: weight.astype("f") for name, weight in base.weights.items()}, peft() / "vit.safetensors"
    with Switcher(weights, config={"model_type": "llama"}) as switcher:
        for step, trained in enumerate((TRAINED, 2 * TRAINED)):
            os.utime(write_safetensors(side, {PROJECTOR: trained}), (step, step))
            switcher.set([side.parent])
            np.testing.assert_allclose(weights[PROJECTOR], trained, rtol=2e-6, atol=2e-8)


def test_a_renamed_adapter_keeps_its_config_and_its_side_file(base, peft):
    adapter = peft()
    write_torch(adapter / "non_lora_trainables.bin", {PROJECTOR: TRAINED})
    (adapter / "adapter_model.safetensors").rename(adapter / "run7.safetensors")
    base.check(adapter, CHANGE, {PROJECTOR: TRAINED})


def test_a_side_file_may_be_empty_but_not_broken_or_for_another_model(base, peft):
    side = peft() / "non_lora_trainables.bin"
    write_torch(side, {"model.resampler.weight": TRAINED})
    base.refuses(side.parent, "unmatched_keys", "resampler")
    side.write_bytes(side.read_bytes()[:100])
    base.refuses(side.parent, "truncated", side.name)
    write_torch(side, {})
    base.check(side.parent, CHANGE)


def test_an_unknown_file_with_weights_of_the_model(base, peft):
    stray = peft() / "trainable_params.bin"
    write_torch(stray, {f"base_model.model.{PROJECTOR}": TRAINED})
    base.refuses(stray.parent, "unsupported", "trainable_params.bin .*rename the file to non_lora_trainables.bin")
    side = stray.rename(stray.with_name("non_lora_trainables.bin"))
    base.check(stray.parent, CHANGE, {PROJECTOR: TRAINED})
    side.unlink()
    base.check(stray.parent, CHANGE)


@pytest.mark.parametrize("name", ["value_head.safetensors", "probe.safetensors"])
def test_a_file_with_no_weight_of_the_model_is_a_warning(base, peft, name):
    adapter = write_safetensors(peft() / name, {"v_head.summary.weight": normal(1, 1, 16)}).parent
    base.check(adapter, CHANGE)
    assert base.warns(f"{name} is left out")


def test_harmless_files(base, peft):
    adapter = peft()
    for name in ("optimizer.pt", "rng_state_0.pth", "adapter_model.bin", "model-00001-of-00002.safetensors", "q4.gguf"):
        (adapter / name).write_bytes(b"never read")
    write_safetensors(adapter / "ema.safetensors", PAIR)
    (adapter / "whole.safetensors").write_bytes(base.file.read_bytes())
    base.check(adapter, CHANGE)
    assert base.report.warnings == []


# Tensors


@pytest.mark.parametrize("name", [PROJECTOR, f"{K}.bias", "model.norm.weight"])
def test_a_whole_weight_must_be_announced(base, peft, name):
    tensors, module = {name: normal(9, *base.weights[name].shape)}, name.rpartition(".")[0]
    base.refuses(peft(PAIR | tensors), "invalid_config", f'does not announce .*add "{module}" to modules_to_save')
    base.check(peft(PAIR | tensors, modules_to_save=[module]), CHANGE, tensors)


def test_what_peft_saves_unasked(base, peft):
    tensors = {"model.embed_tokens.weight": normal(1, 24, 16), "lm_head.weight": normal(2, 24, 16)}
    base.check(peft(PAIR | tensors), CHANGE, tensors)
    base.check(
        peft(PAIR | {f"{K}.base_layer.bias": TRAINED[0, :8]}, bias="lora_only"), CHANGE, {f"{K}.bias": TRAINED[0, :8]}
    )


@pytest.mark.parametrize(
    ("suffix", "shape", "message"),
    [
        ("lora_magnitude_vector", (8,), "does not set use_dora"),
        ("lora_B.bias", (8,), "does not set lora_bias"),
        ("ia3_l", (8, 1), "is for LORA, which has no tensor like"),
        ("diff", (8, 16), "is for LORA, which has no tensor like"),
    ],
)
def test_a_part_that_the_config_does_not_switch_on(base, peft, suffix, shape, message):
    base.refuses(peft(PAIR | {f"{K}.{suffix}": normal(1, *shape)}, use_dora=False), "invalid_config", message)


def test_an_alpha_tensor_must_agree_with_the_config(base, peft):
    adapter = peft(PAIR | {f"{K}.alpha": np.float32(10)})
    base.refuses(adapter, "invalid_config", "the scale 1.5, and the tensor .* gives it 2.5")
    (adapter / "adapter_config.json").unlink()
    base.check(adapter, {f"{K}.weight": 2.5 * PRODUCT})
    base.check(peft(PAIR | {f"{K}.alpha": np.float32(6)}), CHANGE)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (PAIR | {"lm_head.weight": np.zeros(0, "f")}, "lm_head.weight is empty"),
        ({key: factor.ravel()[: factor.size // 2] for key, factor in PAIR.items()}, "is a flat run of 32 numbers"),
        ({key: factor[: len(factor) // 2] for key, factor in PAIR.items()}, "has 2 rows for the 4 columns"),
    ],
)
def test_pieces_of_a_sharded_run_do_not_blame_the_config(base, peft, tensors, message):
    base.refuses(peft(tensors), "invalid_file", f"{message}.*Save the adapter again from the gathered model")


# Fields


def test_no_refusal_advises_a_config_that_is_edited_to_fit(base, peft):
    base.refuses(peft(r=8), "invalid_config", "Put the config that was saved with them beside them: one that is edited")
    base.refuses(
        peft(weight_conversion="x"), "unsupported", "Merge it with the program that wrote it, since PEFT ignores"
    )
    (peft() / "adapter_config.json").write_text('{"rank": 4, "alpha": 6}')
    base.refuses(base.folder / "peft", "invalid_config", "nothing says how its numbers make a scale")


# A change of zero


def test_a_change_of_zero_names_its_cause(base, peft, tmp_path):
    def cause(adapter):
        base.check(adapter)
        (warning,) = base.report.warnings
        return warning

    assert "the alpha in adapter_config.json is 0" in cause(peft(lora_alpha=0))
    assert "the strength 0" in cause(Adapter(peft(), 0))
    assert "factors multiply to zero" in cause(peft(PAIR | {f"{K}.lora_B.weight": np.zeros((8, 4), "f")}))
    alone = write_safetensors(tmp_path / "alone.safetensors", PAIR | {f"{K}.scale": np.float32(0)})
    assert "scale tensors are 0" in cause(alone)


# The base that it names


@pytest.mark.parametrize(
    ("declared", "file", "recorded", "is_other"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2-135M.Q4_0", None, True),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "base", "SmolLM2 135M", True),
        ("/data/SmolLM2-135M", "smollm2-135m-instruct-q8_0", None, True),
        ("Qwen/Qwen3-8B-Base", "Qwen_Qwen3-8B-IQ4_XS", "Qwen3 8B", True),
        ("meta-llama/Llama-3.1-8B", "model", "Hermes 3 8B", True),
        ("microsoft/Phi-3-mini-4k-instruct", "model", "Phi 3 Mini 128k Instruct", True),
        ("HuggingFaceTB/SmolLM2-135M", "SmolLM2-135M-Q4_K_M", "Smollm2 135M 8k Mix1 Ep2", False),
        ("unsloth/meta-llama-3.1-8b-instruct-unsloth-bnb-4bit", "Llama-3.1-8B-Instruct-UD-Q4_K_XL", None, False),
        ("mlx-community/gemma-3-4b-it-4bit", "google_gemma-3-4b-it-bf16-00001-of-00001", None, False),
        ("/cache/models--Qwen--Qwen2.5-0.5B/snapshots/0a1b2c", "model", "Qwen2.5 0.5B", False),
        ("C:\\models\\Qwen2.5-7B-AWQ\\", "qwen2.5-7b.i1-Q6_K", None, False),
        ("/workspace/checkpoint", "Qwen3-8B", "Qwen3 8B", False),
        ("Qwen/Qwen3-8B", "ours-8b", None, False),
        ("meta-llama/Llama-2-7b-hf", "model", "LLaMA v2", False),
    ],
)
def test_an_adapter_for_another_base(tmp_path, peft, declared, file, recorded, is_other):
    metadata = {"general.name": recorded} if recorded else {}
    model = write_gguf(tmp_path / f"{file}.gguf", {"blk.0.attn_k.weight": normal(1, 8, 16)}, "qwen2", metadata)
    report = apply_lora(model, peft(base_model_name_or_path=declared), tmp_path / "out.gguf", dry_run=True)
    assert [declared in text and (recorded or file) in text for text in report.warnings] == [True] * is_other
