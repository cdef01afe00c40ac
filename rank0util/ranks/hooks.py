"""Checks that are put into torch only while some block needs them, so that training pays nothing."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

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


class Hooks(Generic[T]):
    """`install` puts the checks in place, and leaves the steps that remove them on the stack it is given."""

    def __init__(self, install: Callable[[contextlib.ExitStack], None]) -> None:
        self._install = install
        self._removal = contextlib.ExitStack()
        self._blocks: list[_Block[T]] = []
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def active(self, value: T) -> Iterator[None]:
        """Have `value` among the `values` for the length of a block. A nested block costs next to nothing."""
        block = _Block(value)
        try:
            with self._lock:
                self._blocks.append(block)
                if len(self._blocks) == 1:
                    self._install(self._removal)
            yield
        finally:
            with self._lock:
                self._blocks = [other for other in self._blocks if other is not block]
                if not self._blocks:
                    self._removal.close()

    def values(self) -> list[T]:
        """Those of the blocks that this thread works for, innermost first.

        A block in the main thread also covers the threads started in it. An older thread is left alone: it
        may be saving a checkpoint, say.
        """
        return [block.value for block in reversed(self._blocks) if block.covers_this_thread()]


def check_before(owner: Any, name: str, check: Callable[..., None], removal: contextlib.ExitStack) -> None:
    """Have `check` see the arguments of each call to `owner.name`, until `removal` is closed."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return original(*args, **kwargs)

    removal.callback(setattr, owner, name, original)
    setattr(owner, name, checked)
