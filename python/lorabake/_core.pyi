"""The compiled core (csrc/). Private: it changes without notice. Failures are raised as `LorabakeError`.

Shapes are row-major, as in PyTorch, for GGUF too. Types are named in upper case: "BF16", "Q4_K", "F8_E4M3".
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar, final

from typing_extensions import Buffer

# These are defined in `_base`, which imports this module.
_Message: TypeAlias = Any
_Error: TypeAlias = Any  # a LorabakeError

__version__: str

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
    path: Path  # of a file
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
    def renamed(self, name: str) -> Tensor: ...

@final
class Header:
    format: Literal["gguf", "safetensors"]
    source: Source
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

def split_key(key: str) -> tuple[str, str]:
    """The same, but a bare parameter's suffix is its last level, such as "weight"."""

def states_scale(suffix: str) -> bool: ...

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

# Models (csrc/models/)

INDEX_SUFFIX: str
STANDARD_WEIGHTS: tuple[str, ...]  # in the order in which transformers and diffusers look for them
TEXT_CONFIGS: tuple[str, ...]  # the fields of config.json under which a multimodal model nests its language model's

@final
class ModelView:
    def __init__(
        self,
        role: str,
        label: str,
        format: str,
        tensors: Sequence[Tensor],
        metadata: Mapping[str, Any],
        config: Mapping[str, Any],
        is_folder: bool,
    ) -> None: ...
    def kind(self) -> Literal["llama.cpp", "transformers", "other"]: ...
    def text_config(self) -> dict[str, Any]: ...
    def implied_metadata(self) -> dict[str, Any]:
        """For arrays with a config: what llama.cpp's converter would write, as far as names and row orders need it."""
    def quantized_layers(self) -> tuple[list[Tensor], list[_Error]]:
        """ComfyUI's: those that can be read, dequantized, and the refusals of the others."""

@final
class ShardNames:
    """PREFIX-00001-of-00003.gguf and the others of its series."""

    prefix: str
    length: int
    suffix: str
    def __init__(self, prefix: str, length: int, suffix: str) -> None: ...
    @staticmethod
    def parse(name: str) -> ShardNames | None: ...
    def name(self, number: int) -> str: ...
    def names(self) -> list[str]: ...

def model_among(folder: PathLike[str], entries: Iterable[str]) -> str:
    """The one of a folder's entries that stands for its model. Refuses none, several, and PyTorch's format."""

def would_open_otherwise(folder: PathLike[str], new_names: Iterable[str]) -> bool:
    """Whether the folder would stand for other weights, or for several, once it has these files too."""

def model_name(path: PathLike[str]) -> str: ...

@final
class ShardIndex:
    path: Path
    document: dict[str, Any]  # without its weight map
    shards: list[str]

def read_index(path: PathLike[str]) -> ShardIndex: ...

@final
class ModelFiles:
    path: Path  # the folder, or the first file
    folder: Path | None  # that it was given by, or that its index lies in
    is_folder: bool
    shards: list[Header]
    index: ShardIndex | None
    config_text: str

def open_model(path: PathLike[str], group: SourceGroup | None, expect: Callable[[int], object]) -> ModelFiles:
    """`expect` is told of many files before they are opened."""

def check_is_no_adapter_folder(path: PathLike[str]) -> None: ...

# Layouts (csrc/layout/ and csrc/families/)

MMPROJ_ARCHITECTURE: str

@final
class Target:
    shape: tuple[int, ...]
    tensors: list[str]  # one for each placement
    is_copied: bool  # several tensors each hold all of it
    grows_rows: bool

@final
class Component:
    name: str
    role: str
    targets: list[Target]

@final
class Tie:
    """An embedding table that is the output head too. The head's targets lie in `head`, which may not be stored."""

    role: str
    embedding: str
    head: str
    refusal: _Message | None  # why this model cannot be untied

@final
class Layout:
    family: str
    architecture: str | None  # in llama.cpp's words
    components: list[Component]
    ties: list[Tie]
    has_denoiser: bool
    warnings: list[_Message]
    def to_json(self) -> str: ...
    def refusing_ties(self) -> Layout: ...
    def with_growing_tables(self, role: str, tables: Sequence[str], rows: int, drops_padding: bool) -> Layout: ...

@final
class NameMap:
    def __init__(self, document: Mapping[str, Any], label: str) -> None: ...

def build_layout(
    views: Sequence[ModelView], adapter_shapes: dict[str, tuple[int, ...]], name_map: NameMap | None
) -> Layout: ...

@final
class ModelTargets:
    """A model's parameters by their dotted names."""

    def __init__(self, layout: Layout) -> None: ...
    def parameter(self, key: str) -> Target | None: ...
    def weight(self, module: str) -> Target | None: ...

def adapter_family(shapes: dict[str, tuple[int, ...]]) -> str | None: ...
def is_vocabulary_sized(name: str) -> bool:
    """Whether a checkpoint's parameter of this name has a row for each token."""

def denoisers(view: ModelView) -> list[tuple[str, dict[str, tuple[int, ...]], str, str, str]]:
    """Each one's prefix and shapes, and the fields of its family's `Gguf` in the tables."""

def check_order_needs_no_config(view: ModelView) -> None:
    """For an output without a config: refuses a denoiser whose row order only its config shows."""

# Trainers (csrc/trainers/)

@final
class ResolvedAdapter:
    """What an adapter means for one model."""

    data: AdapterData
    warnings: list[_Message]
    keeps_tied: bool  # one delta serves both sides of a tied embedding, and `data` has only the embedding's keys
    new_tensors: list[Tensor]  # whole modules that the base lacks, such as a new head; they are not in `data`
    def with_tensors(self, tensors: Sequence[Tensor]) -> ResolvedAdapter: ...

@final
class OpenedAdapter:
    """An adapter whose headers and config have been read."""

    name: str  # for people and for naming outputs
    path: Path  # the folder if a config lies beside the weights, otherwise the file
    folder: Path | None  # its own, where a trainer saves the tokenizer too
    files: tuple[Path, ...]  # the weights, the config, then any side files: all that the result depends on
    convention: str  # "PEFT", "MLX", "VoxCPM" or "llama.cpp"; empty for a single file
    container: str  # "safetensors", "GGUF", "PyTorch" or "memory"
    tensors: list[Tensor]  # under the file's own names
    metadata: dict[str, Any]
    config: dict[str, Any]
    declared_base: str | None
    trainer: str | None
    @staticmethod
    def file(
        path: PathLike[str], group: SourceGroup | None, read_torch_zip: Callable[..., tuple[list[Tensor], list[str]]]
    ) -> OpenedAdapter: ...
    @staticmethod
    def memory(
        name: str, label: str, tensors: Sequence[Tensor], metadata: Mapping[str, Any] | None
    ) -> OpenedAdapter: ...
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """What `build_layout` takes."""
    def resolve(self, layout: Layout | None = None, views: Sequence[ModelView] = ()) -> ResolvedAdapter:
        """Without a model, it resolves what needs none."""
    def why_needs_model(self, resolved: ResolvedAdapter) -> str | None:
        """Why what was resolved without a model may be wrong for some model."""

@final
class AdapterFolder:
    """The files of a folder that is not on the disk."""

    def __init__(self, label: PathLike[str], files: Iterable[str]) -> None: ...
    def weights_files(self) -> list[str]: ...
    def adapter(self) -> str:
        """Empty if there is none. Refuses several, and a whole model."""
    def no_adapter(self, inner: Iterable[str]) -> _Error: ...

def standard_adapter_names() -> list[str]: ...
def side_file_names() -> list[str]: ...
def telling_files() -> list[str]:
    """All that lies beside an adapter's weights and bears on how they are read."""

def config_name(weights_name: str) -> str: ...
def is_harmless(name: str) -> bool:
    """Whether a weights file's name shows that it holds nothing that was trained with the adapter."""

def is_displaced(weights: PathLike[str], new_names: Iterable[str], is_by_folder: bool) -> bool:
    """Whether new files beside these weights would be found in their place, or would part them from their config."""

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
    verdict: Literal["present", "lost", "doubled", "inconclusive"] | None

LOST_BELOW: float
DOUBLED_ABOVE: float
STANDARD_ERRORS: float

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

# The steps of a merge that the C library shares (csrc/plan/)

PROVENANCE_KEY: str

@final
class Bound:
    """Adapters bound to dequantized views. A tied head becomes a second tensor over the embedding's bytes."""

    model: LoraModel
    def __init__(self, views: Sequence[ModelView], layout: Layout) -> None: ...
    def tensors(self) -> dict[str, dict[str, Tensor]]: ...
    def add(
        self,
        opened: OpenedAdapter,
        resolved: ResolvedAdapter,
        strength: float,
        role: str | None,
        factor: Callable[[str], float] | None,
    ) -> Binding: ...
    def check_fit(self, adapter: int, skip_unmatched: bool) -> None: ...
    def breaks(self, tie: Tie) -> bool:
        """Whether the adapters make a tied embedding differ from its head. Raises if only some of them do."""
    def warnings(self) -> list[_Message]: ...
    def own_warnings(self, adapter: int) -> list[_Message]: ...
    def skipped_warnings(self, adapter: int) -> list[_Message]: ...
    def check_coarse_types(
        self, tasks: Sequence[Task], rounding: str, threads: int, progress: Callable[[str, int, int], object] | None
    ) -> None:
        """Refuses a merge in which a type that is only rounded to nearest would lose an adapter."""
    def measure_changes(self, tasks: Sequence[Task], threads: int) -> dict[int, float]:
        """For `noise_warnings`. It must precede the run."""
    def loss_warnings(self, tasks: Sequence[Task], result: RunResult, rounding: str) -> list[_Message]: ...
    def noise_warnings(self, tasks: Sequence[Task], result: RunResult, changes: dict[int, float]) -> list[_Message]: ...
    def provenance(self, role: str, rounding: str, hash: Callable[[Path], str], more: list[dict[str, Any]]) -> str:
        """That model's record, continued. `more` has further fields for each adapter."""
    def repeat_warnings(self, role: str, hash: Callable[[Path], str]) -> list[_Message]: ...

def recorded_adapters(metadata: Mapping[str, Any], label: str) -> list[dict[str, Any]]: ...

@final
class ImportanceMatrix:
    def __init__(self, path: PathLike[str], group: SourceGroup | None) -> None: ...
    def columns(self, tensor: str, shape: Sequence[int]) -> bytes:
        """f32, one for each column, expert after expert. Empty if the matrix does not cover the tensor."""
    def check_covers(self, encoded: Sequence[str], all: Sequence[str]) -> list[_Message]: ...

def fitting_type(shape: Sequence[int], wanted: str) -> str: ...
def widened(shape: Sequence[int], own: str, wanted: str) -> str: ...
def check_scale_is_plain(gguf_architecture: str, weight: str, scale: str) -> None: ...
def may_outgrow(type: str) -> bool: ...
def raised_scale(values: Sequence[float], peaks: Sequence[float], type: str) -> list[float]: ...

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

def lay_out(
    format: str,
    entries: Iterable[Any],  # each with a name, a type and a shape
    edits: dict[str, str | bytes | None],  # bytes are a GGUF value with its type; None drops the key
    original: Header | None,
    has_the_metadata: bool,
    split_tensors: int,
    is_joined: bool,
) -> tuple[bytes, list[int], int]:
    """A file's header, each entry's offset, and the file's size."""

# Signals. Python may raise a handler's exception between any two bytecodes, so only the core can rule that out.

_Result = TypeVar("_Result")

def call_uninterrupted(function: Callable[[], object]) -> None:
    """Calls it on another thread, where no signal's handler runs, and waits for its end whatever signals come."""

def call_finally(work: Callable[[], _Result], finish: Callable[[], object]) -> _Result:
    """Calls `work` on this thread, and then, however that ends, `finish` as `call_uninterrupted` does."""
