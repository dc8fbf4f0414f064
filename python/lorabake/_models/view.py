"""A model's names, shapes and metadata, wherever its bytes lie, and what kind of model they show it to be."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias

from lorabake import _core
from lorabake._base.errors import LorabakeError
from lorabake._base.names import ARCHITECTURE_KEY, ORIGINAL_SHAPE_KEY, TEXT_CONFIGS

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

# Only llama.cpp's converter writes these names.
_LLAMA_CPP_NAME = re.compile(r"((enc|dec|v|a)\.[\w.]*)?blk\.\d|token_embd\.")
# Trainers use these too, as Meta does `output.weight`, so they count only in a GGUF that names an architecture.
_SHARED_NAME = re.compile(r"output\.weight$|(v|a|mm|resampler)\.")
_TRANSFORMERS_NAME = re.compile(r"(\w+\.){0,2}(embed_tokens|lm_head|wte|word_embeddings)\.|model\.layers\.\d|h\.\d")
_TRANSFORMERS_FIELDS = ("architectures", "architecture", "model_type")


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
        if self.format != "safetensors" and self._has_name(_LLAMA_CPP_NAME):
            return "llama.cpp"
        if self.format == "gguf":
            return "llama.cpp" if self.gguf_architecture and self._has_name(_SHARED_NAME) else "other"
        if self.role not in (MAIN_ROLE, MMPROJ_ROLE):
            return "other"
        is_from_diffusers = "_class_name" in self.config
        has_its_config = not is_from_diffusers and any(key in self.config for key in _TRANSFORMERS_FIELDS)
        return "transformers" if has_its_config or self._has_name(_TRANSFORMERS_NAME) else "other"

    @property
    def gguf_architecture(self) -> str | None:
        """A GGUF's `general.architecture`, whichever program wrote it."""
        name = self.metadata.get(ARCHITECTURE_KEY)
        return name if self.format == "gguf" and isinstance(name, str) else None

    @property
    def llama_cpp_architecture(self) -> str | None:
        """The architecture of a model of llama.cpp's kind. None for other kinds, and where the metadata lacks it."""
        return self.gguf_architecture if self.kind == "llama.cpp" else None

    @property
    def model_type(self) -> str | None:
        """The config's `model_type`. A multimodal model's language model has its own, in `text_config`."""
        name = self.config.get("model_type")
        return name if isinstance(name, str) else None

    @property
    def text_config(self) -> Mapping[str, Any]:
        """The config of the language model, which a multimodal model nests in its own."""
        for key in TEXT_CONFIGS:
            if isinstance(section := self.config.get(key), Mapping):
                return {"model_type": self.config.get("model_type", ""), **section}
        return self.config

    def original_shape(self, name: str) -> tuple[int, ...]:
        """A tensor's shape before ComfyUI-GGUF cut it into rows of 256 for the K-quants; otherwise the stored one."""
        stored, recorded = self.tensors[name].shape, self.metadata.get(ORIGINAL_SHAPE_KEY + name)
        if recorded is None:
            return stored
        is_shape = isinstance(recorded, (list, tuple)) and all(isinstance(size, int) and size > 0 for size in recorded)
        if not is_shape or math.prod(recorded) != math.prod(stored):
            raise LorabakeError(
                "invalid_file",
                f"{self.label}: {ORIGINAL_SHAPE_KEY}{name} is {recorded!r}, which is no shape for a tensor stored as "
                f"{list(stored)}. Convert or download the model again.",
            )
        return tuple(recorded)

    def are_copies(self, first: str, second: str) -> bool:
        """Whether two tensors hold the same bytes. Nothing else in a view reads any."""
        return _core.same_bytes(self.tensors[first], self.tensors[second])

    def _has_name(self, pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.match, self.tensors))
