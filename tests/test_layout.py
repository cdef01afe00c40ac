"""The package's layers: a module imports only from its own layer and from those listed before it."""

import ast
import subprocess
import sys
from pathlib import Path

import rank0util

LAYERS = [
    "errors",
    "log",
    "progress",
    "extras",
    "text",
    "limits",
    "context",
    "codec",
    "cache_dir",
    "ranks",
    "keys",
    "cache",
    "machine_code",
    "devices",
    "oom",
    "batching",
    "call",
    "arrays",
    "atoms",
    "integrations",
    "cli",
]
PACKAGE = Path(rank0util.__file__).parent


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            continue
        for name in names:
            if name.startswith("rank0util.") and name != "rank0util.__version__":
                yield name.split(".")[1]


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not layer.startswith("__"):
            allowed = LAYERS[: LAYERS.index(layer) + 1]
            assert set(imported_layers(path)) <= set(allowed), path


def test_importing_the_package_loads_neither_torch_nor_numba():
    code = "import sys, rank0util, rank0util.atoms; print(sorted({'torch', 'numba'} & set(sys.modules)))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert result.stdout.strip() == "[]", result.stderr
