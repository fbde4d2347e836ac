"""Checksums that detect damaged, edited or exchanged files. They are not cryptographic signatures."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from oneshot.files import write_bytes_atomically

CHECKSUM_KEY = "checksum"
# An array in this format is memory-mapped and can have gigabytes, so its checksum covers evenly spaced
# blocks. Up to 16 MiB, they are the whole file.
SAMPLED_FILE_SUFFIX = ".npy"
NUM_SAMPLED_BLOCKS = 64
SAMPLED_BLOCK_BYTES = 2**18


def compute_checksum(buffers: Iterable[Any]) -> str:
    """Returns the XXH3 hex digest of the concatenated `buffers`, which are bytes or contiguous arrays."""
    digest = xxhash.xxh3_64()
    for buffer in buffers:
        digest.update(buffer)
    return digest.hexdigest()


def compute_file_checksum(path: Path) -> str:
    """Returns the checksum of a file: of its size and sampled blocks for `.npy`, and else of all bytes."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if path.suffix != SAMPLED_FILE_SUFFIX or size <= NUM_SAMPLED_BLOCKS * SAMPLED_BLOCK_BYTES:
            return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
        blocks = [str(size).encode()]
        for index in range(NUM_SAMPLED_BLOCKS):
            file.seek((size - SAMPLED_BLOCK_BYTES) * index // (NUM_SAMPLED_BLOCKS - 1))
            blocks.append(file.read(SAMPLED_BLOCK_BYTES))
    return compute_checksum(blocks)


def verify_checksum(actual: str, expected: str | None) -> None:
    """Raises a `ValueError`, which `wrap_read_errors` reports, unless `actual` equals `expected`."""
    if expected is None:
        raise ValueError("it has no checksum, so another program or run wrote it")
    if actual != expected:
        raise ValueError(f"its checksum is {actual}, expected {expected}, so it changed after it was saved")


def write_checksummed_json(path: Path, content: Mapping[str, Any], indent: int | None = None) -> None:
    """Atomically writes `content` with a checksum, which covers the text with an empty checksum."""
    fields = {CHECKSUM_KEY: ""} | {key: value for key, value in content.items() if key != CHECKSUM_KEY}
    text = json.dumps(fields, indent=indent).encode()
    write_bytes_atomically(path, text.replace(b'""', f'"{compute_checksum([text])}"'.encode(), 1))


def verify_json_checksum(text: bytes, checksum: str) -> None:
    """Verifies the `text` that `write_checksummed_json` wrote. Its line endings may have become CRLF."""
    original_text = text.replace(b"\r", b"").replace(str(checksum).encode(), b"", 1)
    verify_checksum(compute_checksum([original_text]), checksum)
