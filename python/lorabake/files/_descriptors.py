"""Every shard of a model and of its output stays open during a merge, and macOS allows 256 files by default."""

import os
import sys
from contextlib import suppress

_SPARE = 32  # for adapters, configs and whatever the caller opens meanwhile


def allow_open_files(count: int) -> None:
    """Raises the process's soft limit, if `count` more files would pass it. Where that fails, so will the opening."""
    if sys.platform != "win32" and count > 1:
        import resource

        with suppress(OSError, ValueError):
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            needed = len(os.listdir("/dev/fd")) + count + _SPARE  # noqa: PTH208 (only counted)
            if soft != resource.RLIM_INFINITY and soft < needed:
                allowed = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
