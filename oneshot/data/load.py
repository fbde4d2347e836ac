"""`load_dataset`, the entry point for every source of triples.

The readers import pandas, so they are imported inside the functions. Predicting from a saved run needs none.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from oneshot.data.datasets import catalog, storage
from oneshot.data.datasets.download import ProgressCallback
from oneshot.data.datasets.spec import LoadOptions
from oneshot.data.graph import KnowledgeGraph
from oneshot.data.readers.directory_layout import is_local_source, is_parquet_directory, list_directory
from oneshot.data.readers.formats import strip_extensions
from oneshot.data.readers.options import ReadOptions
from oneshot.errors import OneshotError
from oneshot.files import PathLike, expand_path
from oneshot.formatting import suggest_names


def load_dataset(
    source: Any,
    *,
    valid: Any = None,
    test: Any = None,
    labels: Any = None,
    data_dir: PathLike | None = None,
    columns: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    where: str | Sequence[str] | None = None,
    progress: ProgressCallback | None = None,
) -> KnowledgeGraph:
    """Loads a knowledge graph, and generates the held-out splits that the source lacks.

    Args:
        source: A dataset name, a directory, one triples file, a DataFrame, a list of triples or a PyG `Data`.
        valid: Validation triples as a file, DataFrame or list, if `source` has one of those forms too.
        test: Test triples, in the same forms as `valid`.
        labels: A file, DataFrame or mapping of entities or relations and their readable labels.
        data_dir: The directory that is searched for named datasets. Defaults to `$ONESHOT_DATA`, or else to
            the user's cache directory.
        columns: The columns by title, as in "head=drug,relation=effect,tail=disease", or by position, as in
            "head,tail,relation", with "_" for a column to skip. Defaults to the columns whose titles name
            these roles, or else to the order head, relation, tail.
        header: Whether files begin with a header. By default this is inferred for each file.
        encoding: The encoding of text files, such as "cp1252". Defaults to UTF-8.
        where: One or more conditions that a row of triples must satisfy, such as "label=1" or
            "negated!=True". A column is given by its title or its 1-based number.
        progress: Called during a download with the file name, the bytes received and the total, if known.

    Returns:
        The graph. Its `notes` say which columns were read, and what was skipped, dropped or generated.

    Raises:
        OneshotError: The source cannot be found or read, or can be read in more than one way.

    Example:
        >>> load_dataset("demo").vocabulary.relations[0]
        'official language'
    """
    held_out_sources = {
        split: split_source
        for split, split_source in (("valid", valid), ("test", test))
        if split_source is not None
    }
    read_options = ReadOptions(columns, header, encoding, where)
    options = LoadOptions(expand_path(data_dir) if data_dir else None, read_options, progress)
    if isinstance(source, str | os.PathLike):
        graph = _load_name_or_path(source, held_out_sources, options)
    else:
        graph = _load_object(source, held_out_sources, options)
    if labels is None:
        return graph

    from oneshot.data.readers.labels import add_labels

    vocabulary, notes = add_labels(graph.vocabulary, labels, read_options)
    return replace(graph, vocabulary=vocabulary, notes=(*graph.notes, *notes))


def _load_name_or_path(
    source: PathLike, held_out_sources: dict[str, Any], options: LoadOptions
) -> KnowledgeGraph:
    """Loads a registered dataset, a dataset directory or a triples file."""
    spec = catalog.resolve_dataset_spec(source)
    if spec is not None:
        _check_no_held_out_sources(source, held_out_sources)
        directory = expand_path(source) if spec.matches_layout(expand_path(source)) else None
        return spec.load_graph(options, directory)

    path = _resolve_path(os.fspath(source), options.data_dir)
    from oneshot.data.readers.directory import read_sources

    if path.is_dir() and not is_parquet_directory(path):
        _check_no_held_out_sources(source, held_out_sources)
        graph = catalog.load_directory(path, options.read)
    else:
        graph = read_sources(strip_extensions(path), {"train": path} | held_out_sources, options.read)

    shadowed_spec = catalog.find_dataset_spec(os.fspath(source))
    if shadowed_spec is None:
        return graph
    note = f"Read ./{source} from the working directory, not the named dataset {shadowed_spec.name}."
    return replace(graph, notes=(note, *graph.notes))


def _check_no_held_out_sources(source: PathLike, held_out_sources: dict[str, Any]) -> None:
    if held_out_sources:
        raise OneshotError(f"{source} has its own splits. --valid and --test go with one training file.")


def _resolve_path(source: str, data_dir: Path | None) -> Path:
    """Returns `source` as an existing path, or else the dataset directory of that name in `data_dir`."""
    if not source.strip():
        raise OneshotError(
            "The dataset is an empty string. Give a dataset name, a directory or a triples file."
        )
    try:
        path = expand_path(source)
        if is_local_source(path):
            return path
    except OSError as error:
        raise OneshotError(f"Cannot read {source}: {error}.") from error

    is_bare_name = path.name == source
    directory = storage.find_dataset_directory(source, data_dir) if is_bare_name else None
    if directory is not None:
        return directory
    if path.is_dir():
        return path  # Reading it reports which file is missing.

    valid_names = [str(sibling) for sibling in list_directory(path.parent)]
    if not is_bare_name:
        raise OneshotError(f"There is no file or directory {source}.{suggest_names(source, valid_names)}")
    valid_names += [spec.name for spec in catalog.get_dataset_specs()]
    valid_names += [directory.name for directory in catalog.list_unregistered_directories(data_dir)]
    raise OneshotError(
        f"{source!r} is not a file, a directory, a registered dataset or a dataset in "
        f"{storage.get_data_directory(data_dir)}.{suggest_names(source, valid_names)} "
        "`oneshot datasets` lists the datasets."
    )


def _load_object(source: Any, held_out_sources: dict[str, Any], options: LoadOptions) -> KnowledgeGraph:
    """Loads a list of triples, an array, a DataFrame or a PyG `Data`."""
    from oneshot.data.readers.directory import read_sources
    from oneshot.data.readers.pyg import is_pyg_source, read_pyg_data

    if is_pyg_source(source):
        options.read.check_where_applied([])
        return read_pyg_data(source, held_out_sources)
    if not (isinstance(source, list | tuple | np.ndarray) or hasattr(type(source), "iloc")):
        raise OneshotError(
            f"Cannot load a graph from this {type(source).__name__}. "
            "Give a dataset name, a path, a DataFrame, a list of triples, or a PyG Data with an edge_index."
        )
    return read_sources("triples", {"train": source} | held_out_sources, options.read)
