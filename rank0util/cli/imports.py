"""Changing a module when the program loads it. An earlier import could change what the program does."""

import functools
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from rank0util.base.origins import SCRIPT_NAMES, module_name


def after_import(name: str, change: Callable[[types.ModuleType], object]) -> None:
    """Call `change` with the module of that name, now or as soon as it has been imported."""
    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, change))


class _Finder:
    def __init__(self, name: str, change: Callable[[types.ModuleType], object]) -> None:
        self._name, self._change = name, change

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._change)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, change: Callable[[types.ModuleType], object]) -> None:
        self._loader, self._change = loader, change

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._change(sys.modules.get(module.__name__, module))


def as_the_script_defines(wanted: Sequence[tuple[str, str, Callable[[types.ModuleType], object]]]) -> None:
    """For each (module, name, change): if that module runs as the script, change it once it has the name.

    A script has no end of its import to wait for. So its top-level lines are traced, up to the last name.
    """
    before = sys.gettrace()

    def on_call(frame: types.FrameType, event: str, _: object) -> Any:
        namespace = frame.f_globals
        if frame.f_code.co_name != "<module>" or namespace.get("__name__") not in SCRIPT_NAMES:
            return None
        if "__file__" not in namespace:  # multiprocessing's `-c`, which goes on to load the script.
            return None
        own = [(name, change) for module, name, change in wanted if _is_the_module(namespace, module)]
        return functools.partial(on_line, own)

    def on_line(pending: list[Any], frame: types.FrameType, event: str, _: object) -> None:
        for name, change in list(pending):
            # If the name will never come, `change` says so now, and not after the training.
            if name in frame.f_globals or name not in frame.f_code.co_names:
                pending.remove((name, change))
                change(sys.modules[frame.f_globals["__name__"]])
        if not pending:
            frame.f_trace = None
            sys.settrace(before)

    sys.settrace(on_call)


def _is_the_module(script: dict[str, Any], module: str) -> bool:
    """A console script often has the name of the package that it starts."""
    if module != module_name(script):
        return False
    is_source = script["__file__"].endswith(".py")
    return is_source or importlib.util.find_spec(module.partition(".")[0]) is None
