"""Model files: shards, splits, folders, output headers and safe writing. Knows nothing of adapters."""

from lorabake.files._descriptors import allow_open_files
from lorabake.files._destination import Destination, Place, choose_destination, open_counterparts
from lorabake.files._headers import Framing, MetadataEdits, frame_gguf, frame_safetensors
from lorabake.files._hub import cached_name, locate, user_path
from lorabake.files._models import Models, OpenedModel, Part, open_model, open_models, read_part
from lorabake.files._pipeline import other_files
from lorabake.files._status import Stamps
from lorabake.files._writing import SafeOutput, created, os_errors, pieces, shielded, write_safely

__all__ = [
    "Destination",
    "Framing",
    "MetadataEdits",
    "Models",
    "OpenedModel",
    "Part",
    "Place",
    "SafeOutput",
    "Stamps",
    "allow_open_files",
    "cached_name",
    "choose_destination",
    "created",
    "frame_gguf",
    "frame_safetensors",
    "locate",
    "open_counterparts",
    "open_model",
    "open_models",
    "os_errors",
    "other_files",
    "pieces",
    "read_part",
    "shielded",
    "user_path",
    "write_safely",
]
