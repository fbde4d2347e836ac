import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oneshot.data.queries import to_queries
from oneshot.features import GraphContext, RegressionFeature, get_attribute_index
from oneshot.ops import regression
from tests.support.graphs import generate_random_triples

NUM_ENTITIES = 30
NUM_RELATIONS = 2


def solve_regressions(triples, max_attributes):
    """Returns the predictions [entity, relation, member], and the mask [entity, relation] of regressors."""
    is_member = np.zeros((NUM_ENTITIES, 2 * NUM_RELATIONS, NUM_ENTITIES))
    is_member[*to_queries(triples, NUM_RELATIONS).T] = 1
    rows = is_member.reshape(-1, NUM_ENTITIES)
    largest = np.argsort(-rows.sum(axis=1), kind="stable")[:max_attributes]
    regressors = [row for row in largest if rows[row].sum() >= regression.MIN_REGRESSOR_MEMBERS]
    relation_rows = is_member.max(axis=0)
    relation_rows = relation_rows[relation_rows.sum(axis=1) >= regression.MIN_REGRESSOR_MEMBERS]
    predictions = np.zeros_like(rows)
    for target in range(len(rows)):
        x = np.vstack([rows[[row for row in regressors if row != target]], relation_rows])
        predictions[target] = (
            np.linalg.solve(x @ x.T + regression.RIDGE_PENALTY * np.eye(len(x)), x @ rows[target]) @ x
        )
    is_regressor = np.isin(np.arange(len(rows)), regressors)
    return predictions.reshape(is_member.shape), is_regressor.reshape(is_member.shape[:2])


@given(seed=st.integers(0, 999), num_triples=st.sampled_from([3, 40, 500]), max_attributes=st.integers(1, 60))
def test_predictions_match_separate_ridge_regressions(seed, num_triples, max_attributes):
    rng = np.random.default_rng(seed)
    triples = np.unique(generate_random_triples(seed, NUM_ENTITIES, NUM_RELATIONS, num_triples), axis=0)
    entity = rng.integers(NUM_ENTITIES, size=9)
    relation = rng.integers(2 * NUM_RELATIONS, size=9)
    candidate_ids = np.sort(rng.permutation(NUM_ENTITIES)[: rng.integers(1, NUM_ENTITIES)])
    context = GraphContext(triples, NUM_ENTITIES, NUM_RELATIONS)

    feature = RegressionFeature(max_attributes)
    forward, backward = feature.compute_predictions(
        context, entity, relation, torch.from_numpy(candidate_ids)
    )

    predictions, is_regressor = solve_regressions(triples, max_attributes)
    inverse_relation = (relation + NUM_RELATIONS) % (2 * NUM_RELATIONS)
    expected_backward = (predictions * is_regressor[:, :, None])[:, inverse_relation, entity].T
    np.testing.assert_allclose(forward, predictions[entity, relation][:, candidate_ids], atol=1e-5)
    np.testing.assert_allclose(backward, expected_backward[:, candidate_ids], atol=1e-5)


def test_sample_of_answers_estimates_prediction(monkeypatch):
    """Of 4,000 people in country 0, the first 1,000 speak language 1. Only the country is a regressor."""
    monkeypatch.setattr(regression, "MAX_SAMPLED_ANSWERS", 100)
    monkeypatch.setattr(regression, "MAX_RELATION_REGRESSORS", 0)
    people = np.arange(2, 4002)
    edges = [(people, 0, 0), (people[:1000], 1, 1)]
    triples = np.vstack([np.column_stack(np.broadcast_arrays(*columns)) for columns in edges])
    context = GraphContext(triples, 4002, 2)
    query = np.array([1]), np.array([3])
    forward, _ = RegressionFeature(1).compute_predictions(context, *query, torch.tensor([4001]))
    assert float(forward) == pytest.approx(1000 / (4000 + regression.RIDGE_PENALTY))


def test_duplicate_triples_count_once_in_regressors():
    triples = np.unique(generate_random_triples(0, NUM_ENTITIES, NUM_RELATIONS, 500), axis=0)
    triples = np.vstack([triples, triples[:50]])
    context = GraphContext(triples, NUM_ENTITIES, NUM_RELATIONS)
    index = regression.build_regression_index(get_attribute_index(context), context.answer_counts, 60)
    x = index.incidence.toarray()
    assert x.max() == 1
    expected = np.linalg.inv(x.T @ x + regression.RIDGE_PENALTY * np.eye(x.shape[1]))
    np.testing.assert_allclose(index.precision, expected, atol=1e-7)
