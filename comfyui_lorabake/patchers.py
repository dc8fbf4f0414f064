"""ComfyUI's model patchers. Clones share one module, so a baked patcher gets a module of its own."""

import uuid
from collections.abc import Mapping
from typing import Any

import comfy.model_management

from .stack import CLIP_PREFIX, MODEL_PREFIX
from .weights import read_weights, twin_with


class Base:
    """A patcher's module with the weights that were loaded, and no clone's patches in them."""

    def __init__(self, patcher: Any) -> None:
        _check_unbound(patcher)
        self._patcher = patcher
        if patcher.is_dynamic():  # its layers keep handles to GPU memory for good, so only new ones can be copied
            self._module = _loaded_anew(patcher.cached_patcher_init).model
        else:
            comfy.model_management.unload_model_and_clones(patcher, all_devices=True)
            patcher.unpatch_model(patcher.offload_device)
            self._module = patcher.model

    def weights(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if self._patcher.is_clip:
            return read_weights(self._module, CLIP_PREFIX)
        return read_weights(self._module.diffusion_model, MODEL_PREFIX)

    def patcher_with(self, changed: Mapping[str, Any]) -> Any:
        """A clone with the patcher's settings and live patches, over these weights."""
        patcher = _clone_with(self._patcher, self._module, changed)
        # ComfyUI calls this to get a model for another GPU, or one that takes hooks.
        loader = self._patcher.cached_patcher_init
        patcher.cached_patcher_init = loader and (_loaded_with, (loader, changed))
        return patcher


def _clone_with(patcher: Any, module: Any, changed: Mapping[str, Any]) -> Any:
    # Handles of the patchers that have used the module. The new one makes its own.
    handles = {name: vars(module).pop(name) for name in list(vars(module)) if name.startswith("dynamic_")}
    try:
        twin = twin_with(module, CLIP_PREFIX if patcher.is_clip else "model.", changed)
    finally:
        vars(module).update(handles)
    clone = patcher.clone(model_override=(twin, ({}, {}, {}, set())))
    clone.parent, clone.hook_backup, clone.cached_hook_patches = None, {}, {}
    clone.patches_uuid, clone.clone_base_uuid = uuid.uuid4(), uuid.uuid4()
    return clone


def _loaded_anew(loader: Any, **options: Any) -> Any:
    if loader is None:
        raise ValueError("This model's loader cannot load it a second time. Start ComfyUI with --disable-dynamic-vram.")
    function, arguments, *index = loader
    loaded = function(*arguments, **options)
    return loaded[index[0]] if index else loaded


def _loaded_with(loader: Any, changed: Mapping[str, Any], **options: Any) -> Any:
    return Base(_loaded_anew(loader, **options)).patcher_with(changed)


def _check_unbound(patcher: Any) -> None:
    """Such changes hold on to the old layers, which would run in place of the baked ones."""
    replaced = [name for name in patcher.object_patches if "." in name or name == "diffusion_model"]
    if bound := [*replaced, *patcher.injections, *(["multigpu"] if "multigpu" in patcher.additional_models else [])]:
        raise ValueError(f"An earlier node has changed the model's layers ({bound[0]}). Bake right after the loader.")
