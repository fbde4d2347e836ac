"""Knowledge-graph reasoning on one personalized-PageRank subgraph per query."""

import importlib
from typing import TYPE_CHECKING, Any

from oneshot.errors import OneshotError, OneshotWarning

if TYPE_CHECKING:
    from oneshot.engine.coverage import coverage
    from oneshot.engine.run import Run, load
    from oneshot.engine.settings import Settings
    from oneshot.engine.submit import submit
    from oneshot.engine.train import train
    from oneshot.engine.tune import tune
    from oneshot.evaluation import Metrics
    from oneshot.explain.explanation import Explanation
    from oneshot.progress import Reporter
    from oneshot.report.table_writer import save_table
    from oneshot.sampler import PPRLoader, PPRSampler

    __version__: str

__all__ = [
    "Explanation",
    "Metrics",
    "OneshotError",
    "OneshotWarning",
    "PPRLoader",
    "PPRSampler",
    "Reporter",
    "Run",
    "Settings",
    "coverage",
    "load",
    "save_table",
    "submit",
    "train",
    "tune",
]

# Imported on first use, so that the sampler does not import the trainer and `--help` skips PyTorch.
_MODULE_BY_NAME = {
    "Explanation": "explain.explanation",
    "Metrics": "evaluation",
    "PPRLoader": "sampler",
    "PPRSampler": "sampler",
    "Reporter": "progress",
    "Run": "engine.run",
    "Settings": "engine.settings",
    "coverage": "engine.coverage",
    "load": "engine.run",
    "save_table": "report.table_writer",
    "submit": "engine.submit",
    "train": "engine.train",
    "tune": "engine.tune",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version  # Slow to import.

        return version("oneshot")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'oneshot' has no attribute {name!r}")
    return getattr(importlib.import_module(f"oneshot.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})
