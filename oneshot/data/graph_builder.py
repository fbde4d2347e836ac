"""Building a `KnowledgeGraph` from id triples: no duplicates, three disjoint splits, and load messages."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from oneshot.data.deduplication import compute_row_keys, find_first_occurrences
from oneshot.data.graph import HELD_OUT_SPLITS, KnowledgeGraph
from oneshot.data.limits import check_graph_size
from oneshot.data.split import split_triples
from oneshot.data.vocabulary import Vocabulary
from oneshot.errors import OneshotError
from oneshot.formatting import format_count

_MAX_EXAMPLE_LENGTH = 80  # Characters of a name that a note quotes.


def build_graph(
    name: str,
    vocabulary: Vocabulary,
    splits: Mapping[str, np.ndarray],
    notes: Sequence[str] = (),
    *,
    fixed_relation_order: bool = False,
) -> KnowledgeGraph:
    """Drops duplicate triples, generates the missing splits, and records each change in the graph's notes.

    Args:
        name: The name of the graph.
        vocabulary: The names of the ids in `splits`.
        splits: Arrays with shape [num_triples, 3] under the key "train", followed by "valid" and "test" if
            the source provides them. A triple that occurs in several splits stays in the first.
        notes: Load messages from reading the source.
        fixed_relation_order: Whether a `relations.txt` file defined the relation ids.

    Raises:
        OneshotError: The graph is too large, a split has no triple of its own, or none can be held out.
    """
    num_triples = sum(map(len, splits.values()))
    check_graph_size(name, len(vocabulary.entities), len(vocabulary.relations), num_triples)
    unique_splits, duplicate_notes = _drop_duplicates(name, splits)
    notes = [*notes, *duplicate_notes]

    generated_splits = tuple(split for split in HELD_OUT_SPLITS if split not in unique_splits)
    if generated_splits:
        arrays = split_triples(name, unique_splits["train"], len(generated_splits))
        unique_splits.update(zip(["train", *generated_splits], arrays, strict=True))
        split_sizes = {split: len(unique_splits[split]) for split in generated_splits}
        notes.append(f"Held out {_format_split_sizes(split_sizes)}, with a fixed seed.")

    notes += _describe_reversed_triples(unique_splits)
    notes += _describe_unseen_ids(unique_splits, vocabulary)
    notes += _describe_confusable_names(vocabulary)
    return KnowledgeGraph(
        name=name,
        vocabulary=vocabulary,
        train=unique_splits["train"],
        valid=unique_splits["valid"],
        test=unique_splits["test"],
        fixed_relation_order=fixed_relation_order,
        generated_splits=generated_splits,
        notes=tuple(notes),
    )


def _drop_duplicates(name: str, splits: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Keeps the first occurrence of each triple over all splits. Returns the splits and the notes."""
    has_held_out_split = len(splits) > 1
    keys = compute_row_keys(np.concatenate(list(splits.values())) if has_held_out_split else splits["train"])
    is_duplicate = find_first_occurrences(keys) < np.arange(len(keys))

    unique_splits: dict[str, np.ndarray] = {}
    duplicate_notes = []
    overlap_notes = []
    start = 0
    for split, triples in splits.items():
        rows = slice(start, start + len(triples))
        start = rows.stop
        earlier_splits = " or ".join(unique_splits)
        num_dropped = int(is_duplicate[rows].sum())
        num_kept = len(triples) - num_dropped
        if num_kept == 0:
            raise OneshotError(
                f"Every {split} triple of {name} is also in {earlier_splits}, so none is held out. "
                f"Remove the {split} file to have that split generated."
            )
        num_overlapping = len(np.unique(keys[rows])) - num_kept if unique_splits else 0
        unique_splits[split] = triples.compress(~is_duplicate[rows], axis=0) if num_dropped else triples

        if num_dropped > num_overlapping:
            duplicates = format_count(num_dropped - num_overlapping, "duplicate triple")
            origin = f" from {split}" if has_held_out_split else ""
            duplicate_notes.append(f"Dropped {duplicates}{origin}.")
        if num_overlapping:
            overlapping = format_count(num_overlapping, f"{split} triple")
            overlap_notes.append(f"Dropped {overlapping} also found in {earlier_splits}.")

    if not duplicate_notes:
        duplicate_notes.append("Found no duplicates.")
    if has_held_out_split and not overlap_notes:
        overlap_notes.append("The splits do not overlap.")
    return unique_splits, duplicate_notes + overlap_notes


def _describe_reversed_triples(splits: Mapping[str, np.ndarray]) -> list[str]:
    """Returns a note on the held-out triples whose tail and head are linked by a training triple."""
    # Some benchmarks contain such triples by design, so they are kept, but they may inflate the metrics.
    train = splits["train"]
    held_out = np.concatenate([splits["valid"], splits["test"]])
    train_pairs = pd.Index(train[:, 0] << 32 | train[:, 2])
    reversed_pairs = held_out[:, 2] << 32 | held_out[:, 0]
    # Filtering the training pairs first keeps the hash table and the sort as small as the held-out splits.
    shared_pairs = train_pairs[train_pairs.isin(reversed_pairs)]
    num_reversed = int(np.isin(reversed_pairs, shared_pairs).sum())
    if num_reversed == 0:
        return []
    return [f"Kept {format_count(num_reversed, 'held-out triple')} whose ends train links in reverse."]


def _describe_unseen_ids(splits: Mapping[str, np.ndarray], vocabulary: Vocabulary) -> list[str]:
    """Returns notes on the held-out triples with an entity or a relation that no training triple has."""
    notes = []
    for description, columns, num_ids in (
        ("an entity", [0, 2], len(vocabulary.entities)),
        ("a relation", [1], len(vocabulary.relations)),
    ):
        is_unseen = np.ones(num_ids, dtype=bool)
        is_unseen[splits["train"][:, columns]] = False
        counts = {
            split: int(is_unseen[splits[split][:, columns]].any(axis=1).sum()) for split in HELD_OUT_SPLITS
        }
        if any(counts.values()):
            notes.append(f"Kept {_format_split_sizes(counts)} with {description} unseen in train.")
    return notes or ["Every held-out entity and relation is seen in train."]


def _describe_confusable_names(vocabulary: Vocabulary) -> list[str]:
    """Returns a note on the distinct names that are equal after Unicode normalization."""
    pairs = vocabulary.find_confusable_names()
    if not pairs:
        return []
    example = " and ".join(ascii(name[:_MAX_EXAMPLE_LENGTH]) for name in pairs[0])
    return [
        f"Kept apart {format_count(len(pairs), 'pair')} of names that differ only in the Unicode form of an "
        f"accent, a space or a quote, such as {example}."
    ]


def _format_split_sizes(counts: Mapping[str, int]) -> str:
    """Formats the nonzero counts, such as "3 valid triples and 1 test triple"."""
    return " and ".join(format_count(count, f"{split} triple") for split, count in counts.items() if count)
