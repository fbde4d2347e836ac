"""Compares the differentiable CPU operators with their references, and with finite differences."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oneshot.runtime.device import CPU
from tests.support.graphs import generate_random_triples, random_graphs
from tests.support.operators import (
    make_embedding_bag_case,
    make_gated_sum_case,
    make_gru_case,
    make_norm_residual_case,
)

# The default channel counts, and odd ones that fill no SIMD register.
parametrize_dtype_and_channels = pytest.mark.parametrize(
    ("dtype", "hidden_channels", "attention_channels"), [(torch.float32, 32, 8), (torch.float64, 5, 3)]
)


def assert_matches_reference(case, dtype):
    tolerance = 1e-3 if dtype == torch.float32 else 1e-9
    actual = case.compute_results(case.fused, dtype)
    expected = case.compute_results(case.reference, dtype)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def make_row_operator_cases(num_rows, num_reached, channels):
    return {
        "norm_residual": make_norm_residual_case(num_rows, num_reached, CPU, channels),
        "gru_cell": make_gru_case(num_rows, num_reached, CPU, channels),
        "embedding_bag": make_embedding_bag_case(num_rows, CPU, channels),
    }


@parametrize_dtype_and_channels
@given(graph=random_graphs(), num_seeds=st.integers(1, 5), weighted=st.booleans())
def test_gated_sum_matches_reference(dtype, hidden_channels, attention_channels, graph, num_seeds, weighted):
    case = make_gated_sum_case(*graph, num_seeds, CPU, hidden_channels, attention_channels, weighted)
    assert_matches_reference(case, dtype)


def test_gated_sum_matches_reference_over_many_chunks():
    case = make_gated_sum_case(generate_random_triples(0, 40, 3, 2000), 40, 3, CPU, 5, 3, weighted=True)
    assert_matches_reference(case, torch.float64)


@pytest.mark.parametrize("weighted", [False, True])
def test_gated_sum_passes_gradcheck(weighted):
    case = make_gated_sum_case(generate_random_triples(0, 8, 3, 14), 8, 3, CPU, 5, 3, weighted)
    assert torch.autograd.gradcheck(case.fused, case.make_inputs(torch.float64))


@pytest.mark.parametrize("bias", [-1e4, -20.0, -1.0, 3.0, 1e4, float("nan")])
def test_gated_sum_is_accurate_in_float32_for_extreme_logits(bias):
    case = make_gated_sum_case(generate_random_triples(0, 8, 3, 14), 8, 1, CPU, 32, 8, weighted=False)
    inputs = [tensor.abs() for tensor in case.make_inputs(torch.float32)[:-1]]
    inputs.append(torch.tensor([bias]))
    actual = case.fused(*inputs)
    expected = case.reference(*inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-20, equal_nan=True)


def test_gated_sum_rejects_edge_weight_of_wrong_shape():
    case = make_gated_sum_case(generate_random_triples(0, 8, 3, 14), 8, 1, CPU, 32, 8, weighted=True)
    with pytest.raises(ValueError, match=r"edges.weight must have shape .* got \[1\]"):
        case.fused(*case.make_inputs(torch.float32)[:-1], torch.ones(1))


@pytest.mark.parametrize(("dtype", "channels"), [(torch.float32, 32), (torch.float64, 5)])
@given(num_rows=st.integers(1, 150), reached_ratio=st.floats(0, 1))
def test_row_operators_match_references(dtype, channels, num_rows, reached_ratio):
    for case in make_row_operator_cases(num_rows, int(num_rows * reached_ratio), channels).values():
        assert_matches_reference(case, dtype)


@pytest.mark.parametrize("name", ["norm_residual", "gru_cell", "embedding_bag"])
def test_row_operator_passes_gradcheck(name):
    case = make_row_operator_cases(6, 4, 5)[name]
    assert torch.autograd.gradcheck(case.fused, case.make_inputs(torch.float64))
