"""The contract of `apply_lora`: results, reports, refusals and provenance."""

import hashlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from lorabake import Adapter, LorabakeError, apply_lora
from support.files import kept, lora_pair, normal, read_tensors, write_gguf, write_peft, write_safetensors
from support.merging import (
    DOWN,
    HF_DOWN,
    HF_UP,
    INNER,
    LLAMA_METADATA,
    UP,
    WIDTH,
    contents,
    gguf_metadata,
    llama_gguf,
    refusal,
    up_adapter,
)
from support.usage import peak_of_merge


@pytest.fixture
def base(tmp_path):
    return llama_gguf(tmp_path / "base.gguf")


@pytest.fixture
def adapter(tmp_path):
    return up_adapter(tmp_path / "style", base_model_name_or_path="org/tiny")[0]


def provenance(path):
    return json.loads(gguf_metadata(path)["lorabake.merged"])


def test_quantized_gguf_keeps_its_types_metadata_and_other_tensors(tmp_path, base):
    adapter, change = up_adapter(tmp_path / "style", base_model_name_or_path="org/tiny")
    report = apply_lora(base, adapter, tmp_path / "out.gguf")

    before, after = read_tensors(base), read_tensors(report.output)
    assert [(name, t.type, len(t.data)) for name, t in after.items()] == [
        (name, t.type, len(t.data)) for name, t in before.items()
    ]
    assert [name for name in before if before[name].data != after[name].data] == [UP]
    assert gguf_metadata(report.output).items() > gguf_metadata(base).items()
    measured = kept(before[UP].values, after[UP].values, change)
    assert measured == pytest.approx(1, abs=0.1)

    document = json.loads(json.dumps(report.to_dict()))
    noise = np.linalg.norm(after[UP].values - before[UP].values - change) / np.linalg.norm(before[UP].values)
    assert document["tensors"] == [
        {
            "file": "out.gguf",
            "name": UP,
            "type_in": "Q4_0",
            "type_out": "Q4_0",
            "kept": pytest.approx(measured, abs=0.15),
            "noise": pytest.approx(noise, rel=0.15),
        }
    ]
    entry = document["adapters"][0]
    assert (entry["name"], entry["declared_base"], entry["verdict"]) == ("style", "org/tiny", "present")
    assert (report.model_name, report.warnings, report.bytes_out) == ("Tiny", [], report.output.stat().st_size)


def test_strengths_multiply_and_several_adapters_add(tmp_path):
    base = llama_gguf(tmp_path / "base.gguf", "F32")
    (first, one), (second, other) = up_adapter(tmp_path / "a", seed=1), up_adapter(tmp_path / "b", seed=2)
    report = apply_lora(base, [first, Adapter(second, -3)], tmp_path / "out.gguf", strength=0.5)
    expected = read_tensors(base)[UP].values + 0.5 * one - 1.5 * other
    np.testing.assert_allclose(read_tensors(report.output)[UP].values, expected, atol=1e-8)
    assert [entry.strength for entry in report.adapters] == [0.5, -1.5]


def test_first_matching_rule_scales_a_tensor_and_zero_leaves_it_out(tmp_path):
    base = llama_gguf(tmp_path / "base.gguf", "F32")
    adapter, change = up_adapter(tmp_path / "style", more=lora_pair(HF_DOWN, WIDTH, INNER)[0])
    report = apply_lora(base, Adapter(adapter, rules=[(r"ffn_up\.", 0.25), ("ffn", 0)]), tmp_path / "out.gguf")
    before, after = read_tensors(base), read_tensors(report.output)
    np.testing.assert_allclose(after[UP].values, before[UP].values + 0.25 * change, atol=1e-8)
    assert after[DOWN].data == before[DOWN].data
    assert "every tensor" in refusal(tmp_path, "unmatched_keys", base, Adapter(adapter, rules=[("", 0)]), "x.gguf")


def test_strength_zero_is_no_error_and_changes_no_tensor(tmp_path, base, adapter):
    report = apply_lora(base, adapter, tmp_path / "out.gguf", strength=0)
    assert [t.data for t in read_tensors(report.output).values()] == [t.data for t in read_tensors(base).values()]
    assert (report.tensors, report.adapters[0].kept) == ([], None)


def test_default_output_is_in_the_current_folder(tmp_path, base, adapter, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert str(apply_lora(base, adapter).output) == "base-style.gguf"
    assert list(contents(tmp_path / "here")) == ["base-style.gguf"]


def test_dry_run_writes_nothing_and_knows_the_size(tmp_path, base, adapter):
    before = contents(tmp_path)
    report = apply_lora(base, adapter, tmp_path / "out.gguf", dry_run=True)
    assert contents(tmp_path) == before
    assert [(tensor.name, tensor.kept, tensor.noise) for tensor in report.tensors] == [(UP, None, None)]
    assert report.bytes_out == apply_lora(base, adapter, tmp_path / "out.gguf").output.stat().st_size


def test_bytes_depend_on_neither_place_nor_threads(tmp_path, base, adapter):
    moved = shutil.copytree(adapter, tmp_path / "elsewhere" / "style")
    first = apply_lora(base, adapter, tmp_path / "one.gguf", threads=1)
    second = apply_lora(shutil.copy(base, moved.parent / "copy"), moved, moved.parent / "two.gguf", threads=3)
    assert first.output.read_bytes() == second.output.read_bytes()


def test_provenance_accumulates_and_a_second_merge_warns(tmp_path, base, adapter):
    once = apply_lora(base, adapter, tmp_path / "once.gguf", strength=0.5).output
    record = provenance(once)
    digest = hashlib.sha256((adapter / "adapter_model.safetensors").read_bytes()).hexdigest()
    assert record["version"] == 1
    assert [(a["name"], a["sha256"], a["strength"]) for a in record["adapters"]] == [("style", digest, 0.5)]

    renamed = shutil.copytree(adapter, tmp_path / "renamed")
    for dry_run in (True, False):
        report = apply_lora(once, renamed, tmp_path / "twice.gguf", dry_run=dry_run)
        assert ["already holds renamed, at strength 0.5" in warning for warning in report.warnings] == [True]
    assert [entry["name"] for entry in provenance(report.output)["adapters"]] == ["style", "renamed"]
    assert apply_lora(once, up_adapter(tmp_path / "other", seed=9)[0], tmp_path / "other.gguf").warnings == []


@pytest.mark.parametrize("record", ["not json", '{"adapters": 3}', '{"adapters": [1, {"sha256": []}]}', 7])
def test_damaged_provenance_is_no_obstacle(tmp_path, adapter, record):
    base = llama_gguf(tmp_path / "base.gguf", **{"lorabake.merged": record})
    assert provenance(apply_lora(base, adapter, tmp_path / "out.gguf").output)["adapters"][-1]["name"] == "style"


def test_progress_counts_up_to_its_total(tmp_path, base, adapter):
    events = []
    apply_lora(base, adapter, tmp_path / "out.gguf", progress=events.append)
    assert {event.stage for event in events} == {"merging"}
    assert [event.done for event in events] == sorted(event.done for event in events)
    assert events[-1].done == events[-1].total > 0


def test_lost_adapter_warns_with_the_remedy_beside_a_heavy_one(tmp_path):
    base = llama_gguf(tmp_path / "base.gguf")
    light, _ = up_adapter(tmp_path / "light", rms=5e-5)
    heavy = write_peft(tmp_path / "heavy", lora_pair(HF_DOWN, WIDTH, INNER, deviation=0.1)[0], r=4, lora_alpha=8)
    report = apply_lora(base, [heavy, light], tmp_path / "out.gguf", rounding="nearest")
    assert [entry.verdict for entry in report.adapters] == ["present", "lost"]
    (warning,) = report.warnings
    assert all(part in warning for part in ("light was largely lost", 'rounding="auto"', "merged_type="))


@pytest.mark.parametrize("seed", range(8))
def test_tiny_tensor_raises_no_false_alarm(tmp_path, seed):
    base = write_gguf(tmp_path / "base.gguf", {"layer.weight": (normal(seed, 8, 64), "Q4_0")}, None)
    adapter = write_safetensors(tmp_path / "a.safetensors", lora_pair("layer", 8, 64, seed=seed, deviation=0.01)[0])
    assert not any("lost" in warning for warning in apply_lora(base, adapter, tmp_path / "out.gguf").warnings)


def test_every_module_and_command_runs_without_the_gguf_package(tmp_path, base, adapter):
    script = """
import importlib, pkgutil, sys
sys.modules["gguf"] = None
import lorabake.cli
for module in pkgutil.walk_packages(lorabake.__path__, "lorabake."):
    if not module.name.endswith("__main__"):
        try:
            importlib.import_module(module.name)
        except ImportError as error:  # of an extra
            assert error.name != "gguf", module.name
model, adapter, folder = sys.argv[1:]
inputs = ["-m", model, "--lora", adapter]
for arguments in (
    [*inputs, "-o", folder + "/out.gguf"],
    ["convert", *inputs, "-o", folder + "/lora.gguf"],
    ["layout", "-m", model, "-o", folder + "/layout.json"],
    ["inspect", adapter],
):
    assert lorabake.cli.main(arguments) == 0, arguments
"""
    done = subprocess.run([sys.executable, "-c", script, base, adapter, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_main_job_imports_neither_numpy_nor_gguf(tmp_path, base, adapter):
    script = "import sys, lorabake; lorabake.apply_lora(*sys.argv[1:]); print({'numpy', 'gguf'} & set(sys.modules))"
    command = [sys.executable, "-c", script, base, adapter, tmp_path / "out.gguf"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == "set()"


@pytest.mark.parametrize("victim", ["base.gguf", "style/adapter_model.safetensors"])
def test_truncated_input(tmp_path, base, adapter, victim):
    (tmp_path / victim).write_bytes((tmp_path / victim).read_bytes()[:-100])
    assert str(tmp_path / victim) in refusal(tmp_path, "truncated", base, adapter)


def test_wrong_shape_names_both_shapes_and_can_be_skipped(tmp_path, base):
    adapter, _ = up_adapter(tmp_path / "style", more=lora_pair(HF_DOWN, WIDTH, 72)[0])
    message = refusal(tmp_path, "shape_mismatch", base, adapter)
    assert all(part in message for part in ("down_proj", "72", "512", "2 of its 4 keys", "skip_unmatched=True"))
    report = apply_lora(base, adapter, tmp_path / "out.gguf", skip_unmatched=True)
    assert [tensor.name for tensor in report.tensors] == [UP]
    assert [(entry.adapter, HF_DOWN in entry.key) for entry in report.unmatched] == [("style", True)] * 2
    assert "skipped 2 keys" in report.warnings[0]


def test_half_a_pair(tmp_path, base):
    adapter, _ = up_adapter(tmp_path / "style", more={f"{HF_DOWN}.lora_A.weight": normal(0, 4, INNER)})
    assert "down_proj.lora_A" in refusal(tmp_path, "incomplete_adapter", base, adapter)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_adapter_that_is_not_finite(tmp_path, base, value):
    tensors, _ = lora_pair(HF_UP, INNER, WIDTH)
    tensors[f"{HF_UP}.lora_B.weight"][-1, -1] = value
    assert "up_proj" in refusal(tmp_path, "not_finite", base, write_peft(tmp_path / "style", tensors, r=4))


def test_key_for_a_layer_that_the_model_lacks(tmp_path, base):
    adapter, _ = up_adapter(tmp_path / "style", more=lora_pair("model.layers.7.mlp.up_proj", INNER, WIDTH)[0])
    assert "layers.7" in refusal(tmp_path, "unmatched_keys", base, adapter)


@pytest.mark.parametrize("skip", [False, True])
def test_adapter_for_another_family_is_one_short_error(tmp_path, base, skip):
    modules = [f"lora_unet_single_blocks_{block}_modulation_lin" for block in range(38)]
    tensors = {key: value for module in modules for key, value in lora_pair(module, 48, 8)[0].items()}
    message = refusal(
        tmp_path, "wrong_model", base, write_safetensors(tmp_path / "a.sft", tensors), skip_unmatched=skip
    )
    assert all(part in message for part in ("Flux.1", "llama", "76 of its 76 keys"))
    assert len(message.replace(str(tmp_path), "")) < 360


@pytest.mark.parametrize("skip", [False, True])
def test_few_keys_that_happen_to_fit_do_not_hide_another_family(tmp_path, skip):
    weights = {name: normal(0, 64, 256) for name in ("double_stream_modulation_img.lin", "img_in")}
    base = write_safetensors(tmp_path / "base.safetensors", {f"{name}.weight": w for name, w in weights.items()})
    modules = ["img_in", "double_blocks.0.img_mod.lin", "double_blocks.1.img_mod.lin"]
    tensors = {key: value for module in modules for key, value in lora_pair(module, 64, 256)[0].items()}
    adapter = write_safetensors(tmp_path / "a.safetensors", tensors)
    message = refusal(tmp_path, "wrong_model", base, adapter, "out.safetensors", skip_unmatched=skip)
    assert "Flux.1" in message
    assert "Flux.2" in message


@pytest.mark.parametrize(("last_block", "complaints"), [(18, 1), (19, 0)])
def test_flux_adapter_that_fits_hunyuan_video_warns(tmp_path, last_block, complaints):
    module = f"double_blocks.{last_block}.img_attn.proj"
    weights = {f"{name}.weight": normal(0, 32, 32) for name in (module, "txt_in.individual_token_refiner.blocks.0.x")}
    base = write_gguf(tmp_path / "video.gguf", weights, "hyvid")
    adapter = write_safetensors(tmp_path / "a.sft", lora_pair(module, 32, 32)[0])
    warnings = apply_lora(base, adapter, tmp_path / "out.gguf", dry_run=True).warnings
    assert sum("Flux.1" in warning for warning in warnings) == complaints


def test_absent_component_warns_with_its_role_unless_it_is_all_there_is(tmp_path):
    base = write_gguf(tmp_path / "flux.gguf", {"double_blocks.0.img_attn.proj.weight": normal(0, 32, 32)}, "flux")
    encoder = lora_pair("lora_te1_text_model_encoder_layers_0_mlp_fc1", 16, 8)[0]
    both = write_safetensors(
        tmp_path / "a.sft", encoder | lora_pair("lora_unet_double_blocks_0_img_attn_proj", 32, 32)[0]
    )
    assert any('role "clip_l"' in warning for warning in apply_lora(base, both, tmp_path / "merged.gguf").warnings)
    assert '"clip_l"' in refusal(tmp_path, "wrong_model", base, write_safetensors(tmp_path / "b.sft", encoder))


@pytest.mark.parametrize(
    ("given_as_low", "adapter_name", "role", "complaints"),
    [
        ("wan_low_noise", "walk-HighNoise", "high_noise_diffusion_model", 0),
        ("wan_low_noise", "yellow_highlights", None, 0),
        ("wan_low_noise", "walk-HighNoise", None, 1),
        ("wan_low_noise", "walk_LOW", "high_noise_diffusion_model", 1),
        ("wan_high_noise", "walk", None, 2),
    ],
)
def test_wan_names_that_say_high_and_low_the_wrong_way(tmp_path, given_as_low, adapter_name, role, complaints):
    weights = {"blocks.0.self_attn.q.weight": normal(0, 32, 32), "head.modulation": normal(1, 1, 2, 32)}
    paths = {
        name: write_gguf(tmp_path / f"{name}.gguf", weights, "wan") for name in ("wan_low_noise", "wan_high_noise")
    }
    models = {"diffusion_model": paths.pop(given_as_low), "high_noise_diffusion_model": paths.popitem()[1]}
    adapter = write_safetensors(tmp_path / f"{adapter_name}.safetensors", lora_pair("blocks.0.self_attn.q", 32, 32)[0])
    report = apply_lora(models, Adapter(adapter, role=role), tmp_path / "out", dry_run=True)
    assert sum("-noise" in warning for warning in report.warnings) == complaints


@pytest.mark.parametrize("name", ["style", "style/adapter_model.safetensors", "converted.gguf"])
def test_model_and_adapter_swapped(tmp_path, base, adapter, name):
    factors = {f"{UP}.lora_a": normal(0, 4, WIDTH), f"{UP}.lora_b": normal(1, INNER, 4)}
    write_gguf(tmp_path / "converted.gguf", factors, metadata={"general.type": "adapter"})
    assert "swapped" in refusal(tmp_path, "invalid_file", tmp_path / name, base)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"backend": "gpu"}, "cuda"),
        ({"backend": None}, "auto"),
        ({"rounding": "up"}, "stochastic"),
        ({"threads": -1}, "threads"),
        ({"strength": float("nan")}, "finite"),
        ({"type": "q4_k_xl"}, "Q4_K_M"),
        ({"merged_type": "q4_k_m"}, "q4_k,"),
        ({"merged_type": "int4"}, "q8_0"),
        ({"tensor_type_rules": "ffn"}, "REGEX=TYPE"),
        ({"tensor_type_rules": "(=f16"}, "REGEX=TYPE"),
    ],
)
def test_bad_argument(tmp_path, base, adapter, options, named):
    assert named in refusal(tmp_path, "invalid_argument", base, adapter, **options)


def test_bad_models_and_adapters(tmp_path, base, adapter):
    assert "t5xxl" in refusal(tmp_path, "invalid_argument", {"unet": base}, adapter)
    assert "clip_l" in refusal(tmp_path, "invalid_argument", base, Adapter(adapter, role="clip_l"))
    assert "No adapter" in refusal(tmp_path, "invalid_argument", base, [])
    assert "None" in refusal(tmp_path, "invalid_argument", None, adapter)
    assert "typo.gguf" in refusal(tmp_path, "not_found", tmp_path / "typo.gguf", adapter)
    assert "typo" in refusal(tmp_path, "not_found", base, tmp_path / "typo")
    with pytest.raises(LorabakeError, match="regular expression"):
        Adapter(adapter, rules=[("(", 1)])


def test_memory_does_not_grow_with_the_model(tmp_path):
    peaks = []
    for layers in (4, 40):
        weight = normal(0, 1024, 1024).astype(np.float16)
        tensors = {f"blk.{n}.ffn_up.weight": weight for n in range(layers)}
        base = write_gguf(tmp_path / f"{layers}.gguf", tensors, metadata=LLAMA_METADATA | {"llama.block_count": layers})
        pairs = [lora_pair(f"model.layers.{n}.mlp.up_proj", 1024, 1024)[0] for n in range(layers)]
        adapter = write_peft(tmp_path / f"a{layers}", {key: v for pair in pairs for key, v in pair.items()}, r=4)
        peaks.append(peak_of_merge(base, adapter, tmp_path / f"out{layers}.gguf") / 1024)
    assert peaks[1] - peaks[0] < 20, "in MB, of which the model grew by 72"
