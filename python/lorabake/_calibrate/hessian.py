"""The second moments H of each weight's inputs, in the form in which the core rounds with error feedback.

H is taken as diag(d) + U·Uᵀ: the strongest directions of the inputs' correlation, and what they leave of each column's
variance. Time and memory then grow with the width, and not with its square. csrc/merge/hessian.h reads the tables.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lorabake import _core
from lorabake._base.dtypes import is_quantized
from lorabake._base.errors import LorabakeError
from lorabake._base.names import GGUF_EMBEDDING
from lorabake._calibrate.activations import Floats
from lorabake._merge.plan import Plan
from lorabake._merge.tensors import PlannedTensor

MAX_RANK = 256
MIN_TOKENS = 128  # with fewer, an input has only its diagonal
TOKENS_PER_RANK = 8  # more directions than this allows would fit the sample's noise
# Other text strays from the sample's directions. So d is a multiple of the variance that they leave, plus shares of the
# median column's variance and of the column's own.
RESIDUAL_GAIN, MEDIAN_DAMPING, OWN_DAMPING = 2, 0.15, 0.02
# In some layers the first token is hundreds of times as long as the median. Its error matters more than another's, but
# cancelling all of it would spoil theirs. So tokens are cut to a length, and to a shorter one for the damping.
MAX_TOKEN_LENGTH, USUAL_TOKEN_LENGTH = 40, 3

_PRIOR_TOKENS = 8  # the diagonal is drawn towards its median as if by this many tokens
_BATCH_TOKENS = 1024
_CHUNK = 64
_MAX_WORKERS = 8  # each holds about 250 MB at a width of 14,336


class Inputs(Protocol):
    """What one matrix was multiplied by: [tokens, columns], in the stored column order."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def __getitem__(self, tokens: slice, /) -> Floats: ...


class Moments(NamedTuple):
    importance: Floats  # for each column, with a mean of 1
    table: Floats | None


def wants_hessian(tensor: PlannedTensor) -> bool:
    """Whether the tensor is quantized anew. A token table is left out, since it is looked up rather than multiplied."""
    return (tensor.is_touched or tensor.is_retyped) and is_quantized(tensor.type) and tensor.name != GGUF_EMBEDDING


def attach_hessians(plan: Plan, inputs: Mapping[str, Sequence[Inputs]], folder: Path) -> None:
    """Gives the plan's tensors their Hessians and importance, so that running it rounds with error feedback.

    Args:
        inputs: By tensor name, one for each expert. Weights that share an input have the same object.
        folder: Takes the file of tables, and must outlive the run.
    """
    from threadpoolctl import threadpool_limits  # of the extra, whose lack has its own message

    tensors = [t for t in plan.tensors() if wants_hessian(t) and _suits(t, inputs.get(t.name, ()))]
    distinct = {id(rows): (rows, tensor.name) for tensor in tensors for rows in inputs[tensor.name]}
    path, progress = folder / "hessians.f32", plan.options.progress_of("calibrating")
    importance: dict[int, bytes] = {}
    tables: dict[int, tuple[tuple[int, ...], int]] = {}  # shape and offset
    done, total = 0, sum(2 * math.prod(rows.shape) for rows, _ in distinct.values())
    with path.open("wb") as file, threadpool_limits(1, "blas"):  # whose sums could depend on its threads
        results = _in_order([partial(moments, *each) for each in distinct.values()], plan.options.thread_count)
        for (key, (rows, name)), result in zip(distinct.items(), results, strict=True):
            importance[key] = result.importance.tobytes()
            if result.table is not None:
                tables[key] = result.table.shape, file.tell()
                file.write(result.table.data)
            done += 2 * math.prod(rows.shape)
            if progress:
                progress(name, done, total)
    source = _core.Source.file(str(path))
    for tensor in tensors:
        keys = [id(rows) for rows in inputs[tensor.name]]
        tensor.importance = b"".join(importance[key] for key in keys)
        places = map(tables.get, keys)
        tensor.hessians = [place and _core.Tensor(tensor.name, "F32", place[0], source, place[1]) for place in places]


def _suits(tensor: PlannedTensor, experts: Sequence[Inputs]) -> bool:
    return len(experts) == math.prod(tensor.shape[:-2]) and all(rows.shape[1] == tensor.shape[-1] for rows in experts)


def _batches(rows: Inputs) -> Iterator[Floats]:
    for start in range(0, rows.shape[0], _BATCH_TOKENS):
        yield _cut_to(rows[start : start + _BATCH_TOKENS], MAX_TOKEN_LENGTH)


def _cut_to(batch: Floats, medians: float) -> Floats:
    """The batch, with no token longer than so many times the median."""
    lengths = np.sqrt(np.einsum("ij,ij->i", batch, batch))
    limit = medians * np.median(lengths)
    return batch * (limit / np.maximum(lengths, limit))[:, None] if 0 < limit < lengths.max() < np.inf else batch


def moments(rows: Inputs, name: str) -> Moments:
    """The importance, and the table if there are enough tokens for one. `name` is for messages."""
    tokens, columns = rows.shape
    squares, usual = np.zeros((2, columns))
    for batch in _batches(rows):
        for sums, tokens_cut in ((squares, batch), (usual, _cut_to(batch, USUAL_TOKEN_LENGTH))):
            sums += np.einsum("ij,ij->j", tokens_cut, tokens_cut)
    if not np.isfinite(squares).all():
        raise LorabakeError("not_finite", f"The inputs of {name} hold NaN or infinity when the adapted model is run.")
    if not squares.any():
        return Moments(np.ones(columns, np.float32), None)
    unit = np.median(usual[usual > 0])
    diagonal = squares / unit
    importance = diagonal + _PRIOR_TOKENS / tokens
    importance = (importance / importance.mean()).astype(np.float32)
    if tokens < MIN_TOKENS:
        return Moments(importance, None)
    rank = min(MAX_RANK, columns, tokens // TOKENS_PER_RANK)
    u = _strongest_directions(rows, usual + MEDIAN_DAMPING * unit, rank) / np.sqrt(unit)
    residual = np.maximum(diagonal - np.einsum("ij,ij->i", u, u), 0)
    d = RESIDUAL_GAIN * residual + MEDIAN_DAMPING + OWN_DAMPING * usual / unit
    return Moments(importance, _table(d, u, diagonal))


def _strongest_directions(rows: Inputs, squares: NDArray[np.float64], rank: int) -> NDArray[np.float64]:
    """U [columns, rank] with U·Uᵀ ≤ XᵀX: Nyström's approximation, for inputs X whose columns are brought to one size.

    The probes are sums of tokens with random signs. Sharpening them by subspace iteration only fits the sample closer.
    """
    scale = (1 / np.sqrt(squares)).astype(np.float32)[:, None]
    random, sums = np.random.default_rng(0), np.zeros((rank, len(squares)), np.float32)
    for batch in _batches(rows):
        signed = batch * random.choice(np.array([-1, 1], np.float32), (len(batch), 1))
        for first in range(0, len(batch), rank):
            sums[: len(batch) - first] += signed[first : first + rank]
    spanning = sums.T * scale
    probes = _whitened(spanning, spanning) * scale
    images = np.zeros_like(probes, order="C")
    for batch in _batches(rows):
        images += batch.T @ (batch @ probes)
    return _whitened(images, probes).astype(np.float64)


def _whitened(first: Floats, second: Floats) -> Floats:
    """first · G^(-1/2), up to a rotation, for G = firstᵀ·second. A slight ridge serves inputs of lower rank."""
    gram = (first.T @ second).astype(np.float64)
    ridge = 1e-6 * np.trace(gram)
    lower = np.linalg.cholesky((gram + gram.T) / 2 + ridge * np.eye(len(gram)))
    return first @ np.linalg.inv(lower).T.astype(np.float32)


def _table(d: NDArray[np.float64], u: NDArray[np.float64], diagonal: NDArray[np.float64]) -> Floats:
    """Orders the columns by falling diagonal, and factors diag(d) + U·Uᵀ = K·Λ·Kᵀ, where K[i, j] = u_i · p_j for i < j.

    It goes from the last column to the first, with `rest` = (I + Σ u·uᵀ / d)⁻¹ over the columns behind it.
    """
    order = np.argsort(-diagonal, kind="stable")
    d, u = d[order], u[order]
    p, rest = np.empty_like(u), np.eye(u.shape[1])
    for end in range(len(d), 0, -_CHUNK):
        chunk = slice(max(end - _CHUNK, 0), end)
        reach = u[chunk] @ rest
        upper = np.linalg.cholesky((reach @ u[chunk].T + np.diag(d[chunk]))[::-1, ::-1])[::-1, ::-1]
        solved = np.linalg.inv(upper) @ reach
        p[chunk] = solved / np.diag(upper)[:, None]
        rest -= solved.T @ solved
    return np.concatenate([order[:, None], d[:, None], u, p], axis=1, dtype=np.float32)


def _in_order(tasks: list[Callable[[], Moments]], threads: int) -> Iterator[Moments]:
    """Runs the tasks on several threads, with no more of them unread than there are threads."""
    workers = min(threads or os.cpu_count() or 1, _MAX_WORKERS)
    with ThreadPoolExecutor(workers) as pool:
        running: deque[Future[Moments]] = deque()
        for task in tasks:
            running.append(pool.submit(task))
            if len(running) > workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
