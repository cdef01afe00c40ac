"""The parts of a key that come from code: the user's functions, classes and variables that it reaches.

Each becomes one labelled part, and refers to the others by label. So recursion needs no care, and a miss can
name the helper that changed.
"""

import collections
import enum
import functools
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from rank0util.base.origins import Origins, module_name
from rank0util.base.patches import unpatched
from rank0util.state import introspection
from rank0util.state.classes import definition_of
from rank0util.state.fields import Identities
from rank0util.state.introspection import UNDEFINED, closure_values
from rank0util.state.paths import Content, Named, Prober
from rank0util.state.references import Reference, references, stored_names
from rank0util.state.shapes import DEFINITIONS, Shape, is_plumbing, shape_of
from rank0util.state.source import source_of
from rank0util.state.tokens import PER_RANK, combine, hex_digest, text_token
from rank0util.state.variables import Variable
from rank0util.state.walk import COPIED_BY_WRAPS, Walk, file_behind, is_for_writing


class Parts:
    """The walk from a function: digests by label, and all else that it has come across.

    Without `follows_code`, the user's classes count by name. `how` is as for `Walk`.
    """

    def __init__(
        self,
        origins: Origins,
        root: Callable[..., Any],
        key: Identities,
        prober: Prober | None = None,
        *,
        follows_code: bool = True,
        **how: bool,
    ) -> None:
        self.digests: dict[str, str] = {}
        self.paths: dict[str, Named] = {}
        """What each part names."""
        self.values: dict[str, Any] = {}
        self.variables: dict[str, Variable] = {}
        self.functions: list[types.FunctionType] = []
        self.imported: set[str] = set()
        """The user's modules that the functions import in their bodies."""
        self.libraries: set[str] = set()
        self.memos: dict[str, str] = {}
        self.earlier: dict[str, str] = {}
        """Like `memos`, these digests are not in the key: see `add_memo` and `note_assigned`."""
        self.doubts: list[str] = []
        self.pending: collections.deque[Callable[[], object]] = collections.deque()
        """Each adds a part that has been met: the user's code, or data that it names."""
        self.walk, self.follows_code, self.is_users = (
            Walk(self, prober, **how),
            follows_code,
            origins.is_users,
        )
        self._origins, self._root, self._key, self._how = origins, root, key, how
        self._notes_memos = True
        self._assigned: dict[str, Any] = {}
        self._labels: dict[object, tuple[str, Any]] = {}
        self._uses: collections.Counter[str] = collections.Counter()

    def add(self, label: str, name: str, value: Any) -> list[Any]:
        """Add a part. Returns the objects in it whose state cannot be read."""
        walk = self.walk
        walk.paths, walk.unreadable, repeats = Named(), [], len(walk.repeated)
        self.digests[label], self.values[label] = hex_digest(walk.named(name, value)), value
        self.paths[label] = walk.paths
        if len(walk.repeated) > repeats:
            walk.repeated[repeats:] = [combine(label, sorted(walk.repeated[repeats:]))]
        return walk.unreadable

    def add_reached(self, label: str, name: str, value: Any) -> None:
        """Add something that the code reaches, and that is no argument."""
        if self._how.get("between_ranks") and PER_RANK.fullmatch(name):
            return
        for held in self.add(label, name, value):
            if not (is_plumbing(cls := type(held)) or is_for_writing(held) or file_behind(held)):
                self.doubts.append(
                    f"the key cannot see into a {cls.__module__}.{cls.__qualname__} in the {label}"
                )

    def add_memo(self, name: str, value: Any) -> None:
        """Note what was computed before the call, perhaps from files, and is kept for the work to use."""
        if self._notes_memos and not self._how:
            apart = Parts(self._origins, self._root, {})
            apart._notes_memos = False
            self.memos[name] = hex_digest(self.memos.get(name, "").encode() + apart.walk.token(value))

    def finish(self) -> None:
        while self.pending:
            self.pending.popleft()()
        for name, value in self._assigned.items():
            # An object that the code has not reached is not one that it can have assigned.
            is_value = shape_of(type(value)) is Shape.VALUE or type(value) is tuple
            self.earlier[name] = hex_digest(
                Walk(skim=type(value) is tuple).token(value) if is_value else self.walk.known(value)
            )

    def class_token(self, cls: type) -> bytes:
        """The token of an instance's class."""
        if self.follows_code or not self.is_users(cls.__module__):
            return self.token(cls)
        return text_token(cls.__qualname__)

    def token(self, definition: Any) -> bytes:
        """The token of a function, class or module. The user's own are queued to become parts."""
        if isinstance(definition, types.ModuleType):
            self._note_package(definition.__name__)
            if not self._origins.owns(vars(definition)):
                return text_token(f"module {definition.__name__}")
            return self._part(
                f"module {module_name(vars(definition))}", vars(definition), self._add_namespace
            )
        self._note_package(str(definition.__module__))
        if isinstance(definition, type):
            if self.is_users(definition.__module__) or introspection.is_made_at_run_time(definition):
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

    def _note_package(self, module: str) -> None:
        package = module.partition(".")[0]
        if package != "rank0util" and package not in sys.stdlib_module_names and not self.is_users(package):
            self.libraries.add(package)

    def _label(self, label: str, identity: object, subject: Any) -> tuple[str, bool]:
        """A label that nothing else has, and whether it is new."""
        if is_new := identity not in self._labels:
            self._uses[kind := f"{type(identity)}{label}"] += 1
            self._labels[identity] = label + f" ({self._uses[kind]})" * (self._uses[kind] > 1), subject
        return self._labels[identity][0], is_new

    def _part(
        self, label: str, subject: Any, add: Callable[[str, Any], object], identity: object = None
    ) -> bytes:
        label, is_new = self._label(label, (identity, id(subject)), subject)
        if is_new:
            self.pending.append(functools.partial(add, label, subject))
        return text_token(label)

    def _note_variable(self, label: str, variable: Variable) -> str:
        place = variable.value if variable.holder is None else variable.holder
        label, is_new = self._label(label, f"{id(place)} {variable.name}", place)
        if is_new or variable.whole:
            self.variables[label] = variable
        return label

    def _variable(self, label: str, name: str, value: Any, holder: Any = None) -> bytes:
        """Data gets a part of its own, so that a miss can name it."""
        self._note_variable(label, Variable(value, holder, name))
        if label in self._key:
            value = (self._key[label] or (lambda _: None))(value)
        if issubclass(type(value := unpatched(value)), DEFINITIONS):
            return self.token(value)
        return self._part(label, value, lambda unique, _: self.add_reached(unique, name, value), label)

    def _add_function(self, label: str, function: types.FunctionType) -> None:
        self.functions.append(function)
        code, namespace = function.__code__, function.__globals__
        source, owner = source_of(code), label.removeprefix("code of ")
        texts = [
            text for name, text in source.decorators if not introspection.is_our_decorator(name, namespace)
        ]
        tokens = [text_token(text) for text in (source.text, *texts)]
        tokens += [self._reference(function, reference) for reference in references(code)]
        for name, value in introspection.defaults(function).items():
            if function is not self._root:
                tokens.append(self._variable(f"default {name} of {owner}", name, value))
            elif name not in self._key:  # If it is in use, it is an argument too.
                self.digests[f"default {name} of {owner}"] = hex_digest(Walk(self).named(name, value))
        for name, value in vars(function).items():
            if name not in COPIED_BY_WRAPS:
                tokens.append(self._variable(f"attribute {owner}.{name}", name, value, function))
        self.digests[label] = hex_digest(combine("function", tokens))
        self._note_variable(f"function {owner}", Variable(function, whole=False))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, cell in cells.items():  # A function that the work makes may share it.
            self._note_variable(f"cell of {name}", Variable(cell, whole=False))
        assigned: list[tuple[str, Any, str]] = [
            ("global", namespace, name) for name in stored_names(code, "STORE_GLOBAL")
        ]
        assigned += [
            ("closure variable", cells[name], name)
            for name in stored_names(code, "STORE_DEREF")
            if name in cells
        ]
        for scope, holder, name in assigned:
            value = Variable(None, holder, name).now()
            self.note_assigned(
                self._note_variable(f"{scope} {name}", Variable(value, holder, name, False)), value
            )

    def note_assigned(self, label: str, value: Any) -> None:
        """To assign a field the value that it has is no change, so the result then holds for that value
        alone."""
        if label not in self._key:
            self._assigned[label] = value

    def _add_library_closure(self, label: str, function: types.FunctionType) -> None:
        """A library's wrapper holds the user's function, and settings such as autocast's dtype."""
        module = str(function.__globals__.get("__name__"))
        held = closure_values(function)
        if module == "rank0util.call.decorators":
            held = vars(function)["__rank0__"].identity()
        elif module.startswith(("rank0util.", "torch._dynamo")):  # All else that these hold is how to run.
            held = {}
        elif module == "functools" and "registry" in vars(function):  # singledispatch also holds a cache.
            held = {"registry": vars(function)["registry"]}
        elif type(method := vars(function).get("__wrapped__")) is types.MethodType:
            # torchmetrics wraps each metric's own `update`, which changes that metric.
            self._note_variable(f"object of {label}", Variable(method.__self__, None, ""))
        held["__wrapped__"] = vars(function).get("__wrapped__")
        self.add_reached(label, "", [f"{module} {function.__code__.co_name}".encode(), held])

    def _add_class(self, label: str, cls: type) -> None:
        tokens = [self.token(base) for base in (type(cls), *cls.__bases__) if base is not enum.EnumMeta]
        owner, definition = label.removeprefix("class "), definition_of(cls)
        for name, member in definition.members.items():
            holder = cls if definition.is_assignable else None
            tokens += [text_token(name), self._variable(f"attribute {owner}.{name}", name, member, holder)]
        for (name, kind), setting in definition.settings.items():
            tokens += [text_token(name), self._variable(f"{kind} of {owner}.{name}", name, setting)]
        tokens += map(text_token, definition.declarations)
        if definition.constructor is not None:  # A child process must have its defaults.
            self._note_variable(f"function {owner}.__init__", Variable(definition.constructor, whole=False))
        self.digests[label] = hex_digest(combine("class", tokens))
        self._note_variable(label, Variable(cls, whole=False))

    def _add_namespace(self, label: str, namespace: dict[str, Any]) -> None:
        """All of a module that is used in a way that hides which names matter."""
        tokens = [
            text_token(name) + self._variable(f"global {name}", name, value, namespace)
            for name, value in list(namespace.items())
            if name == "__getattr__" or not name.startswith(("__", "@"))
        ]
        self.digests[label] = hex_digest(combine("module", tokens))
        self._note_variable(label, Variable(namespace, whole=False))
        self._note_extension(namespace)

    def _note_extension(self, namespace: dict[str, Any]) -> None:
        """The user's compiled module counts by its file."""
        if str(file := namespace.get("__file__")).endswith((".so", ".pyd")):
            self._part(
                f"extension {namespace['__name__']}",
                file,
                lambda label, _: self.add(label, "", Content(str(file))),
            )

    def _reference(self, function: types.FunctionType, reference: Reference) -> bytes:
        first, *attributes = reference.chain
        holder: Any = function.__globals__
        if reference.scope == "closure":
            holder = (function.__closure__ or ())[function.__code__.co_freevars.index(first)]
            value = closure_values(function).get(first, UNDEFINED)
        elif reference.scope == "import":
            value, holder = introspection.run_import(reference, holder, self.is_users, self.imported), None
            if value is UNDEFINED and not reference.module.startswith("."):
                self._note_package(reference.module)
        elif introspection.reads_globals_by_name(function, reference):
            return self._part("globals()", holder, self._add_namespace)
        elif first == "__file__" and first in holder:
            return text_token(os.path.realpath(holder[first]))
        else:
            value = UNDEFINED if first in ("__name__", "__doc__") else holder.get(first, UNDEFINED)
        if reference.chain[:2] == ("sys", "stdin"):
            self.doubts.append("the code reads the standard input")
        if value is UNDEFINED:
            return b"?"
        scope, followed = "closure variable" if reference.scope == "closure" else "global", [first]
        for attribute in attributes:
            if (inner := introspection.read_attribute(value, attribute, self.is_users)) is UNDEFINED:
                break
            self._note_variable(f"{scope} {'.'.join(followed)}", Variable(value, holder, followed[-1], False))
            holder = vars(value) if issubclass(type(value), types.ModuleType) else None
            value = inner
            followed.append(attribute)
        if type(value) is types.BuiltinFunctionType and self.is_users(
            module := value.__module__ or "builtins"
        ):
            self._note_extension(getattr(sys.modules.get(module), "__dict__", {}))
        elif type(value) is types.BuiltinFunctionType:
            self._note_package(module)
        return self._variable(f"{scope} {'.'.join(followed)}", followed[-1], value, holder)
