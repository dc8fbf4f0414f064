"""The table of trainers, and the habits of those that save in PEFT's form. Values follow each one's own arithmetic."""

import json

import numpy as np
import pytest
from lorabake_tables.trainers import TRAINERS

from lorabake import apply_lora
from lorabake._adapters import open_adapter
from support import manual
from support.adapter_cases import Base, decoder
from support.command import run, succeed
from support.files import lora_pair, normal, read_tensors, write_gguf, write_peft
from support.language_models import assert_changes, assert_refused, gguf_model, merge, rope
from support.torch_files import write_torch

Q, K = (f"model.layers.0.self_attn.{name}" for name in ("q_proj", "k_proj"))
PAIR, PRODUCT = lora_pair(K, 8, 16)
UNSLOTH = {"auto_mapping": {"base_model_class": "Qwen3MoeForCausalLM", "unsloth_fixed": True}, "peft_version": "0.19.1"}
EXPORTED = {"inference_mode": True, "init_lora_weights": True, "fan_in_fan_out": False, "task_type": "CAUSAL_LM"} | {
    "rank_pattern": {},
    "alpha_pattern": {},
}
MEGATRON = EXPORTED | {"use_dora": False, "use_rslora": False}
STUDIO = {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True}


@pytest.fixture
def peft(tmp_path):
    def write(tensors=PAIR, folder="peft", **config):
        return write_peft(tmp_path / folder, tensors, **{"r": 4, "lora_alpha": 6} | config)

    return write


def edit_config(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return folder


def test_the_manual_has_the_table():
    expected = [[row.name, row.version, row.recognised_by, row.scale, row.order] for row in TRAINERS]
    assert manual.rows(manual.text_of("docs/adapters.md"), "Program") == expected


@pytest.mark.parametrize(
    ("config", "file", "trainer"),
    [
        ({}, None, None),
        (MEGATRON | {"megatron_core": "megatron.core"}, None, None),
        ({"nvfp4_merge_aware": False}, None, None),
        (UNSLOTH, None, "Unsloth"),
        (STUDIO, None, "Unsloth"),
        (STUDIO, "additional_config.json", "ms-swift"),
        (MEGATRON, None, "Megatron-Bridge"),
        (EXPORTED, None, "Tinker"),
    ],
)
def test_a_plain_lora_merges_and_its_trainer_is_named(tmp_path, peft, config, file, trainer):
    base, adapter = decoder(tmp_path), peft(**config)
    if file:
        (adapter / file).write_text("{}")
    base.check(adapter, {f"{K}.weight": 1.5 * PRODUCT})
    assert (base.report.adapters[0].trainer, base.report.warnings) == (trainer, [])


def test_the_command_names_the_trainer(tmp_path, peft):
    base, adapter = decoder(tmp_path), peft(**STUDIO)
    assert succeed("inspect", adapter, "--json").json["trainer"] == "Unsloth"
    for arguments in (("inspect", adapter), ("-m", base.path, "--lora", adapter, "-o", base.output)):
        assert ["made", "by", "Unsloth"] in [line.split() for line in succeed(*arguments).out.splitlines()]


@pytest.mark.parametrize(
    ("folder", "config", "file", "message"),
    [
        ("a", {"nvfp4_merge_aware": {"scale_mode": "fresh"}}, None, "one NVFP4 quantizer.*axolotl merge-lora"),
        ("a", {}, "mixlora_model.safetensors", "for each token"),
        ("a", {}, "relora", "earlier adapters"),
        ("a", {"swift_type": "LONGLORA"}, None, "save_to_peft_format"),
        ("pissa_backup", {"init_lora_weights": True}, None, "Merge the folder pissa_converted"),
        ("pissa_init", {"init_lora_weights": True}, None, "Merge the folder pissa_converted"),
        ("a", {"init_lora_weights": "pissa"}, "pissa_converted", "Merge the folder pissa_converted"),
    ],
)
def test_what_only_its_trainer_can_merge(tmp_path, peft, folder, config, file, message):
    adapter = peft(folder=folder, **config)
    if file:
        (adapter / file).touch()
    decoder(tmp_path).refuses(adapter, "unsupported", message)
    assert open_adapter(adapter).trainer


def test_converted_pissa_gives_the_trained_model(tmp_path, peft):
    """The trained layer is (W - s·B₀A₀) + s·BA. The conversion joins the two pairs, and doubles rank and alpha."""
    start, start_product = lora_pair(K, 8, 16, seed=1)
    (down, up), (start_down, start_up) = PAIR.values(), start.values()
    joined = dict(zip(PAIR, (np.vstack([down, start_down]), np.hstack([up, -start_up])), strict=True))
    adapter = peft(joined, "pissa_converted", r=8, lora_alpha=12)
    decoder(tmp_path).check(adapter, {f"{K}.weight": 1.5 * (PRODUCT - start_product)})


def test_pissa_merges_into_the_base_that_it_rewrote(tmp_path, peft):
    base, adapter = decoder(tmp_path), peft(init_lora_weights="pissa")
    base.refuses(adapter, "unsupported", "is that changed base, set init_lora_weights to true")
    base.check(edit_config(adapter, init_lora_weights=True), {f"{K}.weight": 1.5 * PRODUCT})


@pytest.mark.parametrize(
    "tensors",
    [
        {"experts.down_proj.lora_A.weight": normal(1, 3, 4, 6), "experts.down_proj.lora_B.weight": normal(2, 3, 8, 4)},
        PAIR | {f"{K}.lora_magnitude_vector": normal(3, 8)},
    ],
    ids=["Megatron-Bridge", "torchtune"],
)
def test_an_order_that_depends_on_the_model_is_not_converted_without_it(tmp_path, peft, tensors):
    outcome = run("convert", "--lora", peft(tensors, target_modules=["k_proj"]), "-o", tmp_path / "one.safetensors")
    assert outcome.status
    assert "depends on the model" in " ".join(outcome.err.split())


def test_verl_exports_an_alpha_of_zero(tmp_path, peft):
    base, adapter = decoder(tmp_path), peft(lora_alpha=0, inference_mode=False)
    base.refuses(adapter, "unsupported", "lora_alpha is 0, which verl.*Set lora_alpha")
    base.check(edit_config(adapter, lora_alpha=6), {f"{K}.weight": 1.5 * PRODUCT})


class TestFusedExperts:
    """Three experts of rank 2. The trainer's own factors are `down[e]` and `up[e]`."""

    EXPERTS = "model.layers.0.mlp.experts"

    @staticmethod
    def factors(rows, columns, seed=0):
        down, up = normal((seed, 1), 3, 2, columns, deviation=0.2), normal((seed, 2), 3, rows, 2, deviation=0.2)
        return down, up, 3 * up.astype(np.float64) @ down

    @staticmethod
    def packed(module, down, up, order):
        columns = np.hstack(up) if order == "grouped_by_expert" else up.transpose(1, 2, 0).reshape(up.shape[1], -1)
        return {f"{module}.lora_A.weight": np.vstack(down), f"{module}.lora_B.weight": columns}

    def adapter(self, peft, orders, **config):
        """With the changes to a GGUF's tensors."""
        *inner, gate_up = self.factors(12, 16)
        *outer, down = self.factors(16, 6, seed=1)
        tensors = self.packed(f"{self.EXPERTS}.base_layer", *inner, orders[0])
        tensors |= self.packed(self.EXPERTS, *outer, orders[-1])
        folder = peft(tensors, r=2, target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], **config)
        changes = {"gate": gate_up[:, :6], "up": gate_up[:, 6:], "down": down}
        return folder, {f"blk.0.ffn_{part}_exps.weight": change for part, change in changes.items()}

    @staticmethod
    def model(tmp_path, architecture="qwen3moe"):
        shapes = {"gate": (3, 6, 16), "up": (3, 6, 16), "down": (3, 16, 6)}
        return gguf_model(tmp_path, {f"blk.0.ffn_{k}_exps.weight": v for k, v in shapes.items()}, architecture)

    @pytest.mark.parametrize("sign", [UNSLOTH, STUDIO])
    @pytest.mark.parametrize("order", ["grouped_by_expert", "rank_major"])
    def test_unsloth_without_a_marker_needs_one(self, tmp_path, peft, order, sign):
        model, (adapter, changes) = self.model(tmp_path), self.adapter(peft, [order], **sign)
        assert_refused(model, adapter, "unsupported", 'Unsloth.*Set "lora_B_layout"')
        assert_changes(model, merge(model, edit_config(adapter, lora_B_layout=order)), changes)

    def test_a_family_that_unsloth_left_to_peft(self, tmp_path, peft):
        model, (adapter, changes) = self.model(tmp_path, "olmoe"), self.adapter(peft, ["rank_major"], **UNSLOTH)
        assert_changes(model, merge(model, adapter), changes)

    @pytest.mark.parametrize("is_nested", [False, True])
    @pytest.mark.parametrize(
        "orders", [["grouped_by_expert"] * 2, ["rank_major"] * 2, ["rank_major", "grouped_by_expert"]]
    )
    def test_unsloths_record(self, tmp_path, peft, orders, is_nested):
        each = {"gate_up_proj": {"lora_B_layout": orders[0]}, "down_proj": {"lora_B_layout": orders[1]}}
        record = {"unsloth_fused_expert_lora": {"lora_A_layout": "grouped_by_expert", "parameters": each}}
        flat = {"lora_B_layout": orders[0]} if orders[0] == orders[1] else {}
        config = {"auto_mapping": UNSLOTH["auto_mapping"] | record} if is_nested else record | flat
        model, (adapter, changes) = self.model(tmp_path), self.adapter(peft, orders, **config)
        assert_changes(model, merge(model, adapter), changes)

    @pytest.mark.parametrize(
        ("flat", "own", "code", "words"),
        [
            (None, "mixed", "unsupported", "layers differ"),
            ("rank_major", "grouped_by_expert", "invalid_config", "both values"),
            ("interleaved", None, "invalid_config", "must be"),
        ],
    )
    def test_a_record_that_settles_nothing(self, tmp_path, peft, flat, own, code, words):
        record = {"parameters": {"down_proj": {"lora_B_layout": own}, "gate_up_proj": {"lora_B_layout": own}}}
        adapter, _ = self.adapter(peft, ["rank_major"], lora_B_layout=flat, unsloth_fused_expert_lora=record)
        assert_refused(self.model(tmp_path), adapter, code, words)

    @pytest.mark.parametrize("columns", [6, 16])
    @pytest.mark.parametrize("is_early", [False, True])
    def test_megatron_bridge(self, tmp_path, peft, is_early, columns):
        """Release 0.6 exchanges and transposes the factors, and groups them."""
        name, (down, up, change) = f"{self.EXPERTS}.down_proj", self.factors(16, columns)
        base = decoder(tmp_path, model_type="qwen3_moe", more={name: change.shape})
        order = "grouped_by_expert" if is_early else "rank_major"
        tensors = self.packed(
            self.EXPERTS, *((up.swapaxes(1, 2), down.swapaxes(1, 2)) if is_early else (down, up)), order
        )
        adapter = peft(tensors, r=2, target_parameters=[name], **MEGATRON)
        if is_early or columns == 16:
            base.refuses(adapter, "unsupported", '"grouped_by_expert" if Megatron-Bridge 0.6')
            edit_config(adapter, lora_B_layout=order)
        np.testing.assert_allclose(base.merge(adapter)[name], base.weights[name] + change, rtol=0, atol=1e-6)

    def test_factors_with_an_axis_of_experts(self, tmp_path, peft):
        model, tensors, changes = self.model(tmp_path), {}, {}
        for seed, (name, shape) in enumerate({"gate_up_proj": (12, 16), "down_proj": (16, 6)}.items()):
            down, up, changes[name] = self.factors(*shape, seed)
            tensors |= {f"{self.EXPERTS}.{name}.lora_A.weight": down, f"{self.EXPERTS}.{name}.lora_B.weight": up}
        assert_refused(model, peft(tensors, r=3), "invalid_config", "rank 3, but its factors have rank 2")
        parts = {
            "gate": changes["gate_up_proj"][:, :6],
            "up": changes["gate_up_proj"][:, 6:],
            "down": changes["down_proj"],
        }
        assert_changes(
            model, merge(model, peft(tensors, r=2)), {f"blk.0.ffn_{k}_exps.weight": v for k, v in parts.items()}
        )

    def test_such_factors_on_experts_that_are_held_transposed(self, tmp_path, peft):
        name, (down, up, _) = f"{self.EXPERTS}.down_proj", self.factors(16, 16)
        adapter = peft({f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}, r=2)
        decoder(tmp_path, model_type="gpt_oss", more={name: (3, 16, 16)}).refuses(
            adapter, "unsupported", "axis of experts"
        )


class TestTorchtune:
    """Two heads of 8 rows. It trains Llama with the rows interleaved as a GGUF has them, and Qwen as they come."""

    @staticmethod
    def export(peft, down, up, magnitude=None):
        parted = up.reshape(2, 4, 2, -1).swapaxes(1, 2).reshape(up.shape)
        tensors = {f"{Q}.lora_A.weight": down, f"{Q}.lora_B.weight": parted}
        more = {} if magnitude is None else {f"{Q}.lora_magnitude_vector": magnitude}
        return peft(tensors | more, target_modules=["q_proj"])

    @pytest.mark.parametrize("model_type", ["llama", "qwen2"])
    def test_lora(self, tmp_path, peft, model_type):
        base, (tensors, product) = decoder(tmp_path, model_type=model_type, num_attention_heads=2), lora_pair(Q, 16, 16)
        adapter = self.export(peft, *tensors.values())
        write_torch(adapter / "adapter_model.pt", {"layers.0.attn.q_proj.lora_a.weight": normal(1, 4, 16)})
        change = base.merge(adapter)[f"{Q}.weight"] - base.weights[f"{Q}.weight"]
        np.testing.assert_allclose(rope(change, 2) if model_type == "llama" else change, 1.5 * product, atol=1e-8)
        assert (base.report.adapters[0].trainer, base.report.warnings) == ("torchtune", [])

    @pytest.mark.parametrize("field", [{"trainer": "torchtune"}, {"task_type": "CAUSAL_LM"}])
    def test_its_config_alone_leaves_two_readings_of_qwen(self, tmp_path, peft, field):
        base, (tensors, product) = decoder(tmp_path, model_type="qwen2", num_attention_heads=2), lora_pair(Q, 16, 16)
        adapter = self.export(peft, *tensors.values()) if "trainer" in field else peft(tensors)
        config = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"], "peft_type": "LORA"}
        (adapter / "adapter_config.json").write_text(json.dumps(config))
        base.refuses(adapter, "unsupported", json.dumps(field).strip("{}"))
        base.check(edit_config(adapter, **field), {f"{Q}.weight": 1.5 * product})

    def test_dora(self, tmp_path, peft):
        weight, magnitude, (tensors, product) = normal(5, 16, 16), 1 + 10 * normal(6, 16), lora_pair(Q, 16, 16)
        model = write_gguf(
            tmp_path / "m.gguf", {"blk.0.attn_q.weight": weight}, "llama", {"llama.attention.head_count": 2}
        )
        apply_lora(model, self.export(peft, *tensors.values(), magnitude), tmp_path / "out.gguf")
        direction = weight + 1.5 * product
        expected = direction * (magnitude / np.linalg.norm(direction, axis=1))[:, None]
        np.testing.assert_allclose(
            read_tensors(tmp_path / "out.gguf")["blk.0.attn_q.weight"].values, expected, atol=1e-6
        )

    def test_a_model_of_unknown_architecture(self, tmp_path, peft):
        adapter = self.export(peft, *lora_pair(Q, 16, 16)[0].values(), normal(1, 16))
        Base(tmp_path, {f"{Q}.weight": (16, 16)}).refuses(adapter, "unsupported", "Merge into the model's folder")
