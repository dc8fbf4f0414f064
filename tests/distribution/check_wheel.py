"""Checks that wheels hold the package, one module, and the notices of what is compiled into it.

    python tests/distribution/check_wheel.py WHEEL...

A Windows wheel must need no DLL but Python's and the system's, which it takes `objdump` to see.
"""

import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
SYSTEM_DLLS = r"(python3\d+|kernel32|advapi32|msvcrt|api-ms-win-crt-.*)\.dll"


def check_imports(binary):
    listing = subprocess.check_output(["objdump", "--private-headers", binary], text=True)
    names = re.findall(r"DLL Name: (\S+)", listing)
    assert names
    assert all(re.fullmatch(SYSTEM_DLLS, name, re.IGNORECASE) for name in names), names


def check_wheel(path):
    is_for_windows = "-win_" in path.name
    with zipfile.ZipFile(path) as wheel, tempfile.TemporaryDirectory() as folder:
        names = {name for name in wheel.namelist() if not name.endswith("/")}
        (core,) = (name for name in names if re.fullmatch(r"lorabake/_core\..*(so|pyd)", name))
        if is_for_windows:
            check_imports(wheel.extract(core, folder))

    package = {name for name in names - {core} if ".dist-info/" not in name}
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    checkout = set(subprocess.check_output(listing, cwd=ROOT / "python", text=True).split("\0")[:-1])
    assert package == checkout, f"missing: {sorted(checkout - package)}; stray: {sorted(package - checkout)}"

    notices = {name.partition(".dist-info/licenses/")[2] for name in names}
    assert {"LICENSE", "third_party/NOTICES.md", "ggml/LICENSE", "pybind11/LICENSE"} <= notices, notices
    assert not is_for_windows or any(name.startswith("mingw-w64/") for name in notices), notices
    print(f"{path.name}: {len(names)} files, {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    assert sys.argv[1:], "name a wheel"
    for argument in sys.argv[1:]:
        check_wheel(Path(argument))
