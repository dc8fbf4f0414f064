"""The options of a merge, checked once. Files, arrays and the command all make the same `Options`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

from lorabake._base.errors import LorabakeError
from lorabake._base.files import PathLike
from lorabake._base.remedies import FrontEnd, Message, Remedy, advise, worded
from lorabake._base.reports import Progress, ProgressCallback, Stage
from lorabake._merge.layouts import NameMap
from lorabake._merge.tensor_types import TypeRequest

Rounding: TypeAlias = Literal["auto", "nearest", "stochastic"]

_MAX_THREADS = 4096
_CALIBRATION_TOKENS = range(256, 2**20 + 1)


@dataclass(frozen=True, kw_only=True)
class Options:
    """`apply_lora`'s keywords, under the same names and with the same defaults. Making one refuses a bad value."""

    front_end: FrontEnd  # in whose words the warnings are given
    type: str | None = None
    merged_type: str | None = None
    tensor_type_rules: str | Sequence[tuple[str, str]] | None = None
    imatrix: PathLike | None = None
    calibrate: PathLike | None = None
    calibrate_tokens: int | None = None
    rounding: Rounding = "auto"
    backend: str = "auto"
    threads: int | None = None
    name_map: NameMap = None
    tokenizer_from: PathLike | None = None
    keep_tokenizer: bool = False
    skip_unmatched: bool = False
    dry_run: bool = False
    overwrite: bool = False
    progress: ProgressCallback | None = None
    text: PathLike | None = None  # of `verify`

    types: TypeRequest = field(init=False)  # the three options for types, parsed

    def __post_init__(self) -> None:
        if self.rounding not in (choices := get_args(Rounding)):
            raise _invalid(f"There is no rounding {self.rounding!r}. The choices are {', '.join(choices)}.")
        if not isinstance(self.backend, str):  # the core knows which names there are
            raise _invalid(f'The backend must be a name, such as "auto", not {self.backend!r:.60}.')
        if self.threads is not None and not (isinstance(self.threads, int) and 0 <= self.threads <= _MAX_THREADS):
            problem = f"The number of threads must be from 1 to {_MAX_THREADS}, or 0 for all cores"
            raise _invalid(f"{problem}, not {self.threads!r}.")
        self._check_calibration()
        object.__setattr__(self, "types", TypeRequest.parse(self.type, self.merged_type, self.tensor_type_rules))

    def _check_calibration(self) -> None:
        tokens, allowed = self.calibrate_tokens, _CALIBRATION_TOKENS
        if tokens is not None and not (isinstance(tokens, int) and tokens in allowed):
            raise _invalid(f"Calibration takes from {allowed[0]} to {allowed[-1]:,} tokens, not {tokens!r:.60}.")
        if tokens is not None and self.calibrate is None:
            problem = "A number of tokens was given, but no text to calibrate on"
            raise _invalid(advise(problem, Remedy("calibrate"), Remedy("calibrate_auto")))
        if self.calibrate is not None and self.rounding != "auto":
            problem = f"Calibration chooses its own rounding, and cannot be {self.rounding}"
            raise _invalid(advise(problem, Remedy("auto_rounding")))

    @property
    def calibration_file(self) -> PathLike | None:
        return None if self.calibrate == "auto" else self.calibrate

    @property
    def thread_count(self) -> int:
        """As the core takes it: 0 means all cores."""
        return self.threads or 0

    def progress_of(self, stage: Stage) -> Callable[[str, int, int], object] | None:
        """The caller's callback for one stage, as a function of tensor, bytes done and bytes in all."""
        callback = self.progress
        return None if callback is None else lambda tensor, done, total: callback(Progress(stage, tensor, done, total))

    def worded(self, messages: Iterable[Message]) -> list[str]:
        """The messages in the front end's words, each once."""
        return list(dict.fromkeys(worded(message, self.front_end) for message in messages))


def _invalid(message: Message) -> LorabakeError:
    return LorabakeError("invalid_argument", message)
