"""LoRA on stacks of experts (`target_parameters`), in both layouts and from both generations of PEFT."""

import numpy as np
import pytest

from support.adapter_cases import Base, decoder
from support.files import lora_pair, write_peft

EXPERTS = "model.layers.0.mlp.experts"
BOTH = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]


def stack_pair(module, rows, columns, seed=0):
    """Two experts at rank 2, and each one's product."""
    tensors, _ = lora_pair(module, rows, columns, rank=4, seed=seed)
    down, up = (tensor.astype(np.float64) for tensor in tensors.values())
    return tensors, np.stack([up[:, expert::2] @ down[2 * expert : 2 * expert + 2] for expert in range(2)])


@pytest.fixture
def peft(tmp_path):
    defaults = {"r": 2, "lora_alpha": 6, "target_parameters": BOTH[:1], "peft_version": "0.22.0"}
    return lambda tensors, **config: write_peft(tmp_path / "peft", tensors, **defaults | config)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("version", ["0.22.0", None])
def test_shapes_settle_the_orientation(tmp_path, peft, version, is_transposed):
    base = Base(tmp_path, {f"{EXPERTS}.down_proj": (2, 64, 16)})
    tensors, products = stack_pair(EXPERTS, *((16, 64) if is_transposed else (64, 16)))
    change = 3 * (products.swapaxes(1, 2) if is_transposed else products)
    base.check(peft(tensors, peft_version=version), {f"{EXPERTS}.down_proj": change})


@pytest.mark.parametrize("names", [BOTH, ["down_proj", "gate_up_proj"]])
def test_a_fused_pair_lands_on_each_experts_own_tensors(tmp_path, peft, names):
    shapes = {"gate_proj": (6, 16), "up_proj": (6, 16), "down_proj": (16, 6)}
    more = {f"{EXPERTS}.{e}.{name}.weight": shape for e in range(2) for name, shape in shapes.items()}
    base = decoder(tmp_path, model_type="qwen3_moe", more=more)
    inner, gate_up = stack_pair(f"{EXPERTS}.base_layer", 12, 16)
    outer, down = stack_pair(EXPERTS, 16, 6, seed=1)
    linear, product = lora_pair("model.layers.0.self_attn.k_proj", 8, 16, rank=2)
    stacks = {"gate_proj": 5 * gate_up[:, :6], "up_proj": 5 * gate_up[:, 6:], "down_proj": 3 * down}
    changes = {f"{EXPERTS}.{e}.{name}.weight": stack[e] for e in range(2) for name, stack in stacks.items()}
    adapter = peft(inner | outer | linear, target_parameters=names, alpha_pattern={r".*\.gate_up_proj": 10})
    base.check(adapter, changes | {"model.layers.0.self_attn.k_proj.weight": 3 * product})


@pytest.mark.parametrize(
    ("model_type", "version", "slice_gets_transpose"),
    [
        ("qwen3_moe", "0.19.0", False),
        ("qwen3_moe", "0.18.1", True),
        ("qwen3_moe", None, True),
        ("gpt_oss", "0.22.0", True),
        ("gpt_oss", None, True),
        ("llama4_text", "0.22.0", False),
        ("llama4_text", None, True),
    ],
)
def test_square_experts_go_by_release_and_model(tmp_path, peft, model_type, version, slice_gets_transpose):
    experts = EXPERTS.replace("mlp", "feed_forward") if model_type == "llama4_text" else EXPERTS
    base = decoder(tmp_path, model_type=model_type, more={f"{experts}.down_proj": (2, 16, 16)})
    tensors, products = stack_pair(experts, 16, 16)
    change = 3 * (products.swapaxes(1, 2) if slice_gets_transpose else products)
    adapter = peft(tensors, peft_version=version, target_parameters=["experts.down_proj"])
    base.check(adapter, {f"{experts}.down_proj": change})


def test_an_oblong_stack_speaks_for_a_square_one(tmp_path, peft):
    base = Base(tmp_path, {f"{EXPERTS}.gate_up_proj": (2, 16, 32), f"{EXPERTS}.down_proj": (2, 16, 16)})
    inner, gate_up = stack_pair(f"{EXPERTS}.base_layer", 32, 16)
    outer, down = stack_pair(EXPERTS, 16, 16, seed=1)
    base.refuses(peft(outer), "unsupported", "square and the model's kind is unknown")
    changes = {f"{EXPERTS}.gate_up_proj": 3 * gate_up.swapaxes(1, 2), f"{EXPERTS}.down_proj": 3 * down.swapaxes(1, 2)}
    base.check(peft(inner | outer, target_parameters=BOTH), changes)


@pytest.mark.parametrize(
    ("config", "message"),
    [({"r": 4}, "rank 4 for each of 2 experts"), ({"target_parameters": BOTH}, "targets 2 parameters")],
)
def test_the_config_must_describe_the_stacks(tmp_path, peft, config, message):
    base = Base(tmp_path, {f"{EXPERTS}.down_proj": (2, 64, 16)})
    base.refuses(peft(stack_pair(EXPERTS, 64, 16)[0], **config), "invalid_config", message)


def test_a_router_is_a_plain_matrix(tmp_path, peft):
    base = Base(tmp_path, {"mlp.gate.weight": (6, 16)})
    tensors, product = lora_pair("mlp.gate", 6, 16, rank=3)
    adapter = peft(tensors, target_parameters=["gate.weight"], rank_pattern={"gate.weight": 3})
    base.check(adapter, {"mlp.gate.weight": 2 * product})
