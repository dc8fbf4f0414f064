"""Experts and parts of layers as Tinker, Megatron-Bridge, ms-swift and Unsloth save them, however a model has them."""

import numpy as np
import pytest

from support.adapter_cases import decoder
from support.command import run, succeed
from support.files import normal, write_peft
from support.language_models import assert_changes, assert_refused, checkpoint, gguf_model, merge

COUNT, WIDTH, INNER, RANK, SCALE = 3, 16, 6, 2, 3
LAYER = "model.layers.0"
EXPERTS = f"{LAYER}.mlp.experts"
SHAPES = {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}
TINKER_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}
TINKER_EXPORT = {"inference_mode": True, "init_lora_weights": True, "fan_in_fan_out": False, "task_type": "CAUSAL_LM"}


def pair(module, down, up):
    return {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}


def factors(seed, rows, columns, downs=(), ups=()):
    """With the change, which NumPy broadcasts over a shared factor."""
    down, up = (
        normal((seed, 1), *downs, RANK, columns, deviation=0.2),
        normal((seed, 2), *ups, rows, RANK, deviation=0.2),
    )
    return down, up, SCALE * up.astype(np.float64) @ down


def expert_factors(is_shared):
    """The factor on the side of the model's width is the shared one."""
    outer, inner = (1 if is_shared else COUNT,), (COUNT,)
    sides = {"gate": (outer, inner), "up": (outer, inner), "down": (inner, outer)}
    return {part: factors(seed, *SHAPES[part], *sides[part]) for seed, part in enumerate(SHAPES)}


def paired(gate, up, is_alternating=False):
    both = np.stack([gate, up], 2 if is_alternating else 1)
    return both.reshape(COUNT, 2 * INNER, -1)


def tinker(parts):
    return {k: v for part, own in parts.items() for k, v in pair(f"{EXPERTS}.{TINKER_NAMES[part]}", *own[:2]).items()}


def shared_once(parts):
    tensors = {}
    for part, (down, up, _) in parts.items():
        for side, factor in (("A", down), ("B", up)):
            each = {f"{index}.": one for index, one in enumerate(factor)} if len(factor) > 1 else {"": factor}
            tensors |= {f"{EXPERTS}.{number}{part}_proj.lora_{side}.weight": one for number, one in each.items()}
    return tensors


def lists(forms, is_alternating=False):
    """A pair for each expert's gate and up together, and one for its down; and the changes to the parts."""
    *fused, both = factors(0, 2 * INNER, WIDTH, (COUNT,), (COUNT,))
    *last, down = factors(1, WIDTH, INNER, (COUNT,), (COUNT,))
    tensors = {}
    for form, (downs, ups) in zip(forms, (fused, last), strict=True):
        for index in range(COUNT):
            tensors |= pair(f"{EXPERTS}.{form.format(index)}", downs[index], ups[index])
    gate, up = (both[:, ::2], both[:, 1::2]) if is_alternating else (both[:, :INNER], both[:, INNER:])
    return tensors, {"gate": gate, "up": up, "down": down}


def one_by_one(stacks):
    return {
        f"{EXPERTS}.{index}.{name}.weight": one for name, stack in stacks.items() for index, one in enumerate(stack)
    }


def fused(gate, up, down, is_alternating=False):
    return {f"{EXPERTS}.gate_up_proj": paired(gate, up, is_alternating), f"{EXPERTS}.down_proj": down}


def turned(tensors):
    return {name: stack.swapaxes(1, 2) for name, stack in tensors.items()}


def in_gguf(**parts):
    return {f"blk.0.ffn_{part}_exps.weight": stack for part, stack in parts.items()}


# A model's type or GGUF architecture, and its tensors as a function of the three stacks.
STORES = {
    "separate": ("qwen3_moe", lambda **parts: one_by_one({f"{part}_proj": stack for part, stack in parts.items()})),
    "paired": ("qwen3_moe", lambda gate, up, down: one_by_one({"gate_up_proj": paired(gate, up), "down_proj": down})),
    "fused": ("qwen3_moe", fused),
    "transposed": ("qwen3_vl_moe", lambda **parts: turned(fused(**parts))),
    "GGUF": ("qwen3moe", in_gguf),
    "gpt-oss": ("gpt_oss", lambda **parts: turned(fused(**parts, is_alternating=True))),
    "gpt-oss GGUF": ("gpt-oss", in_gguf),
}


def model_and_changes(folder, store, changes):
    kind, arrange = STORES[store]
    expected = arrange(**changes)
    shapes = {name: change.shape for name, change in expected.items()}
    return gguf_model(folder, shapes, kind) if "GGUF" in store else checkpoint(
        folder, shapes, model_type=kind
    ), expected


@pytest.fixture
def peft(tmp_path):
    return lambda tensors, **config: write_peft(tmp_path / "peft", tensors, r=RANK, lora_alpha=RANK * SCALE, **config)


@pytest.mark.parametrize("store", [name for name in STORES if name != "gpt-oss"])
@pytest.mark.parametrize(("form", "is_shared"), [(tinker, True), (tinker, False), (shared_once, True)])
def test_factors_with_an_axis_of_experts(tmp_path, peft, store, form, is_shared):
    parts = expert_factors(is_shared)
    model, expected = model_and_changes(tmp_path, store, {part: own[2] for part, own in parts.items()})
    assert_changes(model, merge(model, peft(form(parts))), expected)


def test_gates_apart_are_refused_where_rows_alternate(tmp_path, peft):
    parts = expert_factors(is_shared=True)
    model, _ = model_and_changes(tmp_path, "gpt-oss", {part: own[2] for part, own in parts.items()})
    assert_refused(model, peft(tinker(parts)), "unsupported", "into the model's GGUF")


@pytest.mark.parametrize("store", STORES)
def test_a_list_of_paired_experts(tmp_path, peft, store):
    is_gpt_oss = store.startswith("gpt-oss")
    forms = ("gate_up_projs.{}", "down_projs.{}") if is_gpt_oss else ("{}.gate_up_proj", "{}.down_proj")
    tensors, changes = lists(forms, is_gpt_oss)
    model, expected = model_and_changes(tmp_path, store, changes)
    assert_changes(model, merge(model, peft(tensors)), expected)


def test_paired_experts_of_gpt_oss_in_an_unknown_order(tmp_path, peft):
    tensors, changes = lists(("{}.gate_up_proj", "{}.down_proj"))
    model, _ = model_and_changes(tmp_path, "gpt-oss GGUF", changes)
    assert_refused(model, peft(tensors), "unsupported", "alternates the gate and up rows")


@pytest.mark.parametrize("form", ["lists", "tinker"])
def test_converted_for_llama_cpp_they_give_the_same(tmp_path, peft, form):
    parts = expert_factors(is_shared=True)
    tensors, changes = tinker(parts), {part: own[2] for part, own in parts.items()}
    if form == "lists":
        tensors, changes = lists(("gate_up_projs.{}", "down_projs.{}"), is_alternating=True)
    (model, expected), adapter = model_and_changes(tmp_path, "gpt-oss GGUF", changes), peft(tensors)
    succeed("convert", "-m", model, "--lora", adapter, "-o", tmp_path / "converted.gguf")
    assert_changes(model, merge(model, tmp_path / "converted.gguf"), expected)
    succeed("verify", "-m", model, "--lora", adapter, "--merged", tmp_path / "merged.gguf")
    assert succeed("inspect", adapter, "--json").json["trainer"] == ("Tinker" if form == "tinker" else None)


def test_a_shared_factor_with_too_few_experts_beside_it(tmp_path, peft):
    parts = expert_factors(is_shared=True)
    model, _ = model_and_changes(tmp_path, "GGUF", {part: own[2] for part, own in parts.items()})
    down, up, _ = parts["gate"]
    for count in (1, 2):
        assert_refused(model, peft(pair(f"{EXPERTS}.w1", down, up[:count])), "shape_mismatch", "gate")
    assert_refused(model, peft({f"{EXPERTS}.gate_proj.lora_A.weight": down}), "invalid_config", "gate")


def test_nemotron_has_no_gate_and_a_mixer_in_parts(tmp_path, peft):
    mixer, parts = f"{LAYER}.mixer", expert_factors(is_shared=True)
    (*gate, gate_change), (*inputs, input_change) = (factors(seed, 8, WIDTH) for seed in (4, 5))
    tensors = pair(f"{mixer}.gate_proj", *gate) | pair(f"{mixer}.x_proj", *inputs)
    tensors |= pair(f"{mixer}.experts.w1", *parts["up"][:2]) | pair(f"{mixer}.experts.w2", *parts["down"][:2])
    tensors |= pair(f"{mixer}.experts.w3", np.zeros(0, np.float32), np.zeros(0, np.float32))
    stacks = one_by_one({"up_proj": parts["up"][2], "down_proj": parts["down"][2]})
    expected = {name.replace("mlp", "mixer"): change for name, change in stacks.items()}
    expected[f"{mixer}.in_proj.weight"] = np.vstack([gate_change, input_change, np.zeros((11, WIDTH))])
    shapes = {name: change.shape for name, change in expected.items()} | {f"{mixer}.out_proj.weight": (WIDTH, 8)}
    model = checkpoint(tmp_path, shapes, model_type="nemotron_h")
    assert_changes(model, merge(model, peft(tensors)), expected)


@pytest.mark.parametrize("adapted", ["qkv", "k"])
@pytest.mark.parametrize("is_gguf", [False, True])
def test_linear_attention_in_parts(tmp_path, peft, adapted, is_gguf):
    """Two key heads of 3 rows, each with two value heads of 2. A GGUF deals the value heads out in turn."""
    tensors, changes = {}, []
    for seed, (part, rows) in enumerate({"q": 6, "k": 6, "v": 8}.items()):
        *own, change = factors(seed, rows, WIDTH)
        tensors |= pair(f"{LAYER}.linear_attn.in_proj_{part}", *own) if part in adapted else {}
        changes.append(change * (part in adapted))
    if is_gguf:
        name, sizes = "blk.0.attn_qkv.weight", {"ssm__group_count": 2, "ssm__time_step_rank": 4, "ssm__state_size": 3}
        model = gguf_model(tmp_path, {name: (20, WIDTH), "blk.0.ssm_out.weight": (WIDTH, 8)}, "qwen35", **sizes)
        changes[2] = changes[2][[0, 1, 4, 5, 2, 3, 6, 7]]
    else:
        name = "model.language_model.layers.0.linear_attn.in_proj_qkv.weight"
        shapes = {name: (20, WIDTH), name.replace("in_proj_qkv", "out_proj"): (WIDTH, 8)}
        model = checkpoint(tmp_path, shapes, model_type="qwen3_5")
    assert_changes(model, merge(model, peft(tensors)), {name: np.vstack(changes)})


def test_tinkers_names_for_the_head_and_the_attention(tmp_path, peft):
    (*head, head_change), (*value, value_change) = factors(0, 24, WIDTH), factors(1, 8, WIDTH)
    adapter = peft(pair("model.unembed_tokens", *head) | pair(f"{LAYER}.attn.v_proj", *value))
    base = decoder(tmp_path, model_type="gpt_oss")
    base.check(adapter, {"lm_head.weight": head_change, f"{LAYER}.self_attn.v_proj.weight": value_change})
    assert "give the model with -m" in run("convert", "--lora", adapter, "-o", tmp_path / "a.safetensors").err.lower()
    succeed("convert", "-m", base.path, "--lora", adapter, "-o", tmp_path / "a.safetensors")
    base.check(
        tmp_path / "a.safetensors", {"lm_head.weight": head_change, f"{LAYER}.self_attn.v_proj.weight": value_change}
    )


@pytest.mark.parametrize(
    ("module", "config"),
    [("unembed_tokens", {}), ("embed_tokens", TINKER_EXPORT | {"rank_pattern": {}, "alpha_pattern": {}})],
)
def test_tinkers_head_leaves_a_tied_embedding_alone(tmp_path, peft, module, config):
    base, (*head, change) = decoder(tmp_path, is_tied=True), factors(0, 24, WIDTH)
    table = base.weights["model.embed_tokens.weight"]
    base.check(peft(pair(f"model.{module}", *head), **config), replaced={"lm_head.weight": table + change})


def test_unsloths_name_for_the_router_of_gpt_oss(tmp_path, peft):
    *router, change = factors(0, COUNT, WIDTH)
    model = gguf_model(tmp_path, {"blk.0.ffn_gate_inp.weight": (COUNT, WIDTH)}, "gpt-oss")
    adapter = peft(pair(f"{LAYER}.mlp.router.linear", *router), auto_mapping={"unsloth_fixed": True})
    assert_changes(model, merge(model, adapter), {"blk.0.ffn_gate_inp.weight": change})
