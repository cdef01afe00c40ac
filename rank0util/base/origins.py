"""Whose code is it? The user's is followed into the key; an installed library's is only named."""

import contextlib
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import xxhash

T = TypeVar("T")
SCRIPT_NAMES = ("__main__", "__mp_main__")
_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = (os.path.dirname(os.__file__) + os.sep, "<frozen ")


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
    """The user's code is all that is outside site-packages, and the decorated function's own package
    unless that has a version to stand for it. Of such a package, some modules may still be `followed`.
    """

    def __init__(self, home: Mapping[str, Any], followed: Iterable[str] = ()) -> None:
        package = module_name(home).partition(".")[0]
        installed = is_installed(str(home.get("__file__"))) and package != "rank0util"
        self.release = _release(package) if installed else None
        """What identifies the installed library that the function is from."""
        self.package = package
        self._followed = {name for name in followed if self.release and name.partition(".")[0] == package}
        is_users = self.release is None and package not in sys.builtin_module_names
        self._known = {package: is_users, "rank0util": False}

    def is_users(self, module: object) -> bool:
        """Whether the module of that name is the user's. It is not imported."""
        package = str(module).partition(".")[0]
        if package not in self._known:
            self._known[package] = package in SCRIPT_NAMES or not _is_library(package)
        return self._known[package] or str(module) in self._followed

    def owns(self, namespace: Mapping[str, Any]) -> bool:
        """Likewise by a module's globals, since a file that is loaded by path may bear a library's name."""
        name, file = str(namespace.get("__name__")), namespace.get("__file__")
        if name in sys.modules and getattr(sys.modules[name], "__dict__", None) is namespace:
            return self.is_users(name)
        return self.is_users(name) or (
            isinstance(file, str) and os.path.isabs(file) and not is_installed(file)
        )

    def is_at_home(self, namespace: Mapping[str, Any]) -> bool:
        """Whether code with these globals is the user's, or is in the decorated function's own package."""
        package = str(namespace.get("__name__")).partition(".")[0]
        return package != "rank0util" and (package == self.package or self.owns(namespace))


@functools.lru_cache(maxsize=8192)
def is_installed(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or not _INSTALLED.isdisjoint(path.split(os.sep))


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remember the function's answer for each class."""
    return functools.lru_cache(maxsize=4096)(function)


@per_class
def is_library_class(cls: type) -> bool:
    package = str(cls.__module__).partition(".")[0]
    return package == "rank0util" or (package not in SCRIPT_NAMES and _is_library(package))


@per_class
def class_names(cls: type) -> list[str]:
    """Of it and its bases, as "package Class", since libraries move their classes between modules."""
    return [f"{str(base.__module__).partition('.')[0]} {base.__name__}" for base in cls.__mro__]


def library_version(package: str) -> str | None:
    """Without a local suffix, so that torch's CPU build can fill the cache for its CUDA build."""
    folder = _metadata_folder(package)
    return folder and re.sub(r"^[^-]*-|(\+.*)?\.dist-info$", "", os.path.basename(folder))


@functools.cache
def _release(package: str) -> str | None:
    """The version and the installer's digests of the sources, since people reinstall under one version."""
    if (folder := _metadata_folder(package)) is None:
        return None
    sources = sorted(line for line in _installed_files(folder) if ".py," in line and line.startswith(package))
    return f"{library_version(package)} {xxhash.xxh3_128_hexdigest(''.join(sources).encode())}"


@functools.cache
def _metadata_folder(package: str) -> str | None:
    """`importlib.metadata` would read the list of files of every installed distribution to find this."""
    for place in _places(package):
        parts = place.split(os.sep)
        if package in sys.stdlib_module_names or _INSTALLED.isdisjoint(parts):
            continue
        site = os.sep.join(parts[: max(i for i, part in enumerate(parts) if part in _INSTALLED) + 1])
        names = sorted(name for name in os.listdir(site) if name.endswith(".dist-info"))
        if exact := [name for name in names if name.lower().startswith(f"{package.lower()}-")]:
            return os.path.join(site, exact[-1])
        for name in sorted(names, key=lambda name: package.lower() not in name.lower()):
            files = _installed_files(os.path.join(site, name))
            if any(line.startswith((f"{package}/", f"{package}.")) for line in files):
                return os.path.join(site, name)
    return None


def _installed_files(folder: str) -> list[str]:
    with contextlib.suppress(OSError), open(os.path.join(folder, "RECORD"), errors="replace") as file:
        return file.readlines()
    return []


def _is_library(package: str) -> bool:
    if package in sys.builtin_module_names:
        return True
    paths = _places(package)
    return all(map(is_installed, paths)) if paths else package in sys.stdlib_module_names


def _places(package: str) -> list[str]:
    if package in sys.modules:
        namespace = getattr(sys.modules[package], "__dict__", {})
        places = [namespace.get("__file__"), *namespace.get("__path__", ())]
    else:
        try:
            spec = importlib.util.find_spec(package)
        except (ImportError, ValueError):
            spec = None
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return [place for place in places if isinstance(place, str) and os.path.isabs(place)]
