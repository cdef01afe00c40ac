"""The isolated process. `isolation.run_isolated` starts it."""

import contextlib
import ctypes
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from typing import IO

import cloudpickle

from rank0util import codec
from rank0util.codec.classes import SCRIPT_NAMES
from rank0util.devices.pinning import pinned
from rank0util.ranks.failure import summarise

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_EXIT = 5.0


def main(job: IO[bytes]) -> None:
    parent, descriptor, device, dtype, title = pickle.load(job)
    _die_with(parent)
    if dtype is not None:
        sys.modules["torch"].set_default_dtype(dtype)
    os.set_inheritable(descriptor, False)
    try:
        with job:
            function, args, kwargs = pickle.load(job)
            os.ftruncate(job.fileno(), 0)  # The parent still has the file open, and it is in memory.
        _stand_in_for_the_script(function)
        with pinned(device, title):
            encoded = codec.encode(function(*args, **kwargs), home=function)
    except BaseException as error:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
        encoded = codec.encode(pickled, {"traceback": f"{summarise(error)}\n\n{traceback.format_exc()}"})
    with open(descriptor, "wb", buffering=0) as answer:
        encoded.write_to(answer)
    # Python waits at exit for any thread or process that the work left running.
    deadline = threading.Timer(_SECONDS_TO_EXIT, os._exit, (0,))
    deadline.daemon = True
    deadline.start()


def _stand_in_for_the_script(function: object) -> None:
    """Let pickle find the script's helpers by name, as a pool of workers inside the function needs."""
    if getattr(function, "__module__", None) in SCRIPT_NAMES:
        script = sys.modules["__mp_main__"] = sys.modules["__main__"]
        vars(script).update(getattr(function, "__globals__", {}), __name__="__main__")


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
