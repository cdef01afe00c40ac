"""The package's layers: a module imports only from its own layer and from those listed before it."""

import ast
import graphlib
import importlib
import subprocess
import sys
from inspect import ismodule
from pathlib import Path

import rank0util

LAYERS = [
    "base",
    "codec",
    "ranks",
    "cache",
    "dataset",
    "state",
    "observe",
    "scan",
    "processes",
    "oom",
    "batching",
    "call",
    "arrays",
    "atoms",
    "integrations",
    "cli",
]
PACKAGE = Path(rank0util.__file__).parent


def imports():
    """(layer, file, the parts of an imported name after "rank0util") for each import within the package."""
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for name in names:
                if name.startswith("rank0util.") and name != "rank0util.__version__" and layer[0] != "_":
                    yield layer, path, name.split(".")[1:]


def test_imports_point_one_way():
    for layer, path, (imported, *_) in imports():
        # The public names are those of the layers up to `call`.
        assert LAYERS.index("call" if imported in rank0util.__all__ else imported) <= LAYERS.index(layer), (
            path
        )


def test_no_modules_import_each_other_in_a_circle():
    """Imports for type checkers count. One inside a function, which is there to be late, does not."""
    graph = {}
    for path in PACKAGE.rglob("*.py"):
        tree = ast.parse(path.read_text())
        nodes = [inner for node in tree.body for inner in (node.body if isinstance(node, ast.If) else [node])]
        names = [
            (node.module, alias.name)
            for node in nodes
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        ]
        graph[path] = {file_of(f"{module}.{name}") or file_of(module) for module, name in names} - {None}
    graphlib.TopologicalSorter(graph).prepare()


def file_of(module):
    stem = PACKAGE.parent.joinpath(*module.split("."))
    return next((path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()), None)


def test_no_module_lies_loose():
    assert sorted(path.name for path in PACKAGE.glob("*.py")) == ["__init__.py", "__main__.py"]


def test_public_packages_export_only_public_names():
    for name in ("rank0util", "rank0util.atoms", "rank0util.arrays"):
        package = importlib.import_module(name)
        names = {name for name, value in vars(package).items() if name[0] != "_" and not ismodule(value)}
        assert names <= set(package.__all__) and all(hasattr(package, name) for name in package.__all__)


def test_importing_the_package_loads_neither_torch_nor_numba():
    code = "import sys, rank0util, rank0util.atoms; print(sorted({'torch', 'numba'} & set(sys.modules)))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert result.stdout.strip() == "[]", result.stderr
