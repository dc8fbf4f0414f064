"""The mark of tests that make symbolic links."""

import tempfile
from contextlib import suppress
from pathlib import Path

import pytest


def _makes_links():
    """Wine 8 reports success, and makes nothing."""
    with tempfile.TemporaryDirectory() as folder, suppress(OSError):
        Path(folder, "link").symlink_to("target")
        return Path(folder, "link").is_symlink()
    return False


needs_links = pytest.mark.skipif(
    not _makes_links(), reason="no symbolic links: Wine 8 has none, Windows needs a privilege"
)
