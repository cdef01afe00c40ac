"""A call's arguments by name, and the fields of each that count."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rank0util.base.errors import CacheKeyError
from rank0util.base.origins import Origins
from rank0util.state.code import Parts
from rank0util.state.fields import ClassOnly, Identities, Memoised, counted_fields, parameter_uses
from rank0util.state.identities import declared_identity
from rank0util.state.references import touched_attributes
from rank0util.state.shapes import Shape, attributes_of, is_plumbing, shape_of
from rank0util.state.variables import ABSENT, Variable


class Invocation(NamedTuple):
    """A function with its arguments, and the decorator's `key`."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    key: Identities
    is_bound: bool = False
    """Whether the first argument is the object of a method that was wrapped with it."""

    @property
    def root(self) -> Any:
        return inspect.unwrap(self.function)

    @property
    def name(self) -> str:
        return str(getattr(self.root, "__qualname__", type(self.root).__qualname__))

    @property
    def ignored(self) -> list[str]:
        return [label for label, rule in self.key.items() if rule is None]

    def origins(self) -> Origins:
        """A callable object's code is in its classes, so those are followed even in a library."""
        if (namespace := getattr(self.root, "__globals__", None)) is not None:
            return Origins(namespace)
        name = self.root.__module__
        namespace = getattr(sys.modules.get(name), "__dict__", {"__name__": name})
        modules = [name, *(base.__module__ for base in type(self.root).__mro__)]
        return Origins(namespace, () if inspect.isbuiltin(self.root) else modules)

    def arguments(self) -> dict[str, Any]:
        """Values by parameter name, with defaults. A name in `key` is picked out of `**kwargs`."""
        try:
            bound = inspect.signature(self.function).bind(*self.args, **self.kwargs)
        except TypeError:
            # A wrapper may supply some of the arguments of the function whose signature it shows.
            if not inspect.isfunction(self.function) or not hasattr(self.function, "__wrapped__"):
                raise
            bound = inspect.signature(self.function, follow_wrapped=False).bind(*self.args, **self.kwargs)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        words = dict.fromkeys(name.partition(".")[0] for name in self.key)
        for name, parameter in bound.signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                extra = arguments[name] = dict(arguments[name])
                arguments |= {
                    word: extra.pop(word) for word in words if word in extra and word not in arguments
                }
        return arguments

    def fields(self, arguments: Mapping[str, Any] | None = None) -> Iterator[tuple[str, Any]]:
        """What counts of the arguments, by labels such as `cfg.data.path`."""
        package = str(getattr(getattr(self.function, "func", self.function), "__module__", "")).partition(
            "."
        )[0]
        for name, value in (self.arguments() if arguments is None else arguments).items():
            if type(value) in (int, float, str, range):  # The short way, for shards.
                yield name, value
            else:
                yield from counted_fields(name, value, parameter_uses(self.function, name), self.key, package)

    def add_to(
        self,
        parts: Parts,
        arguments: Mapping[str, Any] | None = None,
        *,
        strict: bool = False,
        enters: bool = True,
    ) -> None:
        """With `strict`, an argument whose state cannot be read is an error.

        Unless it `enters` them, the arguments only become variables.
        """
        for label, value in self.fields(arguments):
            parts.variables[label] = variable_of(value)
            identity = self.key.get(label, _itself)
            if type(value) is Memoised:
                parts.add_memo(label, value.value)
            elif identity is not None:
                for name, earlier in self._assigned(value, identity).items():
                    parts.note_assigned(f"{label}.{name}", earlier)
                if not enters and identity is _itself:
                    continue
                counted = type(value) if parts.walk.skim and identity is not _itself else identity(value)
                for held in parts.add(f"argument {label}", label, counted):
                    if strict and not (self.is_bound and is_plumbing(type(held))):
                        raise self._unreadable(label, held, held is value)

    def reach(self, *, enters: bool = True, **how: bool) -> Parts:
        """The walk of the key, with no key made. `enters` is as in `add_to`."""
        parts = Parts(self.origins(), self.root, self.key, None, **how)
        with self.within_depth():
            self.add_to(parts, enters=enters)
            parts.add_reached("function", "", self.function)
            parts.variables["function"] = Variable(self.function)
            parts.finish()
        return parts

    @contextlib.contextmanager
    def within_depth(self) -> Iterator[None]:
        try:
            yield
        except RecursionError:
            raise CacheKeyError(
                f"{self.name}: something that it uses is nested too deeply for a cache key. Give that object "
                "a __rank0_key__ method, or list the argument in key=."
            ) from None

    def _assigned(self, value: Any, identity: Callable[[Any], Any]) -> dict[str, Any]:
        """The present values of the attributes that the code assigns, where those are not in the key."""
        if type(value) is ClassOnly:
            return {name: _attribute(value.value, name) for name in value.assigned}
        is_hidden = identity is not _itself or declared_identity(type(value))
        if not is_hidden or shape_of(type(value)) is not Shape.OPEN or not inspect.isfunction(self.root):
            return {}
        assigned = touched_attributes(type(value), [self.root.__code__])[0]
        return {name: item for name, item in attributes_of(value).items() if name in assigned}

    def _unreadable(self, label: str, held: Any, is_itself: bool) -> CacheKeyError:
        cls = type(held)
        return CacheKeyError(
            f"{self.name}: no cache key can be made from the argument {label!r}, because it "
            f"{'is' if is_itself else 'holds'} a {cls.__module__}.{cls.__qualname__}. "
            f"If the result does not depend on it, pass key={{{label!r}: None}} to on_rank0. Otherwise "
            f"pass key={{{label!r}: function}} with a function that returns what identifies it, or give "
            "its class a __rank0_key__ method or a register_key function."
        )


def variable_of(field: Any) -> Variable:
    if type(field) is ClassOnly:
        # A class with a `__setattr__` of its own, as a torch module, may put a value anywhere.
        hides = inspect.isfunction(type(field.value).__setattr__) and (field.assigned or field.escapes)
        return Variable(field.value, whole=bool(hides))
    return Variable(field.value if type(field) is Memoised else field)


def _attribute(value: Any, name: str) -> Any:
    try:
        return attributes_of(value)[name] if name in attributes_of(value) else getattr(value, name)
    except Exception:
        return ABSENT


def _itself(value: Any) -> Any:
    return value
