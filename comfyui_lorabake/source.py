"""Which file a node's model was loaded from. A loaded GGUF does not record it, so the workflow is asked."""

from collections.abc import Callable, Mapping
from typing import Any

# A loader's input, and the folder of ComfyUI's in which its file lies.
_FOLDERS = {"unet_name": "diffusion_models", "ckpt_name": "checkpoints"}


def model_source(node_id: str, get_node: Callable[[str], Mapping[str, Any]]) -> tuple[str, str]:
    """The folder and the name of the file that the loader at the start of this node's chain of models names."""
    node = get_node(node_id)
    while isinstance(link := node["inputs"].get("model"), list):
        node = get_node(link[0])
    for field, folder in _FOLDERS.items():
        if isinstance(name := node["inputs"].get(field), str):
            return folder, name
    raise ValueError(
        f"The model comes from a {node['class_type']} node, which does not name its file. To save it, load it with "
        "Unet Loader (GGUF), Load Diffusion Model or Load Checkpoint, and choose the file on that node."
    )
