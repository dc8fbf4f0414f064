"""Paths as users write them, and Hugging Face hub ids for inputs that are not on the disk.

An id's files are chosen from the repository's list, fetched by name, and shown in a folder that holds no others. So
what else is in the client's cache cannot change a result.
"""

import re
from pathlib import Path
from urllib.parse import unquote

from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike, is_path, os_errors, user_path
from lorabake._core import check_no_partial_download
from lorabake._models.hub.cache import folder_of
from lorabake._models.hub.client import Repository, reporting_downloads
from lorabake._models.hub.listing import Choice, Chooser, Listing, named_file, tagged_gguf
from lorabake._models.shards import MODEL_SUFFIXES

__all__ = ["Choice", "Chooser", "Listing", "locate", "reporting_downloads"]

_HUB_ID = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[\w.%+-]+))?"
    r"(?::(?P<tag>\w[\w.-]*)|/(?P<inner>.*))?"
)
_FILE_SUFFIXES = (*MODEL_SUFFIXES, ".bin", ".pt", ".pth", ".ckpt", ".json", ".jinja", ".dat", ".imatrix")


def locate(source: PathLike, what: str, choose: Chooser = named_file, *, is_projector: bool = False) -> Path:
    """The path itself if it exists; otherwise the download of `ORG/NAME[@REVISION][/PATH | :TAG]`.

    Args:
        choose: Says which files of a repository the input consists of.
        is_projector: Whether a tag is that of a multimodal projector's GGUF, and not of a model's.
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
    is_local_file = hub_id and hub_id[0] == hub_id["repository"] and hub_id[0].lower().endswith(_FILE_SUFFIXES)
    if not hub_id or is_local_file or Path(path.parts[0]).exists() or ".." in path.parts:
        raise LorabakeError("not_found", f"The {what} {path} does not exist.")
    with os_errors(f"fetch {source}"):
        return _download(hub_id, what, choose, is_projector)


def _download(hub_id: re.Match[str], what: str, choose: Chooser, is_projector: bool) -> Path:
    missing = f"The {what} {hub_id[0]} does not exist on this disk"
    repository = Repository(hub_id["repository"], hub_id["revision"] and unquote(hub_id["revision"]), missing)
    root = Listing(repository, hub_id[0][: max(hub_id.end("repository"), hub_id.end("revision"))])
    if hub_id["tag"]:
        inner = tagged_gguf(root, hub_id["tag"], is_projector)
    else:
        inner = "/".join(part for part in (hub_id["inner"] or "").split("/") if part not in ("", "."))
    parent, _, name = inner.rpartition("/") if inner in root.sizes else (inner, "", "")
    folder = root.subfolder(parent)
    if not folder.sizes:
        raise root.lacks(inner, missing)
    choice = choose(folder, name or None)
    names = sorted({folder.prefix + chosen for chosen in choice.names})
    repository.fetch(names)
    return folder_of(repository.snapshot, names) / parent / (name or choice.file)
