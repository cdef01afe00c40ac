"""`--wrap`: putting `@on_rank0` on functions of a program that cannot be edited, in each of its processes."""

import argparse
import atexit
import contextlib
import functools
import inspect
import json
import os
import sys
import tempfile
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rank0util.base import context
from rank0util.base.errors import Rank0Error
from rank0util.base.log import logger
from rank0util.call import Call, definition_of, on_rank0
from rank0util.cli.imports import after_import, as_the_script_defines
from rank0util.cli.program import Program
from rank0util.ranks import world

_TARGETS = "RANK0UTIL_WRAP"
_CALLED = "RANK0UTIL_WRAP_CALLED"
"""The file in which the program's processes tell its first one what they have called."""
_STARTUP = str(Path(__file__).with_name("startup"))


class Target(NamedTuple):
    module: str
    name: str
    local: bool

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, meaning in {
        "--wrap": "run this function, or Class.method, under @on_rank0; may be repeated",
        "--wrap-local": "the same for one that only some ranks call, or that ranks call in turn",
    }.items():
        parser.add_argument(flag, action="append", default=[], metavar="MODULE:FUNCTION", help=meaning)
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="a script, -m MODULE or an installed command"
    )


def export(args: argparse.Namespace, program: Program) -> None:
    """Have every Python process that starts from now on wrap what the flags name."""
    targets = [_target(text, program, text in args.wrap_local) for text in (*args.wrap, *args.wrap_local)]
    os.environ.pop(_CALLED, None)
    os.environ[_TARGETS] = json.dumps(list(dict.fromkeys(targets)))
    if targets:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))


def resume(*, is_starting: bool = True) -> None:
    """Wrap in this process what `export` has named. Not in one that is part of a running call."""
    targets = [Target(*fields) for fields in json.loads(os.environ.get(_TARGETS, "[]"))]
    if not targets or context.is_nested():
        return
    wrapper = _Wrapper(targets)
    changes = [(target, functools.partial(wrapper.wrap, target)) for target in targets]
    for target, change in changes:
        after_import(target.module, change)
    has_script = sys.argv[0] not in ("", "-", "-c") or "from multiprocessing." in " ".join(sys.orig_argv)
    if has_script or not is_starting:
        as_the_script_defines(
            [(each.module, each.name.partition(".")[0], change) for each, change in changes]
        )


def report_uncalled() -> None:
    """Once, in the first process of the first rank."""
    while _reporting:
        _reporting.pop().report()


def _target(text: str, program: Program, local: bool) -> Target:
    module, _, name = text.rpartition(":")
    if module == "__main__":
        module = program.module
    elif module.endswith(".py") and os.path.isfile(module):
        module = Path(module).stem
    if not module or not all(map(str.isidentifier, name.split("."))):
        raise Rank0Error(f"--wrap {text} names no function; write MODULE:FUNCTION or MODULE:Class.method")
    if module != program.module and not program.finds(module):
        raise Rank0Error(f"--wrap {text}: there is no module {module} beside the script or on PYTHONPATH")
    return Target(module, name, local)


class _Wrapper:
    """This process's wrapped functions, and which of them have been called."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets, self._pid = targets, os.getpid()
        self._functions: list[tuple[object, Target]] = []
        self._called: set[str] = set()
        self._outer, Call.around = Call.around, self._around
        if _CALLED not in os.environ:
            self._file = tempfile.TemporaryFile("w+")  # noqa: SIM115
            os.environ[_CALLED] = f"/proc/{self._pid}/fd/{self._file.fileno()}"
            _reporting.append(self)
            atexit.register(report_uncalled)

    def wrap(self, target: Target, module: types.ModuleType) -> None:
        *path, name = target.name.split(".")
        try:
            owner = functools.reduce(getattr, path, module)
            original = (inspect.getattr_static if isinstance(owner, type) else getattr)(owner, name)
        except AttributeError:
            raise self._refusal(target, f"{target.module} has no {target.name}") from None
        if isinstance(original, type):
            raise self._refusal(target, f"that is a class; name a method, such as {target.name}.__init__")
        try:
            wrapped = self._decorated(original, target)
            setattr(owner, name, wrapped)
        except TypeError as error:
            raise self._refusal(target, str(error)) from None
        if isinstance(wrapped, functools.cached_property) and isinstance(owner, type):
            wrapped.__set_name__(owner, name)
        if owner is module:
            _rebind(original, wrapped, module)

    def report(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._file:
            called = self._called | set(self._file.read().splitlines())
        place = world()
        for target in self._targets if place.rank == 0 else ():
            # Another rank may be the one that calls a local function.
            if str(target) not in called and not (target.local and place.size > 1):
                logger.warning(
                    "--wrap %s was never called. Check the name, unless the program found the result in a "
                    "cache of its own",
                    target,
                )

    def _decorated(self, original: Any, target: Target) -> Any:
        if isinstance(original, property):
            return original.getter(self._decorated(original.fget, target))
        if isinstance(original, functools.cached_property):
            return functools.cached_property(self._decorated(original.func, target))
        function = getattr(original, "__func__", original)
        if not callable(function):
            raise TypeError(f"that is a {type(function).__name__}, not a function")
        definition = definition_of(function)
        self._functions.append((definition.function if definition else function, target))
        return original if definition else on_rank0(original)

    @contextlib.contextmanager
    def _around(self, call: Call) -> Iterator[None]:
        targets = [target for function, target in self._functions if function is call.function]
        for name in set(map(str, targets)) - self._called:
            self._note(name)
        call.is_local |= any(target.local for target in targets)
        with self._outer(call):
            yield

    def _note(self, name: str) -> None:
        self._called.add(name)
        with (
            context.unobserved(),
            contextlib.suppress(OSError, KeyError),
            open(os.environ[_CALLED], "a") as file,
        ):
            file.write(f"{name}\n")

    def _refusal(self, target: Target, why: str) -> SystemExit:
        """No `Exception`, which a program that tries an optional import would swallow."""
        _reporting.clear()
        return SystemExit(f"rank0util: error: --wrap {target}: {why}")


def _rebind(original: object, wrapped: object, module: types.ModuleType) -> None:
    """Other modules may already have a name for it, and its package may have put it in a table."""
    home = sys.modules.get(getattr(original, "__module__", ""), module)
    modules = [each for each in list(sys.modules.values()) if type(each) is types.ModuleType]
    package = module.__name__.partition(".")[0]
    relatives = [each for each in modules if each.__name__.partition(".")[0] == package]
    tables = [value for each in (home, *relatives) for value in vars(each).values() if type(value) is dict]
    for namespace in (*map(vars, modules), *tables):
        for name in [name for name, value in list(namespace.items()) if value is original]:
            namespace[name] = wrapped


_reporting: list[_Wrapper] = []
