"""Text encoders after a merge give what transformers gives with the live PEFT adapter."""

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint

import lorabake
from support import diffusion_models as models
from support.diffusion_adapters import assert_same_effect, merge
from support.diffusion_models import WIDTH, random_weights, under
from support.files import write_gguf, write_safetensors
from support.tiny_transformers import as_torch

TOKENS = torch.tensor([[1, 7, 23, 4, 49]])
CLIP_CONFIG = {"vocab_size": 50, "hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "projection_dim": WIDTH}
CLIP_CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 2, "bos_token_id": 1, "eos_token_id": 49}
T5_CONFIG = {"vocab_size": 50, "d_model": WIDTH, "d_kv": 16, "num_heads": 3, "d_ff": 64, "num_layers": 1}
T5_CONFIG |= {"feed_forward_proj": "gated-gelu"}


def text_clip():
    return transformers.CLIPTextModel(transformers.CLIPTextConfig(**CLIP_CONFIG))


def projecting_clip():
    return transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig(**CLIP_CONFIG))


def whole_clip():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=CLIP_CONFIG, vision_config=vision | {"image_size": 32})
    return transformers.CLIPModel(config)


def t5_encoder():
    return transformers.T5EncoderModel(transformers.T5Config(**T5_CONFIG))


def whole_t5():
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**T5_CONFIG))


def encode(model):
    is_t5 = isinstance(model, transformers.T5PreTrainedModel)
    encoder = model.encoder if is_t5 else model.text_model if isinstance(model, transformers.CLIPModel) else model
    with torch.no_grad():
        return encoder.eval()(input_ids=TOKENS)[0].numpy()


def train(model):
    """Adapts the text encoder's linear layers in place."""
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
        and not name.startswith(("decoder.", "lm_head", "vision_model.", "visual_projection"))
    ]
    torch.manual_seed(1)
    pattern = "|".join(layers)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, lora_alpha=3, target_modules=pattern, init_lora_weights=False)
    )


def in_kohya_style(wrapped, prefix):
    tensors = {}
    for key, values in peft.get_peft_model_state_dict(wrapped).items():
        path, factor, _ = key.removeprefix("base_model.model.").rsplit(".", 2)
        module = prefix + path.replace(".", "_")
        tensors[f"{module}.lora_{'down' if factor == 'lora_A' else 'up'}.weight"] = values.numpy()
        tensors[f"{module}.alpha"] = np.float32(3)
    return tensors


@pytest.mark.parametrize("style", ["PEFT", "kohya"])
@pytest.mark.parametrize("build", [text_clip, projecting_clip, whole_clip, t5_encoder, whole_t5])
def test_model_folder_takes_either_style_of_keys(tmp_path, build, style):
    torch.manual_seed(0)
    model = build()
    model.save_pretrained(tmp_path / "base")
    plain = encode(model)
    wrapped = train(model)
    adapter = tmp_path / "adapter"
    if style == "PEFT":
        wrapped.save_pretrained(adapter)
    else:
        adapter = write_safetensors(tmp_path / "kohya.safetensors", in_kohya_style(wrapped, "lora_te1_"))

    lorabake.apply_lora(tmp_path / "base", adapter, tmp_path / "merged")

    assert_same_effect(encode(type(model).from_pretrained(tmp_path / "merged")), encode(model), plain)


@pytest.mark.parametrize(
    ("stored_prefix", "adapter_prefix"),
    [("conditioner.embedders.1.model.", "lora_te2_"), ("cond_stage_model.model.", "lora_te_")],
    ids=["SDXL", "SD2"],
)
def test_open_clip_inside_a_checkpoint(tmp_path, stored_prefix, adapter_prefix):
    def load(checkpoint):
        model = projecting_clip()
        # For SD2 the converter drops the projection, so it is given a neutral prefix.
        state = as_torch({name.replace(stored_prefix, "clip."): values for name, values in checkpoint.items()})
        model.load_state_dict(convert_open_clip_checkpoint(model, state, prefix="clip."), strict=True)
        return model

    checkpoint = under(stored_prefix, random_weights(models.open_clip()))
    model = load(checkpoint)
    plain = encode(model)

    _, merged = merge(tmp_path, checkpoint, in_kohya_style(train(model), adapter_prefix))

    assert_same_effect(encode(load({name: tensor.values for name, tensor in merged.items()})), encode(model), plain)


def test_t5_in_the_names_of_llama_cpp(tmp_path):
    def load(weights):
        model = t5_encoder()
        model.load_state_dict(as_torch(weights | {"encoder.embed_tokens.weight": weights["shared.weight"]}))
        return model

    weights = random_weights(models.t5_encoder())
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 1)
    stored = {name: name_map.get_name(name, try_suffixes=[".weight"]) for name in weights}
    file = write_gguf(tmp_path / "t5.gguf", {stored[name]: weights[name] for name in weights}, "t5encoder")
    model = load(weights)
    plain = encode(model)

    _, merged = merge(tmp_path, file, in_kohya_style(train(model), "lora_te2_"))

    assert_same_effect(encode(load({name: merged[stored[name]].values for name in weights})), encode(model), plain)
