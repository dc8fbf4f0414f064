"""Two models that transformers cannot build, as checkpoints written here and put through llama.cpp's converter."""

import json

import numpy as np

import lorabake
from support.converter import convert_model
from support.files import lora_pair, write_peft, write_safetensors
from support.language_models import stored, weights

TEXT = {
    "vocab_size": 72,
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
}
LAYER = {
    "self_attn.q_proj": (32, 32),
    "self_attn.k_proj": (16, 32),
    "self_attn.v_proj": (16, 32),
    "self_attn.o_proj": (32, 32),
    "mlp.gate_proj": (56, 32),
    "mlp.up_proj": (56, 32),
    "mlp.down_proj": (32, 56),
}
FILES = {"model": (), "mmproj": ("--mmproj",)}


def under(roots, modules):
    return {f"{root}.{name}": shape for root in roots for name, shape in modules.items()}


def converted(folder, tensors, config, stubs):
    folder.mkdir()
    write_safetensors(folder / "model.safetensors", {name: one.astype(np.float32) for name, one in tensors.items()})
    (folder / "config.json").write_text(json.dumps(config))
    return {role: convert_model(folder, folder / f"{role}.gguf", *flags, stubs=stubs) for role, flags in FILES.items()}


def assert_commutes(tmp_path, base, changes, config, adapter, stubs=None):
    files = converted(tmp_path / "base", base, config, stubs)
    merged = {name: one + 1.5 * changes.get(name, 0) for name, one in base.items()}

    lorabake.apply_lora(files, adapter, tmp_path / "ours")

    for path in converted(tmp_path / "merged", merged, config, stubs).values():
        ours, expected = stored(tmp_path / "ours" / path.name), stored(path)
        assert ours.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(ours[name], values, rtol=0, atol=1e-7, err_msg=name)


def pairs(modules, **options):
    made = [
        lora_pair(name, *shape, seed=seed, deviation=0.1, **options)
        for seed, (name, shape) in enumerate(modules.items())
    ]
    return {key: one for factors, _ in made for key, one in factors.items()}, [change for _, change in made]


def test_voxcpm2(tmp_path):
    projections = [
        "enc_to_lm_proj",
        "lm_to_dit_proj",
        "res_to_dit_proj",
        "fusion_concat_proj",
        "stop_proj",
        "stop_head",
    ]
    estimator = dict.fromkeys(["in_proj", "cond_proj", "out_proj"], (32, 24))
    modules = under(["base_lm.layers.0", "residual_lm.layers.0", "feat_decoder.estimator.decoder.layers.0"], LAYER)
    modules |= under(["feat_decoder.estimator"], estimator) | dict.fromkeys(projections, (32, 40))
    others = under(["feat_encoder.encoder.layers.0"], LAYER) | {"base_lm.embed_tokens": (72, 32)}
    base = weights({f"{name}.weight": shape for name, shape in (modules | others).items()})
    tower = {"hidden_dim": 32, "ffn_dim": 56, "num_heads": 4, "num_layers": 1, "kv_channels": 8}
    config = {"architecture": "voxcpm2", "lm_config": TEXT, "dit_config": tower, "encoder_config": tower}
    config |= {"residual_lm_no_rope": True, "audio_vae_config": {"encoder_dim": 8}}

    factors, changes = pairs(modules, suffixes=("lora_A", "lora_B"))
    leaves = [name.rpartition(".")[2] for name in LAYER]
    lora = {"r": 4, "alpha": 6, "enable_lm": True, "enable_dit": True, "enable_proj": True}
    lora |= {
        "target_modules_lm": leaves,
        "target_modules_dit": [*leaves, *estimator],
        "target_proj_modules": projections,
    }
    (tmp_path / "adapter").mkdir()
    write_safetensors(tmp_path / "adapter" / "lora_weights.safetensors", factors)
    (tmp_path / "adapter" / "lora_config.json").write_text(json.dumps({"lora_config": lora}))

    by_tensor = {f"{name}.weight": change for name, change in zip(modules, changes, strict=True)}
    without_audio_vae = {"generate_extra_tensors": lambda self: ()}
    assert_commutes(tmp_path, base, by_tensor, config, tmp_path / "adapter", without_audio_vae)


def test_step_vl_with_an_adapter_in_vllms_names(tmp_path):
    block = "vision_model.transformer.resblocks.0"
    tensors = {
        f"language_model.model.layers.0.{name}": (f"model.layers.0.{name}.weight", shape)
        for name, shape in LAYER.items()
    }
    tensors |= {
        "language_model.lm_head": ("lm_head.weight", (72, 32)),
        f"{block}.attn.qkv_proj": (f"{block}.attn.in_proj_weight", (72, 24)),
        f"{block}.attn.out_proj": (f"{block}.attn.out_proj.weight", (24, 24)),
        f"{block}.mlp.fc1": (f"{block}.mlp.c_fc.weight", (40, 24)),
        f"{block}.mlp.fc2": (f"{block}.mlp.c_proj.weight", (24, 40)),
        "vit_large_projector": ("vit_large_projector.weight", (32, 48)),
    }
    # The converter insists on the published tower's sizes, and does not compare them with the tensors.
    tower = {"width": 1536, "layers": 47, "heads": 16, "image_size": 728, "patch_size": 14}
    config = {"architectures": ["StepVLForConditionalGeneration"], "understand_projector_stride": 2}
    config |= {"text_config": TEXT, "vision_config": tower}
    factors, changes = pairs({module: shape for module, (_, shape) in tensors.items()})
    adapter = write_peft(tmp_path / "adapter", factors, r=4, lora_alpha=6)
    shapes = dict(tensors.values())
    assert_commutes(tmp_path, weights(shapes), dict(zip(shapes, changes, strict=True)), config, adapter)
