"""How a step of the kernel is compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Without numba's runtime, passing an array costs no atomic reference count. There is no `fastmath`: the
# deciding distances must round as numpy's do.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}


def step(function: _Function) -> _Function:
    """Compile `function` without numba's wrappers for calls from Python, which take long to build."""
    return cast(
        _Function,
        numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function),
    )
