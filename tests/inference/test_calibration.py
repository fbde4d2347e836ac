import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import oneshot
from oneshot.engine.run_directory import RunDirectory
from oneshot.inference.calibration import Calibration, build_calibration_samples, fit_calibration_to_samples


def predict_test_queries(run, test_triples, k):
    """Returns the answers to the head and tail queries of `test_triples`, with an `is_correct` column."""
    tail_queries = {(head, relation, "") for head, relation, _ in test_triples}
    head_queries = {("", relation, tail) for _, relation, tail in test_triples}
    table = run.predict(queries=sorted(tail_queries | head_queries), k=k)
    correct_triples = set(test_triples)
    return table.assign(is_correct=[row[:3] in correct_triples for row in table.itertuples(index=False)])


def compute_brier_score(table):
    return ((table["probability"] - table["is_correct"]) ** 2).mean()


@pytest.fixture(scope="module")
def calibrated_table(demo_run, demo_triples):
    return predict_test_queries(demo_run, demo_triples["test"], k=20)


def test_probabilities_match_accuracy_on_test_queries(calibrated_table):
    assert calibrated_table.groupby("query")["probability"].is_monotonic_decreasing.all()
    bins = pd.cut(calibrated_table["probability"], [0, 0.02, 0.2, 0.6, 1])
    bin_means = calibrated_table.groupby(bins)[["is_correct", "probability"]].mean()
    np.testing.assert_allclose(bin_means["is_correct"], bin_means["probability"], rtol=0.25, atol=0.01)


def test_calibration_has_lower_brier_score_than_softmax(demo_run, demo_triples, calibrated_table):
    softmax_run = oneshot.Run(demo_run.path, demo_run.graph, demo_run.settings, demo_run.model, Calibration())
    softmax_table = predict_test_queries(softmax_run, demo_triples["test"], k=10)
    assert compute_brier_score(calibrated_table.query("rank <= 10")) < compute_brier_score(softmax_table)


def test_calibration_corrects_overconfident_scores():
    num_entities = 1000
    rng = np.random.default_rng(0)
    true_logits = rng.normal(size=(1500, num_entities)) * 3
    true_probabilities = softmax(true_logits, axis=1)
    overconfident_scores = 3 * true_logits
    entity_mask = np.ones(num_entities, bool)
    samples = []
    for scores, probabilities in zip(overconfident_scores, true_probabilities, strict=True):
        positive_ids = rng.choice(num_entities, 1, p=probabilities)
        samples.append(build_calibration_samples(scores, np.empty(0, int), positive_ids, entity_mask))

    calibration = fit_calibration_to_samples(np.concatenate(samples))

    known_mask = np.zeros(num_entities, bool)
    top_probabilities = [
        calibration.compute_probabilities(scores, known_mask, scores.argmax(keepdims=True))[0]
        for scores in overconfident_scores
    ]
    assert np.mean(top_probabilities) == pytest.approx(true_probabilities.max(axis=1).mean(), abs=0.03)


def test_run_fits_missing_calibration_on_first_use(demo_run, tmp_path):
    run_directory = RunDirectory(shutil.copytree(demo_run.path, tmp_path / "run"))
    assert run_directory.load_best_weights().calibration == demo_run.calibration != Calibration()
    run_directory.save_best_weights(demo_run.model, demo_run.settings.steps)
    assert run_directory.load_best_weights().calibration is None
    refitted_weights = oneshot.load(run_directory.path).calibration.weights
    assert refitted_weights == pytest.approx(demo_run.calibration.weights, abs=0.05)
