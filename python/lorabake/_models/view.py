"""What the families may know of a model: names, shapes and metadata, wherever the bytes lie."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lorabake._core import Tensor

# The role of a model that is given alone, or with `-m`.
MAIN_ROLE = "model"
DENOISER_ROLE = "diffusion_model"
HIGH_NOISE_ROLE = "high_noise_diffusion_model"
ENCODER_ROLES = ("clip_l", "clip_g", "t5xxl")
ROLES = (MAIN_ROLE, DENOISER_ROLE, HIGH_NOISE_ROLE, *ENCODER_ROLES, "mmproj")


@dataclass(frozen=True)
class ModelView:
    """One model, with its shards or splits taken together."""

    role: str
    label: str  # how messages name it
    format: Literal["gguf", "safetensors", "memory"]
    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, Any] = field(default_factory=dict)  # GGUF key-values, or safetensors' `__metadata__`
    config: Mapping[str, Any] = field(default_factory=dict)  # config.json, where there is one
    is_folder: bool = False  # its config can be rewritten, so it can be untied or grow its vocabulary
