"""The measurement of one feature on one graph."""

from dataclasses import dataclass
from typing import NamedTuple


class Baseline(NamedTuple):
    """Another library's time for one unit of the same work."""

    name: str
    seconds: float


@dataclass(frozen=True)
class FeatureResult:
    """One row of a graph's table.

    Attributes:
        feature: The name of the row.
        unit: The unit of work, such as "query".
        seconds: The time for one unit.
        peak_bytes: The peak resident memory of the whole process.
        bound_seconds: The roofline bound for one unit. For a command, it is the time to import PyTorch.
        baseline: Another library's time, if one does comparable work.
    """

    feature: str
    unit: str
    seconds: float
    peak_bytes: float
    bound_seconds: float
    baseline: Baseline | None = None
