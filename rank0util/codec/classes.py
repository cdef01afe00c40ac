"""Names for the user's classes that mean the same in a script, in an import of it and in a spawned child."""

import contextlib
import importlib
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from rank0util.base.errors import Rank0Error
from rank0util.base.origins import SCRIPT_NAMES, per_class

Home = Callable[..., Any] | None

HOME = ""
"""Stands for the module of the function that made the value, whatever that module is called."""
MAIN = "__main__"


class DecodeError(Rank0Error):
    """The bytes are damaged, or hold something that cannot or may not be rebuilt here."""


class StandIn:
    """Base of the classes that are made up to show a stored value whose own class is not here."""

    def __init__(self, *args: Any) -> None:
        vars(self).update({"args": args} if args else {})

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={item!r}' for name, item in vars(self).items())})"


class Names:
    """Gives a class or function a (module, qualified name) pair, and finds it again by that pair.

    What shares a module with the function `home` is looked up from that function, in its globals or closure.
    Objects that the reader has too are stored as numbers: `refer` gives an object's, and `referents` the
    object.
    """

    def __init__(
        self,
        home: Home,
        *,
        may_import: bool = False,
        refer: Callable[[Any], int | None] | None = None,
        referents: Sequence[Any] = (),
        stand_ins: bool = False,
    ) -> None:
        self.refer, self.referents, self._stand_ins = refer, referents, stand_ins
        function = inspect.unwrap(home) if home else None
        self._globals: dict[str, Any] = getattr(function, "__globals__", {})
        self._cells = getattr(function, "__closure__", None) or ()
        self._may_import = may_import

    def name(self, target: Any) -> tuple[str, str]:
        module = target.__module__
        if module == self._globals.get("__name__"):
            return HOME, target.__qualname__
        return MAIN if module in SCRIPT_NAMES else str(module), target.__qualname__

    def find(self, module: str, qualname: str) -> Any:
        """What has that name here, or None."""
        if module == HOME and "<locals>" in qualname:
            return self._find_in_closure(qualname)
        first, *rest = qualname.split(".")
        for namespace in self.namespaces(module):
            found = namespace.get(first)
            for name in rest:
                found = inspect.getattr_static(found, name, None)
            if found is not None:
                return found
        return None

    def require(self, module: str, qualname: str) -> Any:
        found = self.find(module, qualname)
        if found is None and self._stand_ins:
            return type(qualname, (StandIn,), {})
        if found is None:
            where = f"module {module}" if module else "the function's module"
            raise DecodeError(f"it needs {qualname} from {where}, which is not defined or not imported here")
        return found

    def namespaces(self, module: str) -> list[dict[str, Any]]:
        if module == HOME:
            return [self._globals]
        if module == MAIN:
            return [vars(sys.modules[name]) for name in SCRIPT_NAMES if name in sys.modules]
        own = module.startswith("rank0util.") and "__" not in module
        if module not in sys.modules and (self._may_import or own):
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        return [getattr(sys.modules.get(module), "__dict__", {})]

    def _find_in_closure(self, qualname: str) -> Any:
        for cell in self._cells:
            with contextlib.suppress(ValueError):  # The cell is empty.
                if isinstance(cell.cell_contents, type) and cell.cell_contents.__qualname__ == qualname:
                    return cell.cell_contents
        return None


@per_class
def slots_of(cls: type) -> dict[str, Any]:
    """The descriptors of its instances' slots."""
    members = (item for base in reversed(cls.__mro__) for item in vars(base).items())
    return {
        name: member
        for name, member in members
        if isinstance(member, types.MemberDescriptorType) and name != "__dict__"
    }
