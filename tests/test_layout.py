"""The package's layers: a module imports only from its own layer and from those listed before it."""

import ast
import importlib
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
    "npy_header",
    "hdf5_storage",
    "limits",
    "context",
    "codec",
    "cache_dir",
    "ranks",
    "keys",
    "cache",
    "jit",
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


def test_packages_use_each_other_through_their_exports():
    for layer, path, (*module, name) in imports():
        # The plot needs matplotlib, so `atoms` cannot import it.
        if module and module[0] != layer and (PACKAGE / module[0]).is_dir() and module != ["atoms", "plot"]:
            assert name in vars(importlib.import_module(".".join(["rank0util", *module]))), (path, name)
            assert PACKAGE.joinpath(*module).is_dir(), (path, name)


def test_importing_the_package_loads_neither_torch_nor_numba():
    code = "import sys, rank0util, rank0util.atoms; print(sorted({'torch', 'numba'} & set(sys.modules)))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert result.stdout.strip() == "[]", result.stderr
