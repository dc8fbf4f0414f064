"""A tiny Donut, with the checkpoint's names or vLLM's on either side."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lorabake
from support import tiny_transformers as tiny
from support.files import lora_pair, write_peft

PACKED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "self.qkv": ("self.query", "self.key", "self.value")}


@pytest.fixture
def donut(tmp_path):
    encoder = {
        "model_type": "donut-swin",
        "image_size": 32,
        "embed_dim": 12,
        "depths": [2, 1],
        "num_heads": [2, 4],
        "window_size": 4,
    }
    decoder = {
        "model_type": "mbart",
        "vocab_size": 72,
        "d_model": 24,
        "decoder_layers": 2,
        "decoder_attention_heads": 4,
        "decoder_ffn_dim": 40,
        "max_position_embeddings": 16,
        "is_decoder": True,
        "add_cross_attention": True,
        "scale_embedding": True,
    }
    model = tiny.build("VisionEncoderDecoderModel", encoder=encoder, decoder=decoder)
    model.save_pretrained(tmp_path / "base")
    return model


def logits(model):
    pixels = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        return model(pixel_values=pixels, decoder_input_ids=torch.tensor([[3, 9, 27, 50]])).logits


def assert_same_logits(folder, expected, plain):
    assert (expected - plain).abs().max() > 1e-3
    torch.testing.assert_close(
        logits(transformers.VisionEncoderDecoderModel.from_pretrained(folder)), expected, atol=2e-6, rtol=0
    )


def part_names(name):
    """The three tensors that vLLM packs into this one, if any."""
    return [
        name.replace(f".{packed}.", f".{part}.")
        for packed, parts in PACKED.items()
        if f".{packed}." in name
        for part in parts
    ]


def packed_names(names):
    return [
        name.replace(f".{parts[0]}.", f".{packed}.")
        for name in names
        for packed, parts in PACKED.items()
        if f".{parts[0]}." in name
    ]


@pytest.mark.parametrize("skip", [("lm_head",), ()], ids=["tied", "untied by the adapter"])
def test_stock_checkpoint(tmp_path, donut, skip):
    plain = logits(donut)
    adapted = tiny.adapt(donut, skip, pairs_only=True)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)

    lorabake.apply_lora(tmp_path / "base", tmp_path / "adapter", tmp_path / "merged")

    assert_same_logits(tmp_path / "merged", logits(adapted), plain)


def test_checkpoint_in_vllms_names(tmp_path, donut):
    plain = logits(donut)
    adapted = tiny.adapt(donut, ("lm_head",), pairs_only=True)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    tensors = load_file(tmp_path / "base" / "model.safetensors")
    for name in packed_names(list(tensors)):
        tensors[name] = torch.cat([tensors.pop(part) for part in part_names(name)])
    shutil.copytree(tmp_path / "base", tmp_path / "packed")
    save_file(tensors, tmp_path / "packed" / "model.safetensors")

    lorabake.apply_lora(tmp_path / "packed", tmp_path / "adapter", tmp_path / "merged")

    unpacked = {}
    for name, tensor in load_file(tmp_path / "merged" / "model.safetensors").items():
        parts = part_names(name) or [name]
        unpacked |= {part: piece.clone() for part, piece in zip(parts, tensor.chunk(len(parts)), strict=True)}
    save_file(unpacked, tmp_path / "merged" / "model.safetensors", {"format": "pt"})
    assert_same_logits(tmp_path / "merged", logits(adapted), plain)


def test_adapter_in_vllms_names(tmp_path, donut):
    plain = logits(donut)
    parameters, factors = donut.state_dict(), {}
    for seed, name in enumerate(packed_names(name for name in parameters if name.endswith(".weight"))):
        rows, columns = parameters[part_names(name)[0]].shape
        pair, change = lora_pair(name.removesuffix(".weight"), 3 * rows, columns, seed=seed, deviation=0.3)
        factors |= pair
        for part, piece in zip(part_names(name), torch.from_numpy(1.5 * change).chunk(3), strict=True):
            parameters[part] += piece
    adapter = write_peft(tmp_path / "adapter", factors, r=4, lora_alpha=6)

    lorabake.apply_lora(tmp_path / "base", adapter, tmp_path / "merged")

    assert_same_logits(tmp_path / "merged", logits(donut), plain)
