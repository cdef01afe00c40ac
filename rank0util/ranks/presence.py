"""How ranks that have no link yet learn that a peer has died, or has left a call before they reached it.

A rank that has to wait posts a notice in the store, renews it while it waits, and leaves it there if it gives
up. On its own machine its process shows whether it lives. Elsewhere the renewals do.
"""

import contextlib
import hashlib
import json
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from rank0util.base.errors import CoordinationError
from rank0util.base.files import open_without_waiting, replacing, user_id
from rank0util.ranks import identity
from rank0util.ranks.store import Store, StoreAddress, store_survives_restarts
from rank0util.ranks.topology import RankInfo
from rank0util.ranks.waiting import check_interval, silence_limit

_RENEWALS_A_LIMIT = 10


class Notice(NamedTuple):
    info: RankInfo
    waiting: bool
    posted_at: float


class Presence:
    """This rank's notice, and its view of the others'.

    A temporary store exists only while the first rank is in the call. Notices then also go to files in the
    temporary directory, which reach the ranks on the same machine.
    """

    def __init__(self, address: StoreAddress, store: Store) -> None:
        self._address = address
        self._store = store
        self._silence_limit = silence_limit(len(address.members))
        self._posted_at: float | None = None
        self._unchanged: dict[int, tuple[bytes | None, int]] = {}

    def post(self, info: RankInfo, *, waiting: bool, to_file: bool = True) -> None:
        """Post or renew the notice. A rank that is not `waiting` has given up."""
        now, first_time = time.monotonic(), self._posted_at is None
        if waiting and self._posted_at and now - self._posted_at < self._silence_limit / _RENEWALS_A_LIMIT:
            return
        self._posted_at, text = now, json.dumps(Notice(info, waiting, time.time())).encode()
        if self._address.temporary and to_file and (first_time or not waiting):
            with contextlib.suppress(OSError), replacing(self._file(self._address.rank), 0o600) as file:
                file.write(text)
        if self._store.connected:
            with contextlib.suppress(CoordinationError):
                self._store.write(_key(self._address.rank), text)

    def withdraw(self, *, earlier: bool = False) -> None:
        """Remove the notice of this call, or one that an `earlier` call may have left."""
        posted, self._posted_at = self._posted_at, None
        self.discard_file(self._address.rank)
        if (posted or earlier) and self._store.connected:
            self._store.delete(_key(self._address.rank))

    def discard_file(self, rank: int) -> None:
        if self._address.temporary:
            with contextlib.suppress(OSError):
                self._file(rank).unlink()

    def read(self, rank: int) -> Notice | None:
        """The notice of `rank`, unless an earlier job or attempt may have left it."""
        text = None
        if self._address.temporary:
            with contextlib.suppress(OSError), open_without_waiting(self._file(rank)) as file:
                text = file.read() if os.fstat(file.fileno()).st_uid == user_id() else None
        elif self._store.connected:
            text = self._store.read(_key(rank))
        try:
            info, waiting, posted_at = json.loads(text or b"")
            notice = Notice(RankInfo(*info), waiting, posted_at)
        except (ValueError, TypeError):
            return None
        if not self._address.temporary and not store_survives_restarts():
            return notice
        return notice if notice.info.machine == identity.machine() and posted_at > _started_at() else None

    def is_gone(self, rank: int, pid: int | None) -> bool:
        """Whether a rank that should be waiting has died. Ask once every `check_interval`."""
        if pid is not None:
            return not is_running(pid)
        if rank == self._address.first:  # It may be making the key, and hold the GIL for long.
            return False
        text, (before, looks) = self._store.read(_key(rank)), self._unchanged.get(rank, (None, 0))
        self._unchanged[rank] = text, (looks := looks + 1 if text == before else 0)
        return looks * check_interval(len(self._address.members)) > self._silence_limit

    def _file(self, rank: int) -> Path:
        job = hashlib.sha256(repr((user_id(), self._address.server)).encode()).hexdigest()[:16]
        return Path(tempfile.gettempdir(), f"rank0util-{job}-rank-{rank}")


def is_running(pid: int) -> bool:
    return _status(pid) not in ("dead", "zombie")


def is_stopped(pid: int) -> bool:
    return _status(pid) == "stopped"


def _status(pid: int) -> str:
    import psutil

    try:
        return psutil.Process(pid).status()
    except psutil.ZombieProcess:
        return "zombie"
    except psutil.Error:
        return "unknown" if psutil.pid_exists(pid) else "dead"
    except OSError:  # There is no /proc.
        return "unknown"


def _started_at() -> float:
    """When this process started, by `time.time`."""
    import psutil

    started = psutil.Process().create_time()
    if hasattr(time, "CLOCK_BOOTTIME"):  # Linux rounds its boot time down to a second.
        started += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return started


def _key(rank: int) -> str:
    return f"notice/{rank}"
