"""What a merge or a verification tells its caller. Fields may be added; none is removed or renamed."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

# "checking" computes without writing (peaks of scaled tensors, a trial of a coarse type), and may not occur.
Stage: TypeAlias = Literal[
    "downloading", "checking", "merging", "copying", "verifying", "preparing", "running", "calibrating", "measuring"
]
Verdict: TypeAlias = Literal["present", "lost", "doubled", "inconclusive"]


@dataclass(frozen=True)
class Progress:
    """One event. Each stage counts its own bytes, or tokens where it runs the model, from 0 to `total`."""

    stage: Stage
    tensor: str  # or the name of the file that is being copied or downloaded
    done: int
    total: int


ProgressCallback: TypeAlias = Callable[[Progress], object]


@dataclass(frozen=True)
class AdapterReport:
    name: str
    path: str
    strength: float
    scale_source: str
    algorithms: list[str]
    declared_base: str | None  # the model that the adapter says it was trained on
    tensors: int  # how many of the model's tensors it changes
    kept: float | None
    verdict: Verdict | None  # None in a dry run, or where the change is zero
    trainer: str | None = None  # the program that wrote it, where its files show that


@dataclass(frozen=True)
class TensorReport:
    """For base W, intended change D and stored result M: `kept` is <M-W, D> / <D, D>, `noise` is |M-W-D| / |W|."""

    file: str  # for weights in memory, the model's role
    name: str
    type_in: str | None  # None for a tensor that the base does not have
    type_out: str
    kept: float | None
    noise: float | None


@dataclass(frozen=True)
class UnmatchedKey:
    adapter: str
    key: str
    reason: str


@dataclass(frozen=True)
class Effect:
    """The base and the merged model beside the live adapter, on one text. Of a dialogue, only the answers count."""

    kept: float | None  # 1 - kl_merged / kl_base; None if the adapters change nothing on this text
    kl_base: float  # KL(live || base), in nats per token
    kl_merged: float  # KL(live || merged)
    agreement: float  # the share of tokens at which the merged model has the live adapter's top token
    perplexity_base: float
    perplexity_live: float
    perplexity_merged: float
    answers: int  # how many were scored
    exact_base: int  # how many of them greedy decoding gives word for word
    exact_live: int
    exact_merged: int
    tokens: int  # how many were scored
    text: str | None  # the file; None if the adapted model wrote the text


@dataclass(frozen=True)
class Report:
    """The result of a merge, into a file or in memory."""

    output: Path | None  # a file or a folder; in a dry run, where it would be; None for weights in memory
    model_name: str
    family: str
    rounding: str
    backend: str  # what computed the changes, such as "cpu", "cuda0" or "fused"
    dry_run: bool
    bytes_in: int
    bytes_out: int
    adapters: list[AdapterReport]
    tensors: list[TensorReport]  # those that an adapter changes, or whose type changes
    unmatched: list[UnmatchedKey]
    warnings: list[str]
    seconds: float
    effect: Effect | None = None  # of a calibrated merge, on text that it was not calibrated on

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for `json.dumps`."""
        tensors = [dict(vars(tensor)) for tensor in self.tensors]  # flat, and too many for the deep copies of `asdict`
        return asdict(replace(self, tensors=[])) | {"output": self.output and str(self.output), "tensors": tensors}


@dataclass(frozen=True)
class Verification:
    """The result of `verify`. `ok` is true when there are no `problems`; it is verified if also `conclusive`."""

    ok: bool
    problems: list[str]
    adapters: list[AdapterReport]
    tensors: list[TensorReport]  # those that an adapter should change
    intact: int  # how many of the other tensors have the base's bytes
    converted: list[str]  # other tensors that hold the base's values in another type, or quantized anew
    altered: list[str]  # tensors whose values differ by more than adapters and rounding explain
    missing: list[str]
    unmatched: list[UnmatchedKey]
    warnings: list[str]
    seconds: float
    effect: Effect | None = None  # if a text was given
    conclusive: bool = False  # false where no problem was found, but rounding could hide one
    misapplied: list[str] = field(default_factory=list)  # tensors that hold too little or too much of a change
    undecided: list[str] = field(default_factory=list)  # tensors in which rounding could hide or mimic a fault

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for `json.dumps`."""
        return asdict(self)
