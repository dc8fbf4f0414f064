"""Models in Ollama's local store, which users name `ollama:NAME[:TAG]`.

A manifest, at `manifests/HOST/NAMESPACE/NAME/TAG`, lists a model's layers: files in `blobs/`, named by their hashes.
"""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from lorabake._base.errors import LorabakeError
from lorabake._base.files import user_path
from lorabake._base.json_files import read_json
from lorabake._base.text import shortened

OLLAMA_PREFIX = "ollama:"

_PART = r"\w[\w.-]{0,79}"
_NAME = re.compile(
    rf"(?:(?:(?P<host>\w[\w.:-]{{0,349}})/)?(?P<namespace>\w[\w-]{{0,79}})/)?(?P<model>{_PART})(?::(?P<tag>{_PART}))?",
    re.ASCII,
)
_OWN_HOST = "*.ollama.*"  # the folder of the models whose names have no host
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER_TYPE = "application/vnd.ollama.image."
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # of the service that Ollama's installer sets up on Linux


class OllamaName(NamedTuple):
    host: str | None
    namespace: str
    model: str
    tag: str

    @classmethod
    def parse(cls, text: str) -> "OllamaName | None":
        if not (parts := _NAME.fullmatch(text)):
            return None
        host = None if fnmatchcase(parts["host"] or "", _OWN_HOST) else parts["host"]
        return cls(host, parts["namespace"] or "library", parts["model"], parts["tag"] or "latest")

    def __str__(self) -> str:
        """As `ollama list` shows it."""
        folders = [self.host, self.namespace] if self.host or self.namespace != "library" else []
        return "/".join(filter(None, [*folders, f"{self.model}:{self.tag}"]))

    def is_same(self, other: "OllamaName | None") -> bool:
        return str(self).lower() == str(other).lower()


@dataclass(frozen=True)
class StoredModel:
    name: OllamaName
    layers: Mapping[str, list[Path]]  # by kind: "model", "projector", "template", "params", ...
    config: Mapping[str, Any]

    def gguf(self, is_projector: bool) -> Path:
        """The file of the language model, or that of its projector."""
        if adapters := self.layers.get("adapter"):
            problem = f"{OLLAMA_PREFIX}{self.name} runs with an adapter of its own, which its weights do not hold"
            remedy = f"Name the model that it was made from, and merge that adapter too: {adapters[0]}"
            raise LorabakeError("unsupported", f"{problem}. {remedy}")
        files = self.layers.get("projector" if is_projector else "model", [])
        if is_projector and not files:
            message = f"{OLLAMA_PREFIX}{self.name} has no projector apart from its weights. Give it as the model alone."
            raise LorabakeError("not_found", message)
        if len(files) != 1:
            problem = f"{OLLAMA_PREFIX}{self.name} is not one GGUF on this disk, as cloud and MLX models are not"
            raise LorabakeError("unsupported", f"{problem}. Pull one of its tags that is.")
        if not files[0].is_file():
            message = f"{files[0]}, of {OLLAMA_PREFIX}{self.name}, is missing. Run `ollama pull {self.name}` again."
            raise LorabakeError("not_found", message)
        return files[0]


def ollama_name(source: object) -> OllamaName | None:
    """The model that a string with the prefix names. None for all else, and for the name of a file that exists."""
    if not isinstance(source, str) or not source.startswith(OLLAMA_PREFIX) or os.path.lexists(source):
        return None
    if name := OllamaName.parse(source.removeprefix(OLLAMA_PREFIX)):
        return name
    problem = f"{shortened(source, 120)} is no name of an Ollama model"
    raise LorabakeError(
        "invalid_argument", f"{problem}. Write {OLLAMA_PREFIX}NAME[:TAG], in letters, digits, '.', '-' and '_'."
    )


def read_stored(name: OllamaName) -> StoredModel:
    """Needs no server, and downloads nothing."""
    stores = _stores()
    for store in stores:
        if manifest := _manifest(store, name):
            document = read_json(manifest)
            layers: dict[str, list[Path]] = {}
            for layer in listed if isinstance(listed := document.get("layers"), list) else []:
                path = _blob(store, layer, manifest)
                layers.setdefault(str(layer.get("mediaType")).removeprefix(_LAYER_TYPE), []).append(path)
            return StoredModel(name, layers, read_json(_blob(store, document.get("config"), manifest)))
    problem = f"Ollama has no model {name} in {' or '.join(map(str, stores))}"
    remedy = (
        f"Fetch it with `ollama pull {name}`, or if `ollama list` shows it, name the store's folder in OLLAMA_MODELS"
    )
    raise LorabakeError("not_found", f"{problem}. {remedy}.")


def environment_value(name: str) -> str:
    """One of Ollama's variables, without the spaces and quotes that it ignores."""
    return os.environ.get(name, "").strip().strip("\"'")


def _stores() -> list[Path]:
    if folder := environment_value("OLLAMA_MODELS"):
        return [Path(folder)]
    return [user_path("~/.ollama/models"), *([_SERVICE_STORE] if sys.platform == "linux" else [])]


def _manifest(store: Path, name: OllamaName) -> Path | None:
    """Ollama ignores the case of a name."""
    found = [store / "manifests"]
    for part in (name.host or _OWN_HOST, name.namespace, name.model, name.tag):
        inside = (path for folder in found if folder.is_dir() for path in sorted(folder.iterdir()))
        found = [path for path in inside if fnmatchcase(path.name.lower(), part.lower())]
    return next(filter(Path.is_file, found), None)


def _blob(store: Path, layer: Any, manifest: Path) -> Path:
    digest = _DIGEST.fullmatch(str(layer.get("digest"))) if isinstance(layer, dict) else None
    if not digest:
        raise LorabakeError(
            "invalid_file", f"{manifest} is not a manifest of Ollama's. Pull or create the model again."
        )
    return store / "blobs" / f"sha256-{digest[1]}"
