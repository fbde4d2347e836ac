"""The files of a run. Each is replaced atomically, and none is a pickle."""

import csv
import json
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oneshot.checksums import CHECKSUM_KEY, compute_file_checksum
from oneshot.data import KnowledgeGraph, serialization
from oneshot.data.vocabulary import Vocabulary
from oneshot.engine import migrations
from oneshot.engine.families import check_family_settings, get_applicable_settings
from oneshot.engine.manifest import Manifest, read_manifest, write_manifest
from oneshot.engine.settings import Settings
from oneshot.engine.tensor_file import (
    SAFETENSORS_TEMPORARY_PATTERN,
    read_tensor_file,
    read_tensor_metadata,
    write_tensor_file,
)
from oneshot.errors import OneshotError, OneshotWarning
from oneshot.evaluation import Metrics
from oneshot.files import TEMPORARY_FILE_PATTERN, atomic_path, delete_matching_files, wrap_read_errors
from oneshot.inference.calibration import Calibration
from oneshot.training.checkpoint import Checkpoint
from oneshot.training.state import History

HISTORY_COLUMNS = ("step", "seconds", "loss", "valid_mrr", "valid_queries", "kept")
# The artifacts of all model families. A restart deletes these files, and no others.
ARTIFACT_NAMES = ("embeddings", "unfinished-embeddings", "proposed")
# The prefix of the tensor names in last.safetensors, for each tensor field of `Checkpoint`.
CHECKPOINT_PREFIXES = {
    "model_weights": "model/",
    "averaged_weights": "averaged_model/",
    "optimizer_state": "optimizer/",
}


@dataclass(frozen=True)
class SavedWeights:
    """The weights that evaluation and prediction use.

    Attributes:
        path: The file that they are from.
        tensors: The `state_dict` of the model, on the CPU.
        step: The number of steps that they were trained for.
        calibration: Their calibration, or None if they have none yet.
    """

    path: Path
    tensors: dict[str, Tensor]
    step: int
    calibration: Calibration | None = None

    def load_into(self, model: torch.nn.Module) -> None:
        """Copies the weights into `model`."""
        with wrap_read_errors(self.path):
            model.load_state_dict(self.tensors)


class RunDirectory:
    """Reads and writes the directory of one run, which can be moved or copied.

    It implements the `Checkpointer` and `ArtifactStore` protocols of `oneshot.training`. Files of an earlier
    format version are converted in memory when they are read; see `oneshot.engine.migrations`. A writer must
    hold the lock of `open_output_directory`. Readers need no lock.

    Args:
        path: The directory, which must exist before anything is saved.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_path = path / "run.json"
        self.best_weights_path = path / "best.safetensors"
        self.checkpoint_path = path / "last.safetensors"
        self.history_path = path / "history.csv"
        self.metrics_path = path / "metrics.csv"
        self.curve_path = path / "curve.png"

    def is_run(self) -> bool:
        """Returns whether the directory has a valid manifest, and not just a file with that name."""
        try:
            manifest = json.loads(self.manifest_path.read_bytes())
        except (OSError, ValueError):
            return False
        return isinstance(manifest, dict) and {"format_version", "settings"} <= manifest.keys()

    def create_run(
        self, settings: Settings, graph: KnowledgeGraph, has_initial_weights: bool = False
    ) -> None:
        """Writes the manifest and the graph of a new run. It replaces an earlier attempt's artifacts."""
        for name in ARTIFACT_NAMES:
            self.delete_artifact(name)
        manifest = Manifest(
            run_id=uuid.uuid4().hex,
            has_initial_weights=has_initial_weights,
            settings=get_applicable_settings(settings),
        )
        self._save_manifest(manifest)
        serialization.save_graph(graph, self.path, manifest.run_id)

    def continue_run(self, settings: Settings, vocabulary: Vocabulary) -> None:
        """Stores the budget and the labels of a resumed run. A new budget makes the run unfinished."""
        manifest = self.load_manifest()
        if manifest.run_id is None:
            paths = [*self.path.glob("*.safetensors"), *serialization.list_graph_files(self.path)]
            checksums = {path.name: compute_file_checksum(path) for path in sorted(set(paths))}
            manifest = replace(manifest, run_id=uuid.uuid4().hex, legacy_checksums=checksums)
        finished = manifest.finished and settings == self.load_settings()
        self._save_manifest(replace(manifest, finished=finished, settings=get_applicable_settings(settings)))
        serialization.update_labels(vocabulary, self.path, manifest.run_id)

    def mark_finished(self) -> None:
        """Records that training has ended. Call it after the last write of the weights."""
        self._save_manifest(replace(self.load_manifest(), run_id=self._run_id, finished=True))

    def delete_temporary_files(self) -> None:
        """Deletes the partial files of killed processes, on whichever machine they ran."""
        delete_matching_files(self.path, TEMPORARY_FILE_PATTERN, SAFETENSORS_TEMPORARY_PATTERN)

    def load_manifest(self) -> Manifest:
        """Reads the manifest. What version 1 did not record is derived from the other files."""
        if not self.manifest_path.is_file():
            raise OneshotError(f"{self.path} is not a run directory: it has no {self.manifest_path.name}.")
        manifest = read_manifest(self.manifest_path)
        if manifest.run_id is not None:
            return manifest
        best_metadata = self._read_optional_metadata(self.best_weights_path)
        status = migrations.derive_status(manifest.settings, self.read_training_state(), best_metadata)
        return replace(manifest, **status)

    def load_settings(self) -> Settings:
        """Reads and validates the settings in the manifest."""
        with wrap_read_errors(self.manifest_path):
            settings = Settings().with_overrides(self.load_manifest().settings)
        check_family_settings(settings)
        return settings

    def load_graph(self) -> KnowledgeGraph:
        """Reads the graph, and verifies that it is that of this run."""
        manifest = self._read_file_manifest()

        def verify_and_migrate(metadata: dict[str, Any]) -> dict[str, Any]:
            if CHECKSUM_KEY in metadata:
                manifest.verify_run_id(metadata["run_id"])
            else:
                for path in serialization.list_graph_files(self.path):
                    with wrap_read_errors(path):
                        manifest.verify_legacy_file(path)
            return migrations.migrate_graph_metadata(metadata)

        return serialization.load_graph(self.path, verify_and_migrate)

    def has_best_weights(self) -> bool:
        """Returns whether `save_best_weights` has been called for this run."""
        return self.best_weights_path.is_file()

    def save_best_weights(
        self, model: torch.nn.Module, step: int, calibration: Calibration | None = None
    ) -> None:
        """Writes the weights that evaluation and prediction use, which were trained for `step` steps.

        A calibration is valid only for the weights that it was fitted on, so it is stored in the same file.
        """
        metadata: dict[str, Any] = {"step": step}
        if calibration is not None:
            metadata["calibration"] = calibration.weights
        write_tensor_file(self.best_weights_path, model.state_dict(), metadata, self._run_id)

    def load_best_weights(self) -> SavedWeights:
        """Reads the best weights, or the checkpoint's if those are missing or only the checkpoint is trained.

        Raises:
            OneshotError: The run has neither file, or the file is damaged.
        """
        best_weights = self.read_best_weights_file()
        if best_weights is not None and (best_weights.step > 0 or not self.read_training_state().get("step")):
            return best_weights
        if not self.has_checkpoint():
            raise OneshotError(
                f"{self.path} has no trained weights: it has neither {self.best_weights_path.name} nor "
                f"{self.checkpoint_path.name}. To train it from the start, add --resume to its train command."
            )
        checkpoint = self.load_checkpoint()
        step = checkpoint.training_state["step"]
        if best_weights is None and checkpoint.training_state["history"]:
            message = (
                f"{self.best_weights_path} is missing, so the run uses the weights of step {step:,} from "
                f"{self.checkpoint_path.name}."
            )
            warnings.warn(message, OneshotWarning, stacklevel=3)
        return SavedWeights(self.checkpoint_path, checkpoint.averaged_weights, step)

    def read_best_weights_file(self) -> SavedWeights | None:
        """Reads and verifies the file that `save_best_weights` wrote, or returns None if there is none."""
        if not self.has_best_weights():
            return None
        manifest = self._read_file_manifest()
        advice = f"Delete it to use the weights in {self.checkpoint_path.name}."
        with wrap_read_errors(self.best_weights_path, advice if self.has_checkpoint() else "") as path:
            file = read_tensor_file(path, manifest)
            calibration = None
            if "calibration" in file.metadata:
                calibration = Calibration(tuple(file.metadata["calibration"]))
            if not file.is_legacy:
                return SavedWeights(path, file.tensors, file.metadata["step"], calibration)
            step = migrations.derive_best_step(self.read_training_state(), self.history_path)
            return SavedWeights(path, migrations.migrate_weights(file.tensors), step, calibration)

    def has_checkpoint(self) -> bool:
        """Returns whether the run can be resumed."""
        return self.checkpoint_path.is_file()

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Writes `checkpoint` as a single file, so that its parts are always from the same step."""
        tensors: dict[str, Tensor] = {}
        for field_name, prefix in CHECKPOINT_PREFIXES.items():
            tensors |= {prefix + name: tensor for name, tensor in getattr(checkpoint, field_name).items()}
        metadata = {"training_state": checkpoint.training_state}
        write_tensor_file(self.checkpoint_path, tensors, metadata, self._run_id)

    def load_checkpoint(self) -> Checkpoint:
        """Reads the checkpoint that `save_checkpoint` wrote. Its tensors are on the CPU."""
        with wrap_read_errors(self.checkpoint_path) as path:
            file = read_tensor_file(path, self._read_file_manifest())
            if file.is_legacy:
                return migrations.migrate_checkpoint(file.tensors, file.metadata)
            tensor_fields = {
                field_name: migrations.select_by_prefix(file.tensors, prefix)
                for field_name, prefix in CHECKPOINT_PREFIXES.items()
            }
            return Checkpoint(**tensor_fields, training_state=file.metadata["training_state"])

    def read_training_state(self) -> dict[str, Any]:
        """Returns the checkpoint's training state without its tensors, or {} if it cannot be read."""
        metadata = self._read_optional_metadata(self.checkpoint_path)
        return metadata.get("training_state") or migrations.migrate_training_state(metadata)

    def has_artifact(self, name: str) -> bool:
        """Returns whether an artifact called `name` exists."""
        return self._get_artifact_path(name).is_file()

    def save_artifact(self, name: str, tensors: dict[str, Tensor]) -> None:
        """Writes `tensors`, which may be on any device, to `<name>.safetensors`."""
        write_tensor_file(self._get_artifact_path(name), tensors, {}, self._run_id)

    @contextmanager
    def open_artifact(self, name: str) -> Iterator[dict[str, Tensor]]:
        """Yields the artifact's tensors on the CPU. An error in the block is reported as a damaged file."""
        with wrap_read_errors(self._get_artifact_path(name)) as path:
            file = read_tensor_file(path, self._read_file_manifest())
            yield migrations.migrate_artifact(name, file.tensors) if file.is_legacy else file.tensors

    def delete_artifact(self, name: str) -> None:
        """Deletes the artifact `name`, if it exists."""
        self._get_artifact_path(name).unlink(missing_ok=True)

    def save_history(self, history: History) -> None:
        """Writes one row for each validation."""
        with atomic_path(self.history_path) as temporary_path, temporary_path.open("w", newline="") as file:
            writer = csv.DictWriter(file, HISTORY_COLUMNS)
            writer.writeheader()
            writer.writerows(history)

    def save_metrics(self, metrics: Metrics) -> None:
        """Writes the validation metrics of the best weights, by relation and side."""
        from oneshot.report.table_writer import write_table  # Slow to import, and `load` does not need it.

        write_table([metrics.to_frame()], self.metrics_path)

    @cached_property
    def _run_id(self) -> str | None:
        """The id in the files that this object writes. It stays the same if run.json is replaced."""
        return self._read_file_manifest().run_id

    def _save_manifest(self, manifest: Manifest) -> None:
        write_manifest(self.manifest_path, manifest)
        self._run_id = manifest.run_id

    def _read_file_manifest(self) -> Manifest:
        """Returns the manifest that files are verified against. A `Trainer` alone writes no run.json."""
        if self.manifest_path.is_file():
            return read_manifest(self.manifest_path)
        return Manifest(run_id=None, settings={})

    def _read_optional_metadata(self, path: Path) -> dict[str, Any]:
        """Returns the metadata of a file that the run can be opened without, or {} if it cannot be read."""
        with suppress(OneshotError), wrap_read_errors(path):
            return read_tensor_metadata(path)
        return {}

    def _get_artifact_path(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"
