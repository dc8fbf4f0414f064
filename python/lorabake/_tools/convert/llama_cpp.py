"""A bound adapter as the factors of llama.cpp's adapter format.

For a stored tensor `X` of shape `[..., out, in]`, the format holds `X.lora_a [..., rank, in]` and
`X.lora_b [..., out, rank]`, and adds `b @ a`. The token table is the exception: its `a` is `[tokens, rank]`, its `b`
is `[width, rank]`, and it adds `a @ b.T`. The format has one alpha for all tensors, which cannot express scales that
differ between them, so every scale is folded into the factors and alpha is left out, which means a scale of 1.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from lorabake import _core
from lorabake._base.dtypes import byte_count, is_decodable, most_noise
from lorabake._base.errors import LorabakeError
from lorabake._base.names import GGUF_EMBEDDING, TOKEN_TABLES
from lorabake._base.remedies import Remedy, advise
from lorabake._core import MMPROJ_ARCHITECTURE, Layout, LowRankPiece, OpenedAdapter, ResolvedAdapter, Touched
from lorabake._merge.bind import BindCache, Bound
from lorabake._models.view import ModelView

Factor = NDArray[np.float32]

_LONGEST_NAME = 63
# llama.cpp loads factors for any tensor, but applies them only where its graph asks for them. These it reads directly.
_NEVER_ADAPTED = re.compile(
    r"(?:^|\.)(?:position_embd|token_types|attn_rel_b|cls|cls\.output|ssm_conv1d|altup_\w+|per_layer_\w+"
    r"|attn_q_[ab]|attn_kv_a_mqa|attn_(?:k|v|kv)_b)\.weight$"
)
# Architectures with latent attention have graphs of their own, which pass over these too.
_NEVER_ADAPTED_WITH_LATENT_ATTENTION = re.compile(r"(?:^output|\.attn_q)\.weight$")

_BAND_ROWS = 1024
# Rows of tokens that never occurred are all but zero, and underflow: they count as this share of the mean norm.
_LEAST_NORM = 0.01


def metadata(bound: Bound, view: ModelView, model_name: str) -> dict[str, str]:
    if not bound.layout.architecture or bound.layout.architecture == MMPROJ_ARCHITECTURE:
        problem = f"{view.label} ({bound.layout.family}) is not a model to which llama.cpp applies adapters"
        raise LorabakeError("unsupported", advise(problem, "merge the adapter", Remedy("convert_to_safetensors")))
    return {
        "general.architecture": bound.layout.architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "general.name": " + ".join(adapter.opened.name for adapter in bound.adapters),
        "general.base_model.0.name": bound.adapters[0].opened.declared_base or model_name,
    }


def tensors(bound: Bound, view: ModelView, type: str) -> list[_core.Tensor]:
    """The factors to write. Refuses a change that llama.cpp would reject, abort on or ignore."""
    for adapter in bound.adapters:
        if new_tensors := adapter.resolved.new_tensors:
            problem = f"{adapter.opened.name} adds {new_tensors[0].name}, and llama.cpp's format holds only changes"
            raise LorabakeError("unsupported", f"{problem}. Merge the adapter instead.")
    if not bound.touched:
        raise LorabakeError(
            "invalid_argument", "At strength 0 an adapter changes nothing, so there is nothing to write."
        )
    written = []
    for (role, name), touched in bound.touched.items():
        if reason := _obstacle(touched, view, bound.layout):
            problem = f"llama.cpp cannot apply an adapter to {name}: {reason}"
            raise LorabakeError("unsupported", advise(problem, "merge the adapter instead", Remedy("leave_tensor_out")))
        for key, values in _factors(touched, bound.model.low_rank(role, name)).items():
            written.append(_encoded(key, values, type))
    return written


def _encoded(name: str, values: Factor, type: str) -> _core.Tensor:
    if not np.isfinite(values).all():
        raise LorabakeError(
            "not_finite", f"The factor {name} holds NaN or infinity. Check the adapter and its strength."
        )
    if type == "F16" and np.abs(values).max() > np.finfo(np.float16).max:
        raise LorabakeError("overflow", advise(f"The factor {name} is too large for F16", Remedy("type", "f32")))
    data = _core.quantize(values.tobytes(), type, values.shape[-1])
    return _core.Tensor(name, type, values.shape, _core.Source.memory(data, name))


def _obstacle(tensor: Touched, view: ModelView, layout: Layout) -> str | None:
    name = tensor.name
    has_latent_attention = f"{layout.architecture}.attention.kv_lora_rank" in view.metadata
    if name not in view.tensors or any(name in (tie.embedding, tie.head) for tie in layout.ties):
        return "this model's embedding and output head are one tensor"
    if tensor.is_replaced or tensor.shape != view.tensors[name].shape:
        return "the adapter replaces or enlarges it, and the format holds only low-rank changes"
    if len(tensor.shape) != (3 if "_exps." in name else 2) or not name.endswith(".weight"):
        return "the format holds changes to weight matrices only"
    if _NEVER_ADAPTED.search(name) or (has_latent_attention and _NEVER_ADAPTED_WITH_LATENT_ATTENTION.search(name)):
        return "it would load the factors and never use them"
    if len(f"{name}.lora_a".encode()) > _LONGEST_NAME:
        return f"the factors' names would be longer than {_LONGEST_NAME} bytes"
    return None


def _factors(tensor: Touched, pieces: Sequence[LowRankPiece]) -> dict[str, Factor]:
    """All pieces of a tensor, side by side along the rank, with zeros around each."""
    *stack, rows, columns = tensor.shape
    if any(piece.width != columns for piece in pieces):
        raise LorabakeError("unsupported", f"the change to {tensor.name} is not of low rank as that tensor is stored.")
    matrices: list[list[tuple[int, int, Factor, Factor]]] = [[] for _ in range(stack[0] if stack else 1)]
    for piece in pieces:
        down = np.frombuffer(piece.down, np.float32).reshape(piece.rank, piece.columns)
        for matrix, row, up in _cut_between_matrices(piece, rows):
            matrices[matrix].append((row, piece.column, up, down))
    rank = max(sum(len(down) for *_, down in parts) for parts in matrices)
    all_up = np.zeros((len(matrices), rows, rank), np.float32)
    all_down = np.zeros((len(matrices), rank, columns), np.float32)
    for matrix, parts in enumerate(matrices):
        used = 0
        for row, column, up, down in parts:
            all_up[matrix, row : row + len(up), used : used + len(down)] = up
            all_down[matrix, used : used + len(down), column : column + down.shape[1]] = down
            used += len(down)
    b, a = (all_up, all_down) if stack else (all_up[0], all_down[0])
    if tensor.name.endswith(GGUF_EMBEDDING):
        a, b = b, a.T
    return {f"{tensor.name}.lora_a": a, f"{tensor.name}.lora_b": b}


def _cut_between_matrices(piece: LowRankPiece, rows: int) -> Iterator[tuple[int, int, Factor]]:
    """For each matrix of a stack that the piece reaches: its index, the first row in it, and those rows of `up`."""
    up = np.frombuffer(piece.up, np.float32).reshape(piece.rows, piece.rank)
    for matrix in range(piece.row // rows, (piece.row + piece.rows - 1) // rows + 1):
        first = max(piece.row, matrix * rows)
        yield matrix, first - matrix * rows, up[first - piece.row : (matrix + 1) * rows - piece.row]


class WithoutFrozenTables(BindCache):
    """Resolves adapters without the saved token tables that the model holds already.

    PEFT saves the token table and the head whole once either has a pair, though training never changed them, and
    llama.cpp's format has no place for them. They are compared row by row: a few tokens that were initialised anew
    before training must not be lost among the many that were not.
    """

    def resolve(self, adapter: OpenedAdapter, layout: Layout, views: Sequence[ModelView]) -> ResolvedAdapter:
        resolved = super().resolve(adapter, layout, views)
        if adapter.convention != "PEFT":
            return resolved
        model, trained = _core.ModelTargets(layout), tuple(adapter.config.get("modules_to_save") or ())
        tables = [view.tensors[name] for view in views for name in TOKEN_TABLES if name in view.tensors]

        def is_frozen_copy(saved: _core.Tensor) -> bool:
            if saved.name.removesuffix(".weight").endswith(trained):
                return False
            target = model.parameter(saved.name)
            return target is not None and any(table.name in target.tensors and _agree(saved, table) for table in tables)

        return resolved.with_tensors([tensor for tensor in resolved.data.tensors if not is_frozen_copy(tensor)])


def _agree(saved: _core.Tensor, stored: _core.Tensor) -> bool:
    """Whether they differ by no more than their types explain."""
    if saved.shape != stored.shape or not all(is_decodable(one.type) for one in (saved, stored)):
        return False
    tolerance = most_noise(saved.type) + most_noise(stored.type)
    for first in range(0, saved.shape[0], _BAND_ROWS):
        rows, stored_rows = _band(saved, first), _band(stored, first)
        norms, errors = np.linalg.norm(rows, axis=1), np.linalg.norm(rows - stored_rows, axis=1)
        if not np.all(errors <= tolerance * np.maximum(norms, _LEAST_NORM * norms.mean())):
            return False
    return True


def _band(tensor: _core.Tensor, first: int) -> NDArray[np.float32]:
    rows, columns = tensor.shape
    shape = (min(_BAND_ROWS, rows - first), columns)
    offset = tensor.offset + first * byte_count(tensor.type, [tensor.strides[0] if tensor.strides else columns])
    band = _core.Tensor(tensor.name, tensor.type, shape, tensor.source, offset, tensor.strides)
    return np.frombuffer(band.read_f32(), np.float32).reshape(shape)
