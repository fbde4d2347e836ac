"""Limits on the size of an input. Each limit is well above the largest public benchmarks."""

from oneshot.errors import OneshotError

MAX_NAME_LENGTH = 32_767  # Characters. This is the capacity of a spreadsheet cell.
MAX_LINE_LENGTH = 1_000_000  # Characters.
MAX_FIELDS = 1_000
MAX_ROWS = 100_000_000
MAX_ENTITIES = 50_000_000
MAX_RELATIONS = 100_000
MAX_KEY = 2e18  # A query and its answer are packed into one int64.


def check_count(source_name: str, count: int, max_count: int, unit: str) -> None:
    """Raises a `OneshotError` if `count` exceeds `max_count`.

    Args:
        source_name: The file or object, for the message.
        count: The number of items found so far.
        max_count: The limit.
        unit: What is counted, in the plural, such as "rows".
    """
    if count > max_count:
        raise OneshotError(
            f"{source_name} has more than {max_count:,} {unit}, which is the limit. Use a subset of it."
        )


def check_graph_size(source_name: str, num_entities: int, num_relations: int, num_triples: int) -> None:
    """Raises a `OneshotError` if a graph exceeds a limit.

    Args:
        source_name: The file or object, for the message.
        num_entities: The number of entities.
        num_relations: The number of relations, without inverses.
        num_triples: The number of triples, over all splits.
    """
    check_count(source_name, num_entities, MAX_ENTITIES, "entities")
    check_count(source_name, num_relations, MAX_RELATIONS, "relations")
    check_count(source_name, num_triples, MAX_ROWS, "triples")
    if num_entities**2 * num_relations > MAX_KEY:
        raise OneshotError(
            f"{source_name} has {num_entities:,} entities and {num_relations:,} relations. "
            f"The limit for entities squared times relations is {MAX_KEY:g}."
        )
