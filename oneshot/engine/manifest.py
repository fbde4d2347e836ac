"""run.json, which identifies a run and records its settings and whether it has finished."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oneshot.checksums import (
    CHECKSUM_KEY,
    compute_file_checksum,
    verify_checksum,
    verify_json_checksum,
    write_checksummed_json,
)
from oneshot.engine import migrations
from oneshot.errors import OneshotError
from oneshot.files import wrap_read_errors

FORMAT_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The contents of run.json.

    Every other file stores its own checksum and `run_id`, so replacing it needs no change to the manifest,
    and no crash can leave the two inconsistent.

    Attributes:
        run_id: A random identifier, or None for a run of format version 1, which has no checksums.
        finished: Whether training has reached the end of its budget, or has stopped early.
        has_initial_weights: Whether training started from the trained weights of `--weights`.
        legacy_checksums: By name, the checksums of the version 1 files that a resumed run had.
        settings: The settings that apply to the run's model, by name.
    """

    run_id: str | None
    finished: bool = False
    has_initial_weights: bool = False
    legacy_checksums: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any]

    def verify_run_id(self, run_id: str | None) -> None:
        """Raises a `ValueError` if a file with `run_id` belongs to another run."""
        if run_id != self.run_id:
            raise ValueError(
                f"it belongs to another run: its run_id is {run_id}, and that of run.json is {self.run_id}"
            )

    def verify_legacy_file(self, path: Path) -> None:
        """Raises a `ValueError` unless a file without a checksum is an unchanged one of format version 1."""
        if self.run_id is not None:
            verify_checksum(compute_file_checksum(path), self.legacy_checksums.get(path.name))


def read_manifest(path: Path) -> Manifest:
    """Reads and verifies the file `path`. A version 1 manifest has only its `settings`."""
    with wrap_read_errors(path):
        text = path.read_bytes()
        content = dict(json.loads(text))
        version = content.pop("format_version")
        check_format_version(path.parent, version)
        if version < FORMAT_VERSION:
            return Manifest(run_id=None, settings=migrations.migrate_settings(dict(content["settings"])))
        verify_json_checksum(text, content.pop(CHECKSUM_KEY))
        return Manifest(**content)


def write_manifest(path: Path, manifest: Manifest) -> None:
    """Atomically writes `manifest` in the current format version."""
    write_checksummed_json(path, {"format_version": FORMAT_VERSION, **vars(manifest)}, indent=2)


def check_format_version(path: Path, version: Any) -> None:
    """Raises a `OneshotError` that names `path` if this release cannot read the format `version`."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise OneshotError(
            f"{path} has format version {version!r}, expected 1 to {FORMAT_VERSION}. "
            "Upgrade oneshot to open it."
        )
