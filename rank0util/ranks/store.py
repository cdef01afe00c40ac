"""Finding the other ranks: the torch.distributed Store at which they meet.

The store is held by one attribute and nowhere else, so `close` really lets go of it even while a traceback
keeps frames alive. A store that stayed alive would break the user's `destroy_process_group` and re-init.
"""

import contextlib
import functools
import os
import socket
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from rank0util.base.errors import CoordinationError
from rank0util.ranks.failure import Failure
from rank0util.ranks.identity import default_group, launched_world
from rank0util.ranks.waiting import BlockingCalls, silence_limit

# A store server parses a long request in quadratic time, and drops a client that sends over 8 MiB.
_KEYS_A_REQUEST = 256
_BYTES_A_REQUEST = 32 << 10
_ABSENT = b"-"
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class StoreAddress:
    """Who takes part in a call, and where they meet: at `server`, or else at `group`'s store.

    `group` is a weak reference, or None for the default group. To hold a group would keep its store alive.
    """

    members: Sequence[int]
    rank: int
    group: Any = None
    server: tuple[str, int] | None = None

    @property
    def first(self) -> int:
        return self.members[0]

    @property
    def place(self) -> object:
        """Equal for calls that meet at the same server, or in the same group."""
        return self.server or self.group or weakref.ref(default_group())

    @property
    def temporary(self) -> bool:
        """Whether the first rank starts a store server for the call."""
        return self.server is not None and not store_survives_restarts()


def store_survives_restarts() -> bool:
    """Whether torchrun's agent hosts the store, which then still holds the keys of earlier attempts."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def find_store(reference: object) -> StoreAddress | None:
    """None when there is no other rank, or none that can be reached. `reference` is to the group."""
    if reference is not None or default_group() is not None:
        import torch.distributed as dist

        group = None if reference is None else _own_group(reference)
        # The MPI backend has no store.
        if dist.get_backend(group) != "mpi":
            members = range(dist.get_world_size()) if group is None else dist.get_process_group_ranks(group)
            return StoreAddress(members, dist.get_rank(), group=reference) if len(members) > 1 else None
        if group is not None:
            return None
    launched = launched_world()
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if launched.size == 1 or not host or not port:
        return None
    if not port.strip().isdecimal() or not 0 < int(port) < 65536:
        raise CoordinationError(f"MASTER_PORT={port!r} is not a port. Set it to a number from 1 to 65535.")
    return StoreAddress(range(launched.size), launched.rank, server=(host.strip("[]"), int(port)))


def _own_group(reference: object) -> Any:
    import torch.distributed as dist

    group = reference() if isinstance(reference, weakref.ref) else None
    with contextlib.suppress(ValueError):
        if group is not None and dist.get_rank(group) >= 0:
            return group
    raise CoordinationError(
        "this process is not a member of the group passed as group=, or that group was destroyed. "
        "Call the function only on the group's members, or call .local(...) here."
    )


class Store:
    """The few operations that we need. None waits for a key, and none waits long for the server.

    torch would wait for ever on a server that is stopped, or whose sockets a dead host's children keep open.
    `check_host` is called while the server is slow to answer, and may raise.
    """

    def __init__(self, address: StoreAddress, title: str, check_host: Callable[[], None]) -> None:
        self.host = address.server[0] if address.server else None
        self._address = address
        self._title = title
        self._check_host = check_host
        self._silence_limit = silence_limit(len(address.members))
        self._prefix = f"rank0util/2/{address.first}/"
        self._store: Any = None
        self._calls: BlockingCalls | None = None
        self.trouble: str | None = None
        """Why the store was lost, if it was."""

    @property
    def connected(self) -> bool:
        return self._store is not None

    def connect(self) -> bool:
        """Try once. False if nobody listens yet."""
        if self.connected:
            return True
        calls = self._calls = self._calls or BlockingCalls()
        if self._address.server is None:
            self._store, self.host = _borrow(self._address.group)
            return True
        host, port = self._address.server
        serve = self._address.temporary and self._address.rank == self._address.first
        if self._address.temporary:
            opening = functools.partial(_open, host, port, serve=serve)
        else:
            opening = functools.partial(_agent_store, host, port, os.getpid())
        try:
            self._store = calls.run(opening, _CONNECT_SECONDS + self._silence_limit, self._check_host)
        except (RuntimeError, OSError) as error:
            if isinstance(error, TimeoutError):
                self.close()
            if not serve:
                return False
            raise CoordinationError(
                f"{self._title}: rank 0 cannot start a store at {host}:{port} ({error}). "
                "Set MASTER_ADDR to rank 0's machine and MASTER_PORT to a port that is free there."
            ) from None
        return True

    def close(self) -> None:
        calls, self._store, self._calls = self._calls, None, None
        if calls is not None:
            calls.close()

    def read(self, key: str) -> bytes | None:
        # The one operation that returns a value if there is one, and neither waits nor writes if not.
        value: bytes = self._call("compare_set", self._prefix + key, _ABSENT, _ABSENT)
        return None if value == _ABSENT else value

    def read_all(self, keys: Sequence[str]) -> list[bytes] | None:
        """None unless every key is there."""
        full = [self._prefix + key for key in keys]
        batches = [full[start : start + _KEYS_A_REQUEST] for start in range(0, len(full), _KEYS_A_REQUEST)]
        if not all(self._call("check", batch) for batch in batches):
            return None
        return [value for batch in batches for value in self._call("multi_get", batch)]

    def write(self, key: str, value: bytes) -> None:
        self._call("set", self._prefix + key, value)

    def write_all(self, items: Iterable[tuple[str, bytes]]) -> None:
        batch: dict[str, bytes] = {}
        size = 0
        for key, value in items:
            batch[self._prefix + key] = value
            size += len(key) + len(value)
            if size >= _BYTES_A_REQUEST:
                self._call("multi_set", list(batch), list(batch.values()))
                batch, size = {}, 0
        if batch:
            self._call("multi_set", list(batch), list(batch.values()))

    def add(self, key: str, amount: int) -> int:
        return int(self._call("add", self._prefix + key, amount))

    def delete(self, key: str) -> None:
        self._call("delete_key", self._prefix + key)

    def _call(self, method: str, *arguments: object) -> Any:
        calls, limit = self._calls, self._silence_limit
        try:
            if calls is not None and self.connected:
                return calls.run(lambda: getattr(self._store, method)(*arguments), limit, self._check_host)
        except (RuntimeError, TimeoutError, AttributeError) as error:
            self.trouble = str(error).partition("\n")[0]
            self.close()
        except CoordinationError:
            self.trouble = "the first rank has died"
            self.close()
            raise
        raise Failure.coordination(
            f"{self._title}: rank {self._address.rank} lost the job's store ({self.trouble or 'closed'}). "
            "The process that hosts it, rank 0 or the launcher, has probably died or is stopped."
        ).error()


def _borrow(reference: object) -> tuple[Any, str | None]:
    """A group's store and its host. torch has no public way to get it in every version that we support."""
    from torch.distributed.distributed_c10d import _get_process_group_store

    owner: Any = default_group() if reference is None else _own_group(reference)
    store = innermost = _get_process_group_store(owner)
    while hasattr(innermost, "underlying_store"):
        innermost = innermost.underlying_store
    return store, getattr(innermost, "host", None)


@functools.lru_cache(maxsize=1)
def _agent_store(host: str, port: int, pid: int) -> Any:
    """Kept between calls: torchrun's server outlives us anyway, and each connection costs a DNS query."""
    return _open(host, port, serve=False)


def _open(host: str, port: int, *, serve: bool) -> Any:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    # TCPStore's own retries are slow, loud and deaf to Ctrl-C, so first see whether anyone listens.
    if not serve and not any(_listens(address, port) for address in _resolve(host)):
        raise ConnectionRefusedError
    store = TCPStore(
        host,
        port,
        is_master=serve,
        timeout=timedelta(seconds=_CONNECT_SECONDS),
        wait_for_workers=False,
        multi_tenant=True,
        use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
    )
    store.set_timeout(timedelta(minutes=5))
    return store


@functools.lru_cache(maxsize=1)
def _resolve(host: str) -> list[str]:
    """Remembered, so that thousands of ranks waiting for a late rank 0 do not flood the name server."""
    return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


def _listens(address: str, port: int) -> bool:
    try:
        with socket.create_connection((address, port), timeout=2) as probe:
            # On loopback a probe can be given the very port that it asks for, and meet itself.
            return bool(probe.getsockname() != probe.getpeername())
    except OSError:
        return False
