"""The personalized-PageRank subgraph sampler."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from oneshot.errors import OneshotError
from oneshot.ops.dispatch import has_triton
from oneshot.ops.local_boost import LocalBoost
from oneshot.ops.ppr import PowerIterationSolver
from oneshot.ops.ppr_gauss_seidel import GaussSeidelSolver
from oneshot.ops.ppr_push import LocalPushSolver
from oneshot.ops.subgraph import SubgraphBatch, SubgraphExtractor
from oneshot.runtime.device import CPU, to_device
from oneshot.runtime.index_cache import IndexCache
from oneshot.sampler.cpu_backend import CPUBackend

if TYPE_CHECKING:
    from torch_geometric.data import Batch

    from oneshot.sampler.gpu_backend import GPUBackend

Seeds = Tensor | np.ndarray | Sequence[int] | int
Ratios = Tensor | np.ndarray | Sequence[float] | float | None
SolverName = Literal["auto", "sweeps", "push", "scipy"]

SOLVERS: dict[str, type[GaussSeidelSolver] | type[PowerIterationSolver]] = {
    "sweeps": GaussSeidelSolver,
    "push": LocalPushSolver,
    "scipy": PowerIterationSolver,
}
# On a smaller graph, or for a larger fraction of the nodes, sweeps are fast enough.
PUSH_MIN_NODES = 200_000
PUSH_MAX_NODE_RATIO = 0.01
MAX_GRAPH_SIZE = 2**30 - 1  # Twice the edge count must fit a 32-bit index.
MIN_RESTART = 0.001  # The number of iterations grows without bound as `restart` approaches zero.


class PPRSampler:
    """Samples one subgraph around each seed (Zhou et al., "Less is More", ICLR 2024).

    Nodes are ranked by personalized PageRank on the undirected simple graph. The subgraph holds the top K
    nodes, always including the seed, and the edges among them with the largest product of their endpoints'
    scores. It does not depend on the other seeds of a call.

    Args:
        edge_index: The edges [2, E], a PyG `Data`, or a square SciPy sparse matrix (weights are ignored).
        edge_type: The relation of each edge, shape [E]. Default: that of the `Data`, if any.
        num_nodes: N. Default: that of the `Data` or matrix, otherwise the largest id plus one.
        node_ratio: K as a fraction of N (the paper's r_V), in (0, 1].
        max_nodes: K itself. It overrides `node_ratio`.
        edge_ratio: The edge limit of a subgraph as a fraction of E (the paper's r_E), in (0, 1].
        restart: The probability that a walk returns to its seed at each step, in [0.001, 1).
        solver: "sweeps" runs Gauss-Seidel sweeps over the full graph. "push" approximates the top K by
            forward push, at a cost that depends only on K. "auto" selects "push" from 200,000 nodes if K is
            at most 1% of them, and "sweeps" otherwise. "scipy" is sparse power iteration, always on the CPU.
        device: The device of the results. On a CUDA GPU they are also computed there. Default: that of
            `edge_index`.
        cache: Whether to keep the preprocessed form of a graph of at least two million edges in the user's
            cache directory, from which a later sampler of the same graph memory-maps it.

    Attributes:
        k: The node limit K of a subgraph.
        max_edges: The edge limit of a subgraph.
        block: The chunk size: the most efficient number of seeds to sample at a time.

    Example:
        >>> sampler = PPRSampler(torch.tensor([[0, 1, 2], [1, 2, 3]]), max_nodes=3)
        >>> sampler.topk([0])[0]
        tensor([[1, 0, 2]])
        >>> sampler([0]).e_id
        tensor([1, 0])
    """

    def __init__(
        self,
        edge_index: Any,
        edge_type: Tensor | np.ndarray | None = None,
        num_nodes: int | None = None,
        node_ratio: float = 0.1,
        max_nodes: int | None = None,
        edge_ratio: float = 1.0,
        restart: float = 0.15,
        solver: SolverName = "auto",
        device: str | torch.device | None = None,
        cache: bool = False,
    ) -> None:
        check_sampler_options(node_ratio, max_nodes, edge_ratio, restart, solver)
        edge_index, edge_type, num_nodes = _unpack_graph(edge_index, edge_type, num_nodes)
        if not device:
            device = edge_index.device if isinstance(edge_index, Tensor) else CPU
        self.device = torch.empty(0, device=device).device  # Resolves "cuda" to an indexed device.

        self.edge_index, self.num_nodes = _validate_edge_index(edge_index, num_nodes)
        num_edges = self.edge_index.shape[1]
        self._edge_type = None if edge_type is None else _validate_edge_type(edge_type, num_edges)
        self.k = min(int(max_nodes or ratio_to_count(node_ratio, self.num_nodes)), self.num_nodes)
        self.max_edges = ratio_to_count(edge_ratio, num_edges)

        if solver == "auto":
            use_push = self.num_nodes >= max(PUSH_MIN_NODES, self.k / PUSH_MAX_NODE_RATIO)
            solver = "push" if use_push else "sweeps"
        graph = self.edge_index, self.num_nodes
        index_cache = IndexCache(self.num_nodes, self.edge_index, enabled=cache)
        self.solver: GaussSeidelSolver | PowerIterationSolver = index_cache.load_or_build(
            f"{solver} {restart}", lambda: SOLVERS[solver](*graph, restart)
        )
        build_extractor = partial(index_cache.load_or_build, "extractor", partial(SubgraphExtractor, *graph))
        self._backend = self._create_backend(build_extractor)
        self.block = self._backend.get_chunk_size(self.k)

    def scores(self, seeds: Seeds) -> Tensor:
        """Returns the converged score of every node for each seed, shape [B, N]. Each row sums to one."""
        return self._backend.compute_scores(self._validate_seeds(seeds)).to(self.device)

    def topk(self, seeds: Seeds) -> tuple[Tensor, Tensor]:
        """Finds the top K nodes of each seed.

        Returns:
            The node ids and their scores, by descending score, shape [B, K] each. If a seed reaches fewer
            than K nodes, its rows are padded with -1 and 0.
        """
        n_id, score = self._backend.find_top_nodes(self._validate_seeds(seeds), self.k)
        return n_id.to(self.device), score.to(self.device)

    def subgraphs(
        self,
        seeds: Seeds,
        node_ratio: Ratios = None,
        edge_ratio: Ratios = None,
        boost: Tensor | LocalBoost | None = None,
    ) -> SubgraphBatch:
        """Samples the subgraph of each seed, without importing PyG.

        Args:
            seeds: Node ids, shape [B].
            node_ratio: As in `__call__`.
            edge_ratio: As in `__call__`.
            boost: Score multipliers of at least one, float32 [B, N]. They affect only which nodes are
                selected, and not the returned scores or the selection of edges. With a `LocalBoost`, the
                cost of the push solver stays independent of N.
        """
        seed_ids = self._validate_seeds(seeds)
        num_seeds = len(seed_ids)
        if num_seeds == 0:
            raise OneshotError("seeds must contain at least one seed, got none.")
        num_edges = self.edge_index.shape[1]
        k = _resolve_limits("node_ratio", node_ratio, self.k, self.num_nodes, num_seeds)
        max_edges = _resolve_limits("edge_ratio", edge_ratio, self.max_edges, num_edges, num_seeds)
        if isinstance(boost, LocalBoost) and not isinstance(self.solver, LocalPushSolver):
            boost = boost.to_dense()
        if isinstance(boost, Tensor) and boost.shape != (num_seeds, self.num_nodes):
            raise OneshotError(
                f"boost must have shape [{num_seeds}, {self.num_nodes}], got {list(boost.shape)}."
            )
        return self._backend.sample_subgraphs(seed_ids, k, max_edges, boost).to(self.device)

    def __call__(self, seeds: Seeds, node_ratio: Ratios = None, edge_ratio: Ratios = None) -> "Batch":
        """Samples the subgraph of each seed, as one PyG `Batch`.

        Args:
            seeds: Node ids, shape [B].
            node_ratio: Overrides the sampler's `node_ratio` for this call: one number, or one for each seed,
                such as that of its query's relation. NaN keeps the sampler's value.
            edge_ratio: Overrides the sampler's `edge_ratio` in the same way.

        Returns:
            A batch in which `edge_index` and `root` index the batch's nodes, `n_id` and `e_id` hold the
            global id of each node and edge, and `ppr` and `batch` hold each node's score and graph. Edges
            keep their original direction.
        """
        from oneshot.sampler.pyg_batch import to_pyg_batch  # Importing PyG takes seconds.

        subgraphs = self.subgraphs(seeds, node_ratio, edge_ratio)
        return to_pyg_batch(subgraphs, self.edge_type).to(self.device)

    def build_indexes(self) -> None:
        """Builds the index of the edges now, which the first subgraph would otherwise wait for."""
        self._backend.extractor  # noqa: B018

    @cached_property
    def edge_type(self) -> Tensor | None:
        """The relation of each edge, on the sampler's device, shape [E]."""
        return None if self._edge_type is None else to_device(self._edge_type, self.device)

    def _create_backend(self, build_extractor: Callable[[], SubgraphExtractor]) -> "CPUBackend | GPUBackend":
        if has_triton(self.device) and isinstance(self.solver, GaussSeidelSolver):
            from oneshot.sampler.gpu_backend import GPUBackend  # It imports Triton.

            return GPUBackend(
                self.edge_index.shape[1], self.num_nodes, self.solver, build_extractor, self.device
            )
        return CPUBackend(self.num_nodes, self.solver, build_extractor)

    def _validate_seeds(self, seeds: Seeds) -> np.ndarray:
        seed_ids = np.atleast_1d(_validate_ids("seeds", seeds, self.num_nodes))
        if seed_ids.ndim != 1:
            raise OneshotError(f"seeds must have shape [B], got {list(seed_ids.shape)}.")
        return seed_ids


def check_sampler_options(
    node_ratio: float, max_nodes: int | None, edge_ratio: float, restart: float, solver: str
) -> None:
    """Raises `OneshotError` if one of these arguments of `PPRSampler` is out of range."""
    check_ratio("node_ratio (r_V)", node_ratio)
    check_ratio("edge_ratio (r_E)", edge_ratio)
    if max_nodes is not None and max_nodes < 1:
        raise OneshotError(f"max_nodes must be at least 1, got {max_nodes}.")
    if not MIN_RESTART <= restart < 1:
        raise OneshotError(f"restart must be at least {MIN_RESTART} and below 1, got {restart}.")
    if solver not in ("auto", *SOLVERS):
        raise OneshotError(f"solver must be one of auto, {', '.join(SOLVERS)}, got {solver!r}.")


def check_ratio(name: str, ratio: float) -> None:
    """Raises `OneshotError` unless `ratio`, the value of the parameter `name`, is in (0, 1]."""
    if not 0 < ratio <= 1:
        raise OneshotError(f"{name} must be above 0 and at most 1, got {ratio}.")


def ratio_to_count(ratio: float, total: int) -> int:
    """Returns `ratio * total` rounded down, but at least one."""
    return max(1, int(ratio * total + 1e-6))  # In floating point, 0.29 * 100 is slightly below 29.


def _resolve_limits(name: str, ratios: Ratios, default_limit: int, total: int, num_seeds: int) -> np.ndarray:
    """Converts `ratios` of `total` to a limit for each seed. None and NaN give `default_limit`."""
    limits = np.full(num_seeds, default_limit)
    if ratios is None:
        return limits
    values = torch.as_tensor(ratios, dtype=torch.float64).cpu().numpy()
    if values.shape not in ((), (num_seeds,)):
        raise OneshotError(
            f"{name} must be one number, or one for each of the {num_seeds} seeds, "
            f"got shape {list(values.shape)}."
        )
    for ratio in np.unique(values[~np.isnan(values)]):
        check_ratio(name, ratio)
        limits[np.broadcast_to(values == ratio, num_seeds)] = ratio_to_count(ratio, total)
    return limits


def _unpack_graph(graph: Any, edge_type: Any, num_nodes: int | None) -> tuple[Any, Any, int | None]:
    """Returns `edge_index`, `edge_type` and `num_nodes` for any input format. Explicit arguments override."""
    if sp.issparse(graph):
        if graph.shape[0] != graph.shape[1]:
            raise OneshotError(f"The adjacency matrix must be square, got {graph.shape}.")
        return np.stack(graph.nonzero()), edge_type, num_nodes or graph.shape[0]
    if hasattr(graph, "edge_index"):
        if edge_type is None:
            edge_type = getattr(graph, "edge_type", None)
        return graph.edge_index, edge_type, num_nodes or graph.num_nodes
    return graph, edge_type, num_nodes


def _validate_edge_index(edge_index: Any, num_nodes: int | None) -> tuple[np.ndarray, int]:
    """Returns a validated copy of `edge_index`, and `num_nodes`, which is inferred if it is None."""
    ids = _validate_ids("edge_index", edge_index, MAX_GRAPH_SIZE if num_nodes is None else num_nodes)
    if ids.ndim != 2 or len(ids) != 2:
        raise OneshotError(f"edge_index must have shape [2, E], got {list(ids.shape)}.")
    num_nodes = int(ids.max(initial=-1) + 1 if num_nodes is None else num_nodes)
    if not 0 < num_nodes <= MAX_GRAPH_SIZE:
        raise OneshotError(f"num_nodes must be from 1 to {MAX_GRAPH_SIZE:,}, got {num_nodes:,}.")
    if ids.shape[1] > MAX_GRAPH_SIZE:
        raise OneshotError(f"edge_index must have at most {MAX_GRAPH_SIZE:,} edges, got {ids.shape[1]:,}.")
    return ids, num_nodes


def _validate_edge_type(edge_type: Any, num_edges: int) -> np.ndarray:
    """Returns a validated copy of `edge_type`."""
    ids = _validate_ids("edge_type", edge_type, MAX_GRAPH_SIZE)
    if ids.shape != (num_edges,):
        raise OneshotError(f"edge_type must have shape [{num_edges}], got {list(ids.shape)}.")
    return ids


def _validate_ids(name: str, values: Any, num_ids: int) -> np.ndarray:
    """Returns an int64 copy of `values`, which must be in `range(num_ids)`: kernels do not check bounds."""
    ids = values.cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
    if ids.size and ids.dtype.kind not in "iu":
        raise OneshotError(f"{name} must contain integer ids, got {ids.dtype}.")
    copy = ids.astype(np.int64, order="C")
    # Viewed as unsigned, a negative id is too large, so one contiguous pass checks both bounds.
    if ids.size and copy.view(np.uint64).max() >= max(num_ids, 0):
        raise OneshotError(f"{name} must be from 0 to {num_ids - 1}, got {ids.min()} to {ids.max()}.")
    return copy
