"""Which files of a hub repository an adapter consists of: all that would be read beside its weights on the disk."""

from lorabake import _core
from lorabake._base.names import ADAPTER_CONFIGS, TOKENIZER_PATTERNS
from lorabake._models.hub import Choice, Listing


def adapter_files(folder: Listing, name: str | None) -> Choice:
    entries, standard = _core.AdapterFolder(folder.label, folder.files), _core.standard_adapter_names()
    if name is None or name.lower().endswith("_config.json"):
        named, name = [name] if name else [], entries.adapter()
        if not name:
            raise entries.no_adapter(own for own in folder.folders if folder.subfolder(own).matching(standard))
        names = [*named, name if name.lower() in standard else folder.only(name)]
    else:
        names = folder.with_series(name)
    if name.lower().endswith(".gguf") or not (configs := folder.matching(ADAPTER_CONFIGS)):
        return Choice(names)
    others, sides = [other for other in entries.weights_files() if other != name], _core.side_file_names()
    rivals = [other for other in others if other.lower() not in sides]
    if rivals and not _core.config_name(name):
        # The config may be another file's. One of those is enough to show it, and best the one that it is named for.
        rival = min(rivals, key=lambda other: (not _core.config_name(other), folder.sizes[other]))
        return Choice([*names, *configs, rival])
    strays, signs = [other for other in others if not _core.is_harmless(other)], _core.telling_files()
    telling = folder.matching(signs)
    for subfolder in (own for own in folder.folders if own.lower() in signs):
        sizes = folder.subfolder(subfolder).sizes
        telling.append(f"{subfolder}/{min(sizes, key=sizes.__getitem__)}")  # enough for the folder to be there
    return Choice([*names, *configs, *strays, *telling, *folder.matching(TOKENIZER_PATTERNS)])
