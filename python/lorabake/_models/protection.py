"""Whether the system lets this process write to some of its memory. PyTorch and ctypes do not record that."""

import ctypes
import os
import sys
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeAlias

# Takes an address and a size.
WriteCheck: TypeAlias = Callable[[int, int], bool]

_MAPS = Path("/proc/self/maps")
_PROBE_STEP = 1 << 22


def write_check() -> WriteCheck:
    """A check for the memory that is mapped now."""
    if sys.platform == "win32":
        return _is_in_writable_regions
    try:
        lines = _MAPS.read_bytes().splitlines()
    except OSError:
        return _can_be_rewritten
    fields = (line.split(None, 2) for line in lines)
    spans = (span.split(b"-") for span, access, _ in fields if b"w" not in access)
    return partial(_lies_outside, sorted((int(end, 16), int(start, 16)) for start, end in spans))


def _lies_outside(locked: list[tuple[int, int]], address: int, size: int) -> bool:
    """`locked` holds the end and the start of each range, in order."""
    after = bisect_right(locked, address, key=lambda span: span[0])
    return not size or after == len(locked) or locked[after][1] >= address + size


if sys.platform == "win32":
    _WRITABLE = 0x04 | 0x08 | 0x40 | 0x80  # PAGE_READWRITE, PAGE_WRITECOPY, and the two with PAGE_EXECUTE

    class _Region(ctypes.Structure):
        """MEMORY_BASIC_INFORMATION."""

        _fields_ = (
            ("start", ctypes.c_size_t),
            ("allocation", ctypes.c_size_t),
            ("allocation_protection", ctypes.c_uint32),
            ("size", ctypes.c_size_t),
            ("state", ctypes.c_uint32),
            ("protection", ctypes.c_uint32),
            ("kind", ctypes.c_uint32),
        )

    def _is_in_writable_regions(address: int, size: int) -> bool:
        end, region = address + size, _Region()
        arguments = ctypes.byref(region), ctypes.c_size_t(ctypes.sizeof(region))
        while address < end:
            found = ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(address), *arguments)
            if not found or not region.protection & _WRITABLE:
                return False
            address = region.start + region.size
        return True

else:

    def _can_be_rewritten(address: int, size: int) -> bool:
        """Sends some of the bytes through a pipe and back to their places. The system refuses where we would crash."""
        reader, writer = os.pipe()
        try:
            for offset in (*range(0, size, _PROBE_STEP), size - 1) if size else ():
                byte = (ctypes.c_char * 1).from_address(address + offset)
                os.write(writer, byte)
                os.readv(reader, [byte])
        except OSError:
            return False
        finally:
            os.close(reader)
            os.close(writer)
        return True
