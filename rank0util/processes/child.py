"""A child process that takes tasks: the isolated one, or a worker for shards.

It is a new interpreter that does not import the script, which therefore needs no main guard.
"""

import contextlib
import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rank0util import codec
from rank0util.base import limits
from rank0util.base.context import unobserved
from rank0util.base.errors import ComputeError
from rank0util.processes import inside
from rank0util.processes.job import Job
from rank0util.ranks import SharedBuffer

_WAKE_SECONDS = 0.1
_SECONDS_TO_EXIT = 5.0
# The parent's search path comes first, so that the child finds this package and the user's where we did.
_BOOTSTRAP = """
import json, sys
sys.path[:], sys.argv[:], *given = json.loads(sys.argv[1])
from rank0util.processes.inside import serve
serve(*given)
"""


class WorkerOptions(NamedTuple):
    lean: bool = False
    """For our own scans, which need neither BLAS threads nor the state of the user's modules."""
    may_fork: bool = False
    """For our own command, whose process has no library's threads or devices unless it has loaded torch.

    A forked worker imports nothing again, which from a shared file system takes long.
    """


class Child:
    """One task at a time, so that a death points to one task. `name` is what messages call the process.

    One that is suspended for `patience` seconds is given up. `check` is called while it is waited for.
    """

    def __init__(
        self,
        job: Job,
        name: str,
        environment: Mapping[str, str],
        *,
        patience: float = math.inf,
        check: Callable[[], object] = lambda: None,
        forks: bool = False,
    ) -> None:
        import psutil

        self._job: Job | None = job
        self._name, self._patience, self._check = name, patience, check
        self._kills_before, self._running_at = limits.oom_kill_count(), time.monotonic()
        self._task: Any = None
        self._socket, theirs = socket.socketpair()
        with theirs:
            given = theirs.fileno(), os.getpid()
            if forks:
                self._process = psutil.Process(os.fork() or inside.serve(*given, is_fork=True))
            else:
                words = [
                    *["-O"] * sys.flags.optimize,
                    "-c",
                    _BOOTSTRAP,
                    json.dumps([list(map(str, sys.path)), sys.argv, *given]),
                ]
                with unobserved():
                    self._process = psutil.Popen(
                        [sys.executable, "-u", *words],
                        env=environment,
                        stdin=subprocess.DEVNULL,
                        pass_fds=given[:1],
                    )
        self._socket.setblocking(False)
        # If memory runs out, the kernel should take the child, which can be reported, and not a rank.
        with contextlib.suppress(OSError):
            Path(f"/proc/{self._process.pid}/oom_score_adj").write_text("1000")

    def submit(self, task: object) -> None:
        """Returns at once, so that children start side by side. `poll` does the rest."""
        self._task = (task,)
        if self._job is None:
            self._send(self._task)

    def poll(self) -> SharedBuffer | None:
        """The task's encoded result, if it has come.

        Raises what the task raised, or how the process ended.
        """
        while _is_ready([self._socket], 0) or self._look_after():
            size = int.from_bytes(self._fill(bytearray(8)), "little")
            answer = SharedBuffer.filled(size, self._fill)  # type: ignore[arg-type]
            if not (request := codec.summary_of(answer.buffer).header.get(inside.REQUEST)):
                return answer
            content = codec.decode(answer.buffer, allow_pickle=False).value
            if request == "failed":
                raise inside.RemoteError(*content).rebuilt(f"the work failed in {self._name}")
            assert self._job is not None
            if request == "ready":
                self._job = None
                self._send(self._task)
            else:
                self._send(self._job.pickled if request == "job" else self._job.values_of(content))
        return None

    def result(self) -> SharedBuffer:
        while (answer := self.poll()) is None:
            wait([self])
        return answer

    def close(self, *, at_once: bool = True) -> None:
        """Unless `at_once`, it has a moment to flush its files."""
        import psutil

        self._socket.close()
        with contextlib.suppress(psutil.Error):
            with contextlib.suppress(psutil.TimeoutExpired):
                self._process.wait(0 if at_once else _SECONDS_TO_EXIT)
            descendants = self._process.children(recursive=True)
            for process in self._process, *descendants:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self._process.wait()

    def _look_after(self) -> bool:
        """Raise if the process has ended or stays suspended. Its own children may keep the socket open."""
        import psutil

        self._check()
        try:
            with unobserved():
                status = self._process.status()
        except psutil.NoSuchProcess:
            status = psutil.STATUS_ZOMBIE
        if status == psutil.STATUS_ZOMBIE and not _is_ready([self._socket], 0):
            raise self._ended()
        if status != psutil.STATUS_STOPPED:
            self._running_at = time.monotonic()
        elif time.monotonic() - self._running_at > self._patience:
            raise ComputeError(
                f"{self._name} (process {self._process.pid}) was suspended, and did not resume within "
                f"join_timeout={self._patience:g} s"
            )
        return False

    def _ended(self) -> ComputeError:
        return ComputeError(
            f"{self._name} {_describe_exit(int(self._process.wait() or 0), self._kills_before)}"
        )

    def _send(self, message: object) -> None:
        import cloudpickle

        payload = message if type(message) is bytes else cloudpickle.dumps(message)
        for piece in len(payload).to_bytes(8, "little"), payload:
            self._move(memoryview(piece), self._socket.send)

    def _fill(self, buffer: bytearray | memoryview) -> bytearray | memoryview:
        self._move(memoryview(buffer), self._socket.recv_into)
        return buffer

    def _move(self, view: memoryview, step: Callable[[memoryview], int]) -> None:
        while view:
            try:
                if not (size := step(view)):
                    raise ConnectionError
                view = view[size:]
            except BlockingIOError:
                if not _is_ready([self._socket], _WAKE_SECONDS, to_send=step == self._socket.send):
                    self._look_after()
            except ConnectionError:
                raise self._ended() from None


def wait(children: Sequence[Child]) -> None:
    """Until one of them has something to say, or for a moment."""
    _is_ready([child._socket for child in children], _WAKE_SECONDS)


def _is_ready(sockets: Sequence[socket.socket], seconds: float, *, to_send: bool = False) -> bool:
    poller = select.poll()  # `select` fails in a process with over 1,024 open files.
    for each in sockets:
        poller.register(each, select.POLLOUT if to_send else select.POLLIN)
    return bool(poller.poll(1000 * seconds))


def _describe_exit(code: int, kills_before: int | None) -> str:
    if code >= 0:
        return f"exited with code {code} and no result. Its own output may say why."
    names = {member.value: member.name for member in signal.Signals}
    killed = f"was killed by {names.get(-code, f'signal {-code}')}"
    if code != -signal.SIGKILL:
        return f"{killed}. Memory is an unlikely cause: the kernel uses SIGKILL for that."
    advice = "Give the job more memory, or process less at a time."
    kills = limits.oom_kill_count()
    if kills is None or kills_before is None:
        return f"{killed}. Running out of memory is the usual cause, but this system does not say. {advice}"
    if kills > kills_before:
        return (
            f"{killed}. It most likely ran out of memory: the kernel counted an OOM kill meanwhile. {advice}"
        )
    return (
        f"{killed}. Memory is an unlikely cause: the kernel counted no OOM kill. "
        "Look for a person, a scheduler or a memory watchdog that sent the signal."
    )
