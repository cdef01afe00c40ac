"""Finding the other ranks: the torch.distributed Store at which they meet.

The store is held by one attribute and nowhere else, so `close` really lets go of it even while a traceback
keeps frames alive. A store that stayed alive would break the user's `destroy_process_group` and re-init.
"""

import contextlib
import functools
import os
import socket
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from rank0util.errors import CoordinationError
from rank0util.ranks.failure import Failure
from rank0util.ranks.identity import default_group, launched_world

# A store server parses a long request in quadratic time, and drops a client that sends over 8 MiB.
_KEYS_A_REQUEST = 256
_BYTES_A_REQUEST = 32 << 10
_ABSENT = b"-"
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class StoreAddress:
    """Who takes part in a call, and where they meet: at `address`, or else at `group`'s store.

    `group` is a weak reference, or None for the default group. To hold a group would keep its store alive.
    """

    members: Sequence[int]
    rank: int
    group: Any = None
    address: tuple[str, int] | None = None

    @property
    def first(self) -> int:
        return self.members[0]

    @property
    def temporary(self) -> bool:
        """Whether the first rank starts a store server for the call."""
        return self.address is not None and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def find_venue(reference: object) -> StoreAddress | None:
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
    return StoreAddress(range(launched.size), launched.rank, address=(host.strip("[]"), int(port)))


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
    """The few operations that we need. None of them waits for a key: `Store.wait` would defer Ctrl-C."""

    def __init__(self, venue: StoreAddress, title: str) -> None:
        self.host = venue.address[0] if venue.address else None
        self._venue = venue
        self._title = title
        self._prefix = f"rank0util/1/{venue.first}/"
        self._store: Any = None

    def connect(self) -> bool:
        """Try once. False if nobody listens yet."""
        if self._store is not None:
            return True
        if self._venue.address is None:
            self._store, self.host = _borrow(self._venue.group)
            return True
        host, port = self._venue.address
        serve = self._venue.temporary and self._venue.rank == self._venue.first
        try:
            if self._venue.temporary:
                self._store = _open(host, port, serve=serve)
            else:
                self._store = _agent_store(host, port, os.getpid())
        except (RuntimeError, OSError) as error:
            if not serve:
                return False
            raise CoordinationError(
                f"{self._title}: rank 0 cannot start a store at {host}:{port} ({error}). "
                "Set MASTER_ADDR to rank 0's machine and MASTER_PORT to a port that is free there."
            ) from None
        return True

    def close(self) -> None:
        self._store = None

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
        reason = "it is closed"
        try:
            if self._store is not None:
                return getattr(self._store, method)(*arguments)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
        raise Failure(
            "coordination",
            f"{self._title}: rank {self._venue.rank} lost the job's store ({reason}). "
            "The process that hosts it, rank 0 or the launcher, has probably died; see its log.",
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
