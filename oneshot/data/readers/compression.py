"""Opening a file as a stream of decompressed bytes."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from oneshot.errors import OneshotError
from oneshot.formatting import format_names

COMPRESSION_EXTENSIONS = (".gz", ".bz2", ".xz", ".zst", ".zip")
ZIP_SIGNATURE = b"PK\x03\x04"
DECOMPRESSION_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)

# Triples compress by a factor of 5 to 50. A file that exceeds both limits is treated as a decompression bomb.
_MAX_COMPRESSION_RATIO = 200
_MAX_UNCHECKED_BYTES = 32 << 20
_BUFFER_SIZE = 1 << 16
_WORKBOOK_MEMBER = "[Content_Types].xml"


class OpenFile(NamedTuple):
    """An open input file.

    Attributes:
        stream: The decompressed bytes.
        raw_stream: The bytes on disk, whose position tells how much of the file was consumed.
        name: The name of the file, or that of its only member if it is a zip archive.
    """

    stream: io.BufferedReader
    raw_stream: io.BufferedReader
    name: str


def _open_zstandard(file: Any) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(file, "zstd")


# The pattern of the first bytes, and the function that opens the decompressed stream.
_CODECS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
    "Zstandard": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _open_zstandard),
}


class _DecompressedStream(io.RawIOBase):
    """Reads from a decompressor, limits the size of its output, and converts its errors to `OneshotError`."""

    def __init__(self, path: Path, codec_name: str, decompressor: Any) -> None:
        self._path = path
        self._codec_name = codec_name
        self._decompressor = decompressor
        self._num_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            num_bytes = self._decompressor.readinto(buffer)
        except DECOMPRESSION_ERRORS as error:
            raise OneshotError(
                f"{self._path} is a damaged or incomplete {self._codec_name} file: {error}."
            ) from error
        self._num_bytes += num_bytes
        check_decompressed_size(self._path, self._num_bytes)
        return num_bytes


@contextmanager
def open_decompressed(path: Path) -> Iterator[OpenFile]:
    """Opens a file, and decompresses it if its first bytes are the signature of a compression format.

    Raises:
        OneshotError: Opening the file, or reading it inside the block, failed.
    """
    try:
        with path.open("rb") as file:
            yield _decompress_file(path, file)
    except OSError as error:
        raise OneshotError(f"Cannot read {path}: {error.strerror or error}.") from error


def check_decompressed_size(path: Path, num_bytes: int) -> None:
    """Raises a `OneshotError` if `num_bytes` of decompressed data exceed the limit for the file's size."""
    if num_bytes > _MAX_UNCHECKED_BYTES and 0 < _MAX_COMPRESSION_RATIO * path.stat().st_size < num_bytes:
        raise OneshotError(
            f"{path} decompresses to more than {_MAX_COMPRESSION_RATIO} times its size, which is the limit. "
            "If you trust it, pass its content as an uncompressed file."
        )


def strip_compression_extension(file_name: str) -> str:
    """Returns `file_name` without a final extension in `COMPRESSION_EXTENSIONS`, in any letter case."""
    return file_name.rpartition(".")[0] if file_name.lower().endswith(COMPRESSION_EXTENSIONS) else file_name


def _decompress_file(path: Path, file: Any) -> OpenFile:
    first_bytes = file.peek()
    if first_bytes.startswith(ZIP_SIGNATURE):
        return _open_zip_member(path, file)
    for codec_name, (signature, open_decompressor) in _CODECS.items():
        if re.match(signature, first_bytes):
            stream = _DecompressedStream(path, codec_name, open_decompressor(file))
            return OpenFile(io.BufferedReader(stream, _BUFFER_SIZE), file, path.name)
    return OpenFile(file, file, path.name)


def _open_zip_member(path: Path, file: Any) -> OpenFile:
    """Opens the only file in a zip archive. An Excel workbook, which is a zip archive, is returned whole."""
    if not file.seekable():
        file = io.BufferedReader(io.BytesIO(file.read()))
    try:
        archive = zipfile.ZipFile(file)
        if _WORKBOOK_MEMBER in archive.namelist():
            file.seek(0)
            return OpenFile(file, file, path.name)
        # macOS adds hidden metadata files to an archive.
        names = [
            name
            for name in archive.namelist()
            if not name.endswith("/") and not PurePosixPath(name).name.startswith(".")
        ]
        if len(names) != 1:
            raise OneshotError(
                f"{path} is a zip archive of {len(names):,} files ({format_names(names, 4)}), expected one. "
                "Extract it, and pass the directory or one file. Save a spreadsheet as .xlsx or .csv."
            )
        stream = _DecompressedStream(path, "zip", archive.open(names[0]))
    except (zipfile.BadZipFile, RuntimeError) as error:  # RuntimeError: encrypted, or an unsupported method.
        raise OneshotError(f"Cannot read {path} as a zip archive or a spreadsheet: {error}.") from error
    return OpenFile(io.BufferedReader(stream, _BUFFER_SIZE), file, names[0])
