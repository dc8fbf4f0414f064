"""Which files of a repository a model consists of: those that would be read or carried over from the disk."""

import re
from collections.abc import Iterator

from lorabake import _core
from lorabake._base.errors import LorabakeError
from lorabake._base.names import TOKENIZER_PATTERNS
from lorabake._base.text import listed
from lorabake._models import folder as on_disk
from lorabake._models.hub.listing import Choice, Listing, ggufs
from lorabake._models.pipeline import PIPELINE_INDEX, component_names
from lorabake._models.shards import ShardNames

_AFTER_STEM = re.compile(r"(\.(b?fp?\d+|(non_|no_)?ema))?(-\d+-of-\d+)?(\.(b?fp?\d+))?\.safetensors(\.index\.json)?$")


def model_files(folder: Listing, name: str | None, *, is_projector: bool = False) -> Choice:
    if name is not None:
        return Choice(_of_file(folder, name))
    if PIPELINE_INDEX in folder.sizes:
        return Choice([PIPELINE_INDEX, *_of_pipeline(folder)])
    found = ggufs(folder, is_projector)
    if found and (is_projector or not folder.matching(["*.safetensors"])):
        if len(found) > 1:
            problem = f"{folder.label} holds several models ({listed(found)})"
            remedy = f"Name one by its tag, as in {folder.root_id}:Q4_K_M, or as in {folder.label / found[0]}"
            raise LorabakeError("invalid_file", f"{problem}. {remedy}.")
        return Choice(folder.with_series(folder.only(found[0])), found[0])
    return Choice(_of_folder(folder, _weights(folder)))


def tokenizer_files(folder: Listing, name: str | None) -> Choice:
    """A template stands for itself, and any other file for its folder."""
    if name and name.lower().endswith(".jinja"):
        return Choice([name])
    names = [*folder.matching(TOKENIZER_PATTERNS), *([name] if name else [])]
    if not names:
        raise LorabakeError("not_found", f"{folder.label} on the hub holds no tokenizer.")
    return Choice(names)


def _weights(folder: Listing) -> str:
    weights = _core.model_among(folder.label, [*folder.files, *folder.folders])
    return weights if weights in _core.STANDARD_WEIGHTS else folder.only(weights)


def _of_file(folder: Listing, name: str) -> list[str]:
    series = ShardNames.parse(name)
    if series and name.lower().endswith(".safetensors") and series.prefix + _core.INDEX_SUFFIX in folder.sizes:
        name = series.prefix + _core.INDEX_SUFFIX
    if name.lower().endswith(".json"):
        return _of_folder(folder, name)
    return [*folder.with_series(name), *([] if name.lower().endswith(".gguf") else folder.matching(["config.json"]))]


def _of_folder(folder: Listing, weights: str) -> list[str]:
    own = folder.with_series(weights)
    if weights.lower().endswith(".json"):
        own += folder.sizes.keys() & _core.read_index(folder.fetched(weights)).shards
    stems = {_stem(name) for name in own}
    adapters = tuple(
        name.removesuffix("adapter_config.json") for name in folder.sizes if "/adapter_config.json" in name
    )

    def is_carried(name: str) -> bool:
        is_variant = "/" not in name and name.endswith(".safetensors") and _stem(name) in stems
        is_hidden = "/." in f"/{name}"
        return not (is_variant or on_disk.is_stale(name) or is_hidden or name.startswith(adapters))

    return [*own, *filter(is_carried, folder.sizes)]


def _of_pipeline(folder: Listing) -> Iterator[str]:
    for name in component_names(folder.fetched(PIPELINE_INDEX).parent) & set(folder.folders):
        component = folder.subfolder(name)
        if weights := next(filter(component.sizes.__contains__, _core.STANDARD_WEIGHTS), None):
            names = _of_folder(component, weights)
        else:  # a tokenizer, a scheduler, or a model that has only a variant, or only PyTorch's format
            stored = component.matching(["*.safetensors*"]) or component.matching(["*pytorch_model*.bin*"])
            names = [*stored, *(own for own in component.sizes if not on_disk.is_stale(own))]
        yield from (f"{name}/{own}" for own in names)


def _stem(name: str) -> str:
    """What `model.safetensors`, `model-00001-of-00002.safetensors` and `model.fp16.safetensors` have in common."""
    return _AFTER_STEM.sub("", name)
