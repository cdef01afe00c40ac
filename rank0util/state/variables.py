"""The places from which a call reaches objects: its arguments, their fields, and its variables."""

import types
from typing import Any, NamedTuple

from rank0util.state.fields import Absent

ABSENT = Absent.FIELD


class Variable(NamedTuple):
    value: Any
    holder: Any = None
    """A module's namespace, a cell, a class or a function. None if the work cannot assign to it."""
    name: str = ""
    whole: bool = True
    """False if the fields that the work can reach are variables of their own."""

    def now(self) -> Any:
        if self.holder is None:
            return self.value
        if type(self.holder) is types.CellType:
            try:
                return self.holder.cell_contents
            except ValueError:
                return ABSENT
        if type(self.holder) is types.FunctionType and self.name in ("__defaults__", "__kwdefaults__"):
            return getattr(self.holder, self.name)
        return (self.holder if type(self.holder) is dict else vars(self.holder)).get(self.name, ABSENT)

    def assign(self, value: Any, inner: str | None = None) -> None:
        """With `inner`, the variable holds a module's namespace, a class or a function, which gets that
        name."""
        if inner is not None:
            return Variable(ABSENT, self.value, inner).assign(value)
        name = "cell_contents" if type(self.holder) is types.CellType else self.name
        if value is ABSENT and self.now() is ABSENT:
            return
        if type(self.holder) is dict:
            self.holder.pop(name) if value is ABSENT else self.holder.update({name: value})
        else:
            delattr(self.holder, name) if value is ABSENT else setattr(self.holder, name, value)
