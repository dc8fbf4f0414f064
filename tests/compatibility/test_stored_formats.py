"""Each of our formats, in small files that version 0.1.0 wrote. Every later release must read them to the same effect.

Never write the files of stored/v1 again: a new version of a format gets a folder of its own. The adapters among them
were converted from PEFT folders whose tensors are the `wave`s below.
"""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import lorabake
from lorabake import _core
from support import core
from support.command import run, succeed
from support.files import in_rows, read_tensors, write_gguf, write_safetensors
from support.language_models import assert_changes, assert_refused, gguf_model, merge, peft_adapter, rope, stored
from support.merging import gguf_metadata, safetensors_metadata

V1 = Path(__file__).parents[1] / "stored" / "v1"
LAYER = "model.layers.0"
QUERY, NORM, EMBEDDING = "blk.0.attn_q.weight", "blk.0.attn_norm.weight", "token_embd.weight"
LLAMA = {EMBEDDING: (6, 4), "output.weight": (6, 4), NORM: (4,), QUERY: (8, 4), "blk.0.attn_v.weight": (8, 4)}


def wave(number, *shape):
    """Values that, unlike random ones, are the same in every release of NumPy."""
    return (0.1 * np.sin(number * np.arange(1, math.prod(shape) + 1))).astype(np.float32).reshape(shape)


PRODUCT = wave(2, 8, 2).astype(np.float64) @ wave(1, 2, 4)


@pytest.fixture
def llama(tmp_path):
    return gguf_model(tmp_path, LLAMA, attention__head_count=2)


def test_an_adapter_for_llama_cpp(llama):
    assert_changes(llama, merge(llama, V1 / "adapter.gguf"), {QUERY: rope(1.5 * PRODUCT, 2)})


def test_a_self_contained_adapter_with_alpha_scale_saved_module_and_trained_token(llama):
    base = stored(llama)
    token = in_rows(wave(4, 1, 4) - base[EMBEDDING][3], 3, 6)
    changes = {QUERY: rope(1.5 * PRODUCT, 2), "blk.0.attn_v.weight": 0, NORM: wave(3, 4) - base[NORM], EMBEDDING: token}
    assert_changes(llama, merge(llama, V1 / "adapter.safetensors"), changes)


def test_a_self_contained_rotation_with_its_number_of_terms(llama):
    """PEFT's series for `num_cayley_neumann_terms=3`, where a file that did not say so would get that for 5."""
    skew = np.kron(np.diag(wave(5, 2)), [[0, 1], [-1, 0]])
    rotation = np.eye(4) + 2 * skew + 2 * skew @ skew + skew @ skew @ skew
    base = stored(llama)["blk.0.attn_v.weight"]
    assert_changes(llama, merge(llama, V1 / "oft.safetensors"), {"blk.0.attn_v.weight": base @ rotation.T - base})


def test_convert_writes_the_version_and_a_later_one_is_refused(tmp_path, llama):
    succeed("convert", "--lora", V1 / "adapter.gguf", "-o", tmp_path / "now.safetensors")
    assert safetensors_metadata(tmp_path / "now.safetensors")["lorabake.adapter_version"] == "1"
    tensors = {name: one.values.astype("f") for name, one in read_tensors(tmp_path / "now.safetensors").items()}
    later = write_safetensors(tmp_path / "later.safetensors", tensors, {"lorabake.adapter_version": "2"})
    assert_refused(llama, later, "unsupported", "(?i)upgrade")


@pytest.mark.parametrize(
    ("name", "metadata"), [("merged.gguf", gguf_metadata), ("merged.safetensors", safetensors_metadata)]
)
def test_the_record_of_a_merge_is_shown_heeded_and_continued(tmp_path, name, metadata):
    earlier = succeed("inspect", V1 / name, "--json").json["merged"]
    assert [(entry["name"], entry["strength"], entry.get("rules")) for entry in earlier] == [
        ("style", 1, None),
        ("oft", 0.5, [["v", 2]]),
    ]
    report = lorabake.apply_lora(V1 / name, V1 / "oft.safetensors", tmp_path / name)
    assert ["already holds oft, at strength 0.5" in warning for warning in report.warnings] == [True]
    record = json.loads(metadata(report.output)["lorabake.merged"])
    assert (record["version"], record["adapters"][:2]) == (1, earlier)
    assert record["adapters"][2].keys() == earlier[1].keys() - {"rules"} == earlier[0].keys() - {"config_sha256"}


def test_a_later_record_is_neither_misread_nor_overwritten(tmp_path):
    record = json.dumps({"version": 2, "adapters": [{"name": "ink"}]})
    base = write_gguf(tmp_path / "base.gguf", {QUERY: wave(1, 8, 4)}, "llama", {"lorabake.merged": record})
    assert_refused(base, V1 / "adapter.gguf", "unsupported", "Upgrade")
    outcome = run("inspect", base, "--json")
    assert (outcome.status, outcome.json["merged"], "Upgrade" in outcome.err) == (0, [], True)


def test_a_name_map_with_every_field(tmp_path):
    shapes = {QUERY: (8, 4), "blk.0.ffn_up.weight": (12, 4), "blk.0.mix.kernel": (8, 4)}
    base = gguf_model(tmp_path, shapes, "novel")
    modules = {f"{LAYER}.self_attn.q_proj": (8, 4), f"{LAYER}.mlp.second": (4, 4), f"{LAYER}.mix": (8, 4)}
    adapter, (query, second, mix) = peft_adapter(tmp_path, modules)
    changes = dict(zip(shapes, [rope(query, 2), in_rows(second, 8, 12), mix], strict=True))
    assert_changes(base, merge(base, adapter, name_map=V1 / "name-map.json"), changes)


# Each layout's model by role, a module, the tensor that holds it, and what a change to the one does to the other.
LAYOUTS = {
    "llama": ({"model": {EMBEDDING: (6, 4), QUERY: (8, 4)}}, f"{LAYER}.self_attn.q_proj", QUERY, lambda d: rope(d, 2)),
    "gpt2": ({"model": {"h.0.attn.c_attn.weight": (4, 8)}}, "h.0.attn.c_attn", "h.0.attn.c_attn.weight", np.transpose),
    "flux": (
        {"model": {"double_blocks.0.img_attn.qkv.weight": (24, 4), "img_in.weight": (4, 2)}},
        "transformer.transformer_blocks.0.attn.to_k",
        "double_blocks.0.img_attn.qkv.weight",
        lambda change: in_rows(change, 8, 24),
    ),
    "experts": (
        {"model": {"blk.0.ffn_up_exps.weight": (2, 8, 4)}},
        f"{LAYER}.mlp.experts.1.up_proj",
        "blk.0.ffn_up_exps.weight",
        lambda change: np.stack([0 * change, change]),
    ),
    "wan": (
        {role: {"blocks.0.self_attn.o.weight": (8, 4)} for role in ("diffusion_model", "high_noise_diffusion_model")},
        "transformer.blocks.0.attn1.to_out.0",
        "blocks.0.self_attn.o.weight",
        lambda change: change,
    ),
}


def bound_by_layout(name, models, arrays, text=None):
    """Through the reader that the C library has, on weights that are all zero."""
    tensors = {role: [core.tensor(key, np.zeros(shape)) for key, shape in own.items()] for role, own in models.items()}
    model = _core.LoraModel(tensors, text or (V1 / f"{name}.layout.json").read_text("utf-8"))
    return model, model.add(_core.AdapterData("adapter", [core.tensor(*entry) for entry in arrays.items()]))


def only_result(model):
    (touched,) = model.touched()
    result = np.empty(touched.shape, np.float32)
    model.run([_core.Task(touched.role, touched.name, sink=_core.Sink.memory(result.data))])
    return touched, result


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_places_a_module(name):
    models, module, tensor, placed = LAYOUTS[name]
    pair = {f"{module}.lora_A.weight": wave(1, 2, 4), f"{module}.lora_B.weight": wave(2, 8, 2)}
    touched, result = only_result(bound_by_layout(name, models, pair)[0])
    assert (touched.role, touched.name) == (next(iter(models)), tensor)
    np.testing.assert_allclose(result, placed(PRODUCT), rtol=0, atol=1e-8)


def test_a_layout_adds_its_constant_to_a_replaced_norm():
    model, _ = bound_by_layout("gemma", {"model": {NORM: (4,)}}, {f"{LAYER}.input_layernorm.set_weight": wave(3, 4)})
    np.testing.assert_allclose(only_result(model)[1], 1 + wave(3, 4), rtol=1e-6)


def test_a_layout_refuses_a_tied_table_and_knows_an_absent_tower():
    _, binding = bound_by_layout("llama", LAYOUTS["llama"][0], {"lm_head.diff": wave(1, 6, 4), "visual.x.diff": [1.0]})
    assert [(key.key, "one tensor" in key.reason) for key in binding.unmatched] == [("lm_head.diff", True)]
    assert [flag for _, flag, _ in binding.absent] == ["--mmproj"]


def test_a_later_layout_is_refused():
    later = json.dumps(json.loads((V1 / "gpt2.layout.json").read_text("utf-8")) | {"version": 2})
    with pytest.raises(lorabake.LorabakeError, match="upgrade"):
        bound_by_layout("gpt2", LAYOUTS["gpt2"][0], {}, later)
