"""The history, learning curve, metrics and TensorBoard log of a run."""

import sys

import pandas as pd
import pytest

import oneshot
from tests.support.runs import SMALL_SETTINGS, InterruptingReporter


def test_train_writes_history_curve_and_metrics(demo_run):
    history = pd.read_csv(demo_run.path / "history.csv", keep_default_na=False)
    metrics = pd.read_csv(demo_run.path / "metrics.csv", keep_default_na=False)
    assert (demo_run.path / "curve.png").read_bytes().startswith(b"\x89PNG")

    total = metrics.loc[0]
    assert total[["relation", "side", "split"]].tolist() == ["", "both", "valid"]
    best_mrr = history[history["kept"] == 1]["valid_mrr"].iloc[-1]
    assert total["mrr"] == pytest.approx(best_mrr, abs=1e-5)
    groups = metrics[(metrics["relation"] != "") & (metrics["side"] != "both")]
    assert groups["mrr"] @ groups["queries"] == pytest.approx(total["mrr"] * total["queries"], rel=1e-5)


def test_interrupted_run_writes_records_and_keeps_labels(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = SMALL_SETTINGS | {"out": tmp_path, "tensorboard": True}
    with pytest.raises(KeyboardInterrupt):
        oneshot.train("demo", labels={"Calderia": "CA"}, reporter=InterruptingReporter(7), **options)
    assert {"curve.png", "metrics.csv"} <= {path.name for path in tmp_path.iterdir()}

    oneshot.train("demo", resume=True, **options)
    assert oneshot.load(tmp_path).predict(tail="CA", relation="citizen of")["tail_label"][0] == "CA"
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, options["steps"] + 1))
    history = pd.read_csv(tmp_path / "history.csv")
    logged_mrr = [event.value for event in events.Scalars("valid/mrr")]
    assert logged_mrr == pytest.approx(history["valid_mrr"].tolist())


def test_train_reports_missing_tensorboard_before_creating_directory(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(oneshot.OneshotError, match="pip install tensorboard"):
        oneshot.train("demo", out=tmp_path / "run", tensorboard=True, **SMALL_SETTINGS)
    assert not list(tmp_path.iterdir())
