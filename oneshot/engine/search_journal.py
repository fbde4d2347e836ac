"""The Optuna journal of a search, which stays readable after a killed process or a full disk."""

import os
from pathlib import Path
from typing import Any

from optuna.storages.journal import JournalFileBackend, JournalStorage

from oneshot.files import delete_matching_files, wrap_write_errors


def open_journal(path: Path) -> JournalStorage:
    """Opens or creates the journal `path`. The caller must hold the lock of its directory."""
    # Optuna would wait half a minute for the lock file of a killed process.
    delete_matching_files(path.parent, f"{path.name}.lock*")
    return JournalStorage(_JournalBackend(path))


class _JournalBackend(JournalFileBackend):
    """Discards a partly written last line, which the next record would otherwise join and corrupt."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.path = path
        self._discard_partial_line()

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with wrap_write_errors(self.path):
            try:
                super().append_logs(logs)
            except BaseException:
                self._discard_partial_line()
                raise

    def _discard_partial_line(self) -> None:
        os.truncate(self.path, self.path.read_bytes().rfind(b"\n") + 1)
