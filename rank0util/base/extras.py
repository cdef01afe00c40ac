"""Optional dependencies: a missing one is an error that gives its install line."""

import importlib
from typing import Any

from rank0util.base.errors import Rank0Error


class MissingExtraError(Rank0Error, ImportError):
    """An optional package is not installed."""


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Import `module`, which `purpose` needs and the extra called `extra` provides."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f'Install it with: pip install "rank0util[{extra}]"'
        ) from error
