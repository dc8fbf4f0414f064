"""Each LyCORIS algorithm against the trainer's own forward pass, which is the truth where its merge disagrees."""

import copy

import pytest
import torch
from lycoris.modules.boft import ButterflyOFTModule
from lycoris.modules.diag_oft import DiagOFTModule
from lycoris.modules.full import FullModule
from lycoris.modules.glora import GLoRAModule
from lycoris.modules.ia3 import IA3Module
from lycoris.modules.locon import LoConModule
from lycoris.modules.loha import LohaModule
from lycoris.modules.lokr import LokrModule
from lycoris.modules.norms import NormModule
from safetensors.torch import load_file, save_file

import lorabake

LAYERS = {
    "linear": (lambda: torch.nn.Linear(96, 64), (5, 96)),
    "conv1d": (lambda: torch.nn.Conv1d(96, 64, 3), (2, 96, 6)),
    "conv2d": (lambda: torch.nn.Conv2d(96, 64, 3, padding=1), (2, 96, 5, 4)),
    "conv3d": (lambda: torch.nn.Conv3d(96, 64, (2, 3, 3)), (2, 96, 3, 4, 4)),
    "norm": (lambda: torch.nn.LayerNorm(96), (5, 96)),
}
WEIGHTS = ("linear", "conv1d", "conv2d", "conv3d")
CONVOLUTIONS = WEIGHTS[1:]
BY_CHANNEL = {"weight_decompose": True, "wd_on_out": False, "wd_on_output": False}

FORMS = {
    "locon": (LoConModule, {}, WEIGHTS),
    "locon-rank-stabilised": (LoConModule, {"rs_lora": True}, ["linear"]),
    "locon-tucker": (LoConModule, {"use_tucker": True}, CONVOLUTIONS),
    "locon-dora": (LoConModule, {"weight_decompose": True}, WEIGHTS),
    "locon-dora-by-channel": (LoConModule, BY_CHANNEL, WEIGHTS),
    "loha": (LohaModule, {}, WEIGHTS),
    "loha-tucker": (LohaModule, {"use_tucker": True}, CONVOLUTIONS),
    "loha-dora": (LohaModule, {"weight_decompose": True}, ["linear", "conv2d"]),
    "lokr": (LokrModule, {}, WEIGHTS),
    "lokr-both-factored": (LokrModule, {"decompose_both": True}, ["linear", "conv2d"]),
    "lokr-whole": (LokrModule, {"full_matrix": True}, ["linear", "conv2d"]),
    "lokr-tucker": (LokrModule, {"use_tucker": True}, CONVOLUTIONS),
    "lokr-dora-by-channel": (LokrModule, BY_CHANNEL, ["linear", "conv2d"]),
    "glora": (GLoRAModule, {}, ["linear", "conv2d"]),
    "ia3": (IA3Module, {}, ["linear", "conv2d"]),
    "ia3-on-input": (IA3Module, {"train_on_input": True}, ["linear", "conv2d"]),
    "oft": (DiagOFTModule, {}, ["linear", "conv2d"]),
    "oft-limited-rescaled": (DiagOFTModule, {"constraint": 0.003, "rescaled": True}, ["linear", "conv2d"]),
    "boft": (ButterflyOFTModule, {}, ["linear", "conv2d"]),
    "boft-limited-rescaled": (ButterflyOFTModule, {"constraint": 0.003, "rescaled": True}, ["linear", "conv2d"]),
    "full": (FullModule, {}, ["linear", "conv2d"]),
    "norm": (NormModule, {}, ["norm"]),
}
# With DoRA or a rescale, LyCORIS's multiplier does not lead back to the base, and ours does: see docs/algorithms.md.
CASES = [
    (form, layer, strength)
    for form, (_, options, layers) in FORMS.items()
    for layer in layers
    for strength in ([1] if {"weight_decompose", "rescaled"} & set(options) else [1, 0.5, -1])
]


@pytest.mark.parametrize(("form", "layer_name", "strength"), CASES)
@torch.no_grad()
def test_the_merged_layer_gives_the_trainers_output(form, layer_name, strength, tmp_path):
    torch.manual_seed(0)
    (kind, options, _), (make_layer, input_shape) = FORMS[form], LAYERS[layer_name]
    trained, inputs = make_layer(), torch.randn(input_shape)
    plain = copy.deepcopy(trained)
    save_file({f"my_block.0.{key}": value for key, value in plain.state_dict().items()}, tmp_path / "base.safetensors")
    adapter = kind("lycoris_my_block_0", trained, multiplier=strength, lora_dim=3, alpha=5, **options).eval()
    adapter.apply_to()
    for parameter in adapter.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    saved = {f"lycoris_my_block_0.{key}": value.contiguous() for key, value in adapter.state_dict().items()}
    save_file(saved, tmp_path / "adapter.safetensors")
    expected, unadapted = trained(inputs), plain(inputs)

    paths = [tmp_path / f"{name}.safetensors" for name in ("base", "adapter", "merged")]
    lorabake.apply_lora(*paths, strength=strength)

    plain.load_state_dict({key.removeprefix("my_block.0."): value for key, value in load_file(paths[2]).items()})
    assert (expected - unadapted).abs().max() > 0.01
    torch.testing.assert_close(plain(inputs), expected, rtol=0, atol=5e-6 * float(expected.abs().max()))
