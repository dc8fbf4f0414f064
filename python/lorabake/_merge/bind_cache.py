"""The importance that a handle remembers from one switch to the next."""

from lorabake._base.files import PathLike, os_errors
from lorabake._merge.imatrix import ImportanceMatrix
from lorabake._merge.tensors import PlannedTensor


class _RememberingMatrix(ImportanceMatrix):
    def __init__(self, source: PathLike) -> None:
        super().__init__(source)
        self._columns: dict[tuple[str, str], bytes | None] = {}

    def columns(self, tensor: PlannedTensor) -> bytes | None:
        key = (tensor.role, tensor.name)
        if key not in self._columns:
            self._columns[key] = super().columns(tensor)
        return self._columns[key]


def read_importance(source: PathLike | None) -> ImportanceMatrix | None:
    with os_errors("read the importance matrix"):
        return None if source is None else _RememberingMatrix(source)
