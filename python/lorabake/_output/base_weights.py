"""The base of each tensor that a switch has touched: a copy of it, or its place in the model's file."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lorabake import _core
from lorabake._base.errors import LorabakeError
from lorabake._models.files import OpenedModel
from lorabake._models.resident import Resident
from lorabake._models.view import TensorKey
from lorabake._output.arrays import copy_into

_WITHOUT_BASE = "Leave out `base`, and the Switcher keeps a copy instead"
_SHARED_MAPPINGS = ("r+", "w+")  # numpy.memmap's modes in which a write reaches the file


@dataclass
class _BaseFile:
    path: Path
    source: _core.Source
    kept: dict[TensorKey, tuple[int, int, int]] = field(default_factory=dict)  # offset, size and checksum

    def reopened(self) -> _core.Source | None:
        """What the path leads to now, if that still has the kept tensors' bytes."""
        try:
            source = _core.Source.file(str(self.path))
            sums = (source.checksum(offset, size) == checksum for offset, size, checksum in self.kept.values())
            return source if source.size == self.source.size and all(sums) else None
        except LorabakeError:
            return None


class BaseWeights:
    """Keeps and restores them. A tensor of several names goes by the first of those in order.

    Any method may be cut short: a tensor counts as changed from before its first write until it is restored.
    """

    def __init__(self, resident: Resident, stored: Mapping[str, OpenedModel], threads: int) -> None:
        self._resident, self._stored, self._threads = resident, stored, threads
        shards = (shard for model in stored.values() for shard in model.shards)
        self._files = {shard.source: _BaseFile(shard.path.absolute(), shard.source) for shard in shards}
        self._kept: set[TensorKey] = set()
        self._changed: set[TensorKey] = set()
        if strangers := stored.keys() - resident.given.keys():
            message = f"`base` has a model for the role {min(strangers)!r}, and the weights have none"
            raise LorabakeError("invalid_argument", f"{message}. Give both by the same roles.")

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def check_files(self) -> None:
        """A file that was deleted or replaced is still open, and still right. One whose time has changed is right if
        its checksums are, as after `touch`."""
        for file in self._files.values():
            try:
                file.source.check_unchanged()
            except LorabakeError:
                if not (source := file.reopened()):
                    problem = f"{file.path} has been changed, so the base can no longer be read from it"
                    raise LorabakeError("invalid_file", f"{problem}. Load the model again.") from None
                for key, (offset, _, _) in file.kept.items():
                    self._resident.rebase(key, source, offset)
                file.source = source

    def keep(self, keys: Collection[TensorKey]) -> None:
        """Must precede the first write to each."""
        for key in sorted(self._first_names(keys) - self._kept):
            self._resident.rebase(key, *(self._in_file(key) if key[0] in self._stored else self._copied(key)))
            self._kept.add(key)

    def change_only(self, keys: Collection[TensorKey]) -> None:
        """These are about to be written whole. Restores all others."""
        wanted = self._first_names(keys)
        if stale := self._changed - wanted:
            bases = {(role, name): self._resident.bases[role][name] for role, name in stale}
            copy_into(self._resident.arrays, bases, self._threads)
        self._changed = wanted

    def _first_names(self, keys: Collection[TensorKey]) -> set[TensorKey]:
        return {min(self._resident.overlaps.aliases(key)) for key in keys}

    def _copied(self, key: TensorKey) -> tuple[_core.Source, int]:
        import numpy as np  # its large allocations get huge pages, which makes the first switch much faster

        role, name = key
        live = self._resident.bases[role][name]
        # A GPU that has no room for the copy gets the base from the host instead, on every switch.
        on_device = self._resident.arrays[key].on_device
        if beside := on_device and on_device.copy():
            return beside.memory.source(live.source.label), 0
        try:
            copy = np.empty(live.nbytes, np.uint8)
        except MemoryError:
            message = f"There is no memory for a copy of {name}. Give the model's file as `base`, which needs none."
            raise LorabakeError("out_of_memory", message) from None
        task = _core.Task(role, name, sink=_core.Sink.memory(copy.data))
        _core.LoraModel({role: [live]}, None).run([task], threads=self._threads)
        return _core.Source.memory(copy.data, live.source.label), 0

    def _in_file(self, key: TensorKey) -> tuple[_core.Source, int]:
        role, name = key
        view = self._stored[role].view
        if getattr(self._resident.arrays[key].owner, "mode", None) in _SHARED_MAPPINGS:
            problem = f"{name} is a writable mapping of a file, so a switch would overwrite the base"
            raise LorabakeError("invalid_argument", f'{problem}. Map it with the mode "c", which is copy-on-write.')
        names = [alias for _, alias in self._resident.overlaps.aliases(key) if alias in view.tensors]
        if not names:
            raise LorabakeError("wrong_model", f"{view.label} does not hold {name}. {_WITHOUT_BASE}.")
        listed = view.tensors[names[0]]
        file = self._files[listed.source]
        stored = _core.Tensor(listed.name, listed.type, listed.shape, file.source, listed.offset)
        if not _core.same_bytes(stored, self._resident.bases[role][name]):
            problem = f"{name} in memory has other bytes than in {view.label}, so it could not be restored from there"
            raise LorabakeError("wrong_model", f"{problem}. {_WITHOUT_BASE}.")
        file.kept[key] = (stored.offset, stored.nbytes, file.source.checksum(stored.offset, stored.nbytes))
        return file.source, stored.offset
