"""A numba kernel as machine code: compiled once for each kind of machine, then loaded without numba.

Importing numba takes longer than scanning a small dataset, and every worker would pay for it. Its own cache
also notices an edit to one source file only, has no checksum, and fails where it finds no writable folder. So
the code is kept in a cache entry of ours, linked by llvmlite and called through ctypes.

That rests on numba's calling convention, which is not public. So each process tries a kernel on an example
with a known answer, and calls it through numba if that fails.
"""

import contextlib
import ctypes
import os
import pkgutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rank0util.base.context import after_fork
from rank0util.base.errors import Rank0Error
from rank0util.base.files import user_id
from rank0util.base.log import logger
from rank0util.cache import Cache, cache_directory
from rank0util.state import digest_of

_C_TYPES: dict[type, Any] = {int: ctypes.c_int64, float: ctypes.c_double}


Call = Callable[..., int]


class Kernel:
    """Calls `target`, "module:name", without the GIL. It is a `jit.step`, and returns an int.

    It takes C-contiguous arrays, ints, floats and tuples of those. `siblings` name the modules beside its own
    that it uses. `check` runs an example through the function that it is given, and says whether the answer
    is right.
    """

    def __init__(
        self,
        name: str,
        target: str,
        siblings: Sequence[str] = (),
        *,
        check: Callable[[Call], bool] | None = None,
    ) -> None:
        self._name, self._target, self._check = name, target, check
        self._call: Call | None = None
        package = Path(__file__).parent.parent
        own = package.joinpath(*target.partition(":")[0].split(".")[1:])
        self._sources = [
            path.with_suffix(".py") for path in (package / "scan" / "jit", own, *map(own.with_name, siblings))
        ]
        self._functions: dict[tuple[object, ...], Any] = {}
        self._new_lock()
        after_fork(self._new_lock)

    def __call__(self, *arguments: Any) -> int:
        with self._lock:
            self._call = self._call or self._checked()
        return self._call(*arguments)

    def _checked(self) -> Call:
        try:
            if self._check is None or self._check(self._through_ctypes):
                return self._through_ctypes
            fault = "gave a wrong answer"
        except Exception as error:
            fault = f"failed ({error!r:.200})"
        logger.warning("the %s %s as machine code; numba compiles it in each process", self._name, fault)
        if self._check is not None and not self._check(self._through_numba):
            raise Rank0Error(f"the {self._name} gives wrong answers here. Try another version of numba")
        return self._through_numba

    def _through_ctypes(self, *arguments: Any) -> int:
        words: list[int | float] = []
        signature = tuple(_flatten(arguments, words))
        with self._lock:
            if signature not in self._functions:
                self._functions[signature] = self._machine_code(signature, arguments).linked(words)
        result, exception = ctypes.c_int64(), ctypes.c_void_p()
        if self._functions[signature](ctypes.byref(result), ctypes.byref(exception), *words):
            raise RuntimeError(f"the {self._name} raised an exception")
        return result.value

    def _through_numba(self, *arguments: Any) -> int:
        from rank0util.scan.jit import callable_from_python, compiling

        signature = ("numba", *_flatten(arguments, []))
        with self._lock:
            if signature not in self._functions:
                with compiling():
                    function = callable_from_python(pkgutil.resolve_name(self._target))
                    result = function(*arguments)
                self._functions[signature] = function
                return int(result)
        return int(self._functions[signature](*arguments))

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def _machine_code(self, signature: object, arguments: Sequence[Any]) -> "_MachineCode":
        import llvmlite.binding as llvm

        settings = {name: text for name, text in os.environ.items() if name.startswith("NUMBA_")}
        for name in ("NUMBA_CACHE_DIR", "NUMBA_DISABLE_JIT"):
            settings.pop(name, None)
        machine = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        versions = sys.implementation.cache_tag, llvm.llvm_version_info
        described = repr([self._target, signature, machine, versions, sorted(settings.items()), user_id()])
        digest = digest_of([[file.read_bytes() for file in self._sources], described])
        for folder in _folders():
            if os.access(folder, os.X_OK) and (entry := Cache(folder).load(digest)):
                return entry.value  # type: ignore[no-any-return]
        logger.info("compiling the %s; this takes a few seconds, once for each kind of machine", self._name)
        start, code = time.monotonic(), _MachineCode(self._target, arguments)
        for folder in filter(_is_writable, _folders()):
            if Cache(folder).save(digest, code, name=self._name, seconds=time.monotonic() - start):
                return code
        logger.warning("no folder can keep the compiled kernel; set NUMBA_CACHE_DIR to a writable one")
        return code


class _MachineCode:
    """Stored as a pickle, and so loaded only from a file that this user alone can have written."""

    def __init__(self, target: str, arguments: Sequence[Any]) -> None:
        import numba

        from rank0util.scan.jit import compiling

        with compiling():
            function, types = pkgutil.resolve_name(target), tuple(map(numba.typeof, arguments))
            function.compile(types)
        compiled = function.overloads[types]
        self.symbol = compiled.fndesc.llvm_func_name
        self.parameters = len(list(compiled.library.get_function(self.symbol).arguments))
        _, _, (self.object_file, _) = compiled.library.serialize_using_object_code()

    def linked(self, words: Sequence[int | float]) -> Any:
        """numba's calling convention: pointers for the result and an exception, the words, and a status."""
        import llvmlite.binding as llvm

        assert self.parameters == 2 + len(words), "this version of numba passes arguments in another way"
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine()
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(self.object_file))
        engine.finalize_object()
        parameters = ctypes.c_void_p, ctypes.c_void_p, *(_C_TYPES[type(word)] for word in words)
        function: Any = ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(engine.get_function_address(self.symbol))
        function.engine = engine  # It owns the code.
        return function


def _flatten(values: Sequence[Any], words: list[int | float]) -> Iterator[object]:
    """Yields the values' types, and adds to `words` what numba would pass for them."""
    for value in values:
        if isinstance(value, tuple):
            yield from _flatten(value, words)
        elif isinstance(value, np.ndarray):
            assert value.flags.c_contiguous
            yield value.dtype, value.ndim
            words += 0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides
        else:
            yield type(value)
            words.append(value)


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
