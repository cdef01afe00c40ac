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
from rank0util.devices.pinning import pinned
from rank0util.ranks.failure import summarise

_PR_SET_PDEATHSIG = 1


def main(job: IO[bytes]) -> None:
    parent, descriptor, device, title = pickle.load(job)
    _die_with(parent)
    os.set_inheritable(descriptor, False)
    try:
        with job:
            function, args, kwargs = pickle.load(job)
            os.ftruncate(job.fileno(), 0)  # The parent still has the file open, and it is in memory.
        with pinned(device, title):
            encoded = codec.encode(function(*args, **kwargs), home=function)
    except BaseException as error:
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
        encoded = codec.encode(pickled, {"traceback": f"{summarise(error)}\n\n{traceback.format_exc()}"})
    with open(descriptor, "wb", buffering=0) as answer:
        encoded.write_to(answer)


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
