"""The disk cache of a large graph's indexes, which later processes memory-map instead of building them."""

import functools
import pickle
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import scipy
import torch

from oneshot.checksums import compute_checksum, verify_checksum
from oneshot.files import atomic_path

Index = TypeVar("Index")

MIN_CACHED_EDGES = 2_000_000  # A smaller graph is indexed in about a second.
MAX_CACHE_BYTES = 8 * 10**9  # Beyond this, the least recently used files are deleted.
_FILE_SUFFIX = ".index"


class IndexCache:
    """Stores the indexes of one graph in the user's cache directory, under the checksum of its edges.

    An index that is missing, damaged, or from other source code is rebuilt. One that cannot be written is not
    stored. The cache therefore affects only the time of a program, and can be deleted at any moment.

    Args:
        num_nodes: The number of nodes.
        edges: The edges, shape [2, E], or the triples, shape [E, 3].
        enabled: If False, or if the graph is small, every index is built and none is stored.
    """

    def __init__(self, num_nodes: int, edges: np.ndarray, *, enabled: bool) -> None:
        self._graph_key = None
        if enabled and max(edges.shape) >= MIN_CACHED_EDGES:
            header = repr((_get_code_version(), num_nodes, edges.dtype, edges.shape)).encode()
            self._graph_key = compute_checksum([header, np.ascontiguousarray(edges)])

    def load_or_build(self, name: str, build_index: Callable[[], Index]) -> Index:
        """Returns the stored result of `build_index`, or else calls it and stores the result.

        Args:
            name: Identifies the index, including any parameter that it depends on apart from the graph.
            build_index: Returns a picklable object that holds its data in NumPy arrays.
        """
        if self._graph_key is None:
            return build_index()
        key = compute_checksum([self._graph_key.encode(), name.encode()])
        path = get_index_directory() / f"{key}{_FILE_SUFFIX}"
        with suppress(Exception):  # PyTorch has no common class for the errors of a damaged file.
            return _load_index(path)
        index = build_index()
        with suppress(OSError, RuntimeError):  # PyTorch reports a full disk as a RuntimeError.
            _save_index(index, path)
        return index


def get_index_directory() -> Path:
    """Returns the directory of the cached indexes."""
    from platformdirs import user_cache_path

    return user_cache_path("oneshot") / "indexes"


@functools.cache
def _get_code_version() -> str:
    """Returns a checksum of the package's source code, with the versions of the array libraries."""
    source_paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return f"{compute_checksum(map(Path.read_bytes, source_paths))} {np.__version__} {scipy.__version__}"


def _load_index(path: Path) -> Any:
    content = torch.load(path, mmap=True, weights_only=True)
    buffers = [tensor.numpy() for tensor in content["buffers"]]
    verify_checksum(compute_checksum([path.name.encode(), *buffers]), content["checksum"])
    with suppress(OSError):
        path.touch()
    return pickle.loads(buffers[0].data, buffers=buffers[1:])


def _save_index(index: Any, path: Path) -> None:
    """Writes the pickle of `index` and, separately and aligned, the data of its arrays."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if shutil.disk_usage(path.parent).free < MAX_CACHE_BYTES:  # Checkpoints have priority.
        return
    array_buffers: list[pickle.PickleBuffer] = []
    header = bytearray(pickle.dumps(index, protocol=5, buffer_callback=array_buffers.append))
    buffers = [
        np.frombuffer(buffer.raw(), np.uint8) for buffer in (pickle.PickleBuffer(header), *array_buffers)
    ]
    checksum = compute_checksum([path.name.encode(), *buffers])
    with atomic_path(path) as temporary_path:
        torch.save({"checksum": checksum, "buffers": list(map(torch.from_numpy, buffers))}, temporary_path)
    _evict_files(path.parent)


def _evict_files(directory: Path) -> None:
    """Deletes the least recently used files beyond `MAX_CACHE_BYTES`."""
    total_bytes = 0
    for path in sorted(directory.iterdir(), key=lambda path: -path.stat().st_mtime_ns):
        total_bytes += path.stat().st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink()
