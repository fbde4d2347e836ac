"""The input files and the workload sizes that the Python API and command-line measurements share."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd

from oneshot.data import KnowledgeGraph
from oneshot.data.graph import SPLITS

NUM_TRAINING_STEPS = 50
NUM_SELFHIER_STEPS = 2
NUM_EVALUATED_TRIPLES = 500
MAX_QUERIES = 1000
NUM_EXTRA_TRIPLES = 3
NEW_ENTITY_NAME = "an entity that is new"
TRIPLE_COLUMNS = ["head", "relation", "tail"]


class Workspace:
    """The paths in the temporary directory of one graph.

    Attributes:
        directory: The temporary directory.
        graph_directory: The splits as plain TSV, so that all graphs are loaded in the same way.
        queries_path: Distinct tail queries from the validation split.
        extra_triples_path: Triples whose tail is a new entity.
        gnn_run_path, selfhier_run_path: The Python API measurements train these, and the commands read them.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.graph_directory = directory / "graph"
        self.queries_path = directory / "queries.tsv"
        self.extra_triples_path = directory / "facts.tsv"
        self.gnn_run_path = directory / "gnn"
        self.selfhier_run_path = directory / "selfhier"

    def write_inputs(self, graph: KnowledgeGraph) -> None:
        """Writes the splits, the queries and the extra triples."""
        entities = np.array(graph.vocabulary.entities, object)
        relations = np.array(graph.vocabulary.relations, object)

        def write_triples(path: Path, triples: np.ndarray, tail_name: str | None = None) -> None:
            table = pd.DataFrame({"head": entities[triples[:, 0]], "relation": relations[triples[:, 1]]})
            table["tail"] = entities[triples[:, 2]] if tail_name is None else tail_name
            table.to_csv(path, sep="\t", header=False, index=False, quoting=csv.QUOTE_NONE)

        self.graph_directory.mkdir()
        for split in SPLITS:
            write_triples(self.graph_directory / f"{split}.tsv", getattr(graph, split))
        shuffled_triples = np.random.default_rng(0).permutation(graph.valid)
        _, first_indices = np.unique(shuffled_triples[:, :2], axis=0, return_index=True)
        query_triples = shuffled_triples[np.sort(first_indices)]
        write_triples(self.queries_path, query_triples[:MAX_QUERIES], tail_name="?")
        write_triples(self.extra_triples_path, query_triples[:NUM_EXTRA_TRIPLES], tail_name=NEW_ENTITY_NAME)


def read_triples(path: Path) -> pd.DataFrame:
    """Reads a TSV file of a `Workspace` into `TRIPLE_COLUMNS`."""
    return pd.read_csv(
        path, sep="\t", names=TRIPLE_COLUMNS, dtype=str, keep_default_na=False, quoting=csv.QUOTE_NONE
    )
