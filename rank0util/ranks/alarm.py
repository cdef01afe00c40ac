"""Interrupting the work from outside: when its time is up, or when the job has lost a rank."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from rank0util.ranks.failure import Failure

# Ignored by default, so one that arrives late does no harm. SIGALRM belongs to the application.
_SIGNAL = signal.SIGURG
# Long enough for the work's own clean-up, short enough for work that swallowed the first interrupt.
_REPEAT_SECONDS = 5.0


class _Interrupt(BaseException):
    """Not an Exception, so that the work's own error handling lets it through."""


class Alarm:
    """Interrupts a `with alarm.armed()` block, which then raises the failure that the alarm was set with.

    In the main thread a signal ends a sleep or a blocking read too. Another thread stops at its next line of
    Python. Compiled code that never looks for signals is not interrupted until it returns.
    """

    def __init__(self) -> None:
        self._failure: Failure | None = None
        self._thread: int | None = None
        self._by_signal = False
        self._lock = threading.Lock()
        self._cancelled = threading.Event()
        self._timers: list[threading.Thread] = []

    def set(self, seconds: float, failure: Failure) -> None:
        """Ring after `seconds`, and again until the block ends. Any thread may call this."""
        with self._lock:
            if not self._cancelled.is_set():
                timer = threading.Thread(
                    target=self._ring, args=(seconds, failure), name="rank0util-alarm", daemon=True
                )
                timer.start()
                self._timers.append(timer)

    @contextlib.contextmanager
    def armed(self) -> Iterator[None]:
        """An alarm guards one block; afterwards it is silent."""
        previous = signal.getsignal(_SIGNAL)

        def handle(number: int, frame: FrameType | None) -> None:
            if self._failure is not None and self._thread is not None:
                raise _Interrupt
            if callable(previous):
                previous(number, frame)

        self._by_signal = threading.current_thread() is threading.main_thread() and previous is not None
        if self._by_signal:
            signal.signal(_SIGNAL, handle)
        try:
            try:
                self._thread = threading.get_ident()
                yield
            finally:
                self.cancel()
        except _Interrupt as interrupt:
            if self._failure is None:
                raise
            raise self._failure.error().with_traceback(interrupt.__traceback__) from None
        finally:
            if self._by_signal:
                signal.signal(_SIGNAL, previous)

    def cancel(self) -> None:
        """Let the rest of the block run undisturbed."""
        self._thread = None
        with self._lock:
            self._cancelled.set()
        for timer in self._timers:
            timer.join()

    def _ring(self, seconds: float, failure: Failure) -> None:
        while not self._cancelled.wait(min(seconds, threading.TIMEOUT_MAX)):
            seconds = _REPEAT_SECONDS
            with self._lock:
                thread = self._thread
                if thread is None:
                    continue
                self._failure = self._failure or failure
                if self._by_signal:
                    signal.pthread_kill(thread, _SIGNAL)
                else:
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(
                        ctypes.c_ulong(thread), ctypes.py_object(_Interrupt)
                    )
