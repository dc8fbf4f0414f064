"""Work that must not stop halfway."""

import threading
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")


def uninterrupted(work: Callable[[], _Result]) -> _Result:
    """Python raises Ctrl-C on the main thread only, so `work` runs on another. An interruption is raised after it."""
    results: list[_Result] = []
    errors: list[BaseException] = []
    is_over = threading.Event()

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.insert(0, error)
        finally:
            is_over.set()

    threading.Thread(target=run, name="lorabake").start()
    while not is_over.is_set():
        try:
            is_over.wait()
        except BaseException as interruption:
            errors.append(interruption)
    if errors:
        raise errors[0]
    return results[0]
