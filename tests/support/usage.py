"""What a process uses, for scripts that `output_of` runs in one of their own."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

_THIS_PROCESS = ctypes.c_void_p(-1)  # on Windows


def output_of(script, *arguments):
    """The script can import this module."""
    start = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\n"
    return subprocess.check_output([sys.executable, "-c", start + script, *arguments], text=True)


def peak_kilobytes():
    if sys.platform == "win32":
        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS, whose second word is the peak working set
        assert ctypes.windll.psapi.GetProcessMemoryInfo(_THIS_PROCESS, counters, ctypes.sizeof(counters))
        return counters[1] // 1024
    if sys.platform == "linux":  # where getrusage would count the parent's peak too
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def peak_of_merge(*paths):
    """In kilobytes, of a process that makes this one call of `apply_lora`."""
    script = "import lorabake, support.usage as u; lorabake.apply_lora(*sys.argv[1:], threads=2, overwrite=True)"
    return int(output_of(f"{script}; print(u.peak_kilobytes())", *paths))


def descriptor_count():
    if sys.platform == "win32":
        count = ctypes.c_uint32()
        assert ctypes.windll.kernel32.GetProcessHandleCount(_THIS_PROCESS, ctypes.byref(count))
        return count.value
    return len(os.listdir("/dev/fd"))  # noqa: PTH208
