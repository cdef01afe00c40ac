"""The parts of a key, and the walk that adds all the code and data that they reach.

Each function or class of the user's is one part, under a label that no other has. Whatever refers to it
holds only that label, so recursion needs no care, and a miss can name the helper that changed.
"""

import collections
import copy
import enum
import functools
import os
import re
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

from rank0util.state.fields import Memoised
from rank0util.state.introspection import (
    UNDEFINED,
    changed_default_dtype,
    closure_values,
    defaults,
    is_made_at_run_time,
    is_our_decorator,
    read_attribute,
    reads_globals_by_name,
    run_import,
    seeded_libraries,
)
from rank0util.state.objects import COPIED_BY_WRAPS, ObjectHasher, Unhashable
from rank0util.state.observed.spies import unspied
from rank0util.state.opaque import stand_in
from rank0util.state.origins import Origins, module_name
from rank0util.state.paths import Named, Prober
from rank0util.state.references import Reference, references
from rank0util.state.source import source_of
from rank0util.state.values import combine, digest_of, hex_digest, text_token

# What the interpreter and the standard library note on a class, some of it only once the class is used.
_CLASS_NOTES = COPIED_BY_WRAPS | {
    "__dict__",
    "__weakref__",
    "__firstlineno__",
    "__static_attributes__",
    "__slotnames__",
    "__classdictcell__",
    "__annotate_func__",
    "__annotations_cache__",
    "__dataclass_fields__",
    "__dataclass_params__",
    "__orig_bases__",
    "__parameters__",
    "_abc_impl",
    "_value2member_map_",
    # pydantic derives these from a model's fields and methods, and puts addresses in them.
    "__pydantic_core_schema__",
    "__pydantic_decorators__",
    "__pydantic_validator__",
    "__pydantic_serializer__",
    "__pydantic_parent_namespace__",
    "__pydantic_setattr_handlers__",
}
_PLACE = re.compile(r"0x[0-9a-f]+|(?<![\w<>])[\w<>]+\.(?=[A-Za-z_<])")
"""Addresses and modules' names in the text of a type."""


class Parts:
    """Digests by label, and the paths that each part names.

    With `first_release`, the files that globals and dict keys name are in the key, as release 0.1 had them.
    """

    def __init__(
        self,
        root: Callable[..., Any],
        *,
        follow_classes: bool,
        ignored: Collection[str],
        first_release: bool = False,
    ) -> None:
        self.digests: dict[str, str] = {}
        self.paths: dict[str, Named] = {}
        self.in_globals: set[str] = set()
        """The paths that the code's variables name."""
        self.libraries: set[str] = set()
        self.seeds: set[str] = set()
        """The libraries whose global generator the code seeds."""
        self.memoised: set[tuple[str, str]] = set()
        self.first_release = first_release
        self._notes_memos = not first_release
        self._root = root
        self.follow_classes = follow_classes
        self._ignored = ignored
        self._prober = Prober()
        self._origins = Origins(getattr(root, "__globals__", {"__name__": root.__module__}))
        self.is_users = self._origins.is_users
        self.release = self._origins.release
        self._labels: dict[object, tuple[str, Any]] = {}
        self._uses: collections.Counter[str] = collections.Counter()
        self._pending: collections.deque[Callable[[], None]] = collections.deque()

    def blank(self) -> "Parts":
        """No parts, but the same knowledge of folders and modules, which is slow to gather."""
        blank = copy.copy(self)
        blank.digests, blank.paths, blank._labels = {}, {}, {}
        blank.in_globals, blank.libraries, blank.seeds, blank.memoised = set(), set(), set(), set()
        blank._uses, blank._pending = collections.Counter(), collections.deque()
        return blank

    def add_argument(self, label: str, name: str, value: Any) -> None:
        """Raises `Unhashable`."""
        if type(value) is Memoised:
            self.add_memo(name, value.value)
            return
        hasher = ObjectHasher(self, self._prober)
        self.digests[label] = hex_digest(hasher.named(name, value))
        self.paths[label] = hasher.paths

    def add_variable(self, label: str, name: str, value: Any, *, track_files: bool = True) -> None:
        """Add something that the code reaches. What cannot be hashed counts by its type alone."""
        hasher = ObjectHasher(
            self, self._prober, functools.partial(self._stand_in, label), strings_locate=self.first_release
        )
        try:
            self.digests[label] = hex_digest(hasher.named(name, value))
        except Unhashable as error:
            self.digests[label] = hex_digest(hasher.token(self._stand_in(label, error.args[0])))
        if track_files and self.first_release:
            self.paths[label] = hasher.paths
        elif track_files:
            self.paths[label] = Named(contents=hasher.paths.contents)
            self.in_globals.update(hasher.paths.located, *hasher.paths.lists)

    def add_memo(self, name: str, value: Any) -> None:
        """Note what was computed before the call, perhaps from files, and is kept for the work to use."""
        if self._notes_memos:
            apart = self.blank()
            apart._notes_memos = False
            apart.add_variable(f"memo of {name}", "", value, track_files=False)
            self.memoised.add((name, apart.digests[f"memo of {name}"]))

    def finish(self) -> None:
        while self._pending:
            self._pending.popleft()()

    def class_token(self, cls: type) -> bytes:
        """The token of an instance's class."""
        if self.follow_classes or not self.is_users(cls.__module__):
            return self.token(cls)
        return text_token(cls.__qualname__)

    def token(self, definition: Any) -> bytes:
        """The token of a function, class or module. The user's own are queued to become parts."""
        self._note_library(definition)
        if isinstance(definition, types.ModuleType):
            if not self._origins.owns(vars(definition)):
                return text_token(f"module {definition.__name__}")
            return self._part(
                f"module {module_name(vars(definition))}", vars(definition), self._add_namespace
            )
        if isinstance(definition, type):
            if self.is_users(definition.__module__) or is_made_at_run_time(definition):
                return self._part(f"class {definition.__qualname__}", definition, self._add_class)
            # A library may derive a class from the user's, as torch does to parametrize a module.
            bases = [self.token(base) for base in definition.__mro__ if self.is_users(base.__module__)]
            return combine(f"class {definition.__module__}.{definition.__qualname__}", bases)
        module = definition.__globals__.get("__name__")
        if self._origins.owns(definition.__globals__) or definition is self._root:
            own = definition.__code__.co_name
            around = f"{own} around " if own != definition.__name__ else ""
            return self._part(f"code of {around}{definition.__qualname__}", definition, self._add_function)
        if definition.__closure__ or "__wrapped__" in vars(definition):
            return self._part(f"wrapper {definition.__qualname__}", definition, self._add_library_closure)
        return text_token(f"function {module}.{definition.__qualname__}")

    def _stand_in(self, label: str, value: Any) -> Any:
        return stand_in(label, value)

    def _uses_variable(self, module: object, cls: str, name: str) -> None:
        """For subclasses: the walk has come to a variable of a module, or of a class in it."""

    def _note_library(self, definition: Any) -> None:
        is_module = isinstance(definition, types.ModuleType)
        self._note_package(str(definition.__name__ if is_module else definition.__module__))

    def _note_package(self, module: str) -> None:
        package = module.partition(".")[0]
        if package != "rank0util" and package not in sys.stdlib_module_names and not self.is_users(package):
            self.libraries.add(package)

    def _part(
        self, label: str, subject: Any, add: Callable[[str, Any], None], identity: object = None
    ) -> bytes:
        identity = identity or id(subject)
        if identity not in self._labels:
            self._uses[label] += 1
            label += f" ({self._uses[label]})" if self._uses[label] > 1 else ""
            self._labels[identity] = label, subject
            self._pending.append(functools.partial(add, label, subject))
        return text_token(self._labels[identity][0])

    def _variable(self, label: str, name: str, value: Any) -> bytes:
        """Data gets a part of its own, so that a miss can name it."""
        value = unspied(value)
        if issubclass(type(value), type | types.FunctionType | types.ModuleType):
            return self.token(value)
        return self._part(
            label, value, lambda unique, _: self.add_variable(unique, name, value), (label, id(value))
        )

    def _add_function(self, label: str, function: types.FunctionType) -> None:
        source = source_of(function.__code__)
        texts = [text for text in source.decorators if not is_our_decorator(text, function.__globals__)]
        tokens = [text_token(text) for text in (source.text, *texts)]
        tokens += [self._reference(function, reference) for reference in references(function.__code__)]
        owner = label.removeprefix("code of ")
        for name, value in defaults(function).items():
            if function is not self._root:
                tokens.append(self._variable(f"default {name} of {owner}", name, value))
            elif name not in self._ignored:  # If it is in use, it is an argument too, with its files.
                self.add_variable(f"default {name} of {owner}", name, value, track_files=False)
        for name, value in vars(function).items():
            if name not in COPIED_BY_WRAPS:
                tokens.append(self._variable(f"attribute {owner}.{name}", name, value))
        self.digests[label] = hex_digest(combine("function", tokens))

    def _add_library_closure(self, label: str, function: types.FunctionType) -> None:
        """A library's wrapper holds the user's function, and settings such as autocast's dtype."""
        module = str(function.__globals__.get("__name__"))
        held = closure_values(function)
        if module == "rank0util.call.decorators":
            module = "rank0util.decorator.wrapper"  # Its name in the keys of format 1.
            held = vars(function)["__rank0__"].identity()
        elif module.startswith(("rank0util.", "torch._dynamo")):  # All else that these hold is how to run.
            held = {"version": None}
        elif module == "functools" and "registry" in vars(function):  # singledispatch also holds a cache.
            held = {"registry": vars(function)["registry"]}
        held["__wrapped__"] = vars(function).get("__wrapped__")
        name = f"{module} {function.__code__.co_name}"
        self.add_variable(label, "", types.SimpleNamespace(**held, __wrapper__=name.encode()))

    def _add_class(self, label: str, cls: type) -> None:
        tokens = [self.token(base) for base in (type(cls), *cls.__bases__)]
        members = {name: member for name, member in vars(cls).items() if name not in _CLASS_NOTES}
        if isinstance(cls, enum.EnumMeta):
            kept = () if self.first_release else ("_missing_",)
            members = {n: members[n] for n in members if n in kept or not re.fullmatch("_[^_].*_", n)}
            members |= {name: member._value_ for name, member in vars(cls)["_member_map_"].items()}
        elif type(cls).__module__.startswith("numba."):  # A jitclass derives from the class that it compiles.
            members = {"fields": str(members["class_type"].struct)}
        owner = label.removeprefix("class ")
        for name, member in members.items():
            self._uses_variable(cls.__module__, cls.__qualname__, name)
            tokens += [text_token(name), self._variable(f"attribute {owner}.{name}", name, member)]
        for name, kind in vars(cls).get("__annotations__", {}).items():  # A config converts by its types.
            tokens.append(text_token(name if self.first_release else f"{name}: {_PLACE.sub('', repr(kind))}"))
        for name, field in getattr(cls, "__dataclass_fields__", {}).items():
            tokens.append(text_token(name))
            if field.metadata:
                tokens.append(self._variable(f"metadata of {owner}.{name}", name, field.metadata))
        self.digests[label] = hex_digest(combine("class", tokens))

    def _add_namespace(self, label: str, namespace: dict[str, Any]) -> None:
        """All of a module that is used in a way that hides which names matter."""
        tokens = []
        for name, value in list(namespace.items()):
            if name == "__getattr__" or not name.startswith(("__", "@")):
                self._uses_variable(namespace.get("__name__"), "", name)
                tokens.append(text_token(name) + self._variable(f"global {name}", name, value))
        self.digests[label] = hex_digest(combine("module", tokens))

    def _reference(self, function: types.FunctionType, reference: Reference) -> bytes:
        first, *attributes = reference.chain
        namespace = function.__globals__
        if reference.scope == "closure":
            value = closure_values(function).get(first, UNDEFINED)
        elif reference.scope == "import":
            value = run_import(reference, namespace, self.is_users)
        elif reads_globals_by_name(function, reference):
            return self._part("globals()", namespace, self._add_namespace)
        elif first == "__file__" and first in namespace:
            return text_token(os.path.realpath(namespace[first]))
        else:
            value = UNDEFINED if first in ("__name__", "__doc__") else namespace.get(first, UNDEFINED)
        self.seeds.update(seeded_libraries(reference, value))
        if reference.scope == "import" and value is UNDEFINED and not reference.module.startswith("."):
            self._note_package(reference.module)
        if dtype := changed_default_dtype(reference, value):
            self.digests["torch's default dtype"] = digest_of(dtype)
        if value is UNDEFINED:
            return b"?"
        followed = [first]
        if reference.scope not in ("closure", "import"):
            self._uses_variable(namespace.get("__name__"), "", first)
        for attribute in attributes:
            if (inner := read_attribute(value, attribute, self.is_users)) is UNDEFINED:
                break
            if issubclass(type(value), types.ModuleType):
                self._uses_variable(value.__name__, "", attribute)
            value = inner
            followed.append(attribute)
        scope = "closure variable" if reference.scope == "closure" else "global"
        return self._variable(f"{scope} {'.'.join(followed)}", followed[-1], value)
