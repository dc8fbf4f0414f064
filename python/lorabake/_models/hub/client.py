"""The calls to `huggingface_hub`, with its errors and its progress turned into ours."""

import logging
import re
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from lorabake._base.errors import ErrorCode, LorabakeError
from lorabake._base.reports import Progress, ProgressCallback

_SECONDS_BETWEEN_REPORTS = 0.1
_UNSAFE_NAME = re.compile(r"(^|/)\.{0,2}(/|$)|^\w:|[\\\0]")  # on some system, it would lead out of its folder

_progress: ContextVar[ProgressCallback | None] = ContextVar("progress", default=None)


class _CallbackError(BaseException):
    """Carries a callback's exception past the handlers that are meant for the client's and the system's."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextmanager
def reporting_downloads(callback: ProgressCallback | None) -> Iterator[None]:
    """Downloads in the block report to `callback`, on this thread. Without one the client shows its own bars."""
    token = _progress.set(callback)
    try:
        yield
    except _CallbackError as carrier:
        raise carrier.error from None
    finally:
        _progress.reset(token)


class Repository:
    """A repository at one commit. Making one lists it; where the hub is out of reach, from the client's cache.

    Args:
        missing: Says that the input is not on the disk, to begin a message with.
    """

    def __init__(self, name: str, revision: str | None, missing: str) -> None:
        self._name, self._revision, self._missing = name, revision, missing
        self._client = _import_client(missing)
        with self._errors():
            # With no file to fetch, this settles the commit and leaves its list in the cache.
            with _without_warnings("huggingface_hub._snapshot_download"):
                silent = _counting_bar(self._client, lambda _: None)
                folder = self._client.snapshot_download(name, revision=revision, allow_patterns=[], tqdm_class=silent)
            self.snapshot = Path(folder)
            try:
                entries = self._client.get_cached_repo_tree(name, revision=self.snapshot.name)
                sizes, self.is_listed = {entry.path: entry.size for entry in entries}, True
            except self._client.errors.CachedRepoTreeNotFoundError:  # files that were fetched one by one leave no list
                paths = filter(Path.is_file, self.snapshot.rglob("*"))
                sizes = {path.relative_to(self.snapshot).as_posix(): path.stat().st_size for path in paths}
                self.is_listed = False
        self.sizes: dict[str, int] = {name: sizes[name] for name in sorted(sizes) if not _UNSAFE_NAME.search(name)}

    def fetch(self, names: Sequence[str]) -> None:
        """Puts into `snapshot` those of the files that are not there yet."""
        wanted = [name for name in names if not (self.snapshot / name).is_file()]
        callback, done, total = _progress.get(), 0, sum(self.sizes[name] for name in wanted)
        for name in wanted:
            with self._errors():
                if callback is None:
                    self._download(name, None)
                    continue
                with closing(self._counted_download(name)) as counts:
                    for count in counts:
                        _report(callback, Progress("downloading", name, done + min(count, self.sizes[name]), total))
            done += self.sizes[name]

    def _download(self, name: str, bar: type | None) -> None:
        self._client.hf_hub_download(self._name, name, revision=self.snapshot.name, tqdm_class=bar)

    def _counted_download(self, name: str) -> Generator[int, None, None]:
        """The bytes so far, again and again. The client counts them on threads of its own, so it runs on one too."""
        count, is_wanted = 0, True
        result: Future[None] = Future()

        def advance(step: int) -> None:
            nonlocal count
            count += step
            if not is_wanted:
                raise LorabakeError("cancelled", "The download was cancelled.")

        def run() -> None:
            try:
                self._download(name, _counting_bar(self._client, advance))
                result.set_result(None)
            except Exception as error:
                result.set_exception(error)

        try:
            yield 0
            threading.Thread(target=run, daemon=True).start()  # a stalled connection must not outlast Ctrl-C
            while wait([result], _SECONDS_BETWEEN_REPORTS).not_done:
                yield count
        finally:
            is_wanted = False
        result.result()
        yield self.sizes[name]

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client's errors have no common base
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> LorabakeError:
        errors, name, missing = self._client.errors, self._name, self._missing
        log_in = "log in with `hf auth login`"
        if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
            error = error.__cause__  # why the client had only its cache to look in
        if isinstance(error, errors.GatedRepoError):
            return LorabakeError("io_error", f"{name} is gated. Accept its terms on its page of the hub, and {log_in}.")
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            problem = f"{missing}, and the hub has no repository {name}"
            return LorabakeError("not_found", f"{problem}. Check the name, or if it is private, {log_in}.")
        if isinstance(error, errors.RevisionNotFoundError):
            return LorabakeError("not_found", f"{name} on the hub has no branch, tag or commit {self._revision}.")
        if isinstance(error, errors.OfflineModeIsEnabled):
            return LorabakeError("io_error", f"{missing} or in the hub's cache, and HF_HUB_OFFLINE is set. Unset it.")
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            reason = f"{status} {error.server_message or error.response.reason_phrase:.200}".rstrip(". ")
            remedy = f"Check the name, or {log_in}" if status in (401, 403, 404) else "Try again later"
            code: ErrorCode = "not_found" if status == 404 else "io_error"
            return LorabakeError(code, f"{missing}, and the hub refused it: {reason}. {remedy}.")
        reason = f"{next(filter(None, str(error).splitlines()), type(error).__name__):.200}".rstrip(". ")
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            return LorabakeError("io_error", f"Cannot write {name} into the hub's cache: {reason}.")
        problem = f"{missing}, and the connection to the hub failed: {reason}"
        return LorabakeError("io_error", f"{problem}. Check the network and try again.")


def _import_client(missing: str) -> ModuleType:
    try:
        import huggingface_hub
        import huggingface_hub.errors
        from huggingface_hub import get_cached_repo_tree  # noqa: F401 (which old releases lack)
    except ImportError:
        message = f"{missing}. If it is a hub id, install a recent client of the hub: pip install -U huggingface_hub"
        raise LorabakeError("not_found", message) from None
    client: ModuleType = huggingface_hub
    return client


def _report(callback: ProgressCallback, event: Progress) -> None:
    try:
        callback(event)
    except Exception as error:
        raise _CallbackError(error) from None


def _counting_bar(client: ModuleType, advance: Callable[[int], None]) -> type:
    """A class of progress bar for the client, which shows nothing and passes on the bytes that reach the file."""

    class Bar(client.utils.tqdm):  # type: ignore[misc, name-defined]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{**options, "disable": True})

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        def update_transfer(self, *_: object, **__: object) -> None:
            """Without this the client makes a second bar of the class, for the bytes on the wire."""

        set_transfer_postfix_str = update_transfer

    return Bar


@contextmanager
def _without_warnings(logger_name: str) -> Iterator[None]:
    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING

    logger = logging.getLogger(logger_name)
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)
