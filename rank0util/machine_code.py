"""A numba kernel as machine code: compiled once for each machine and version, then loaded from disk.

numba's own cache notices an edit to one source file only, has no checksum, fails where it finds no writable
folder, and imports all of numba's compiler (and SciPy) before it loads anything. So the machine code is kept
in a cache entry of ours, which numba's dispatcher consults in its place.
"""

import contextlib
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import llvmlite
import numba
from numba.core import caching, compiler, serialize

from rank0util.cache import Cache, cache_directory
from rank0util.cache_dir import user_id
from rank0util.keys import digest_of
from rank0util.log import logger


def compiled(
    function: Callable[..., Any], name: str, sources: Sequence[Path], **options: Any
) -> Callable[..., Any]:
    """`numba.njit`, without the GIL. `sources` are the files that hold the function and all that it calls."""
    dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **options)(function)
    dispatcher._cache = _KernelCache(name, sources)
    return cast(Callable[..., Any], dispatcher)


class _MachineCode:
    """Stored as a pickle, and so loaded only from a file that this user alone can have written."""

    def __init__(self, data: bytes) -> None:
        self.data = data


class _KernelCache(caching.NullCache):
    def __init__(self, name: str, sources: Sequence[Path]) -> None:
        self._name, self._sources, self._started = name, sources, 0.0

    def load_overload(self, signature: Any, context: Any) -> Any:
        digest = _digest(self._sources, signature, context.codegen())
        for folder in _folders():
            entry = Cache(folder).load(digest) if os.access(folder, os.X_OK) else None
            if entry is not None:
                return compiler.CompileResult._rebuild(context, *pickle.loads(entry.value.data))
        logger.info("compiling the %s; this takes a few seconds, once for each kind of machine", self._name)
        self._started = time.monotonic()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        digest, code = (
            _digest(self._sources, signature, result.codegen),
            _MachineCode(serialize.dumps(result._reduce())),
        )
        seconds = time.monotonic() - self._started
        for folder in filter(_is_writable, _folders()):
            if Cache(folder).save(digest, code, name=self._name, seconds=seconds):
                return
        logger.warning("no folder can keep the compiled kernel; set NUMBA_CACHE_DIR to a writable one")


def _digest(files: Sequence[Path], signature: Any, codegen: Any) -> str:
    sources = [file.read_bytes() for file in files]
    versions = [sys.implementation.cache_tag, numba.__version__, llvmlite.__version__]
    checked = bool(numba.config.BOUNDSCHECK)
    return digest_of(
        [sources, repr([versions, signature, codegen.magic_tuple(), checked]).encode(), user_id()]
    )


def _folders() -> Iterator[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen, "rank0util")
    else:
        yield Path(__file__).parent / "__pycache__"
    yield Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rank0util-kernel")
    if results := cache_directory(True):
        yield results / "kernel"
    with contextlib.suppress(OSError):
        yield Path(tempfile.gettempdir(), f"rank0util-kernel-{user_id()}")


def _is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK | os.X_OK)
