"""The members of a zip archive, in place where they are stored and within a bound where they are compressed."""

import io
import struct
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

from lorabake._base.errors import LorabakeError
from lorabake._core import Source

MAX_DIRECTORY_BYTES = 2 * 2**20  # a member takes about 100
MAX_INFLATED_BYTES = 128 * 2**20  # held in memory; torch.save itself never compresses
_PIECE_BYTES = 2**20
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


class _LongReadError(Exception):
    pass


class _ShortReads(io.FileIO):
    """zipfile takes the whole directory in one read, and then makes an object of each entry."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > MAX_DIRECTORY_BYTES:
            raise _LongReadError
        return super().read(size)


class Archive:
    def __init__(self, path: Path, source: Source) -> None:
        self.path = path
        self.max_expanded_bytes = _EXPANSION_FACTOR * source.size + _EXPANSION_ALLOWANCE
        self._source = source
        self._members: dict[str, Member] = {}
        self._file = _ShortReads(path)
        try:
            self._zip = self._read_directory()
        except BaseException:
            self.close()
            raise
        self.entries = {entry.filename: entry for entry in self._zip.infolist()}

    def close(self) -> None:
        self._file.close()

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

    def _read_directory(self) -> zipfile.ZipFile:
        try:
            return zipfile.ZipFile(self._file)
        except _LongReadError:
            raise self.malformed(f"its directory is over the limit of {MAX_DIRECTORY_BYTES:,} bytes") from None
        except _ZIP_ERRORS:
            problem = "starts as a PyTorch file, but its directory is cut off or damaged"
            raise LorabakeError("truncated", f"{self.path} {problem}. Download it again.") from None

    def check_sizes(self) -> None:
        self.check_expansion(sum(entry.file_size for entry in self.entries.values()))
        compressed = [entry for entry in self.entries.values() if entry.compress_type != zipfile.ZIP_STORED]
        if sum(entry.compress_size for entry in compressed) > self._source.size:
            raise self.malformed("its members overlap")
        if sum(max(entry.file_size, entry.compress_size) for entry in compressed) > MAX_INFLATED_BYTES:
            problem = f"it is compressed, and over the limit of {MAX_INFLATED_BYTES:,} bytes for that"
            raise self.malformed(f"{problem}. Save it again with torch.save, or as safetensors")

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
                content = bytearray()
                while piece := stream.read(_PIECE_BYTES):  # it stops at the size that the directory gives
                    content += piece
        except _ZIP_ERRORS:
            raise self.malformed(f"its member {entry.filename[:80]!a} is damaged") from None
        return Member(Source.memory(content, str(self.path)), 0, len(content))
