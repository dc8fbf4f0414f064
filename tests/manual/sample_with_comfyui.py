"""Checks, family by family, that ComfyUI samples from a merged model what it samples with the live adapter.

    python tests/manual/sample_with_comfyui.py COMFYUI FOLDER [FAMILY ...]

COMFYUI is a checkout with ComfyUI-GGUF in its custom_nodes, and the Python that runs this has its requirements.
The models are ComfyUI's own classes, narrow and with random weights. ComfyUI must recognise each file, but is then told
its sizes, many of which it would take for granted. Each figure is the distance from the live adapter's latent, as a
share of the adapter's effect.
"""

import argparse
import functools
import importlib.util
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

import lorabake


class Model(NamedTuple):
    kind: str  # in comfy.supported_models
    config: dict
    latents: list  # shapes: the video's and the audio's, or just one
    text: int  # the width of the prompt's embedding
    extras: dict = {}  # noqa: RUF012 (further conditioning, by its shape)
    to_diffusers: tuple = ()  # ComfyUI's function for diffusers' names, where it has one, and its argument


VIDEO, IMAGE, WIDE_IMAGE = [(1, 16, 2, 4, 4)], [(1, 16, 4, 4)], [(1, 128, 2, 2)]
HEADS = {"attention_head_dim": 128, "num_attention_heads": 1}
HUNYUAN = {"image_model": "hunyuan_video", "context_in_dim": 64, "hidden_size": 128, "num_heads": 1, "depth": 1}
HUNYUAN |= {"mlp_ratio": 4.0, "axes_dim": [16, 56, 56], "theta": 256, "qkv_bias": True, "byt5": False}
HUNYUAN |= {"meanflow": False, "meanflow_sum": False, "guidance_embed": False}

# fmt: off
MODELS = {
    "MiniMax H3": Model("MiniMaxH3", HEADS | {
        "image_model": "minimax_h3", "hidden_size": 64, "num_layers": 1, "token_refiner_num_layers": 1,
        "num_attention_heads": 2, "ffn_hidden_size": 96, "text_dim": 96, "time_embed_hidden_size": 64,
        "time_embed_dim": 32}, [(1, 24, 2, 4, 4), (1, 32, 2, 8)], 96),
    "LTX-2": Model("LTXAV", {
        "image_model": "ltxav", "num_layers": 1, "attention_head_dim": 16, "cross_attention_dim": 512,
        "audio_attention_head_dim": 8, "audio_cross_attention_dim": 256, "caption_channels": 64,
        "connector_num_attention_heads": 2, "connector_attention_head_dim": 32, "connector_num_layers": 1,
        }, [(1, 128, 2, 2, 2), (1, 8, 4, 16)], 128),
    "Krea 2": Model("Krea2", {
        "image_model": "krea2", "features": 256, "heads": 2, "kvheads": 1, "layers": 1, "txtdim": 128, "txtlayers": 3,
        "txtheads": 1, "txtkvheads": 1}, [(1, 16, 1, 4, 4)], 384, to_diffusers=("krea2_to_diffusers", {"layers": 1})),
    "Anima": Model("Anima", {
        "image_model": "anima", "max_img_h": 240, "max_img_w": 240, "max_frames": 128, "in_channels": 16,
        "out_channels": 16, "patch_spatial": 2, "patch_temporal": 1, "model_channels": 128, "num_blocks": 1,
        "num_heads": 1, "crossattn_emb_channels": 32, "pos_emb_cls": "rope3d", "use_adaln_lora": True,
        "adaln_lora_dim": 32, "rope_enable_fps_modulation": False}, [(1, 16, 1, 4, 4)], 32),
    "Ideogram 4": Model("Ideogram4", HEADS | {
        "image_model": "ideogram4", "attention_head_dim": 256, "num_layers": 1, "intermediate_size": 96,
        "adaln_dim": 32, "llm_features_dim": 64}, WIDE_IMAGE, 64),
    "AuraFlow": Model("AuraFlow", {
        "cond_seq_dim": 64, "dim": 64, "global_conddim": 64, "n_heads": 2, "n_layers": 2, "n_double_layers": 1,
        "max_seq": 16}, [(1, 4, 4, 4)], 64,
        to_diffusers=("auraflow_to_diffusers", {"n_layers": 2, "n_double_layers": 1})),
    "ACE-Step 1.5": Model("ACEStep15", {
        "audio_model": "ace1.5", "hidden_size": 128, "text_hidden_dim": 64, "num_dit_layers": 1, "num_lyric_layers": 1,
        "num_timbre_layers": 1, "num_tokenizer_layers": 1, "num_heads": 1, "num_kv_heads": 1, "intermediate_size": 96,
        "fsq_dim": 128, "encoder_hidden_size": 128, "encoder_intermediate_size": 96, "encoder_num_heads": 1,
        }, [(1, 64, 10)], 64, {"conditioning_lyrics": (1, 5, 64)}),
    "HunyuanVideo 1.5": Model("HunyuanVideo15", HUNYUAN | {
        "in_channels": 65, "out_channels": 32, "patch_size": [1, 1, 1], "vec_in_dim": None, "depth_single_blocks": 0,
        "use_cond_type_embedding": True, "vision_in_dim": 64}, [(1, 32, 2, 2, 2)], 64, {"pooled_output": (1, 32)}),
    "HiDream": Model("HiDream", HEADS | {
        "image_model": "hidream", "patch_size": 2, "in_channels": 16, "out_channels": 16, "num_layers": 1,
        "num_single_layers": 1, "caption_channels": [64, 64], "text_emb_dim": 32, "axes_dims_rope": [64, 32, 32],
        "llama_layers": [0, 1], "num_activated_experts": 4,
        }, IMAGE, 64, {"pooled_output": (1, 32), "conditioning_llama3": (1, 2, 5, 64)}),
    "ERNIE-Image": Model("ErnieImage", {
        "image_model": "ernie", "hidden_size": 128, "num_attention_heads": 1, "num_layers": 1, "ffn_hidden_size": 96,
        "text_in_dim": 64}, WIDE_IMAGE, 64),
    "Kandinsky 5": Model("Kandinsky5", {
        "image_model": "kandinsky5", "in_text_dim": 64, "in_text_dim2": 32, "time_dim": 32, "model_dim": 128,
        "ff_dim": 96, "num_text_blocks": 1, "num_visual_blocks": 1}, VIDEO, 64, {"pooled_output": (1, 32)}),
    "Lens": Model("Lens", {
        "image_model": "lens", "num_layers": 1, "num_attention_heads": 3, "enc_hidden_dim": 32}, WIDE_IMAGE, 128),
    "Wan": Model("WAN21_T2V", {
        "image_model": "wan2.1", "model_type": "t2v", "dim": 128, "num_heads": 1, "ffn_dim": 96, "num_layers": 1,
        "text_dim": 64}, VIDEO, 64),
    "Z-Image": Model("ZImage", {
        "image_model": "lumina2", "in_channels": 16, "dim": 384, "cap_feat_dim": 64, "n_layers": 1, "n_heads": 3,
        "n_refiner_layers": 1, "n_kv_heads": 3, "qk_norm": True, "axes_dims": [32, 48, 48], "ffn_dim_multiplier": 8 / 3,
        "z_image_modulation": True, "time_scale": 1000.0, "pad_tokens_multiple": 32}, IMAGE, 64),
    "Qwen-Image": Model("QwenImage", HEADS | {
        "image_model": "qwen_image", "num_layers": 1, "joint_attention_dim": 64}, [(1, 16, 1, 4, 4)], 64),
    "SD3": Model("SD3", {
        "in_channels": 16, "out_channels": 16, "patch_size": 2, "depth": 2, "input_size": None, "adm_in_channels": 32,
        "num_patches": 16, "pos_embed_max_size": 4, "pos_embed_scaling_factor": None,
        "context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 64, "out_features": 128}},
        }, IMAGE, 64, {"pooled_output": (1, 32)}),
    "HunyuanVideo": Model("HunyuanVideo", HUNYUAN | {
        "in_channels": 16, "out_channels": 16, "patch_size": [1, 2, 2], "vec_in_dim": 32, "depth_single_blocks": 1,
        "use_cond_type_embedding": False, "vision_in_dim": None}, VIDEO, 64, {"pooled_output": (1, 32)}),
}
# fmt: on
LIMITS = {"safetensors": 1e-3, "diffusers' names": 1e-3, "to GGUF": 0.1, "to Q8_0": 0.25, "GGUF to Q8_0": 0.25}


def import_comfyui(root):
    """The package `comfy`, on the CPU, and ComfyUI-GGUF's loader node."""
    sys.path.insert(0, str(root))
    importlib.import_module("comfy.cli_args").args.cpu = True
    for name in ("sd", "sample", "nested_tensor"):
        importlib.import_module(f"comfy.{name}")
    spec = importlib.util.spec_from_file_location("comfy_gguf", root / "custom_nodes" / "ComfyUI-GGUF" / "__init__.py")
    pack = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(pack)
    anima = sys.modules["comfy.ldm.anima.model"]  # whose sizes are no part of a config
    sizes = {"source_dim": 32, "target_dim": 32, "model_dim": 32, "num_layers": 1, "num_heads": 2}
    anima.LLMAdapter = functools.partial(anima.LLMAdapter, **sizes)
    return sys.modules["comfy"], pack.nodes.UnetLoaderGGUF()


class Trial:
    """One family's model, in files and in ComfyUI."""

    def __init__(self, comfy, gguf_loader, model, folder):
        self.comfy, self.gguf_loader, self.model, self.folder = comfy, gguf_loader, model, folder
        comfy.model_detection.model_config_from_unet_config = self.configured
        config = self.configured(model.config)
        config.set_inference_dtype(torch.float32, None)
        network = config.get_model({}).diffusion_model
        torch.manual_seed(0)
        self.weights = {name: random_weight(name, tensor.shape) for name, tensor in network.state_dict().items()}
        self.linear = [f"{name}.weight" for name, each in network.named_modules() if isinstance(each, torch.nn.Linear)]
        if model.kind == "Krea2":  # its files call them so
            self.weights = {name.replace("norm.weight", "norm.scale"): each for name, each in self.weights.items()}
        self.wide = self.saved("f32", {name: tensor.float() for name, tensor in self.weights.items()})
        self.narrow = self.saved("bf16", self.weights)

    def configured(self, detected, *_, **__):
        assert all(detected.get(key) == self.model.config.get(key) for key in ("image_model", "audio_model")), detected
        config = getattr(self.comfy.supported_models, self.model.kind)(dict(self.model.config))
        config.unet_config |= self.model.config
        return config

    def saved(self, name, tensors):
        save_file(tensors, self.folder / f"{name}.safetensors")
        return self.folder / f"{name}.safetensors"

    def adapter(self, modules):
        """Of rank 2 and alpha 3. `modules` gives the stored weight of each."""
        tensors = {}
        for module, name in modules.items():
            rows, columns = self.weights[name].shape
            tensors[f"{module}.lora_down.weight"] = torch.randn(2, columns) * columns**-0.5
            tensors[f"{module}.lora_up.weight"] = torch.randn(rows, 2) * 0.15
            tensors[f"{module}.alpha"] = torch.tensor(3.0)
        return tensors

    def diffusers_modules(self):
        function, config = self.model.to_diffusers
        names = getattr(self.comfy.utils, function)(config).items()
        stored = {name: target if isinstance(target, str) else target[0] for name, target in names}
        # Each stored weight once, since ComfyUI has two spellings of some.
        first = {target: name for name, target in reversed(stored.items()) if target in self.linear}
        return {f"transformer.{name.removesuffix('.weight')}": target for target, name in first.items()}

    def sampled(self, path, adapter=None):
        comfy, model = self.comfy, self.model
        if path.suffix == ".gguf":
            sys.modules["folder_paths"].add_model_folder_path("diffusion_models", str(path.parent), is_default=True)
            (patcher,) = self.gguf_loader.load_unet(path.name)
        else:
            patcher = comfy.sd.load_diffusion_model(str(path))
        if adapter:
            patcher, _ = comfy.sd.load_lora_for_models(patcher, None, adapter, 1.0, 0.0)
        torch.manual_seed(1)
        extras = {name: torch.randn(shape) for name, shape in model.extras.items()}
        prompt = [[torch.randn(1, 5, model.text), extras]]
        noise = [torch.randn(shape) for shape in model.latents]
        noise, empty = (
            comfy.nested_tensor.NestedTensor(parts) if parts[1:] else parts[0]
            for parts in (noise, [torch.zeros_like(each) for each in noise])
        )
        settings = {"steps": 2, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "seed": 1}
        latent = comfy.sample.sample(patcher, noise, positive=prompt, negative=prompt, latent_image=empty, **settings)
        return torch.cat([each.flatten().float() for each in latent.unbind()])

    def merged(self, model, adapter, name, strength=1.0, **options):
        request = lorabake.Adapter(self.saved("adapter", adapter), strength)
        lorabake.apply_lora(model, request, self.folder / name, overwrite=True, **options)
        return self.folder / name

    def distances(self):
        plain = self.sampled(self.wide)

        def compare(adapter, paths):
            live = self.sampled(self.wide, adapter)
            assert (live - plain).norm() > 0.01 * plain.norm(), "the adapter does next to nothing"
            return {route: float((self.sampled(path) - live).norm() / (live - plain).norm()) for route, path in paths}

        own = self.adapter({"lora_unet_" + name[: -len(".weight")].replace(".", "_"): name for name in self.linear})
        half = self.merged(self.narrow, own, "half.gguf", 0.5, type="f16")
        paths = {
            "safetensors": self.merged(self.wide, own, "merged.safetensors"),
            "to GGUF": self.merged(self.narrow, own, "converted.gguf"),
            "to Q8_0": self.merged(self.narrow, own, "quantized.gguf", type="q8_0"),
            "GGUF to Q8_0": self.merged(half, own, "requantized.gguf", 0.5, type="q8_0"),
        }
        result = compare(own, paths.items())
        if self.model.to_diffusers:
            other = self.adapter(self.diffusers_modules())
            result |= compare(other, [("diffusers' names", self.merged(self.wide, other, "other.safetensors"))])
        return result


def random_weight(name, shape):
    is_norm = len(shape) == 1 and not name.endswith("bias")
    deviation = 0.1 if len(shape) < 2 else shape[1:].numel() ** -0.5
    return (torch.randn(shape) * deviation + is_norm).bfloat16()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comfyui", type=Path)
    parser.add_argument("folder", type=Path, help="where the models go")
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=f"any of: {', '.join(MODELS)}")
    arguments = parser.parse_args()
    comfy, gguf_loader = import_comfyui(arguments.comfyui.resolve())
    failed = []
    for family in arguments.families or MODELS:
        folder = arguments.folder.resolve() / family
        folder.mkdir(parents=True, exist_ok=True)
        with torch.inference_mode():
            distances = Trial(comfy, gguf_loader, MODELS[family], folder).distances()
        print(f"{family}: " + ", ".join(f"{route} {value:.1e}" for route, value in distances.items()), flush=True)
        failed += [f"{family}, {route}" for route, value in distances.items() if not value < LIMITS[route]]
    return f"Too far: {'; '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
