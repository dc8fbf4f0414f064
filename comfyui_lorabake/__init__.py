"""ComfyUI nodes that bake LoRAs into a model's weights. Only `nodes` and `patchers` import ComfyUI."""

from importlib.util import find_spec
from typing import Any


async def comfy_entrypoint() -> Any:
    if find_spec("lorabake") is None:
        raise ImportError(
            "These nodes need lorabake. With ComfyUI's Python, run: python -m pip install PATH/TO/lorabake"
        )
    from .nodes import Extension

    return Extension()
