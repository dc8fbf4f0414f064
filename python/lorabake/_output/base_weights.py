"""The base of each tensor that a switch has touched: a copy of it, or its place in the model's file."""

from collections.abc import Collection, Mapping

from lorabake import _core
from lorabake._base.errors import LorabakeError
from lorabake._base.stamps import stamp
from lorabake._models.files import OpenedModel
from lorabake._models.resident import Resident
from lorabake._models.view import TensorKey
from lorabake._output.arrays import copy_into, uninterrupted

_WITHOUT_BASE = "Leave out `base`, and the Switcher keeps a copy instead"
_SHARED_MAPPINGS = ("r+", "w+")  # numpy.memmap's modes in which a write reaches the file


class BaseWeights:
    """Keeps and restores them. A tensor of several names goes by the first of those in order."""

    def __init__(self, resident: Resident, stored: Mapping[str, OpenedModel], threads: int) -> None:
        self._resident, self._stored, self._threads = resident, stored, threads
        self._stamps = {part.path.absolute(): stamp(part.path) for model in stored.values() for part in model.shards}
        self._kept: set[TensorKey] = set()
        self._changed: set[TensorKey] = set()
        if strangers := stored.keys() - resident.given.keys():
            message = f"`base` has a model for the role {min(strangers)!r}, and the weights have none"
            raise LorabakeError("invalid_argument", f"{message}. Give both by the same roles.")

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def check_files(self) -> None:
        """A file that was deleted or replaced is still open, and still right. One that was overwritten is not."""
        for path, then in self._stamps.items():
            now = stamp(path)
            if now and then and now.identity == then.identity and now.version != then.version:
                message = f"{path} has been changed, so the base can no longer be read from it. Load the model again."
                raise LorabakeError("invalid_file", message)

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
            uninterrupted(lambda: copy_into(self._resident, bases, self._threads))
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
        stored = view.tensors[names[0]]
        if not _core.same_bytes(stored, self._resident.bases[role][name]):
            problem = f"{name} in memory has other bytes than in {view.label}, so it could not be restored from there"
            raise LorabakeError("wrong_model", f"{problem}. {_WITHOUT_BASE}.")
        return stored.source, stored.offset
