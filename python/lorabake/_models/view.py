"""A model's names, shapes and metadata, wherever its bytes lie, and what kind of model they show it to be."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias

from lorabake import _core
from lorabake._base.names import ARCHITECTURE_KEY

# A role is a model's place in a run. A model that is given alone has the main one.
MAIN_ROLE = "model"
DENOISER_ROLE = "diffusion_model"
HIGH_NOISE_ROLE = "high_noise_diffusion_model"
ENCODER_ROLES = ("clip_l", "clip_g", "t5xxl")
LLM_ROLE = "llm"  # a language model that serves as text encoder
MMPROJ_ROLE = "mmproj"
ROLES = (MAIN_ROLE, DENOISER_ROLE, HIGH_NOISE_ROLE, *ENCODER_ROLES, LLM_ROLE, MMPROJ_ROLE)

TensorKey: TypeAlias = tuple[str, str]  # a model's role, and a tensor's name in it

Kind = Literal[
    "llama.cpp",  # has the tensor names, and so the row orders, of llama.cpp's converter
    "transformers",  # a checkpoint of that library, given as a model and not as a pipeline's text encoder
    "other",  # denoisers, text encoders, GGUF files in a trainer's names, and whatever is unknown
]


@dataclass(frozen=True)
class ModelView:
    """One model, with its shards or splits taken together."""

    role: str
    label: str  # how messages name it
    format: Literal["gguf", "safetensors", "memory"]  # arrays that come with a GGUF's metadata are "gguf"
    tensors: Mapping[str, _core.Tensor]
    metadata: Mapping[str, Any] = field(default_factory=dict)  # GGUF key-values, or safetensors' `__metadata__`
    config: Mapping[str, Any] = field(default_factory=dict)  # config.json, where there is one
    is_folder: bool = False  # its config can be rewritten, so it can be untied or grow its vocabulary

    @cached_property
    def kind(self) -> Kind:
        """Whose conventions the tensors follow. Names decide, since other programs write GGUF and its keys too."""
        return self.for_core().kind()

    @property
    def gguf_architecture(self) -> str | None:
        """A GGUF's `general.architecture`, whichever program wrote it."""
        name = self.metadata.get(ARCHITECTURE_KEY)
        return name if self.format == "gguf" and isinstance(name, str) else None

    @property
    def llama_cpp_architecture(self) -> str | None:
        """The architecture of a model of llama.cpp's kind. None for other kinds, and where the metadata lacks it."""
        return self.gguf_architecture if self.kind == "llama.cpp" else None

    def for_core(self) -> _core.ModelView:
        """With the tensors as they are now: a Switcher gives them other sources."""
        tensors = list(self.tensors.values())
        return _core.ModelView(self.role, self.label, self.format, tensors, self.metadata, self.config, self.is_folder)
