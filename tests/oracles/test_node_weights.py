"""The ComfyUI nodes' twin of a module, with tensors that are tagged as ComfyUI-GGUF tags them."""

import gguf
import numpy as np
import torch
from comfyui_lorabake.stack import MODEL_PREFIX, Lora, bake
from comfyui_lorabake.weights import read_weights, twin_with

from support.diffusion_adapters import kohya_pair
from support.files import kept, normal, quantize

Q8_0, SHAPE = gguf.GGMLQuantizationType.Q8_0, (32, 16, 3, 3)


class Tagged(torch.Tensor):
    def detach(self):
        return self


def convolution():
    """Its weight is cut into rows of 256."""
    weight = torch.tensor(quantize(normal(1, 18, 256), "Q8_0")).as_subclass(Tagged)
    weight.tensor_type, weight.tensor_shape = Q8_0, torch.Size(SHAPE)
    layer = torch.nn.Module()
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return layer


def values(weight):
    return gguf.dequantize(weight.as_subclass(torch.Tensor).numpy(), weight.tensor_type).reshape(weight.tensor_shape)


def test_the_twin_has_the_new_weights_and_shares_the_rest_without_changing_the_original():
    module = torch.nn.ModuleDict({"conv": convolution(), "proj": torch.nn.Linear(24, 8), "rest": torch.nn.Linear(3, 5)})
    module.config, module.run = (setting for setting in ()), module.proj.forward  # a generator cannot be copied
    base, base_proj = values(module.conv.weight), module.proj.weight.detach().clone()
    (for_conv, change), (for_proj, proj_change) = kohya_pair("unet.conv", SHAPE), kohya_pair("unet.proj", (8, 24))

    changed, _ = bake(*read_weights(module, MODEL_PREFIX), [Lora(for_conv | for_proj, 1, 0)], False)
    twin = twin_with(module, MODEL_PREFIX, changed)
    assert type(twin.conv.weight) is Tagged
    assert abs(kept(base, values(twin.conv.weight), change) - 1) < 0.01
    np.testing.assert_allclose((twin.proj.weight - base_proj).detach(), proj_change, atol=1e-6)
    assert twin.run.__self__ is twin.proj
    assert twin.rest.weight.data_ptr() == module.rest.weight.data_ptr()

    twin.to(torch.float64)
    assert module.rest.weight.dtype == torch.float32
    np.testing.assert_array_equal(values(module.conv.weight), base)
    assert torch.equal(module.proj.weight, base_proj)
