"""Reading OGB's split files, which are pickles, without executing any code that they reference."""

import codecs
import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

DECODE_CHUNK_SIZE = 2**16  # Bytes of a pickled string that are decoded at a time.

_NUM_LEGACY_HEADER_PICKLES = 3  # Before torch 1.6: the magic number, the protocol and the system information.
_PICKLE_MEMBER_SUFFIX = b"/data.pkl"
_ZIP_SEARCH_BYTES = 4096
_ZIP_HEADER_SIGNATURE = b"PK\x03\x04"
_ZIP_EXTRA_LENGTH_OFFSET = 28  # The position of the two-byte extra field length in a local file header.

# Safe replacements for the globals that a dict of arrays references. OGB's files use NumPy 1's module names.
_ALLOWED_GLOBALS: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): None,
    ("numpy", "dtype"): np.dtype,
    ("_codecs", "encode"): lambda text, _: text if isinstance(text, bytes) else text.encode("latin1"),
    **{(module, "bytes"): lambda: b"" for module in ("__builtin__", "builtins")},
    **{
        (f"numpy.{core}.multiarray", name): function
        for core in ("core", "_core")
        for name, function in {
            "_reconstruct": lambda *_: np.empty(0),
            "scalar": lambda dtype, content: np.frombuffer(content, dtype)[0],
        }.items()
    },
}


class _ArrayUnpickler(pickle._Unpickler):
    """Unpickles only arrays and containers. The private Python class is the one with replaceable opcodes."""

    read: Callable[[int], bytes]
    append: Callable[[Any], None]

    def load_unicode_string(self) -> None:
        """Handles BINUNICODE. A long string is an array's buffer, and is converted to bytes in chunks."""
        size = int.from_bytes(self.read(4), "little")
        if size <= DECODE_CHUNK_SIZE:
            self.append(self.read(size).decode())
            return
        chunk_sizes = (min(DECODE_CHUNK_SIZE, size - start) for start in range(0, size, DECODE_CHUNK_SIZE))
        text_chunks = codecs.iterdecode(map(self.read, chunk_sizes), "utf-8")
        buffer = io.BytesIO()
        buffer.writelines(text.encode("latin1") for text in text_chunks)
        self.append(buffer.getvalue())

    dispatch = pickle._Unpickler.dispatch | {pickle.BINUNICODE[0]: load_unicode_string}  # type: ignore[assignment]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED_GLOBALS:
            raise ValueError(f"the pickle references {module}.{name}, but only NumPy arrays are allowed")
        return _ALLOWED_GLOBALS[module, name]


def read_arrays(path: Path) -> Any:
    """Reads a file that `torch.save` wrote, if it contains only NumPy arrays and built-in containers.

    `torch.load` would hold two more copies of the file in memory, and would pass some archives to
    TorchScript. `zipfile` would reject an archive with wrong checksums, which torch accepts.

    Raises:
        ValueError: The pickle references any other class or function.
    """
    with path.open("rb") as file:
        first_bytes = file.peek(_ZIP_SEARCH_BYTES)
        if first_bytes.startswith(b"PK"):
            file.seek(_find_pickle_offset(first_bytes))
        else:
            for _ in range(_NUM_LEGACY_HEADER_PICKLES):
                _load_pickle(file)
        return _load_pickle(file)


def _find_pickle_offset(first_bytes: bytes) -> int:
    """Returns the offset of `data.pkl`, which torch stores uncompressed near the start of its zip archive."""
    name_end = first_bytes.index(_PICKLE_MEMBER_SUFFIX) + len(_PICKLE_MEMBER_SUFFIX)
    header_start = first_bytes.rindex(_ZIP_HEADER_SIGNATURE, 0, name_end)
    length_start = header_start + _ZIP_EXTRA_LENGTH_OFFSET
    extra_field_length = int.from_bytes(first_bytes[length_start : length_start + 2], "little")
    return name_end + extra_field_length


def _load_pickle(file: IO[bytes]) -> Any:
    return _ArrayUnpickler(file).load()
