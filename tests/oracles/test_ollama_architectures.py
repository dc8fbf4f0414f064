"""Merging in PEFT and importing with Ollama's own converter equals importing and then merging with us."""

import numpy as np
import pytest
from gguf_cases import CASES, TOWER_CASES
from lorabake_tables.language.ollama import INNER_TOWERS, OWN_NAMES

from lorabake import apply_lora
from support import shrunk
from support import tiny_transformers as tiny
from support.files import read_tensors
from support.merging import gguf_metadata
from support.ollama import serving

QWEN3_PATCHES = ("patch_embed",)  # which Ollama stores in another shape
QWEN35 = TOWER_CASES["qwen3vl_merger"].config["vision_config"] | {"deepstack_visual_indexes": []}


def qwen35(name):
    fields = {"text_config": CASES[name].config, "vision_config": QWEN35}
    return CASES[name]._replace(
        model=CASES[name].model.replace("CausalLM", "ConditionalGeneration"), config=fields, skip=QWEN3_PATCHES
    )


IMPORTED = {
    "gptoss": CASES["gpt-oss"]._replace(skip=("experts",)),  # which Ollama takes in MXFP4 only
    "olmo3": CASES["olmo3"],
    "glm4moelite": CASES["deepseek2, GLM"],
    "qwen25vl": TOWER_CASES["qwen2.5vl_merger"],
    "gemma3": TOWER_CASES["gemma3"],
    "gemma4": TOWER_CASES["gemma4v"],
    "llama4": TOWER_CASES["llama4"],
    "mistral3": TOWER_CASES["pixtral"],
    "qwen3vl": TOWER_CASES["qwen3vl_merger"]._replace(skip=QWEN3_PATCHES),
    "qwen3vlmoe": TOWER_CASES["qwen3vl_merger, experts"]._replace(skip=(*QWEN3_PATCHES, "experts")),
    "qwen35": qwen35("qwen35"),
    "qwen35moe": qwen35("qwen35moe"),
}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def saved(model, folder, case):
    config = tiny.save(model, folder, case.renamed, **case.saved) / "config.json"
    if case.architecture == "qwen3vlmoe":  # as it is published
        config.write_text(config.read_text().replace("num_local_experts", "num_experts"))
    return folder


def test_every_row_has_a_case():
    assert IMPORTED.keys() == OWN_NAMES.keys() | INNER_TOWERS.keys()


@pytest.mark.parametrize("name", IMPORTED)
def test_merging_commutes_with_importing(ollama, tmp_path, name):
    case = IMPORTED[name]
    model = shrunk.build(case.model, is_tied=False, **case.config)
    base = ollama.create(name, saved(model, tmp_path / "base", case))
    adapted = tiny.adapt(model, case.skip, bias="lora_only")
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    ollama.create("merged", saved(adapted.merge_and_unload(), tmp_path / "merged", case))

    report = apply_lora(base, tmp_path / "adapter", tmp_path / "ours.gguf")

    assert gguf_metadata(report.output)["general.architecture"] == name
    assert any(tensor.name.startswith("v.blk.") for tensor in report.tensors) == (name in INNER_TOWERS)
    ours, theirs = read_tensors(report.output), read_tensors(ollama.layers("merged")["model"])
    assert ours.keys() == theirs.keys()
    # Ollama writes matrices in 16 bits, so each side has rounded once more. A change is about 0.03.
    assert [key for key, one in theirs.items() if not np.allclose(ours[key].values, one.values, 0, 1e-3)] == []
