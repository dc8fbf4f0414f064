"""Merging in PEFT and converting with llama.cpp equals converting and then merging with us.

To try a newer llama.cpp, run this file with `LLAMA_CPP_SOURCE` set to its source.
"""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from gguf_cases import CASES, TOWER_CASES, Case
from lorabake_tables.language.architectures import ARCHITECTURES
from lorabake_tables.language.towers import TOWERS

import lorabake
from support import converter, manual, shrunk
from support import tiny_transformers as tiny
from support.files import read_tensors, write_peft, write_safetensors
from support.merging import gguf_metadata
from support.stand_ins import StandIn

# A GGUF's matrices that are no linear layers.
NOT_LINEAR = r"ssm_[ad]$|conv|bias$|_norm|_query|_clip|hc_\w+_fn|_ape|compressor_gate|cca_"
# The tensors whose conversion is not undone for an adapter in GGUF format.
ONE_WAY = r"attn_[kv]_b|conv|ssm_(norm|d$)|altup_\w*proj"

EVERY_CASE = [*CASES.values(), *TOWER_CASES.values()]
# Classes of the converter that no case uses. By their source, they add no order to their parents'.
ONLY_READ = {
    *("RobertaModel", "RuGPT3XLModel", "LFM2ColBertModel", "NemotronHPuzzleModel", "NemotronTranscribeModel"),
    *("ChatterboxTalkerModel", "FishS2TextModel", "D1OmniModel"),
    *("_DecisionLoraMixin", "ModernBertDecisionModel", "MiniCPMOCRSeqClsModel"),
}


class Trained(NamedTuple):
    case: Case
    folder: Path  # holds the folders `base` and `merged`
    adapters: list
    base: dict  # by role, the converted files
    expected: dict


def build(case):
    if isinstance(case.model, str):
        return shrunk.build(case.model, is_tied=False, **case.config)
    return StandIn(case.model, case.config)


def convert(case, folder, name, roles):
    flags = {"model": case.flags, "mmproj": ("--mmproj",)}
    return {
        role: converter.convert_model(folder / name, folder / f"{name}-{role}.gguf", *flags[role]) for role in roles
    }


def train(case, folder, roles=("model",), **options):
    """An adapter on every layer that PEFT can wrap, and a second one with those other parameters that we take."""
    model = build(case)
    tiny.save(model, folder / "base", case.renamed, **case.saved)
    base = convert(case, folder, "base", roles)
    before = {name: one.clone() for name, one in model.state_dict().items()}
    adapted = tiny.adapt(model, case.skip, **{"bias": "lora_only"} | options)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    model = adapted.merge_and_unload()
    others = [] if options else train_other_parameters(model, before, base, case, folder)
    tiny.save(model, folder / "merged", case.renamed, **case.saved)
    return Trained(case, folder, [folder / "adapter", *others], base, convert(case, folder, "merged", roles))


def train_other_parameters(model, before, base, case, folder):
    state = model.state_dict()
    trained = {
        name: torch.randn_like(one) / 10
        for name, one in state.items()
        if one.is_floating_point()
        and one.ndim
        and one.equal(before[name])
        and not any(map(name.__contains__, (*case.skip, ".scale")))
    }
    if not trained:
        return []
    whole = write_peft(folder / "whole", {name: one.numpy() for name, one in trained.items()})
    try:
        plan = lorabake.apply_lora(
            base, [folder / "adapter", whole], folder / "ours", skip_unmatched=True, dry_run=True
        )
    except lorabake.LorabakeError as error:
        if error.code != "wrong_model" or "whole" not in str(error):
            raise
        return []
    left = {one.key.removeprefix("base_model.model.") for one in plan.unmatched}
    taken = {name: state[name].copy_(one).numpy() for name, one in trained.items() if name not in left}
    return [write_peft(folder / "others", taken)] if taken else []


def changes(base_path, merged_path):
    base, merged = read_tensors(base_path), read_tensors(merged_path)
    return {name: merged[name].values - base[name].values for name in base if merged[name].data != base[name].data}


def assert_same_values(path, expected_path, but="^$"):
    actual, expected = read_tensors(path), read_tensors(expected_path)
    assert actual.keys() == expected.keys()
    wrong = [name for name, one in expected.items() if not np.allclose(actual[name].values, one.values, 0, 3e-7)]
    wrong = [name for name in wrong if not re.search(but, name)]
    assert not wrong, wrong


def assert_merges_alike(trained):
    is_one_file = len(trained.base) == 1
    output = trained.folder / ("ours.gguf" if is_one_file else "ours")

    lorabake.apply_lora(trained.base["model"] if is_one_file else trained.base, trained.adapters, output)

    for role, base in trained.base.items():
        assert_same_values(output if is_one_file else output / base.name, trained.expected[role], trained.case.frozen)


def assert_gguf_names_lead_back(trained, changed):
    """The changes of the GGUF's tensors, as an adapter, turn the base's folder into the merged one."""
    folder, case = trained.folder, trained.case
    differences = {f"{key}.diff": change.astype(np.float32) for key, change in changed.items()}
    adapter = write_safetensors(folder / "differences.safetensors", differences)

    report = lorabake.apply_lora(folder / "base", adapter, folder / "back", skip_unmatched=True)

    left = {one.key.removesuffix(".diff") for one in report.unmatched}
    stray = [key for key in left if not re.search(f"{ONE_WAY}|{case.frozen}|{case.one_way}", key)]
    assert not stray, stray
    base, ours, merged = (read_tensors(folder / name / "model.safetensors") for name in ("base", "back", "merged"))
    reached = [name for name in ours if ours[name].data != base[name].data or not left]
    wrong = [name for name in reached if not np.allclose(ours[name].values, merged[name].values, 0, 3e-7)]
    assert not wrong, wrong


@pytest.mark.parametrize("name", CASES)
def test_merging_commutes_with_conversion_both_ways(name, tmp_path):
    case = CASES[name]
    trained = train(case, tmp_path)
    base = trained.base["model"]
    assert gguf_metadata(base)["general.architecture"] == case.architecture
    changed = changes(base, trained.expected["model"])
    matrices = [key for key, tensor in read_tensors(base).items() if "blk." in key and tensor.values.ndim > 1]
    unchanged = [key for key in matrices if key not in changed and not re.search(f"{NOT_LINEAR}|{case.frozen}", key)]
    assert not unchanged, unchanged

    assert_merges_alike(trained)
    # The others have no `model_type` of their own, or none that is known.
    row = ARCHITECTURES[case.architecture]
    if any(each.model_types for each in (row, *row.variants.values())) and name != "bailingmoe2":
        assert_gguf_names_lead_back(trained, changed)


@pytest.mark.parametrize("name", ["llama, fused qkv", "qwen35", "qwen3next", "deepseek2", "gpt2", "internlm2"])
def test_dora_takes_its_norms_from_the_rows_before_conversion(name, tmp_path):
    assert_merges_alike(train(CASES[name], tmp_path, pairs_only=True, use_dora=True, bias="none"))


@pytest.mark.parametrize("name", TOWER_CASES)
def test_one_adapter_spans_the_model_and_its_mmproj(name, tmp_path):
    trained = train(TOWER_CASES[name], tmp_path, ("model", "mmproj"))
    assert gguf_metadata(trained.base["model"])["general.architecture"] == trained.case.architecture
    assert name.partition(",")[0] in gguf_metadata(trained.base["mmproj"]).values()
    assert any(key[1:].startswith(".blk.") for key in changes(trained.base["mmproj"], trained.expected["mmproj"]))

    assert_merges_alike(trained)


@pytest.mark.parametrize("name", ["llama", "qwen35", "phi3"])
def test_adapter_from_llama_cpp_merges_into_a_folder(name, tmp_path):
    train(CASES[name]._replace(saved={"mtp_num_hidden_layers": 1}), tmp_path, pairs_only=True, bias="none")
    adapter = converter.convert_adapter(tmp_path / "adapter", tmp_path / "base", tmp_path / "adapter.gguf")

    lorabake.apply_lora(tmp_path / "base", adapter, tmp_path / "ours")

    assert_same_values(tmp_path / "ours" / "model.safetensors", tmp_path / "merged" / "model.safetensors")


def test_each_way_of_arranging_a_known_architecture_is_checked():
    """A file does not say which of the converter's classes wrote it, so a new one may bring another order."""
    arrangers = converter.arrangers()
    used = {arrangers[name][1] for case in EVERY_CASE for name in case.classes if name in arrangers}
    others = {arranger for architecture, arranger in arrangers.values() if architecture in ARCHITECTURES} - used
    assert others == ONLY_READ, others ^ ONLY_READ


def test_the_manual_says_how_each_architecture_is_checked():
    page = manual.prose("docs/language-models.md")
    cells = " ".join(row[0] for row in manual.rows(page, "`general.architecture`"))
    marked = set(re.findall(r"`([\w-]+)`†", cells))
    assert {case.architecture for case in EVERY_CASE} == ARCHITECTURES.keys()
    assert marked == ARCHITECTURES.keys() - {case.architecture for case in EVERY_CASE if not case.is_stand_in}
    assert sorted(manual.listed(page, "Refused")) == sorted(converter.architectures() - ARCHITECTURES.keys())
    # `mlp` has another converter, and test_voxcpm_and_step_vl.py has the other two.
    assert TOWERS.keys() - {name.partition(",")[0] for name in TOWER_CASES} == {"mlp", "step3vl", "voxcpm2_gen"}
