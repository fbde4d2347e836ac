import numpy as np
import pytest

import oneshot
from oneshot.ops.ppr import build_simple_graph
from oneshot.sampler.heuristics import HEURISTICS


def test_heuristics_order_nodes_of_broom_graph():
    # A path from node 0 to the center 2 of a star. Node 6 is isolated.
    adjacency = build_simple_graph(np.array([[0, 1, 2, 2, 2], [1, 2, 3, 4, 5]]), 7)
    orders = {}
    for name, build_ordering in HEURISTICS.items():
        order_nodes = build_ordering(adjacency)
        orders[name] = [order.tolist() for order in order_nodes(np.array([0, 6]), np.random.default_rng(0))]
    assert orders["breadth-first"] == [[0, 1, 2, 3, 4, 5], [6]]
    assert (orders["random walk"][0][:3], orders["random walk"][1]) == ([0, 1, 2], [6])
    assert orders["PageRank"][0][:2] == orders["PageRank"][1][:2] == [2, 1]
    assert sorted(orders["random"][0]) == list(range(7))


def test_coverage_matches_evaluation_and_random_expectation(demo_run):
    plain_ppr_settings = oneshot.Settings(layers=demo_run.settings.layers, node_ratio=0.1)
    run = oneshot.Run(demo_run.path, demo_run.graph, plain_ppr_settings, demo_run.model)
    table = oneshot.coverage("demo", ratios=[0.5, 0.1])
    assert table.loc["PPR", 0.1] == pytest.approx(run.evaluate().coverage, abs=0.005)
    assert table.loc["random"].tolist() == pytest.approx([0.1, 0.5], abs=0.06)


def test_coverage_on_wn18rr_matches_expected_values(shared_directory, monkeypatch):
    monkeypatch.setattr("oneshot.evaluation.coverage.HEURISTICS", {})  # Only the PPR row has expected values.
    table = oneshot.coverage(shared_directory / "data/WN18RR")
    assert table.loc["PPR"].tolist() == pytest.approx([0.862, 0.883, 0.910], abs=0.005)
