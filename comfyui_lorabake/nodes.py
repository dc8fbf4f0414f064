"""The two nodes: their inputs, and ComfyUI's progress, cancellation and messages."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import comfy.model_management
import comfy.utils
import folder_paths
from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from lorabake import Progress

from .patchers import Base
from .source import model_source
from .stack import CLIP_PREFIX, Lora, bake, save

_SLOTS = range(1, 5)
_NONE, _SAME_TYPE = "None", "same"
_ATTACHMENT = "lorabake"


class Baked(NamedTuple):
    """What a model holds. It is attached to the patcher, whose clones inherit it."""

    loras: tuple[Lora, ...] = ()
    skip_unmatched: bool = False


def _strength(name: str, part: str) -> Any:
    tooltip = f"How strongly to modify the {part}. It can be negative."
    return io.Float.Input(name, default=1.0, min=-100.0, max=100.0, step=0.01, optional=True, tooltip=tooltip)


def _strengths(slot: object) -> list[Any]:
    return [_strength(f"strength_model_{slot}", "model"), _strength(f"strength_clip_{slot}", "text encoder")]


class BakeLoras(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        names = [_NONE, *folder_paths.get_filename_list("loras")]
        slots = ([io.Combo.Input(f"lora_{slot}", options=names, optional=True), *_strengths(slot)] for slot in _SLOTS)
        return io.Schema(
            node_id="LorabakeBake",
            display_name="Bake LoRAs (lorabake)",
            category="model/loaders",
            description="Rounds a stack of LoRAs into a copy of the weights once, so that sampling is no slower.",
            inputs=[
                io.Model.Input("model"),
                io.Clip.Input("clip", optional=True),
                io.LoraModel.Input("trained_lora", optional=True, tooltip="From Train LoRA. It is applied last."),
                *(widget for slot in slots for widget in slot),
                _strength("strength_trained", "model with trained_lora"),
                io.Boolean.Input(
                    "skip_unmatched", default=False, optional=True, tooltip="Bake what fits, and warn of the rest."
                ),
            ],
            outputs=[io.Model.Output(), io.Clip.Output(), io.String.Output(display_name="report")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(cls, model: Any, clip: Any = None, skip_unmatched: bool = False, **given: Any) -> Any:
        loras = _loras(given, has_clip=clip is not None)
        bases = [Base(model), *([Base(clip.patcher)] if clip else [])]
        weights: dict[str, Any] = {}
        metadata: dict[str, Any] = {}
        for own_weights, own_metadata in (base.weights() for base in bases):
            weights |= own_weights
            metadata |= own_metadata
        changed, summary = bake(weights, metadata, loras, skip_unmatched, _progress())
        of_clip = {name: changed.pop(name) for name in list(changed) if name.startswith(CLIP_PREFIX)}
        earlier = model.get_attachment(_ATTACHMENT) or Baked()
        model = bases[0].patcher_with(changed) if changed else model.clone()
        model.set_attachments(_ATTACHMENT, Baked((*earlier.loras, *loras), earlier.skip_unmatched or skip_unmatched))
        if of_clip:
            clip = clip.clone()
            clip.patcher = bases[1].patcher_with(of_clip)
            clip.cond_stage_model = clip.patcher.model
        _show(summary, cls.hidden.unique_id)
        return io.NodeOutput(model, clip, summary)


class SaveBakedModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="LorabakeSave",
            display_name="Save Baked Model (lorabake)",
            category="model/merging",
            description="Writes the model's file with the baked LoRAs in it, in the format that it has.",
            inputs=[
                io.Model.Input("model"),
                io.String.Input("filename_prefix", default="diffusion_models/baked"),
                io.Combo.Input(
                    "merged_type",
                    options=[_SAME_TYPE, "q8_0", "f16", "bf16"],
                    tooltip="A wider type for the tensors that the LoRAs change. q8_0 is for GGUF.",
                ),
            ],
            hidden=[io.Hidden.unique_id, io.Hidden.dynprompt],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model: Any, filename_prefix: str, merged_type: str) -> Any:
        baked = model.get_attachment(_ATTACHMENT)
        if baked is None:
            raise ValueError("This model has no baked LoRAs. Connect the output of Bake LoRAs.")
        if model.patches or model.injections:
            raise ValueError("This model also has live LoRAs or merges, which the file would lack. Bake them all.")
        kind, name = model_source(cls.hidden.unique_id, cls.hidden.dynprompt.get_node)
        base = Path(folder_paths.get_full_path_or_raise(kind, name))
        folder, stem, counter, *_ = folder_paths.get_save_image_path(
            filename_prefix, folder_paths.get_output_directory()
        )
        output = Path(folder, f"{stem}_{counter:05}_{base.suffix}")
        wider = None if merged_type == _SAME_TYPE else merged_type
        summary = save(base, kind == "checkpoints", baked.loras, output, wider, baked.skip_unmatched, _progress())
        _show(summary, cls.hidden.unique_id)
        return io.NodeOutput()


class Extension(ComfyExtension):
    async def get_node_list(self) -> list[Any]:
        return [BakeLoras, SaveBakedModel]


def _loras(given: dict[str, Any], has_clip: bool) -> list[Lora]:
    loras = [
        Lora(
            folder_paths.get_full_path_or_raise("loras", name),
            given.get(f"strength_model_{slot}", 1.0),
            given.get(f"strength_clip_{slot}", 1.0) if has_clip else 0.0,
        )
        for slot in _SLOTS
        if (name := given.get(f"lora_{slot}", _NONE)) != _NONE
    ]
    if (trained := given.get("trained_lora")) is not None:
        loras.append(Lora(trained, given.get("strength_trained", 1.0), 0.0))
    return loras


def _progress() -> Callable[[Progress], None]:
    bar = comfy.utils.ProgressBar(1)

    def update(progress: Progress) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(progress.done, progress.total or 1)

    return update


def _show(summary: str, node_id: str) -> None:
    for line in summary.splitlines():
        logging.log(logging.WARNING if line.startswith("Warning") else logging.INFO, "lorabake: %s", line)
    PromptServer.instance.send_progress_text(summary, node_id)
