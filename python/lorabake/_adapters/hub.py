"""Which files of a hub repository an adapter consists of: all that would be read beside its weights on the disk."""

from lorabake._adapters import files
from lorabake._adapters.neighbours import is_harmless
from lorabake._adapters.trainers import SIDE_FILES, TELLING_FILES
from lorabake._base.names import ADAPTER_CONFIGS, TOKENIZER_PATTERNS
from lorabake._models.hub import Choice, Listing


def adapter_files(folder: Listing, name: str | None) -> Choice:
    entries = {own.lower(): folder.label / own for own in folder.files}
    if name is None or name.lower().endswith("_config.json"):
        weights = files.weights_among(folder.label, entries)
        if weights is None:
            inner = (own for own in folder.folders if folder.subfolder(own).matching(files.CONFIG_BY_WEIGHTS))
            raise files.no_weights(folder.label, entries, [folder.label / own for own in inner])
        named, name = [name] if name else [], weights.name
        names = [*named, name if name.lower() in files.CONFIG_BY_WEIGHTS else folder.only(name)]
    else:
        names = folder.with_series(name)
    if name.lower().endswith(".gguf") or not (configs := folder.matching(ADAPTER_CONFIGS)):
        return Choice(names)
    others = [path.name for path in files.weights_files(entries) if path.name != name]
    rivals = [other for other in others if other.lower() not in SIDE_FILES]
    if rivals and not files.config_name(name):
        # The config may be another file's. One of those is enough to show it, and best the one that it is named for.
        rival = min(rivals, key=lambda other: (not files.config_name(other), folder.sizes[other]))
        return Choice([*names, *configs, rival])
    strays = [other for other in others if not is_harmless(other)]
    telling = folder.matching(TELLING_FILES)
    for subfolder in (own for own in folder.folders if own.lower() in TELLING_FILES):
        sizes = folder.subfolder(subfolder).sizes
        telling.append(f"{subfolder}/{min(sizes, key=sizes.__getitem__)}")  # enough for the folder to be there
    return Choice([*names, *configs, *strays, *telling, *folder.matching(TOKENIZER_PATTERNS)])
