"""Paths as users write them, and Hugging Face hub ids for inputs that are not on the disk."""

import re
from pathlib import Path

from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike, is_path, user_path
from lorabake._core import check_no_partial_download
from lorabake._models.folder import OTHER_COPIES
from lorabake._models.shards import MODEL_SUFFIXES, ShardNames

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w.-]+))?(?:/(?P<inner>\w[\w./ -]*))?")
_FILE_SUFFIXES = (*MODEL_SUFFIXES, ".bin", ".pt", ".ckpt", ".json")


def locate(source: PathLike, what: str, ignored: tuple[str, ...] = OTHER_COPIES, beside: tuple[str, ...] = ()) -> Path:
    """The path itself if it exists; otherwise the download of `ORG/NAME[@REVISION][/FILE]`, without `ignored` files.

    A single file comes with its configs, and with those of its neighbours that `beside` names.
    """
    if not is_path(source):
        raise LorabakeError("invalid_argument", f"The {what} must be a path or a hub id, not {source!r:.60}.")
    path = user_path(source)
    if path.exists():
        return path
    if path.is_symlink():
        raise LorabakeError("not_found", f"The {what} {path} is a link to {path.readlink()}, which does not exist.")
    check_no_partial_download(path)
    hub_id = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    # A mistyped local path should not reach the network.
    if not hub_id or Path(path.parts[0]).exists() or hub_id["repository"].lower().endswith(_FILE_SUFFIXES):
        raise LorabakeError("not_found", f"The {what} {path} does not exist.")
    return _download(hub_id, what, ignored, beside)


def cached_name(path: Path) -> str | None:
    """The repository's name, if this is the folder `models--ORG--NAME/snapshots/REVISION` of the hub's cache."""
    folder = path.absolute().parent
    if folder.name == "snapshots" and folder.parent.name.startswith("models--"):
        return folder.parent.name.split("--", 2)[-1]
    return None


def _download(hub_id: re.Match[str], what: str, ignored: tuple[str, ...], beside: tuple[str, ...]) -> Path:
    missing = f"The {what} {hub_id[0]} does not exist on this disk"
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        message = f"{missing}. If it is a hub id, install the hub's client: pip install huggingface_hub"
        raise LorabakeError("not_found", message) from None
    inner = (hub_id["inner"] or "").rstrip("/")
    is_file = inner.lower().endswith(_FILE_SUFFIXES)
    try:
        snapshot = snapshot_download(
            hub_id["repository"],
            revision=hub_id["revision"],
            allow_patterns=_wanted(inner, is_file, beside),
            ignore_patterns=None if is_file else list(ignored),
        )
    except Exception as error:  # the client's errors have no common base
        reason = next(filter(None, str(error).splitlines()), type(error).__name__)
        raise LorabakeError("not_found", f"{missing}, and the hub did not provide it: {reason:.200}") from error
    path = Path(str(snapshot), inner)
    if not path.exists():
        raise LorabakeError("not_found", f"{missing}, and {hub_id['repository']} on the hub has no {inner}.")
    return path


def _wanted(inner: str, is_file: bool, beside: tuple[str, ...]) -> list[str] | None:
    if not is_file:
        return [f"{inner}/*"] if inner else None
    series = ShardNames.parse(inner)
    neighbours = ((Path(inner).parent / name).as_posix() for name in ("*config.json", *beside))
    return [*(series.names() if series else [inner]), *neighbours]
