"""Refuses the tensors of a PEFT adapter that neither its config, nor PEFT's habits, nor its trainer's explain."""

import math
import re
import struct
from collections.abc import Sequence

from lorabake._adapters.modules import Key
from lorabake._adapters.peft.config import PeftConfig
from lorabake._adapters.peft.weights import PeftModule
from lorabake._adapters.targets import ModelTargets
from lorabake._adapters.trainers import Trainer
from lorabake._base.errors import LorabakeError
from lorabake._base.text import quoted
from lorabake._core import Tensor

# PEFT saves a model's input and output embeddings whenever one is adapted or resized, or on request.
_TABLE = re.compile(
    r"(^|\.)((\w*(emb|lm_head)\w*)(\.\w+){0,2}|wte|w|shared|head|\w+_head|output(_layer|_projection)?|decoder|proj_out"
    r"|ff_out|lm_loss|vocab_projector|pred_layer\.proj)\.(weight|bias)$"
)
_ALPHA_TOLERANCE = 0.01  # alpha tensors are often in 16 bits


def check_announced(
    modules: Sequence[PeftModule], config: PeftConfig, trainers: Sequence[Trainer], model: ModelTargets
) -> None:
    """A name that is neither an adapter's nor a parameter's passes, and is refused when it lands nowhere."""
    habits = [re.compile(expression) for trainer in trainers for expression in trainer.unannounced]
    saved = config.saved_modules
    own_parts = re.compile(config.algorithm.parts)
    for module in (module for module in modules if not module.is_saved_copy):
        for suffix, tensor in module.parts.items():
            if own_parts.fullmatch(suffix) or suffix == "factor_scale":
                continue
            if suffix == "magnitude" and "." not in module.name:  # ai-toolkit's DoRA, whose alpha a config must give
                continue
            if any(f"{name}." in f"{tensor.name}." for name in saved) or any(h.fullmatch(tensor.name) for h in habits):
                continue
            if suffix == "alpha" and module.rank:
                _check_alpha(tensor, module, config)
            elif Key.parse(tensor.name).suffix:
                _check_part(tensor, suffix, config)
            elif suffix in ("weight", "bias") or model.parameter(tensor.name):
                _check_whole(tensor, module, config)


def _check_alpha(tensor: Tensor, module: PeftModule, config: PeftConfig) -> None:
    assert module.rank
    alpha = struct.unpack("f", tensor.read_f32())[0] if math.prod(tensor.shape) == 1 else math.nan
    scale = config.scale_for(module.path, module.rank)
    if not math.isclose(alpha / module.rank, scale, rel_tol=_ALPHA_TOLERANCE):
        raise LorabakeError(
            "invalid_config",
            f"{config.fields.label} gives {module.path} the scale {scale:g}, and the tensor {tensor.name} gives it "
            f"{alpha / module.rank:g}. Find the alpha that it was trained with. If that is the tensor's, move the "
            "config out of the folder. If it is the config's, save the weights without the alpha tensors.",
        )


def _check_part(tensor: Tensor, suffix: str, config: PeftConfig) -> None:
    switch = config.algorithm.switched_parts.get(suffix)
    if not switch:
        raise config.disagreement(f"is for {config.algorithm.peft_type}, which has no tensor like {tensor.name}")
    if not config.fields.switch(switch):
        raise config.disagreement(f"does not set {switch}, but the weights hold {tensor.name}")


def _check_whole(tensor: Tensor, module: PeftModule, config: PeftConfig) -> None:
    # PEFT has picked the keys to save by these two words, wherever they stood in a name.
    is_picked = "lora_" in tensor.name or ("bias" in tensor.name and config.saves_biases)
    if not (is_picked or _TABLE.search(tensor.name)):
        raise LorabakeError(
            "invalid_config",
            f"{config.fields.label} does not announce {tensor.name}, which would replace the model's own. If it was "
            f"trained with the adapter, add {quoted(module.path)} to modules_to_save. If it is a leftover, save the "
            "adapter again with save_pretrained().",
        )
