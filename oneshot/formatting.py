"""String formatting for messages: counts, lists of names, and spelling suggestions."""

import difflib
from collections.abc import Mapping, Sequence

import numpy as np

_MAX_DISPLAYED_LENGTH = 120  # Characters of a name that a message shows.
_MAX_COMPARED_LENGTH = 200  # Characters of a name that difflib compares. Its time is quadratic in them.
_MAX_COMPARED_NAMES = 500  # difflib would take minutes on millions of names.
_MAX_MATCHES = 3  # For substring matches, and again for approximate matches.
_TRIGRAM_HASH_BASE = 41


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Formats a count with its noun, such as "1 triple" or "1,200 triples".

    Args:
        count: The number of items.
        noun: The singular form.
        plural: The plural form. Defaults to `noun` followed by "s".
    """
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


def format_names(names: Sequence[str], limit: int = 8) -> str:
    """Formats the first `limit` names, quoted and truncated, followed by the number of omitted names."""
    text = ", ".join(repr(_truncate_name(name)) for name in names[:limit])
    if len(names) <= limit:
        return text
    return f"{text} and {len(names) - limit:,} more"


def format_labeled_name(name: str, label: str | None) -> str:
    """Formats the name of an entity or a relation, followed by its label in parentheses if it has one."""
    return f"{name} ({label})" if label else name


def format_entity(name: str, labels: Mapping[str, str]) -> str:
    """Formats an entity's name with its label, if `labels` has one."""
    return format_labeled_name(name, labels.get(name))


def format_memory_shortage(task: str, required_bytes: float, available_bytes: float) -> str:
    """Formats the sentence that reports insufficient memory.

    Args:
        task: The subject of the sentence, such as "This job".
        required_bytes: The estimated memory that the task needs.
        available_bytes: The memory that it can use.
    """
    return (
        f"{task} needs about {required_bytes / 1e9:,.1f} GB of memory, "
        f"and {available_bytes / 1e9:,.1f} GB are free."
    )


def suggest_names(name: str, names: Sequence[str]) -> str:
    """Suggests corrections for a misspelled name, ignoring case.

    Args:
        name: The name that was not found.
        names: The valid names.

    Returns:
        A sentence " Did you mean ...?" with a leading space, or an empty string if no name is similar.
    """
    if len(names) > _MAX_COMPARED_NAMES:
        names = _prefilter_by_trigrams(name, names)
    names_by_key: dict[str, list[str]] = {}
    for candidate in dict.fromkeys(names):
        names_by_key.setdefault(_to_comparison_key(candidate), []).append(candidate)

    query = _to_comparison_key(name)
    substring_matches = sorted((key for key in names_by_key if query and query in key), key=len)
    approximate_matches = difflib.get_close_matches(query, names_by_key, n=_MAX_MATCHES)
    matching_keys = dict.fromkeys([*substring_matches[:_MAX_MATCHES], *approximate_matches])
    suggestions = [candidate for key in matching_keys for candidate in names_by_key[key]]
    return f" Did you mean {format_names(suggestions)}?" if suggestions else ""


def _truncate_name(name: str) -> str:
    if len(name) <= _MAX_DISPLAYED_LENGTH:
        return name
    return name[: _MAX_DISPLAYED_LENGTH - len("...")] + "..."


def _to_comparison_key(name: str) -> str:
    """Returns the case-folded end of `name`. Long names, such as IRIs, usually differ at the end."""
    return name.casefold()[-_MAX_COMPARED_LENGTH:]


def _prefilter_by_trigrams(name: str, names: Sequence[str]) -> list[str]:
    """Returns the `_MAX_COMPARED_NAMES` names with the largest trigram overlap with `name`, in order."""
    query_trigrams, _ = _hash_trigrams([name])
    in_query = np.zeros(2**16, dtype=bool)
    in_query[query_trigrams] = True

    trigrams, offsets = _hash_trigrams(names)
    num_shared = np.add.reduceat(in_query[trigrams], offsets, dtype=np.uint16)
    num_trigrams = np.diff(offsets, append=len(trigrams))
    similarity = np.minimum(num_shared, len(query_trigrams)) / (num_trigrams + len(query_trigrams))
    top_indices = np.argpartition(-similarity, _MAX_COMPARED_NAMES)[:_MAX_COMPARED_NAMES]
    return [names[index] for index in np.sort(top_indices)]


def _hash_trigrams(names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Returns 16-bit hashes of the byte trigrams of the concatenated names, and the offset of each name."""
    text = "\0" + "\0".join(names) + "\0\0"
    codes = np.frombuffer(text.casefold().encode(errors="replace"), dtype=np.uint8).astype(np.uint16)
    hashes = codes[:-2] * _TRIGRAM_HASH_BASE**2 + codes[1:-1] * _TRIGRAM_HASH_BASE + codes[2:]
    offsets = np.flatnonzero(codes[:-2] == 0)[: len(names)]
    return hashes, offsets
