"""The input and the output of each part of the GPU benchmark."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class Job:
    """The input of a part.

    Attributes:
        device: The GPU.
        data_dir: The directory that contains WN18RR, or None for the default.
        work_directory: A temporary directory that all parts share.
        tiny: Whether the device is simulated, in which case the part uses very small inputs.
    """

    device: torch.device
    data_dir: Path | None
    work_directory: Path
    tiny: bool


@dataclass(frozen=True)
class Measurement:
    """A measured value, with optional bounds.

    Attributes:
        name: The label in the report.
        value: A number, or a list of details that appears only in the JSON file.
        at_least, at_most: Inclusive bounds. NaN violates both.
        is_target: Whether the bound is a performance target, which is only reported, rather than a
            correctness check, which fails the benchmark.
    """

    name: str
    value: Any
    at_least: float | None = None
    at_most: float | None = None
    is_target: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Returns the measurement's entry in the JSON report."""
        is_nan = isinstance(self.value, float) and math.isnan(self.value)
        entry = {"name": self.name, "value": "NaN" if is_nan else self.value}
        verdict_key = "target_met" if self.is_target else "passed"
        if self.at_least is not None:
            entry |= {"at_least": self.at_least, verdict_key: bool(self.value >= self.at_least)}
        if self.at_most is not None:
            entry |= {"at_most": self.at_most, verdict_key: bool(self.value <= self.at_most)}
        return entry
