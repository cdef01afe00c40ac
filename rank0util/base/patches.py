"""Replacements that are put into Python and torch only while some block needs them: training pays nothing."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from rank0util.base.context import after_fork

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class _Block(Generic[T]):
    value: T
    thread: threading.Thread = field(default_factory=threading.current_thread)
    earlier_threads: list[threading.Thread] = field(default_factory=threading.enumerate)

    def covers_this_thread(self) -> bool:
        current = threading.current_thread()
        # Autograd's own threads are dummies to `threading`.
        helper = current not in self.earlier_threads or isinstance(current, threading._DummyThread)
        return current is self.thread or (helper and self.thread is threading.main_thread())


class Patches(Generic[T]):
    """`install` puts them in place, and leaves the steps that remove them on the stack it is given."""

    def __init__(self, install: Callable[[contextlib.ExitStack], None]) -> None:
        self._install = install
        self._removal = contextlib.ExitStack()
        self._installed = False
        """False while some may be missing, as after a Ctrl-C in the midst of installing or removing."""
        self._blocks: list[_Block[T]] = []
        self._lock = threading.RLock()
        after_fork(lambda: setattr(self, "_lock", threading.RLock()))

    @contextlib.contextmanager
    def active(self, value: T) -> Iterator[None]:
        """Have `value` among the `values` for the length of a block. A nested block costs next to nothing."""
        block = _Block(value)
        try:
            with self._lock:
                self._blocks.append(block)
                if not self._installed:
                    self._removal.close()
                    self._install(self._removal)
                    self._installed = True
            yield
        finally:
            with self._lock:
                self._blocks = [other for other in self._blocks if other is not block]
                if not self._blocks:
                    self._installed = False
                    self._removal.close()

    def renew(self) -> None:
        """Add those whose module has been imported since."""
        with self._lock:
            if self._installed:
                self._install(self._removal)

    def values(self, *, all_threads: bool = False) -> list[T]:
        """Those of the blocks that this thread works for, innermost first.

        A block in the main thread also covers the threads started in it. An older thread is left alone: it
        may be saving a checkpoint, say.
        """
        return [block.value for block in reversed(self._blocks) if all_threads or block.covers_this_thread()]


def wrap(owner: Any, name: str, wrapper: Callable[..., Any], removal: contextlib.ExitStack) -> None:
    """Until `removal` is closed, calls of `owner.name` go to `wrapper(original, ...)`, if there is that name.

    It may be a function, a method, a class or static method, or a property. A second time changes nothing.
    """
    done, place = vars(removal).setdefault("wrapped", set()), (id(owner), name)
    if (member := getattr(owner, "__dict__", {}).get(name)) is None or place in done:
        return
    removal.callback(done.discard, place)
    done.add(place)
    original: Any = member.fget if isinstance(member, property) else member
    original = member.__func__ if isinstance(member, classmethod | staticmethod) else original

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    new = type(member)(wrapped) if isinstance(member, classmethod | staticmethod) else wrapped
    removal.callback(setattr, owner, name, member)
    setattr(owner, name, member.getter(wrapped) if isinstance(member, property) else new)


def check_before(owner: Any, name: str, check: Callable[..., object], removal: contextlib.ExitStack) -> None:
    """Have `check` see the arguments of each call to `owner.name`, until `removal` is closed."""

    def checked(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return original(*args, **kwargs)

    wrap(owner, name, checked, removal)


def unpatched(value: Any) -> Any:
    """The original, if `value` is one of these replacements."""
    while type(value) is type(wrap) and value.__globals__ is globals() and "__wrapped__" in vars(value):
        value = vars(value)["__wrapped__"]
    return value
