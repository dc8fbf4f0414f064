"""Checks that a source distribution holds the checkout and ggml, nothing else, and all that its build needs.

    python -m build --sdist && python tests/distribution/check_sdist.py dist/lorabake-*.tar.gz

It needs CMake and Ninja, and compiles nothing.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUNDLED = "third_party/ggml/bundled/"
LONGEST_NAME = 120  # pip's temporary folder takes up to half of the 259 characters that Windows allows


def check_names(names):
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    checkout = set(subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")[:-1])
    ours = {name for name in names if not name.startswith(BUNDLED)} - {"PKG-INFO"}
    assert ours == checkout, f"missing: {sorted(checkout - ours)}; stray: {sorted(ours - checkout)}"
    assert {f"{BUNDLED}LICENSE", f"{BUNDLED}ggml/include/ggml.h", "third_party/NOTICES.md"} <= names
    assert len(max(names, key=len)) <= LONGEST_NAME, max(names, key=len)


def check_build_needs_no_download(source):
    without_packages = os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(source)}
    configure = ["cmake", "-S", source, "-B", source / "build", "-G", "Ninja", "--log-level=ERROR"]
    subprocess.run(configure, env=without_packages, stdout=subprocess.DEVNULL, check=True)
    inputs = subprocess.check_output(["ninja", "-C", source / "build", "-t", "inputs", "lorabake-shared"], text=True)
    assert f"{BUNDLED}ggml/src/ggml.c" in inputs


def check_sdist(path):
    with tarfile.open(path) as archive, tempfile.TemporaryDirectory() as folder:
        names = {member.name.partition("/")[2] for member in archive if not member.isdir()}
        check_names(names)
        archive.extractall(folder)
        check_build_needs_no_download(next(Path(folder).iterdir()))
    print(f"{path.name}: {len(names)} files, {path.stat().st_size / 1e6:.1f} MB, with ggml")


if __name__ == "__main__":
    check_sdist(Path(sys.argv[1]))
