"""The script that each torchrun process executes for tests/training/test_distributed_training.py.

It runs all jobs in one launch, because starting the processes is slow, and writes `rank-N.json`. Its last job
fails on purpose.
"""

import errno
import json
import os
import signal
import time
from pathlib import Path
from unittest import mock

import oneshot
from oneshot.training import Trainer

BASE_SETTINGS = {"steps": 6, "max_nodes": 30, "layers": 2, "width": 32, "dropout": 0.1}
SETTINGS_BY_JOB = {
    "gnn": {},
    "paper": {"model": "paper"},
    "selfhier": {"model": "selfhier", "beam": 4, "clusters": 0, "sub_relations": 0},
    "embeddings": {"embedding_width": 8},
    "one-query-per-step": {"batch_size": 1},
}
INJECTED_ERROR = "Injected error in rank 1"


class NoteCounter(oneshot.Reporter):
    num_notes = 0

    def note(self, text):
        self.num_notes += 1


def train_each_model():
    results = {}
    reporter = NoteCounter()
    for name, overrides in SETTINGS_BY_JOB.items():
        run = oneshot.train("demo", out=name, reporter=reporter, **BASE_SETTINGS | overrides)
        results[name] = run.evaluate(limit=25, distributed=True).to_dict()
    return results | {"num_notes": reporter.num_notes}


def train_into_existing_run():
    try:
        oneshot.train("demo", out="gnn", **BASE_SETTINGS)
    except oneshot.OneshotError as error:
        return str(error)
    return None


def train_with_signal_in_rank_one(rank, signal_number, output_directory):
    """Returns the name and the arguments of the exception that ends training."""
    update_weights = Trainer._update_weights

    def signal_and_update_weights(self, loss):
        if rank == 1 and self.state.step == 2:
            os.kill(os.getpid(), signal_number)
        update_weights(self, loss)

    try:
        with mock.patch.object(Trainer, "_update_weights", signal_and_update_weights):
            oneshot.train("demo", out=output_directory, **BASE_SETTINGS)
    except (KeyboardInterrupt, SystemExit) as error:
        return [type(error).__name__, *error.args]
    return None


def train_with_full_disk():
    """Returns the file that the error names. Only rank 0 writes."""
    with mock.patch("oneshot.engine.tensor_file.save_file", side_effect=OSError(errno.ENOSPC, "")):
        try:
            oneshot.train("demo", out="full-disk", **BASE_SETTINGS)
        except OSError as error:
            return error.filename
    return None


def train_with_different_clocks(rank):
    monotonic = time.monotonic
    with mock.patch.object(time, "monotonic", lambda: monotonic() * (5 + 5 * rank)):
        run = oneshot.train("demo", **BASE_SETTINGS | {"steps": None, "minutes": 0.4})
    weight_sum = sum(float(tensor.sum()) for tensor in run.model.state_dict().values())
    return {"path": str(run.path), "weight_sum": weight_sum}


def train_with_error_in_rank_one(rank):
    if rank == 1:
        Trainer._update_weights = mock.Mock(side_effect=ArithmeticError(INJECTED_ERROR))
    oneshot.train("demo", out="failed", **BASE_SETTINGS)


def run_jobs(rank):
    results = train_each_model()
    oneshot.train("demo", out="started-in-one-process", resume=True)
    results["existing_run_error"] = train_into_existing_run()
    results["sigint"] = train_with_signal_in_rank_one(rank, signal.SIGINT, "interrupted")
    results["sigterm"] = train_with_signal_in_rank_one(rank, signal.SIGTERM, "terminated")
    results["full_disk"] = train_with_full_disk()
    results["time_budget"] = train_with_different_clocks(rank)
    Path(f"rank-{rank}.json").write_text(json.dumps(results))
    train_with_error_in_rank_one(rank)


if __name__ == "__main__":
    run_jobs(int(os.environ["RANK"]))
