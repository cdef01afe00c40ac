"""Whose code is it? The user's is followed into the key; an installed library's is only named."""

import importlib.util
import os
import sys
from collections.abc import Mapping
from typing import Any

from rank0util.codec.classes import SCRIPT_NAMES

_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def module_name(namespace: Mapping[str, Any]) -> str:
    """The name under which the module with these globals is imported, even if it runs as a script."""
    name = str(namespace.get("__name__"))
    if name not in SCRIPT_NAMES:
        return name
    imported_as = getattr(namespace.get("__spec__"), "name", name)
    if imported_as not in SCRIPT_NAMES:
        return str(imported_as)
    return os.path.splitext(os.path.basename(namespace.get("__file__") or "__main__"))[0]


class Origins:
    """The user's code is the decorated function's own package, and all that is outside site-packages."""

    def __init__(self, home: Mapping[str, Any]) -> None:
        self._package = module_name(home).partition(".")[0]
        self._known: dict[str, bool] = {"rank0util": False}

    def is_users(self, module: object) -> bool:
        """Whether the module of that name is the user's. It is not imported."""
        package = str(module).partition(".")[0]
        if package not in self._known:
            self._known[package] = package in (self._package, *SCRIPT_NAMES) or not _is_library(package)
        return self._known[package]

    def owns(self, namespace: Mapping[str, Any]) -> bool:
        """Likewise by a module's globals, since a file that is loaded by path may bear a library's name."""
        name, file = str(namespace.get("__name__")), namespace.get("__file__")
        if name in sys.modules and getattr(sys.modules[name], "__dict__", None) is namespace:
            return self.is_users(name)
        return self.is_users(name) or (
            isinstance(file, str) and os.path.isabs(file) and not _is_installed(file)
        )


def _is_installed(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or not _INSTALLED.isdisjoint(path.split(os.sep))


def _is_library(package: str) -> bool:
    if package in sys.builtin_module_names:
        return True
    if package in sys.modules:
        namespace = getattr(sys.modules[package], "__dict__", {})
        places = [namespace.get("__file__"), *namespace.get("__path__", ())]
    else:
        try:
            spec = importlib.util.find_spec(package)
        except (ImportError, ValueError):
            spec = None
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    paths = [place for place in places if isinstance(place, str) and os.path.isabs(place)]
    if not paths:
        return package in sys.stdlib_module_names
    return all(map(_is_installed, paths))
