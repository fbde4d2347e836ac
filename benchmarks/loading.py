"""Measures the time and peak memory of loading one file, against pandas: python -m benchmarks.loading

Each measurement runs in a new process, and includes the imports.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from benchmarks.common import print_header, print_row
from benchmarks.measurement import measure_program

LINES_PER_ENTITY = 5
NUM_RELATIONS = 300

ONESHOT_PROGRAM = "from oneshot.data import load_dataset; load_dataset(path)"
# It assigns ids and drops duplicates, but neither validates nor splits the triples.
PANDAS_PROGRAM = """
import pandas as pd
table = pd.read_csv(path, sep="\\t", header=None, dtype=str, keep_default_na=False, quoting=3)
table = table.drop_duplicates()
entity_ids, entities = pd.factorize(pd.concat([table[0], table[2]]))
relation_ids, relations = pd.factorize(table[1])
"""


def build_iris(prefix: str, ids: np.ndarray) -> pa.Array:
    """Returns an IRI for each of `ids`, whose path is `prefix` followed by the id."""
    return pc.binary_join_element_wise(f"http://example.org/{prefix}", pa.array(ids).cast("string"), "")


def write_graph_files(directory: Path, num_lines: int) -> None:
    """Writes one random graph as graph.tsv, graph.parquet and graph.nt. A TSV line has about 95 bytes."""
    rng = np.random.default_rng(0)
    num_entities = num_lines // LINES_PER_ENTITY
    head = build_iris("entity/Q", rng.integers(num_entities, size=num_lines))
    relation = build_iris("prop/P", rng.integers(NUM_RELATIONS, size=num_lines))
    # The cube skews the tails toward low ids, which become hubs.
    tail = build_iris("entity/Q", (num_entities * rng.random(num_lines) ** 3).astype(int))

    table = pa.table({"head": head, "relation": relation, "tail": tail})
    write_options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    csv.write_csv(table, directory / "graph.tsv", write_options)
    parquet.write_table(table, directory / "graph.parquet")
    ntriples_lines = pc.binary_join_element_wise("<", head, "> <", relation, "> <", tail, "> .", "")
    csv.write_csv(pa.table({"line": ntriples_lines}), directory / "graph.nt", write_options)


def measure_loading(program: str, path: Path) -> str:
    """Runs `program` with the variable `path` set, and returns its time and peak memory as a table cell."""
    seconds, peak_bytes = measure_program(f"path = {str(path)!r}\n{program}")
    return f"{seconds:.1f} s, {peak_bytes / 1e9:.2f} GB"


def main() -> None:
    """Prints a row for each file size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, nargs="+", default=[1_000_000, 10_000_000])
    args = parser.parse_args()
    print_header("Lines", "TSV", "Parquet", "N-Triples", "pandas, TSV")
    for num_lines in args.lines:
        with tempfile.TemporaryDirectory() as temporary_path:
            directory = Path(temporary_path)
            write_graph_files(directory, num_lines)
            os.sync()  # Otherwise the write-back would compete with the timed processes.
            cells = [
                measure_loading(ONESHOT_PROGRAM, directory / f"graph.{suffix}")
                for suffix in ("tsv", "parquet", "nt")
            ]
            cells.append(measure_loading(PANDAS_PROGRAM, directory / "graph.tsv"))
            print_row(f"{num_lines:,}", *cells)


if __name__ == "__main__":
    main()
