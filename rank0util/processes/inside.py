"""Inside a child process: taking the job, proving that its state is the parent's, and running tasks."""

import contextlib
import ctypes
import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from typing import IO, Any, NamedTuple, NoReturn

from rank0util import codec
from rank0util.base.errors import ComputeError
from rank0util.processes.job import load_job
from rank0util.ranks import summarise

REQUEST = "request of the child"
"""In the header of a message that is not a result."""
_PR_SET_PDEATHSIG = 1


class RemoteError(NamedTuple):
    """An exception on its way from a child process to the parent."""

    pickled: bytes
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "RemoteError":
        import cloudpickle

        pickled = b""
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
        return cls(pickled, f"{summarise(error)}\n\n{''.join(traceback.format_exception(error))}")

    def rebuilt(self, where: str) -> BaseException:
        remote = ComputeError(f"{where}: {self.traceback}")
        try:
            error: BaseException = pickle.loads(self.pickled)
        except Exception:
            return remote
        error.__cause__ = remote
        return error


def serve(descriptor: int, parent: int, *, is_fork: bool = False) -> NoReturn:
    """Ends when the parent closes the socket."""
    try:
        gc.freeze()  # A collection would write to, and so copy, the pages that a fork shares.
        _die_with(parent)
        os.set_inheritable(descriptor, False)
        signal.signal(
            signal.SIGINT, lambda *_: None
        )  # A terminal signals the parent too, which then ends us.
        with open(descriptor, "rb") as reading, open(descriptor, "wb", buffering=0, closefd=False) as writing:
            _take_tasks(reading, writing)
    finally:
        if is_fork:  # It must not run its parent's exit handlers.
            os._exit(0)
    sys.exit()


def _take_tasks(reading: IO[bytes], writing: IO[bytes]) -> None:
    def exchange(message: codec.Encoded) -> bytes:
        writing.write(message.nbytes.to_bytes(8, "little"))
        message.write_to(writing)
        del message
        return reading.read(int.from_bytes(reading.read(8), "little"))

    def ask(request: str, content: Any = None) -> bytes:
        return exchange(codec.encode(content, {REQUEST: request}))

    pid = os.getpid()
    try:
        work = load_job(ask("job"), lambda labels: ask("values", labels))
        gc.freeze()
        task = ask("ready")
        while task:
            task = exchange(work(*pickle.loads(task)))
    except BaseException as error:
        if os.getpid() == pid:
            with contextlib.suppress(OSError):
                ask("failed", list(RemoteError.of(error)))


def _die_with(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    else:
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
