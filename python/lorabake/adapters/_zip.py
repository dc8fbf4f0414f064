"""The members of a zip archive, in place where they are stored and within a bound where they are compressed."""

import struct
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

from lorabake._core import Source
from lorabake._errors import LorabakeError

# Weights barely compress, and each is listed about once, so real files come nowhere near this.
_EXPANSION_FACTOR = 8
_EXPANSION_ALLOWANCE = 16 * 2**20

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, then the lengths of the name and of the extra field
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, OverflowError)


class Member(NamedTuple):
    source: Source
    offset: int
    size: int

    def read(self) -> bytes:
        return self.source.read(self.offset, self.size)


class Archive:
    def __init__(self, path: Path, source: Source) -> None:
        self.path = path
        self.max_expanded_bytes = _EXPANSION_FACTOR * source.size + _EXPANSION_ALLOWANCE
        self._source = source
        self._members: dict[str, Member] = {}
        try:
            self._zip = zipfile.ZipFile(path)
        except _ZIP_ERRORS:
            message = f"{path} starts as a PyTorch file, but its directory is cut off or damaged. Download it again."
            raise LorabakeError("truncated", message) from None
        self.entries = {entry.filename: entry for entry in self._zip.infolist()}

    def close(self) -> None:
        self._zip.close()

    def check_expansion(self, size: int) -> None:
        if size > self.max_expanded_bytes:
            raise self.malformed(f"its {self._source.size:,} bytes would expand to over {self.max_expanded_bytes:,}")

    def malformed(self, reason: str) -> LorabakeError:
        return LorabakeError("invalid_file", f"{self.path} is not a usable PyTorch file: {reason}.")

    def member(self, name: str) -> Member:
        if name not in self.entries:
            raise self.malformed(f"it lacks its member {name[:80]!a}")
        if name not in self._members:
            entry = self.entries[name]
            is_stored = entry.compress_type == zipfile.ZIP_STORED and not entry.flag_bits & 1  # bit 0: encrypted
            self._members[name] = self._in_place(entry) if is_stored else self._inflated(entry)
        return self._members[name]

    def _in_place(self, entry: zipfile.ZipInfo) -> Member:
        if 0 <= entry.header_offset <= self._source.size - _LOCAL_HEADER.size:
            signature, *lengths = _LOCAL_HEADER.unpack(self._source.read(entry.header_offset, _LOCAL_HEADER.size))
            start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
            if signature == b"PK\3\4" and start + entry.file_size <= self._source.size:
                return Member(self._source, start, entry.file_size)
        raise self.malformed(f"its member {entry.filename[:80]!a} is not where its directory says")

    def _inflated(self, entry: zipfile.ZipInfo) -> Member:
        # zipfile bounds the output of no other method.
        if entry.compress_type != zipfile.ZIP_DEFLATED:
            raise self.malformed("it is encrypted, or compressed in a way that PyTorch cannot read either")
        try:
            with self._zip.open(entry) as stream:
                content = stream.read(entry.file_size)
        except _ZIP_ERRORS:
            raise self.malformed(f"its member {entry.filename[:80]!a} is damaged") from None
        return Member(Source.memory(content, str(self.path)), 0, len(content))
