"""A repository's list of files, from which each kind of input chooses its own before any is fetched."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeAlias

from lorabake._base.errors import LorabakeError
from lorabake._base.text import listed
from lorabake._models.hub.client import Repository
from lorabake._models.shards import ShardNames, first_of_series

# What llama.cpp does not take for a model, besides projectors: importance matrices and drafts.
_COMPANION = re.compile("imatrix|mtp-|dflash-|eagle3-|dspark-")


@dataclass(frozen=True)
class Listing:
    """One folder of a repository. All names are relative to it."""

    repository: Repository
    root_id: str  # `ORG/NAME[@REVISION]`
    prefix: str = ""  # the folder's path in the repository, with a final slash

    @property
    def label(self) -> PurePosixPath:
        """The folder's id, so that a name joined to it is an id too."""
        return PurePosixPath(self.root_id, self.prefix)

    @cached_property
    def sizes(self) -> Mapping[str, int]:
        """Of the files in the folder and below it."""
        sizes = self.repository.sizes.items()
        return {name.removeprefix(self.prefix): size for name, size in sizes if name.startswith(self.prefix)}

    @property
    def files(self) -> list[str]:
        return [name for name in self.sizes if "/" not in name]

    @property
    def folders(self) -> list[str]:
        return list(dict.fromkeys(name.partition("/")[0] for name in self.sizes if "/" in name))

    def subfolder(self, path: str) -> "Listing":
        return Listing(self.repository, self.root_id, f"{self.prefix}{path}/") if path else self

    def matching(self, patterns: Iterable[str]) -> list[str]:
        """The files that a lower-case pattern matches. A star does not reach into subfolders."""
        return [
            name
            for pattern in patterns
            for name in self.sizes
            if name.count("/") == pattern.count("/") and fnmatchcase(name.lower(), pattern)
        ]

    def with_series(self, name: str) -> list[str]:
        """The file, and the other parts of it if it is numbered."""
        first = first_of_series(name)
        return [other for other in self.sizes if first_of_series(other) == first] if ShardNames.parse(name) else [name]

    def fetched(self, name: str) -> Path:
        """A file that says which others are needed."""
        self.repository.fetch([self.prefix + name])
        return self.repository.snapshot / self.prefix / name

    def only(self, name: str) -> str:
        """A file that is chosen because there is no other of its kind. Refused unless all files are known."""
        if not self.repository.is_listed:
            problem = f"The hub cannot be asked what {self.label} holds, and the cache may have only a part of it"
            raise LorabakeError("io_error", f"{problem}. Name the file, as in {self.label / name}.")
        return name

    def lacks(self, path: str, preface: str) -> LorabakeError:
        if not self.repository.is_listed:
            return LorabakeError("io_error", f"{preface} or in the hub's cache, and the hub cannot be asked for it.")
        similar = difflib.get_close_matches(path, [*self.sizes, *self.folders], n=1)
        hint = f" The nearest is {similar[0]}." if similar else ""
        return LorabakeError("not_found", f"{preface}, and {self.label} on the hub has no {path or 'files'}.{hint}")


class Choice(NamedTuple):
    names: Collection[str]  # all that is to be fetched
    file: str = ""  # where a folder was named: the file that stands for it, if it is not to be opened as a folder


# From a folder, and the name of the file in it that the user gave, if any.
Chooser: TypeAlias = Callable[[Listing, str | None], Choice]


def named_file(folder: Listing, name: str | None) -> Choice:
    """For an input that is one file."""
    if name is None:
        raise LorabakeError("invalid_file", f"{folder.label} is a folder. Name a file in it: {listed(folder.sizes)}.")
    return Choice(folder.with_series(name))


def ggufs(folder: Listing, is_projector: bool) -> list[str]:
    """The models, or the projectors, in and below a folder, each by its first part."""
    names = {name: name.rpartition("/")[2] for name in folder.sizes if name.lower().endswith(".gguf")}
    kept = (name for name, own in names.items() if ("mmproj" in own) == is_projector and not _COMPANION.search(own))
    return [name for name in kept if first_of_series(name) == name]


def tagged_gguf(root: Listing, tag: str, is_projector: bool) -> str:
    """The file that llama.cpp's `-hf ORG/NAME:TAG` takes: the first with the tag as a word of its path, in any case."""
    pattern, names = re.compile(rf"(^|[-./]){re.escape(tag)}[.-]", re.IGNORECASE), ggufs(root, is_projector)
    if found := next(filter(pattern.search, names), None):
        return found
    if not root.repository.is_listed:
        raise root.lacks(tag, f"{root.label}:{tag} is not on this disk")
    others = f"Its GGUF files are {listed(names)}" if names else "It has no such GGUF file at all"
    raise LorabakeError("not_found", f"{root.label} on the hub has no GGUF file with the tag {tag}. {others}.")
