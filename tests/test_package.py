"""The structure of the package, and the wheel that users install."""

import ast
import functools
import graphlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from oneshot.engine.families import MODEL_FAMILIES
from tests.support.graphs import generate_random_triples, write_dataset

ROOT = Path(__file__).parents[1]
# A module imports only from its own layer and from earlier ones. "" is the package's own __init__.py.
LAYERS = [
    "errors",
    "files",
    "checksums",
    "formatting",
    "progress",
    "result_format",
    "runtime",
    "ops",
    "data",
    "sampler",
    "features",
    "models",
    "evaluation",
    "training",
    "explain",
    "selfhier",
    "inference",
    "report",
    "engine",
    "",
    "cli",
    "__main__",
]
DATA_LAYERS = [
    "limits",
    "sparse_product",
    "vocabulary",
    "graph",
    "queries",
    "deduplication",
    "serialization",
    "split",
    "graph_builder",
    "readers",
    "datasets",
    "load",
    "",
]
MODEL_CLASS_NAMES = {"ProfileGNN", "PaperPredictor", "SelfHier", "PathScorer"}
MODEL_CLASS_NAMES |= {type(family).__name__ for family in MODEL_FAMILIES.values()}
MODEL_SPECIFIC_PACKAGES = ("oneshot.engine.families", "oneshot.selfhier")


@functools.cache
def parse_modules():
    """Returns the syntax tree of each module of the package, by module name."""
    trees = {}
    for path in ROOT.glob("oneshot/**/*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        trees[module] = ast.parse(path.read_text(encoding="utf-8"))
    return trees


@functools.cache
def find_imports():
    """Returns the package's modules that each module imports anywhere in its file, even lazily."""
    trees = parse_modules()
    imports = {module: set() for module in trees}
    for module, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                imports[module] |= {alias.name for alias in node.names} & trees.keys()
            elif isinstance(node, ast.ImportFrom) and node.module in trees:
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                imports[module] |= {name if name in trees else node.module for name in names}
    return imports


def is_in_package(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def find_upward_imports(package, layers):
    """Returns the imports within `package` whose target is in a later layer than their source."""

    def get_layer_index(module):
        return layers.index(module.removeprefix(package).removeprefix(".").partition(".")[0])

    return [
        (module, target)
        for module, targets in find_imports().items()
        for target in targets
        if is_in_package(module, package)
        and is_in_package(target, package)
        and get_layer_index(target) > get_layer_index(module)
    ]


def find_model_branches(tree):
    """Returns the line numbers at which code tests for, or dispatches on, a particular model."""

    def mentions_model(node):
        for child in ast.walk(node):
            if isinstance(child, ast.Constant) and child.value in MODEL_FAMILIES:
                return True
            if (
                getattr(child, "id", None) in MODEL_CLASS_NAMES
                or getattr(child, "attr", None) in MODEL_CLASS_NAMES
            ):
                return True
        return False

    line_numbers = []
    for node in ast.walk(tree):
        tested_nodes = []
        if isinstance(node, ast.Compare):
            tested_nodes = [node.left, *node.comparators]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("isinstance", "issubclass"):
            tested_nodes = node.args[1:]
        elif isinstance(node, ast.Match):
            tested_nodes = [case.pattern for case in node.cases]
        elif isinstance(node, ast.Dict):
            tested_nodes = [key for key in node.keys if key is not None]
        if any(map(mentions_model, tested_nodes)):
            line_numbers.append(node.lineno)
    return line_numbers


def copy_kernel_cache(site_directory):
    """Gives an installed copy the checkout's compiled kernels, which take longer to build than the demo runs.

    Numba accepts a cached kernel only if the size and modification time of its source file are unchanged.
    """
    for cache_path in ROOT.glob("oneshot/**/__pycache__/*.kernel"):
        target_path = site_directory / cache_path.relative_to(ROOT)
        if target_path.parents[1].is_dir():
            target_path.parent.mkdir(exist_ok=True)
            shutil.copy(cache_path, target_path)
    for installed_path in site_directory.glob("oneshot/**/*.py"):
        shutil.copystat(ROOT / installed_path.relative_to(site_directory), installed_path)


def test_imports_follow_layer_order():
    assert "oneshot.ops.gpu.gated_sum" in find_imports()["oneshot.ops.gated_sum"]  # Lazy imports are found.
    assert find_upward_imports("oneshot", LAYERS) == []
    assert find_upward_imports("oneshot.data", DATA_LAYERS) == []


def test_imports_have_no_cycle():
    imports = {module: set(targets) for module, targets in find_imports().items()}
    # The hooks of a callback receive the trainer that calls them. That import is only for annotations.
    imports["oneshot.training.callback"].discard("oneshot.training.trainer")
    graphlib.TopologicalSorter(imports).prepare()  # Raises CycleError, also within a layer.


def test_only_engine_and_cli_import_settings():
    importers = {module for module, targets in find_imports().items() if "oneshot.engine.settings" in targets}
    assert "oneshot.engine.run" in importers
    outside = {module for module in importers if not is_in_package(module, "oneshot.engine", "oneshot.cli")}
    assert outside == {"oneshot"}  # It exports `Settings`.


def test_only_families_import_selfhier():
    importers = [
        module
        for module, targets in find_imports().items()
        if any(is_in_package(target, "oneshot.selfhier") for target in targets)
    ]
    assert "oneshot.engine.families.selfhier" in importers
    assert [module for module in importers if not is_in_package(module, *MODEL_SPECIFIC_PACKAGES)] == []


def test_shared_modules_do_not_branch_on_model():
    branches = [
        f"{module}:{line_number}"
        for module, tree in parse_modules().items()
        if not is_in_package(module, *MODEL_SPECIFIC_PACKAGES)
        for line_number in find_model_branches(tree)
    ]
    assert branches == []


@pytest.mark.parametrize(
    ("source", "is_branch"),
    [
        ("settings.model == 'selfhier'", True),
        ("name not in ('gnn', 'paper')", True),
        ("isinstance(model, (models.ProfileGNN, SelfHier))", True),
        ("type(model) is PaperPredictor", True),
        ("factors = {'selfhier': 4}", True),
        ("match name:\n    case 'paper': pass", True),
        ("overrides = {'model': 'paper'}", False),
        ("isinstance(model, Predictor)", False),
    ],
)
def test_find_model_branches_detects_dispatch(source, is_branch):
    assert bool(find_model_branches(ast.parse(source))) == is_branch


def test_wheel_trains_demo_outside_checkout(tmp_path):
    site_directory = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", site_directory, ROOT], check=True)
    copy_kernel_cache(site_directory)
    program = "import oneshot.cli; print(oneshot.__file__); oneshot.cli.main()"
    result = subprocess.run(
        [sys.executable, "-c", program, "train", "--dataset", "demo"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site_directory)},
        capture_output=True,
        text=True,
        check=True,
    )
    lines = result.stdout.splitlines()
    assert Path(lines[0]).is_relative_to(site_directory)
    assert "for 200 steps" in result.stderr  # From the packaged config.
    assert lines[2] == "1. Ada Marwick --citizen of--> Calderia"
    assert lines[4].endswith("--> Calderia")
    assert (site_directory / "oneshot/report/explanation.html").is_file()
    assert (site_directory / "oneshot/data/datasets/sources.toml").is_file()


def test_train_on_directory_does_not_import_unrelated_packages(tmp_path):
    triples = generate_random_triples(0, 30, 2, 200)
    write_dataset(tmp_path / "data", train=triples[20:], valid=triples[:10], test=triples[10:20])
    blocked_packages = ["ogb", "optuna", "platformdirs", "pyoxigraph", "xlsxwriter", "tensorboard"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked_packages})); "
        "import oneshot.cli; oneshot.cli.main()"
    )
    arguments = ["train", "--dataset", "data", "--steps", "1"]
    subprocess.run([sys.executable, "-c", program, *arguments], cwd=tmp_path, check=True, capture_output=True)
