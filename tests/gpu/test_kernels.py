"""The Triton kernels: compared with their references in the interpreter, and compiled for real GPUs."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.graphs import random_graphs
from tests.support.operators import (
    make_gated_sum_case,
    make_gpu_cases,
    make_hub_graph,
    make_norm_residual_case,
    make_push_case,
    make_spmm_case,
)

PROBE_KERNEL = "launch._probe_kernel"
OPERATOR_KERNELS = {
    "bfs._expand_frontier_kernel",
    "embedding_bag._embedding_bag_kernel",
    "gated_sum._forward_kernel",
    "gated_sum._backward_kernel",
    "norm_residual._forward_kernel",
    "norm_residual._backward_kernel",
    "push_round._select_senders_kernel",
    "push_round._claim_slots_kernel",
    "push_round._deliver_mass_kernel",
    "spmm._spmm_kernel",
}
CAPABILITIES = ["80", "90"]  # A100 and H100.


def get_kernel_names(names):
    """Returns those of `names` that are Triton kernels, relative to their package."""
    return [name.removeprefix("oneshot.ops.gpu.") for name in names if name.startswith("oneshot")]


@pytest.mark.parametrize(("hidden_channels", "attention_channels"), [(32, 8), (5, 3), (1, 1), (70, 130)])
def test_kernels_match_references(simulator, hidden_channels, attention_channels):
    initial_call_counts = simulator.call_counts.copy()
    for name, case in make_gpu_cases(12, simulator.device, hidden_channels, attention_channels).items():
        assert case.compute_error() < 1e-5, name
    assert set(get_kernel_names(simulator.call_counts - initial_call_counts)) == OPERATOR_KERNELS


@settings(max_examples=8)
@given(graph=random_graphs(), num_seeds=st.integers(1, 3), weighted=st.booleans())
def test_gated_sum_handles_self_loops_duplicates_and_isolated_nodes(simulator, graph, num_seeds, weighted):
    assert make_gated_sum_case(*graph, num_seeds, simulator.device, 4, 2, weighted).compute_error() < 1e-4


def test_kernels_handle_hub_across_programs_with_shared_replicas(simulator, monkeypatch):
    monkeypatch.setattr("oneshot.ops.gpu.launch.TILE_SIZE", 16)
    monkeypatch.setattr("oneshot.ops.gpu.launch.MAX_REPLICAS", 3)
    triples = make_hub_graph(40, 150)
    edges_per_program = 32
    assert (triples[:, 2] == 20).sum() > edges_per_program
    assert make_gated_sum_case(triples, 40, 1, simulator.device, 8, 2, weighted=False).compute_error() < 1e-5
    assert make_norm_residual_case(37, 9, simulator.device, 8).compute_error() < 1e-5
    assert make_spmm_case(triples, 40, simulator.device, 3, is_scaled=True).compute_error() < 1e-5


def test_push_round_handles_slots_across_blocks_and_programs(simulator, monkeypatch):
    monkeypatch.setattr("oneshot.ops.gpu.push_round.BLOCK_SIZE", 16)
    monkeypatch.setattr("oneshot.ops.gpu.push_round.PROGRAMS_PER_SEED", 2)
    assert make_push_case(make_hub_graph(40, 80), 40, simulator.device).compute_error() < 1e-5


@pytest.mark.parametrize("num_reached", [0, 7])
def test_norm_residual_accepts_empty_states(simulator, num_reached):
    assert make_norm_residual_case(7, num_reached, simulator.device, 32).compute_error() < 1e-5


@pytest.mark.parametrize("name", ["gated_sum", "norm_residual"])
def test_relu_in_kernel_propagates_nan(simulator, name):
    case = make_gpu_cases(12, simulator.device, 4, 2)[name]
    inputs = [tensor.detach() for tensor in case.make_inputs(torch.float32)]
    inputs[3].fill_(torch.nan)  # `relation_key` and `affine`, which both pass through the ReLU.
    assert case.fused(*inputs).isnan().any()


def test_kernels_compile_for_each_capability(tmp_path):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.gpu.compile_kernels", *CAPABILITIES],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        text=True,
    )
    rows = [line.split() for line in output.splitlines()]
    for capability in CAPABILITIES:
        names = get_kernel_names(name for row_capability, name in rows if row_capability == capability)
        assert set(names) == OPERATOR_KERNELS | {PROBE_KERNEL}
        assert names.count("gated_sum._backward_kernel") == 4  # Unweighted and weighted, at two widths.
