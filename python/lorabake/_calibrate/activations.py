"""The inputs that each weight saw in a run, kept in a folder so that memory does not grow with the model.

Each distinct input is one file of BF16 rows, which have the range of f32. For a stack of experts, a second file says
which experts each row went to. `index.json` maps a weight's name to its files.
"""

import json
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]

BYTES_PER_VALUE = 2

_INDEX = "index.json"


class Input(NamedTuple):
    file: str
    columns: int
    experts: int  # 1 for a plain weight
    experts_per_row: int


class Rows:
    """The inputs of one matrix, [tokens, columns] in the stored column order, which are read when they are sliced."""

    def __init__(self, path: Path, columns: int, chosen: NDArray[np.intp]) -> None:
        self._path, self._chosen = path, chosen
        self.shape = (len(chosen), columns)

    def __getitem__(self, tokens: slice) -> Floats:
        stored = np.memmap(self._path, np.uint16, "r").reshape(-1, self.shape[1])
        return np.left_shift(np.asarray(stored[self._chosen[tokens]]), 16, dtype=np.uint32).view(np.float32)


def read_inputs(folder: Path) -> dict[str, list[Rows]]:
    """For each stored weight that was seen, the rows of each of its experts. Weights with one input share objects."""
    inputs = {name: Input(*entry) for name, entry in json.loads((folder / _INDEX).read_bytes()).items()}
    rows = {source: _rows_by_expert(folder / source.file, source) for source in set(inputs.values())}
    return {name: rows[source] for name, source in inputs.items()}


def _rows_by_expert(path: Path, source: Input) -> list[Rows]:
    if not source.experts_per_row:
        return [Rows(path, source.columns, np.arange(path.stat().st_size // BYTES_PER_VALUE // source.columns))]
    routes = np.fromfile(path.with_suffix(".experts"), np.int32).reshape(-1, source.experts_per_row)
    return [Rows(path, source.columns, np.nonzero(routes == expert)[0]) for expert in range(source.experts)]


class Recorder:
    """Writes the folder, one batch of tokens at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.inputs: dict[str, Input] = {}

    def add(self, name: str, rows: Floats, experts: int = 1, routes: NDArray[np.int32] | None = None) -> None:
        """Appends `rows` [n, columns] to the weight's input. `routes` [n, k] are the experts that each row goes to."""
        new = Input(f"{len(self.inputs)}.rows", rows.shape[1], experts, 0 if routes is None else routes.shape[1])
        path = self._folder / self.inputs.setdefault(name, new).file
        rounded = rows.view(np.uint32) + np.uint32(0x8000)
        rounded >>= 16
        with path.open("ab") as file:
            file.write(rounded.astype(np.uint16, order="C").data)
        if routes is not None:
            with path.with_suffix(".experts").open("ab") as file:
                file.write(np.ascontiguousarray(routes).data)

    def share(self, name: str, owner: str) -> None:
        """Gives a weight the input of one that was added."""
        self.inputs[name] = self.inputs[owner]

    def finish(self) -> None:
        (self._folder / _INDEX).write_text(json.dumps(self.inputs), "utf-8")
