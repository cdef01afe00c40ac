"""How a kernel's functions are compiled. This loads numba, which only `machine_code` may cause."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Without numba's runtime, passing an array costs no atomic reference count. Its wrappers for calls from
# Python take long to build, and `machine_code` needs none.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def step(function: _Function) -> _Function:
    """Compile a function that allocates nothing. Its arithmetic rounds as numpy's does."""
    return cast(_Function, numba.njit(forceinline=True, **_OPTIONS)(function))


def reordering_step(function: _Function) -> _Function:
    """A step whose sums may be taken in any order, so that they can be vectorised."""
    return cast(_Function, numba.njit(fastmath={"reassoc"}, **_OPTIONS)(function))
