"""How a kernel's functions are compiled. This loads numba, which only `machine_code` may cause."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Without numba's runtime, passing an array costs no atomic reference count. Its wrappers for calls from
# Python take long to build, and `machine_code` needs none.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Lift `NUMBA_DISABLE_JIT`, which is for the user's own code. Our steps cannot run as Python."""
    settings = vars(numba.config)
    disabled, settings["DISABLE_JIT"] = settings["DISABLE_JIT"], 0
    try:
        yield
    finally:
        settings["DISABLE_JIT"] = disabled


def step(function: _Function) -> _Function:
    """Compile a function that allocates nothing. Its arithmetic rounds as numpy's does."""
    return _compiled(function, forceinline=True)


def reordering_step(function: _Function) -> _Function:
    """A step whose sums may be taken in any order, so that they can be vectorised."""
    return _compiled(function, fastmath={"reassoc"})


def finite_step(function: _Function) -> _Function:
    """A reordering step that is given no NaN, so that its comparisons can be vectorised too."""
    return _compiled(function, fastmath={"reassoc", "nnan", "nsz"})


def callable_from_python(kernel: Any) -> Any:
    return numba.njit(nogil=True)(lambda *arguments: kernel(*arguments))


def _compiled(function: _Function, **options: Any) -> _Function:
    with compiling():
        return cast(_Function, numba.njit(**options, **_OPTIONS)(function))
