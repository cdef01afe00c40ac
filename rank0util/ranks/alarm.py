"""Interrupting the work from outside: when its time is up, or when the job has lost a rank."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from rank0util.ranks.failure import Failure

# Ignored by default, so one that arrives late does no harm. SIGALRM belongs to the application.
_SIGNAL: int | None = getattr(signal, "SIGURG", None)
# Long enough for the work's own clean-up, short enough for work that swallowed the first interrupt.
_REPEAT_SECONDS = 5.0


class _Interrupt(BaseException):
    """Not an Exception, so that the work's own error handling lets it through."""


class Alarm:
    """Interrupts a `with alarm.armed()` block, which then raises the failure that the alarm was set with.

    In the main thread a signal ends a sleep or a blocking read too. Another thread, or any on a system
    without SIGURG, stops at its next line of Python. Compiled code is not interrupted until it returns.
    """

    def __init__(self) -> None:
        self._failure: Failure | None = None
        self._thread: int | None = None
        self._signal: int | None = None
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
        """Guard one block. An alarm cannot be armed again."""
        previous = None if _SIGNAL is None else signal.getsignal(_SIGNAL)

        def handle(number: int, frame: FrameType | None) -> None:
            if self._failure is not None and self._thread is not None:
                raise _Interrupt
            if callable(previous):
                previous(number, frame)

        if _SIGNAL and previous is not None and threading.current_thread() is threading.main_thread():
            self._signal = _SIGNAL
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
            if self._signal:
                signal.signal(self._signal, previous)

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
                if self._signal:
                    signal.pthread_kill(thread, self._signal)
                else:
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(
                        ctypes.c_ulong(thread), ctypes.py_object(_Interrupt)
                    )
