"""The safetensors files of a run, whose metadata holds the format version, the run's id and a checksum."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from oneshot.checksums import CHECKSUM_KEY, compute_checksum, verify_checksum
from oneshot.engine import migrations
from oneshot.engine.manifest import FORMAT_VERSION, Manifest, check_format_version
from oneshot.files import atomic_path

SAFETENSORS_TEMPORARY_PATTERN = ".tmp??????"  # `save_file` writes to such a file, and then renames it.


@dataclass(frozen=True)
class TensorFile:
    """The contents of a file.

    Attributes:
        is_legacy: Whether the file has format version 1, and needs a conversion from `migrations`.
        metadata: The metadata, with each value parsed as JSON.
        tensors: The tensors on the CPU, by name.
    """

    is_legacy: bool
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def write_tensor_file(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any], run_id: str | None
) -> None:
    """Atomically writes `tensors`, which may be on any device, and each value of `metadata` as JSON."""
    cpu_tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {"format_version": FORMAT_VERSION, "run_id": run_id, **metadata}
    encoded_metadata = {key: json.dumps(value) for key, value in metadata.items()}
    checksum = compute_checksum(_iter_buffers(cpu_tensors, encoded_metadata))
    with atomic_path(path) as temporary_path:
        # Unlike `safetensors.torch.save`, `save_file` makes no second copy of large tables in memory.
        # It creates a file that only its owner can read, so the usual permissions are restored.
        temporary_path.touch()
        file_mode = temporary_path.stat().st_mode
        try:
            save_file(cpu_tensors, temporary_path, encoded_metadata | {CHECKSUM_KEY: json.dumps(checksum)})
        except SafetensorError as error:
            # The number of the operating system's error is only part of the message.
            if match := re.search(r"(?:os error|code:) (\d+)", str(error)):
                error_number = int(match[1])
                raise OSError(error_number, os.strerror(error_number), str(path)) from error
            raise
        temporary_path.chmod(file_mode)


def read_tensor_file(path: Path, manifest: Manifest) -> TensorFile:
    """Reads a file, and verifies that it is unchanged and belongs to the run of `manifest`.

    Call it within `wrap_read_errors`.
    """
    # `safe_open` opens the path once for the header and again for the tensors, and a job that is still
    # training may replace the file in between.
    while True:
        file_identity = _get_file_identity(path)
        try:
            return _read_and_verify(path, manifest)
        except (RuntimeError, ValueError):
            if _get_file_identity(path) == file_identity:
                raise


def read_tensor_metadata(path: Path) -> dict[str, Any]:
    """Reads only the metadata of a file, without verifying it. Call it within `wrap_read_errors`."""
    with safe_open(path, "numpy") as file:  # Unlike "pt", this framework opens the path only once.
        return _decode_metadata(file.metadata() or {})


def _get_file_identity(path: Path) -> tuple[int, int]:
    """Returns the inode and the modification time, which change when `path` is replaced."""
    file_status = path.stat()
    return file_status.st_ino, file_status.st_mtime_ns


def _read_and_verify(path: Path, manifest: Manifest) -> TensorFile:
    with safe_open(path, "pt") as file:
        encoded_metadata = file.metadata() or {}
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    metadata = _decode_metadata(encoded_metadata)
    version = metadata.get("format_version", migrations.UNMARKED_FORMAT_VERSION)
    check_format_version(path, version)
    is_legacy = version < FORMAT_VERSION
    if is_legacy:
        manifest.verify_legacy_file(path)
    else:
        checksum = compute_checksum(_iter_buffers(tensors, encoded_metadata))
        verify_checksum(checksum, metadata.get(CHECKSUM_KEY))
        manifest.verify_run_id(metadata["run_id"])
    return TensorFile(is_legacy, metadata, tensors)


def _decode_metadata(encoded_metadata: Mapping[str, str]) -> dict[str, Any]:
    return {key: json.loads(value) for key, value in encoded_metadata.items()}


def _iter_buffers(tensors: Mapping[str, Tensor], encoded_metadata: Mapping[str, str]) -> Iterator[Any]:
    """Yields what the checksum covers: the other metadata, and each contiguous tensor with its header."""
    yield json.dumps(sorted(item for item in encoded_metadata.items() if item[0] != CHECKSUM_KEY)).encode()
    for name in sorted(tensors):
        tensor = tensors[name].detach()
        yield f"{name} {tensor.dtype} {list(tensor.shape)}".encode()
        yield tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
