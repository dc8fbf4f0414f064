"""The compiled core (csrc/). Private: it changes without notice. Failures are raised as `LorabakeError`.

Shapes are row-major, as in PyTorch, for GGUF too. Types are named in upper case: "BF16", "Q4_K", "F8_E4M3".
"""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar, final

from typing_extensions import Buffer

__version__: str

# The prefixes that trainers put before a model's own tensor names, for a model of no known family.
DIRECT_PREFIXES: list[str]

# Types, bytes and headers

@final
class TypeInfo:
    name: str
    ggml_id: int  # -1 if GGUF cannot hold it
    in_safetensors: bool
    block_weights: int  # 1 for floats and integers
    block_bytes: int
    decodable: bool  # may be read as a factor, or as a base
    encodable: bool  # may be written
    needs_importance: bool  # ggml cannot write it without an importance matrix
    has_unbiased_rounding: bool  # false for the codebook, ternary and 1- and 2-bit types: nearest is all they have

def types() -> dict[str, TypeInfo]: ...

@final
class Source:
    """Bytes that tensors are read from, as they are needed."""

    label: str
    size: int
    @staticmethod
    def file(path: str) -> Source: ...
    @staticmethod
    def memory(buffer: Buffer, label: str = "memory") -> Source: ...
    @staticmethod
    def address(address: int, size: int, owner: object, label: str = "memory") -> Source: ...
    def read(self, offset: int, size: int) -> bytes: ...
    def check_unchanged(self) -> None:
        """Raises if a file's time or size is no longer what it was at its opening."""
    def checksum(self, offset: int, size: int) -> int: ...

@final
class SourceGroup:
    """Sources that are closed together. It keeps none of them alive."""

    def __init__(self) -> None: ...
    def add(self, source: Source) -> None: ...
    def close(self) -> None:
        """Closes each file until its next use, which opens it by name again, and raises unless it is as it was."""

@final
class Tensor:
    """A view of a source, checked against its size. An adapter's tensors may have strides, counted in elements."""

    name: str
    type: str
    shape: tuple[int, ...]
    source: Source
    offset: int
    strides: tuple[int, ...] | None
    nbytes: int
    def __init__(
        self,
        name: str,
        type: str,
        shape: Sequence[int],
        source: Source,
        offset: int = 0,
        strides: Sequence[int] | None = None,
    ) -> None: ...
    def read(self) -> bytes:
        """The elements in their own type, contiguous."""
    def read_f32(self) -> bytes: ...

@final
class Header:
    format: Literal["gguf", "safetensors"]
    tensors: list[Tensor]  # in the order of their data
    # GGUF key-values, or safetensors' `__metadata__`. Arrays of over 4096 elements are left to `read_value`.
    metadata: dict[str, Any]
    # GGUF only: each key with the offset and size of its whole record in the file, for copying it verbatim.
    records: list[tuple[str, int, int]]
    alignment: int
    data_offset: int
    def read_value(self, key: str) -> Any: ...

def read_header(source: Source) -> Header:
    """Recognises the format by content and validates it, truncation included."""

def quantize(values: Buffer, type: str, row_length: int, importance: Buffer | None = None) -> bytes:
    """ggml's own encoding of f32 values."""

def same_bytes(first: Tensor, second: Tensor) -> bool: ...

# Adapters

def parse_key(key: str) -> tuple[str, str]:
    """The module, with its prefix, and the role under its canonical suffix (csrc/adapter/keys.cpp), whatever the
    dialect: `("unet.x.to_q", "lora_down.weight")`. A key with no known suffix gives `(key, "")`."""

@final
class AdapterData:
    """Named tensors and explicit scales: all that the core needs of an adapter.

    Beside the suffixes that trainers write, the core reads:
    - `P.set_weight`, or a bare parameter name `P`: replaces that parameter, before the module's other patches;
    - `M.token_rows [n, dim]` with `M.token_indices [n]`: replaces those rows;
    - `M.oft_R.weight` with the scalar `M.oft_series_terms` (0 for the exact inverse);
    - `M.lora_A.weight [experts, r, in]` with `M.lora_B.weight [experts, out, r]`, for a stacked target.
    """

    name: str
    tensors: list[Tensor]
    scales: dict[str, float]  # by module, as `parse_key` gives it: the whole factor, which beats any alpha tensor
    scale_source: str  # where `scales` came from
    architecture: str  # of a GGUF adapter
    def __init__(
        self,
        name: str,
        tensors: Sequence[Tensor],
        scales: Mapping[str, float] = ...,
        scale_source: str = "",
        architecture: str = "",
    ) -> None: ...

def gguf_adapter(name: str, header: Header) -> AdapterData:
    """An adapter from a GGUF file: in llama.cpp's format, or any dialect's keys in a GGUF container."""

@final
class ModuleInfo:
    module: str
    keys: list[str]
    algorithm: str  # "LoRA", "LoHa", "LoKr+DoRA", "diff", ...; empty if the keys make no patch
    problem: str  # why they make none
    rank: int | None
    scale: float | None
    scale_source: str
    change_rms: float | None  # of the scaled delta, where it does not depend on the base

def describe(adapter: AdapterData, measure: bool = False) -> list[ModuleInfo]:
    """What an adapter holds, without a model. `measure` reads the factors, for `change_rms`."""

@final
class Unmatched:
    key: str
    code: Literal["unmatched_keys", "shape_mismatch", "incomplete_adapter", "unsupported"]
    reason: str

@final
class Binding:
    """Where an adapter's keys went. Each is applied, unmatched, absent, left out on request, or named in a warning."""

    applied_keys: int
    excluded_keys: int  # left out by the adapter's role
    unmatched: list[Unmatched]
    absent: list[tuple[str, str, int]]  # a component that no input holds, its flag, and the number of keys for it
    warnings: list[str]
    algorithms: list[str]
    scale_sources: list[str]

@final
class Touched:
    role: str
    name: str
    shape: tuple[int, ...]  # of the result, which differs from the input's where the tensor grows
    adapters: list[int]  # in the order they were added
    is_replaced: bool  # some of it is given outright, not as a change

@final
class LowRankPiece:
    """`up @ down`, with scale and strength, lies at `[row:row+rows, column:column+columns]` of the stored matrix."""

    row: int
    rows: int
    column: int
    columns: int
    width: int  # of the stored matrix
    rank: int
    up: bytes  # f32 [rows, rank]
    down: bytes  # f32 [rank, columns]

# Checks, which the C library shares (csrc/checks/)

def diagnose_bad_download(start: bytes) -> str | None:
    """What a failed download has left in a file that starts so, to follow the file's name in a message."""

def check_download_finished(path: PathLike[str]) -> None:
    """Raises `truncated` if aria2's control file lies beside this one."""

def check_no_partial_download(path: PathLike[str]) -> None:
    """For a missing file, or a folder that lacks one: raises `truncated` if a download of it was begun."""

@final
class ModelInfo:
    """What is known of a model apart from its tensors."""

    def __init__(self, label: str, is_gguf: bool, metadata: Mapping[str, Any], config: Mapping[str, Any]) -> None: ...

def check_base(model: ModelInfo, tensors: Sequence[Tensor]) -> None:
    """Refuses an adapter as the model, and rotated or packed weights."""

def are_adapter_keys(names: Sequence[str]) -> bool: ...
def refuse_adapter_as_model(label: str) -> NoReturn: ...

@final
class QuantizedLayer:
    """One of ComfyUI's: a weight that is stored as codes and scales."""

    label: str  # of its format, for people
    codes: Tensor
    scales: list[Tensor]  # which a merge rewrites

def layer_behind(tensor: Tensor) -> QuantizedLayer | None:
    """None unless `WeightScales.dequantized` made the tensor's source."""

def stored_bits(tensor: Tensor) -> float:
    """For each weight: of a dequantized layer's codes, or of any other tensor's type."""

def is_stored_alike(first: Tensor, second: Tensor) -> bool:
    """As `same_bytes`, but dequantized layers are compared by their formats, codes and scales."""

@final
class WeightScales:
    """The scales of one model. It looks each tensor up in `tensors` when it needs it."""

    def __init__(self, model: ModelInfo, tensors: Mapping[str, Tensor]) -> None: ...
    def dequantized(self, weight: Tensor) -> Tensor:
        """A quantized layer as F32, decoded as it is read, or else the weight itself. Refuses an unknown format."""
    def tensor_for(self, weight: Tensor) -> Tensor | None: ...
    def read(self, weight: Tensor) -> tuple[Tensor, list[float], int, int] | None:
        """The scale's tensor, its values, and the rows and columns that share one. Refuses any other scheme."""
    def companions(self, tensors: Sequence[Tensor]) -> set[str]:
        """The names of those that only serve the scaling."""

def check_fp8_is_unscaled(weight: Tensor) -> None:
    """Refuses fp8 that reaches the top of its range, for a weight whose scale the caller may have left out."""

def check_adapter_header(label: str, tensor_count: int, metadata: Mapping[str, Any]) -> None:
    """Refuses an adapter without tensors, and one that a later lorabake converted."""

def check_adapter_keys(label: str, tensors: Sequence[Tensor]) -> None:
    """For tensors without a config: refuses plain weights, and keys that mean nothing without one."""

def apply_header(adapter: AdapterData, label: str, metadata: Mapping[str, Any]) -> tuple[AdapterData, list[Any]]:
    """The adapter with the scales and markers that its trainer's header settles, and each doubt as a `Message`."""

def check_adapter_scales(
    adapter: AdapterData,
    label: str,
    metadata: Mapping[str, Any],
    *,
    configured_prefixes: Sequence[str],  # of the keys for which a config in the header gives the scale
    nearby_config: str,  # the path of a PEFT config that may be this adapter's, or empty
    is_published_alone: bool,  # of a kind that programs load as one file, at scale 1
) -> list[Any]:
    """Refuses an adapter whose scale lies in a config that is missing. Returns each doubt as a `Message`."""

# Merging

@final
class Sink:
    """Where results go."""

    @staticmethod
    def file(descriptor: int, label: str) -> Sink:
        """Written by position, with write-back started as it goes. The caller flushes and closes it."""
    @staticmethod
    def memory(buffer: Buffer) -> Sink:
        """May be the very bytes of the tensor that is read."""
    @staticmethod
    def address(address: int, size: int, owner: object) -> Sink: ...

@final
class ValueScale:
    """real = stored × `values[row // block_rows, column // block_columns]`, where a row is the tensor's last axis."""

    def __init__(self, values: Sequence[float], block_rows: int, block_columns: int) -> None: ...

@final
class Task:
    """One output tensor. It is copied if no patch touches it and its type stays. Without a sink it is only computed.

    Without a `type`, a dequantized layer keeps its format, and its new scales go to the sinks of their own tasks.
    """

    def __init__(
        self,
        role: str,
        name: str,
        *,
        sink: Sink | None = None,
        offset: int = 0,
        type: str | None = None,
        importance: Buffer | None = None,  # f32, one for each column, expert after expert in a stack
        scale_in: ValueScale | None = None,
        scale_out: ValueScale | None = None,
        compare: Tensor | None = None,  # measure this finished tensor (under `scale_out`) instead of making one
        hessians: Sequence[Tensor | None] = (),  # for error feedback: each expert's table, as in csrc/merge/hessian.h
    ) -> None: ...

@final
class Share:
    """How much of one change is in the result. With several adapters, their shares are fitted together."""

    kept: float | None
    standard_error: float | None  # what rounding noise alone would move `kept` by

@final
class AdapterSums:
    change: float
    change_weights: float
    flip_variance: float

@final
class Residual:
    """A finished tensor's error beside its types' noise. csrc/merge/task.h defines each figure."""

    segments: bytes  # f64, the same sums for each run of rows
    adapters: list[AdapterSums]
    worst_row: float
    worst_row_with_base: float
    collapsed_rows: int
    row_pairs: int
    correlated_pairs: int

@final
class TensorResult:
    residual: Residual  # of a task that compares
    share: Share
    noise: float | None
    adapters: list[Share]  # one for each adapter of the model
    peaks: list[float]  # in mode "peaks": the largest real magnitude of the result under each value of `scale_in`

@final
class RunResult:
    tensors: list[TensorResult]  # one for each task
    adapters: list[Share]  # over all tasks
    backend: str  # what computed the changes: "cpu", a device, "fused", or several joined by +
    warnings: list[str]

@final
class LoraModel:
    """Adapters bound to a model. `tensors` holds each role's; `layout` is `Layout.to_json()`, or None for own names."""

    def __init__(self, tensors: Mapping[str, Sequence[Tensor]], layout: str | None) -> None: ...
    def add(
        self,
        adapter: AdapterData,
        strength: float = 1.0,
        role: str | None = None,
        factor: Callable[[str], float] | None = None,  # multiplies the strength, by stored tensor name
    ) -> Binding:
        """Binds all that fits, from names and shapes. The caller decides whether the rest is an error."""
    def touched(self) -> list[Touched]:
        """The tensors that some patch reaches with a strength other than 0."""
    def low_rank(self, role: str, name: str) -> list[LowRankPiece]:
        """A tensor's change as factors. Raises `unsupported`, naming the algorithm, if it has no such form."""
    def run(
        self,
        tasks: Sequence[Task],
        *,
        rounding: Literal["auto", "nearest", "stochastic"] = "auto",
        threads: int = 0,  # 0: all cores
        backend: Backend | None = None,  # None: the CPU alone
        # "sample" computes only the rows that the statistics use, and writes nothing.
        mode: Literal["merge", "sample", "peaks"] = "merge",
        # Tensor, bytes done, bytes in all. Called on this thread; an exception cancels, as Ctrl-C does.
        progress: Callable[[str, int, int], object] | None = None,
    ) -> RunResult: ...

def repeat_encoder(type: str, blocks: Buffer, change: Buffer, columns: int, repeats: int) -> None:
    """Only with test hooks: rounds an f32 change into a copy of one tile's blocks, repeatedly, without the GIL."""

@final
class DeviceInfo:
    name: str
    description: str

@final
class BackendInfo:
    name: str
    flag: str  # the CMake option that builds it
    is_built: bool
    devices: list[DeviceInfo]

@final
class CudaStream:
    """The caller's stream, which may change between runs."""

    handle: int
    def __init__(self) -> None: ...

@final
class CudaMemory:
    """Some of a device's memory, which `owner` keeps alive. Raises `unsupported` in a build without CUDA."""

    def __init__(self, address: int, size: int, stream: CudaStream, owner: object) -> None: ...
    def source(self, label: str) -> Source: ...
    def sink(self) -> Sink: ...

has_fused_kernel: bool
has_test_hooks: bool  # whether it was built with LORABAKE_TEST_HOOKS

def backends() -> list[BackendInfo]:
    """All but the CPU. This starts the drivers of those that were built."""

@final
class Backend:
    """Where a run computes its deltas."""

    name: str  # the device, or "cpu"

def choose_backend(asked: str) -> Backend:
    """`asked` is "auto", "cpu", a backend or a device; only "cpu" rules out the fused CUDA kernel. Raises if what is
    asked for is not there."""

def kernel_sets() -> list[str]:
    """The vector code that this processor can run, best first."""

# Safe writing

@final
class Output:
    """An output's place, with what may be replaced there. csrc/output/staging.h has the rules."""

    def __init__(
        self,
        path: str,
        is_folder: bool,
        names: Sequence[str],
        size: int,
        inputs: Sequence[str],
        overwrite: bool,
        origins: Callable[[dict[Path, Path]], Sequence[Literal["weights", "copy", "user"]]],
    ) -> None: ...
    def check(self) -> None:
        """Raises what staging would, and changes nothing."""
    def staged(self) -> Staging: ...

@final
class Staging:
    def __enter__(self) -> Path:
        """Clears leftovers, checks the place, takes the lock, and gives the folder to write in."""
    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        """Moves the files into place if there is no error, and removes the staging folder."""

def size_file(descriptor: int, size: int, label: str) -> None:
    """Makes an empty file `size` bytes long without writing them, so that its parts can be written in any order."""

def flush_file(descriptor: int, size: int, label: str) -> None:
    """Makes a file's data durable. Ctrl-C stops the wait."""

def stale_keys() -> list[str]:
    """The metadata keys that an output must not inherit from its base."""

# Signals. Python may raise a handler's exception between any two bytecodes, so only the core can rule that out.

_Result = TypeVar("_Result")

def call_uninterrupted(function: Callable[[], object]) -> None:
    """Calls it on another thread, where no signal's handler runs, and waits for its end whatever signals come."""

def call_finally(work: Callable[[], _Result], finish: Callable[[], object]) -> _Result:
    """Calls `work` on this thread, and then, however that ends, `finish` as `call_uninterrupted` does."""
