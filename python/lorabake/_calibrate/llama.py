"""A model in llama.cpp, through the low-level API of llama-cpp-python. Only a child process may make one."""

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from lorabake._base.errors import LorabakeError
from lorabake._calibrate.activations import Floats

BATCH_TOKENS = 256  # each has a row of logits, of up to a megabyte

_ERROR_LEVEL = 4  # GGML_LOG_LEVEL_ERROR


class ModelFile(NamedTuple):
    path: Path
    label: str  # the user's model that it stands for
    threads: int  # 0: all cores


class Step(NamedTuple):
    token: int
    position: int
    sequence: int = 0


class Observer(Protocol):
    def expect(self, steps: Sequence[Step]) -> None:
        """Called with each batch, before it runs."""

    def __call__(self, address: int, is_asking: bool) -> bool:
        """Called for each node of the graph: before it is computed, to ask whether it is wanted, and if so after."""


class Model:
    def __init__(self, file: ModelFile, *, vocabulary_only: bool = False) -> None:
        import llama_cpp

        api: Any = llama_cpp
        self._api, self.file = api, file
        self._log = api.llama_log_callback(_log_errors)
        api.llama_log_set(self._log, None)
        api.llama_backend_init()
        settings = api.llama_model_default_params()
        settings.vocab_only = vocabulary_only
        settings.n_gpu_layers = -1  # all, in a build that has a GPU
        settings.use_extra_bufts = False  # repacking would copy the weights out of their mapping
        self._model = api.llama_model_load_from_file(os.fsencode(file.path), settings)
        if not self._model:
            sys.exit(1)  # llama.cpp has logged why
        self._vocabulary = api.llama_model_get_vocab(self._model)
        is_other_kind = api.llama_model_has_encoder(self._model) or api.llama_model_is_diffusion(self._model)
        if is_other_kind or api.llama_vocab_type(self._vocabulary) == api.LLAMA_VOCAB_TYPE_NONE:
            raise _writes_no_text(file)
        self.vocabulary_size: int = api.llama_vocab_n_tokens(self._vocabulary)
        self.first_token: int = api.llama_vocab_bos(self._vocabulary)
        self.last_token: int = api.llama_vocab_eos(self._vocabulary)

    def tokenize(self, text: str, *, is_start: bool = True) -> list[int]:
        """Special tokens count as such. The start of a sequence gets the first token, once, if the model wants it."""
        encoded = text.encode()
        room = (ctypes.c_int32 * (3 * len(encoded) + 16))()  # SentencePiece spells a space in three bytes
        count = self._api.llama_tokenize(self._vocabulary, encoded, len(encoded), room, len(room), False, True)
        tokens: list[int] = room[:count]
        return self.started(tokens) if is_start else tokens

    def started(self, tokens: list[int]) -> list[int]:
        is_missing = self._api.llama_vocab_get_add_bos(self._vocabulary) and tokens[:1] != [self.first_token]
        return [self.first_token, *tokens] if is_missing else tokens

    def spelling(self, token: int) -> str:
        if not 0 <= token < self.vocabulary_size:
            return ""
        return str(self._api.llama_vocab_get_text(self._vocabulary, token).decode(errors="replace"))

    def ends_turn(self, token: int) -> bool:
        return bool(self._api.llama_vocab_is_eog(self._vocabulary, token))

    @contextmanager
    def context(self, sequences: int, length: int, observer: Observer | None = None) -> Iterator["Context"]:
        """Room for so many sequences of `length` tokens each."""
        api, failures = self._api, list[BaseException]()

        def observe(node: int, is_asking: bool, _: object) -> bool:
            try:
                return not failures and observer is not None and observer(node, is_asking)
            except BaseException as error:  # ctypes would print it and go on
                failures.append(error)
                return False

        callback = api.ggml_backend_sched_eval_callback(observe)
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = sequences * length, sequences
        settings.n_batch = settings.n_ubatch = BATCH_TOKENS
        settings.n_threads = settings.n_threads_batch = self.file.threads or _cores()
        settings.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED  # its sums depend on the number of threads
        if observer:
            settings.cb_eval = callback
        handle = api.llama_init_from_model(self._model, settings)
        if not handle:
            sys.exit(1)
        batch = api.llama_batch_init(BATCH_TOKENS, 0, 1)
        try:
            yield Context(api, self, handle, batch, observer, failures)
        finally:
            api.llama_batch_free(batch)
            api.llama_free(handle)


class Context:
    def __init__(
        self, api: Any, model: Model, handle: int, batch: Any, observer: Observer | None, failures: list[BaseException]
    ) -> None:
        self._api, self._model, self._handle, self._batch = api, model, handle, batch
        self._observer, self._failures = observer, failures

    def forget(self, sequence: int) -> None:
        self._api.llama_memory_seq_rm(self._api.llama_get_memory(self._handle), sequence, -1, -1)

    def decode(self, steps: Sequence[Step]) -> Floats:
        """The logits after each step, valid until the next call.

        All are asked for, since llama.cpp runs the last layer only on the tokens that have logits.
        """
        batch, file = self._batch, self._model.file
        batch.n_tokens = len(steps)
        for index, step in enumerate(steps):
            batch.token[index], batch.pos[index], batch.seq_id[index][0] = step
            batch.n_seq_id[index] = batch.logits[index] = 1
        if self._observer:
            self._observer.expect(steps)
        status = self._api.llama_decode(self._handle, batch)
        if self._failures:
            raise self._failures[0]
        if status:
            sys.exit(1)
        if not (address := self._api.llama_get_logits(self._handle)):
            raise _writes_no_text(file)
        logits: Floats = np.ctypeslib.as_array(address, (len(steps), self._model.vocabulary_size))
        if not np.isfinite(logits.max(axis=1)).all():
            raise LorabakeError("not_finite", f"{file.label} gives NaN or infinity when llama.cpp runs it.")
        return logits

    def read(self, tokens: Sequence[int]) -> Iterator[tuple[int, Floats]]:
        """Runs one sequence from its start. Yields each batch's first position, and its logits."""
        self.forget(0)
        steps = [Step(token, position) for position, token in enumerate(tokens)]
        for start in range(0, len(steps), BATCH_TOKENS):
            yield start, self.decode(steps[start : start + BATCH_TOKENS])


def _log_errors(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        os.write(2, text)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _writes_no_text(file: ModelFile) -> LorabakeError:
    return LorabakeError("unsupported", f"{file.label} is not a model that continues text, so it cannot be run on any.")
