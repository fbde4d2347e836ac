"""Explanations as one self-contained HTML report without scripts."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jinja2
import networkx as nx
import numpy as np

from oneshot.explain.explanation import Explanation, PathWeightKind, ReasoningPath, Step
from oneshot.formatting import format_entity, format_labeled_name
from oneshot.report.output_file import check_output_path, protect_output_path

HTML_SUFFIXES = (".html", ".htm")

# Dimensions of a drawing, in SVG user units.
DRAWING_WIDTH = 1000
SIDE_MARGIN = 90
TOP_MARGIN = 55
BOTTOM_MARGIN = 45
PATH_ROW_HEIGHT = 95
CONTEXT_ROW_HEIGHT = 60
CONTEXT_STAGGER = 14  # Every second context node is lower, so that adjacent names do not overlap.
PARALLEL_EDGE_SPACING = 34
EDGE_START_GAP = 10  # An edge starts and ends outside the circles of its nodes.
EDGE_END_GAP = 12

CONTEXT_NODES_PER_ROW = 7
MAX_TEXT_LENGTH = 24

_WEIGHT_DESCRIPTIONS = {
    PathWeightKind.SCORE_DROP: (
        "A path's weight is the least that the score falls when one of its steps is deleted."
    ),
    PathWeightKind.GENERATION_PROBABILITY: (
        "A path's weight is the probability that the model writes it. "
        "A dashed step is proposed: the graph lacks it."
    ),
}

Point = tuple[float, float]
NamedTriple = tuple[str, str, str]


@dataclass(frozen=True)
class _Node:
    name: str
    text: str
    x: int
    y: int
    is_on_path: bool


@dataclass(frozen=True)
class _Edge:
    """One triple. `path_index` is that of the first path that contains it, or None for a context triple."""

    triple: NamedTriple
    relation_text: str
    path_index: int | None
    is_proposed: bool
    text: str
    svg_path: str
    midpoint: Point


@dataclass(frozen=True)
class _Drawing:
    nodes: list[_Node]
    edges: list[_Edge]
    height: int


def check_html_path(path: Path) -> None:
    """Raises `OneshotError` unless `path` has an HTML suffix and is new or holds an unedited report."""
    check_output_path(path, HTML_SUFFIXES)


def write_explanation_html(explanations: Sequence[Explanation], path: Path) -> None:
    """Writes a report that lists each answer's paths and draws them among its context triples.

    Args:
        explanations: The explained answers, in the order in which they are shown.
        path: The file to write. It may replace only an unedited report.
    """
    labels: dict[str, str] = {}
    for explanation in explanations:
        labels.update(explanation.labels)
    weight_kinds = dict.fromkeys(explanation.weight_kind for explanation in explanations)
    environment = jinja2.Environment(loader=jinja2.PackageLoader("oneshot.report", "."), autoescape=True)
    html = environment.get_template("explanation.html").render(
        weight_description=" ".join(_WEIGHT_DESCRIPTIONS[weight_kind] for weight_kind in weight_kinds),
        sections=[(explanation, _build_drawing(explanation, labels)) for explanation in explanations],
        format_entity=partial(format_entity, labels=labels),
        width=DRAWING_WIDTH,
    )
    with protect_output_path(path, HTML_SUFFIXES) as temporary_path:
        temporary_path.write_bytes(html.encode())


def _build_drawing(explanation: Explanation, labels: Mapping[str, str]) -> _Drawing:
    paths = explanation.displayed_paths
    path_coordinates = _compute_path_coordinates(explanation.head, explanation.tail, paths)
    coordinates = path_coordinates | _compute_context_coordinates(explanation.nearby, path_coordinates)
    nodes = [
        _Node(name, _truncate_text(labels.get(name, name)), round(x), round(y), name in path_coordinates)
        for name, (x, y) in coordinates.items()
    ]
    edges = _build_edges(paths, explanation.nearby, coordinates)
    height = round(max(y for _, y in coordinates.values())) + BOTTOM_MARGIN
    # SVG paints later elements on top, so the best path comes last.
    return _Drawing(nodes, edges[::-1], height)


def _compute_path_coordinates(head: str, tail: str, paths: Sequence[ReasoningPath]) -> dict[str, Point]:
    """Puts the head on the left and the tail on the right, with a row for each path that has new nodes."""
    has_direct_edge = any(len(path.steps) == 1 for path in paths)
    # Each row maps its nodes to their x in [0, 1]. A direct edge runs straight along an empty first row.
    rows: list[dict[str, float]] = [{}] if has_direct_edge else []
    seen_names = {head, tail}
    for path in paths:
        row = {
            step.end: step_number / len(path.steps)
            for step_number, step in enumerate(path.steps, 1)
            if step.end not in seen_names
        }
        if row:
            seen_names.update(row)
            rows.append(row)
    endpoint_row = 0 if has_direct_edge else max(len(rows) - 1, 0) / 2
    grid_coordinates = {tail: (1.0, endpoint_row), head: (0.0, endpoint_row)}
    for row_index, row in enumerate(rows):
        for name, x in row.items():
            grid_coordinates[name] = (x, row_index)
    inner_width = DRAWING_WIDTH - 2 * SIDE_MARGIN
    return {
        name: (SIDE_MARGIN + x * inner_width, TOP_MARGIN + y * PATH_ROW_HEIGHT)
        for name, (x, y) in grid_coordinates.items()
    }


def _compute_context_coordinates(
    context_steps: Sequence[Step], path_coordinates: Mapping[str, Point]
) -> dict[str, Point]:
    """Puts the other nodes in a grid below the paths, ordered by their distance from the paths."""
    graph = nx.Graph((step.head, step.tail) for step in context_steps)
    graph.add_nodes_from(path_coordinates)
    shortest_paths = nx.multi_source_dijkstra_path(graph, list(path_coordinates))

    def get_distance(name: str) -> int:
        return len(shortest_paths[name]) if name in shortest_paths else len(graph)

    def get_nearest_path_node_x(name: str) -> float:
        return path_coordinates[shortest_paths[name][0]][0] if name in shortest_paths else DRAWING_WIDTH

    context_names = sorted((name for name in graph if name not in path_coordinates), key=get_distance)
    top = max(y for _, y in path_coordinates.values()) + PATH_ROW_HEIGHT
    coordinates = {}
    for row_index, start in enumerate(range(0, len(context_names), CONTEXT_NODES_PER_ROW)):
        row = sorted(context_names[start : start + CONTEXT_NODES_PER_ROW], key=get_nearest_path_node_x)
        for column_index, name in enumerate(row):
            x = DRAWING_WIDTH * (column_index + 0.5) / len(row)
            y = top + CONTEXT_ROW_HEIGHT * row_index + CONTEXT_STAGGER * (column_index % 2)
            coordinates[name] = (x, y)
    return coordinates


def _build_edges(
    paths: Sequence[ReasoningPath], context_steps: Sequence[Step], coordinates: Mapping[str, Point]
) -> list[_Edge]:
    """Returns one edge for each distinct triple that is no self-loop, those of the best path first."""
    path_indices: dict[NamedTriple, int | None] = {}
    for index, path in enumerate(paths):
        for step in path.steps:
            path_indices.setdefault(_get_triple(step), index)
    for step in context_steps:
        path_indices.setdefault(_get_triple(step), None)
    path_steps = [step for path in paths for step in path.steps]
    proposed_triples = {_get_triple(step) for step in path_steps if not step.known}
    relation_labels = {step.relation: step.relation_label for step in [*path_steps, *context_steps]}

    edges = []
    edge_counts = Counter[frozenset[str]]()
    for triple, path_index in path_indices.items():
        head, relation, tail = triple
        if head == tail:
            continue
        endpoints = frozenset((head, tail))
        edge_counts[endpoints] += 1
        # Parallel edges curve to alternating sides. The offset is relative to the edge's direction.
        offset = PARALLEL_EDGE_SPACING * (edge_counts[endpoints] // 2) * (-1) ** edge_counts[endpoints]
        if head < tail:
            offset = -offset
        svg_path, midpoint = _build_curve(np.array(coordinates[head]), np.array(coordinates[tail]), offset)
        relation_text = format_labeled_name(relation, relation_labels[relation])
        text = _truncate_text(relation_labels[relation] or relation.rsplit("/", 1)[-1])
        is_proposed = triple in proposed_triples
        edges.append(_Edge(triple, relation_text, path_index, is_proposed, text, svg_path, midpoint))
    return edges


def _build_curve(start: np.ndarray, end: np.ndarray, offset: float) -> tuple[str, Point]:
    """Returns the SVG path and the midpoint of a quadratic curve that bulges sideways by `offset`."""
    direction = (end - start) / math.dist(start, end)
    center = (start + end) / 2
    displacement = offset * np.array([-direction[1], direction[0]])
    # A quadratic curve's midpoint is halfway between its chord and its control point.
    points = np.array(
        [start + EDGE_START_GAP * direction, center + 2 * displacement, end - EDGE_END_GAP * direction]
    )
    svg_path = "M{:g},{:g} Q{:g},{:g} {:g},{:g}".format(*points.round().ravel())
    x, y = (center + displacement).round()
    return svg_path, (x, y)


def _get_triple(step: Step) -> NamedTriple:
    return step.head, step.relation, step.tail


def _truncate_text(text: str) -> str:
    return text if len(text) <= MAX_TEXT_LENGTH else text[: MAX_TEXT_LENGTH - 1] + "…"
