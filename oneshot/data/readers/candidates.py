"""Reading the candidate entities to which a prediction is restricted."""

from dataclasses import replace
from typing import Any

import numpy as np

from oneshot.data.readers.header import read_source_table
from oneshot.data.readers.name_checks import check_extra_fields
from oneshot.data.readers.name_lookup import NameLookup
from oneshot.data.readers.name_resolution import ReadResult, resolve_names
from oneshot.data.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from oneshot.data.readers.source_table import NUM_SAMPLE_ROWS
from oneshot.data.vocabulary import Vocabulary
from oneshot.formatting import format_count


def read_candidates(
    vocabulary: Vocabulary, source: Any, options: ReadOptions = DEFAULT_READ_OPTIONS
) -> ReadResult:
    """Reads a list of entities, or the entity column of a table, as sorted unique ids [num_candidates]."""
    lookup = NameLookup.from_vocabulary(vocabulary)
    data = read_source_table(source, options, 1, lookup)
    if len(data.table) == 1 and not data.titles:  # All candidates are on one line.
        codes = data.table.codes[data.table.codes > 0]
        row_numbers = data.table.row_numbers.repeat(len(codes))
        data.table = replace(data.table, codes=codes[:, None], row_numbers=row_numbers)
    chosen = data.resolve_columns_option(options.columns, ["entity"])
    columns = list(chosen.values()) or data.find_name_columns(data.list_data_columns(1), lookup.is_entity)
    # Another column may repeat the entities, as their labels do.
    sampled_ids = [data.table[:NUM_SAMPLE_ROWS].map_column(i, vocabulary.find_entity_id) for i in columns]
    if any((ids != sampled_ids[0]).mean() > 0.5 for ids in sampled_ids):
        raise data.build_error("Several columns have entities. Choose one with --columns entity=COLUMN.")
    check_extra_fields(data.table, max(data.width, columns[0] + 1))
    names = data.table.select_columns(columns[:1])
    names = names[names.codes[:, 0] > 0]
    ids = np.unique(resolve_names(names, ("entity",), vocabulary, bool(data.titles)))
    notes = data.format_notes({"entity": columns[0]}, format_count(len(ids), "candidate"), names.get_row(0))
    return ReadResult(ids, notes)
