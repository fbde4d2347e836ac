"""Reading the readable labels of entities and relations."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from oneshot.data.readers.column_roles import LABEL_ROLES, get_title_stem, match_titles
from oneshot.data.readers.header import read_source_table
from oneshot.data.readers.name_checks import check_extra_fields
from oneshot.data.readers.name_lookup import NameLookup, NamePredicate
from oneshot.data.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from oneshot.data.readers.source_table import NUMBER_PATTERN, SourceTable
from oneshot.data.readers.table import RDF_FORMAT
from oneshot.data.vocabulary import Vocabulary
from oneshot.formatting import format_count

# Matches a title or the end of an IRI. Neo4j's ":LABEL" and "_labels" hold types.
_LABEL_TITLE = re.compile(r"((?<!^[:_])label|name|title)[^/#]*$", re.IGNORECASE)
_RELATION_FILE_NAME = re.compile(r"rel(ation)?s?[\W\d_]", re.IGNORECASE)


def add_labels(
    vocabulary: Vocabulary,
    source: Any,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    *,
    target: Literal["entity", "relation"] | None = None,
    keep_unknown: bool = False,
) -> tuple[Vocabulary, list[str]]:
    """Returns `vocabulary.with_labels` for the rows of a file, table or mapping, and the notes."""
    if isinstance(source, pd.Series) or (isinstance(source, pd.DataFrame) and source.shape[1] == 1):
        source = source.reset_index()  # The index contains the entities.
    if isinstance(source, str | Path) and _RELATION_FILE_NAME.match(Path(source).name):
        target = target or "relation"  # An integer id may name both an entity and a relation.
    names = NameLookup.from_vocabulary(Vocabulary(vocabulary.entities, vocabulary.relations))
    is_name = {"entity": names.is_entity, "relation": names.is_relation, None: names.is_known}[target]
    options = replace(options, header=options.header or None)
    data = read_source_table(source, options, 2, NameLookup(is_name, is_relation=lambda name: False))

    is_rdf = data.table.format == RDF_FORMAT
    table = (
        data.table[data.table.map_column(1, lambda iri: bool(_LABEL_TITLE.search(iri)))]
        if is_rdf
        else data.table
    )
    pairs = {2: 0} if is_rdf else _choose_columns(data, options, is_name)
    rows: list[tuple[str, str]] = []
    for label_column, name_column in pairs.items():
        codes = table.select_columns([name_column, label_column]).codes
        rows += zip(*map(table.decode_strings, codes[codes.all(axis=1)].T), strict=True)
    if is_rdf:
        rows = [(name, re.sub(r'^"(.*)"[^"]*$', r"\1", literal)) for name, literal in rows]
    example = next((list(row) for row in rows if keep_unknown or is_name(row[0])), None)
    if example is None:
        expected = (vocabulary.relations if target == "relation" else vocabulary.entities)[0]
        raise data.build_error(
            f"It gives a label to no {target or 'entity'} of the graph, such as {expected!r}."
        )
    label_column, name_column = next(iter(pairs.items()))
    role_columns = {target or "entity": name_column, "label": label_column}
    notes = data.format_notes(role_columns, format_count(len(rows), "label"), example)
    return vocabulary.with_labels(rows, target, keep_unknown), notes


def _choose_columns(data: SourceTable, options: ReadOptions, is_name: NamePredicate) -> dict[int, int]:
    """Maps the index of each label column to that of the column whose names it labels."""
    chosen = data.resolve_columns_option(options.columns, LABEL_ROLES)
    groups = [data.list_data_columns(2)]
    titled = [column for column in groups[0] if _LABEL_TITLE.search(data.get_title(column))]
    roles = match_titles(data.titles)
    if not chosen and {"head", "tail"} <= roles.keys():  # In edges, "objectLabel" belongs to "object".
        stems = [get_title_stem(data.get_title(column)) for column in range(data.table.codes.shape[1])]
        endpoints = [[i for i in groups[0] if stems[i] == stems[roles[role][0]]] for role in ("head", "tail")]
        node_columns = [column for column in groups[0] if column not in endpoints[0] + endpoints[1]]
        groups = endpoints if max(map(len, endpoints)) > 1 else [node_columns]  # APOC has node rows.
    pairs = {}
    for columns in filter(None, groups):
        name_columns = [chosen["entity"]] if "entity" in chosen else data.find_name_columns(columns, is_name)
        name_column, *others = [column for column in name_columns if column not in titled] or name_columns[:1]
        if others:
            raise data.build_error("Several columns have ids. Pass --columns entity=COLUMN,label=COLUMN.")
        if data.table.delimiter == "," and not chosen:  # An unquoted comma would otherwise truncate a label.
            width = len(data.titles) or 2 + (name_column > 0 and data.has_index_column())
            check_extra_fields(data.table, width, ", or add a header such as id,label")
        others = [column for column in columns if column != name_column]
        text = [column for column in others if not data.matches_pattern(column, NUMBER_PATTERN)]
        candidates = [column for column in others if column in titled] or text or others
        # A type has far fewer distinct values than a label. An alias or a description follows the label.
        counts = {column: len(data.sample_values(column)) for column in candidates}
        best_column = next((i for i in candidates if 2 * counts[i] >= max(counts.values())), data.width)
        pairs[chosen.get("label", best_column)] = name_column
    return pairs
