"""The user's functions and variables that some code reaches, for holding one process against another."""

import contextlib
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from rank0util.state.code import Parts
from rank0util.state.comparison import PER_RANK
from rank0util.state.introspection import closure_values
from rank0util.state.references import Reference
from rank0util.state.values import is_device

_PLAIN = (bool, int, float, str)


class Reach(Parts):
    """The walk of `function`'s key, from the functions, classes and modules `starts`, with no key made."""

    def __init__(self, function: Callable[..., Any], starts: Iterable[Any]) -> None:
        super().__init__(inspect.unwrap(function), follow_classes=True, ignored=())
        self.functions: list[types.FunctionType] = []
        self.variables: dict[tuple[str, str, str], None] = {}
        """The name of each one's module, of its class or "", and its own."""
        self.imported: dict[str, None] = {}
        """The user's modules that the functions import in their bodies."""
        self.plain: dict[str, str] = {}
        """The globals and closure variables that hold a number or text, and do not describe the rank."""
        with contextlib.suppress(RecursionError):
            for definition in starts:
                self.add_variable("", "", definition)
            self.finish()

    def shallow_digest(self, value: Any) -> str:
        """Functions and classes in it count by name; a function itself also by its plain state."""
        if type(value) is types.FunctionType:
            state = (closure_values(value) | vars(value)).items()
            line = value.__code__.co_firstlineno * (value.__name__ == "<lambda>")
            value = value, line, {name: item for name, item in state if type(item) in _PLAIN}
        apart = self.blank()
        apart.add_variable("", "", value)
        return apart.digests[""]

    def _stand_in(self, label: str, value: Any) -> None:
        return None

    def _uses_variable(self, module: object, cls: str, name: str) -> None:
        self.variables[str(module), cls, name] = None

    def _add_function(self, label: str, function: types.FunctionType) -> None:
        self.functions.append(function)
        super()._add_function(label, function)

    def _reference(self, function: types.FunctionType, reference: Reference) -> bytes:
        token = super()._reference(function, reference)
        with contextlib.suppress(ImportError):
            if reference.scope == "import":
                module = importlib.util.resolve_name(
                    reference.module, function.__globals__.get("__package__")
                )
                for name in module, ".".join([module, *reference.chain[1:2]]):
                    if name in sys.modules and self.is_users(name):
                        self.imported[name] = None
        return token

    def _variable(self, label: str, name: str, value: Any) -> bytes:
        if type(value) in _PLAIN and not PER_RANK.fullmatch(name) and not is_device(name, value):
            self.plain[label] = self.shallow_digest(value)
        return super()._variable(label, name, value)
