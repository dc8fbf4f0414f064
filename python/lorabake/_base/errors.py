"""The one exception that lorabake raises."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from lorabake._base.remedies import FrontEnd, Message, worded
from lorabake._base.text import displayable

# The same words as csrc/base/error.h, which raises most of them.
ErrorCode = Literal[
    "invalid_argument",  # the call or the command line is wrong
    "not_found",  # an input does not exist
    "io_error",  # the operating system refused a read or a write, or a device failed
    "invalid_file",  # not the format that it should be, or malformed
    "truncated",  # shorter than its header says
    "invalid_config",  # a config, name map or layout says something impossible
    "unsupported",  # understood, but there is no right way to merge it
    "wrong_model",  # the adapter was made for another model
    "unmatched_keys",  # some of the adapter lands nowhere
    "shape_mismatch",
    "incomplete_adapter",  # half a pair
    "not_finite",  # NaN or infinity in an input
    "overflow",  # a result does not fit its type
    "adapter_lost",  # the output type cannot hold the change
    "output_exists",
    "out_of_memory",
    "cancelled",
]


class LorabakeError(Exception):
    """A refusal or a failure. The message names the cause and the remedy; `code` is stable, for programs."""

    def __init__(self, code: ErrorCode, message: Message) -> None:
        self.code = code
        self._unworded = message
        self._word_for("files")

    def __str__(self) -> str:
        return self.message

    def _word_for(self, front_end: FrontEnd) -> None:
        # It quotes strangers' files, and a traceback would print it as it is.
        self.message = displayable(worded(self._unworded, front_end))
        self.args = (self.code, self.message)


def unworded(error: LorabakeError) -> Message:
    """An error's message with its remedies as codes, for building another message on it."""
    return error._unworded


@contextmanager
def errors_worded_for(front_end: FrontEnd) -> Iterator[None]:
    """Errors that leave the block name their remedies in this front end's words."""
    try:
        yield
    except LorabakeError as error:
        error._word_for(front_end)
        raise
