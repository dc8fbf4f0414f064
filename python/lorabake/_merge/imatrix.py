"""Giving planned tensors the importance of their columns, from one of llama.cpp's importance matrices."""

from collections.abc import Sequence

from lorabake._base.dtypes import is_quantized, type_table
from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike, os_errors
from lorabake._base.names import TOKEN_TABLES
from lorabake._base.open_inputs import input_group
from lorabake._base.remedies import Remedy, advise
from lorabake._core import ImportanceMatrix
from lorabake._merge.tensor_types import fitting_type
from lorabake._merge.tensors import ModelPlan, PlannedTensor
from lorabake._models.hub import locate


def read_imatrix(source: PathLike | None) -> ImportanceMatrix | None:
    with os_errors("read the importance matrix"):
        return None if source is None else ImportanceMatrix(locate(source, "importance matrix"), input_group())


def attach_importance(plans: Sequence[ModelPlan], matrix: ImportanceMatrix | None) -> None:
    """Gives each quantized tensor that is written anew its columns' importance."""
    if matrix is None:
        return
    wanting = [tensor for plan in plans for tensor in _encoded(plan)]
    for tensor in wanting:
        tensor.importance = matrix.columns(tensor.name, tensor.shape) or None
    every_name = [name for plan in plans for name in plan.view.tensors]
    plans[0].warnings += matrix.check_covers([tensor.name for tensor in wanting], every_name)


def require_importance(plan: ModelPlan) -> None:
    """Refuses a tensor that has no importance, if ggml cannot write its type without."""
    for tensor in _encoded(plan):
        if tensor.importance is None and type_table()[tensor.type].needs_importance:
            if not (tensor.is_retyped and tensor.name in TOKEN_TABLES):
                problem = (
                    f"{tensor.name} cannot be written as {tensor.type} without an importance matrix that covers it"
                )
                raise LorabakeError("unsupported", advise(problem, Remedy("imatrix"), Remedy("wider_type")))
            tensor.type = fitting_type(tensor, "Q2_K")  # as llama-quantize does


def _encoded(plan: ModelPlan) -> list[PlannedTensor]:
    return [t for t in plan.tensors.values() if (t.is_touched or t.is_retyped) and is_quantized(t.type)]
