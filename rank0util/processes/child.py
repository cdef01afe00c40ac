"""Inside a child process: the isolated one, which `isolation.run_isolated` starts, or a worker."""

import contextlib
import ctypes
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from typing import IO, Any, NamedTuple

import cloudpickle

from rank0util import codec
from rank0util.base.errors import ComputeError
from rank0util.codec import SCRIPT_NAMES
from rank0util.processes.settings import restore
from rank0util.ranks import summarise

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_EXIT = 5.0


class RemoteError(NamedTuple):
    """An exception on its way from a child process to the parent."""

    pickled: bytes
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "RemoteError":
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


def main(job: IO[bytes]) -> None:
    parent, descriptor, device = pickle.load(job)
    die_with(parent)
    os.set_inheritable(descriptor, False)
    try:
        with job:
            work = load_work(job)
            os.ftruncate(job.fileno(), 0)  # The parent still has the file open, and it is in memory.
        encoded = work(device)
    except BaseException as error:
        encoded = codec.encode(list(RemoteError.of(error)), {"traceback": True})
    with open(descriptor, "wb", buffering=0) as answer:
        encoded.write_to(answer)
    # Python waits at exit for any thread or process that the work left running.
    deadline = threading.Timer(_SECONDS_TO_EXIT, os._exit, (0,))
    deadline.daemon = True
    deadline.start()


def load_work(file: IO[bytes]) -> Any:
    dtype, home, work = pickle.load(file)
    if dtype is not None:
        sys.modules["torch"].set_default_dtype(dtype)
    _stand_in_for_the_script(home)
    if (settings := pickle.load(file)).variables:
        restore(home, settings)
    return work


def _stand_in_for_the_script(function: object) -> None:
    """Let pickle find the script's helpers by name, as a pool of workers inside the function needs."""
    if getattr(function, "__module__", None) in SCRIPT_NAMES:
        script = sys.modules["__mp_main__"] = sys.modules["__main__"]
        vars(script).update(getattr(function, "__globals__", {}), __name__="__main__", __spec__=None)


def die_with(parent: int) -> None:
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
