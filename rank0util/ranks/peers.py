"""The ranks that this one has met, so that a death between two calls does not pass for lateness.

On this machine a rank's process shows whether it lives. Each rank elsewhere keeps one idle connection to the
first rank, which its kernel closes when it dies. No thread serves these, so a rank that is busy never seems
dead. They carry no keep-alive probes, with which a break in the network would look like a death hours later.
"""

import contextlib
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any

from rank0util.base.context import after_fork, unobserved
from rank0util.ranks.presence import is_running
from rank0util.ranks.slurm import ended_tasks
from rank0util.ranks.sockets import outward_address
from rank0util.ranks.topology import RankInfo

_CONNECT_SECONDS = 2.0
_GREETING_BYTES = 64


class Peers:
    """Of one set of ranks at one store. A connection that could not be made says nothing of its rank."""

    def __init__(self, place: object) -> None:
        self.place = place
        self.invitation: Sequence[Any] | None = None
        """The first rank's host and port, and the word with which a rank greets it there."""
        self._pids: dict[int, int] = {}
        self._lines: dict[int, socket.socket] = {}
        self._listener: socket.socket | None = None

    def invite(self, own: RankInfo, arrived: Mapping[int, RankInfo], store_host: str | None) -> None:
        """On the first rank, once all have come."""
        self._pids = {
            rank: info.pid for rank, info in arrived.items() if info.process_table == own.process_table
        }
        if self._listener or len(self._pids) == len(arrived):
            return
        with contextlib.suppress(OSError), unobserved():
            one_machine = all(info.machine == own.machine for info in arrived.values())
            if host := "127.0.0.1" if one_machine else outward_address(store_host):
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                self._listener = socket.create_server((host, 0), family=family, backlog=len(arrived))
                self._listener.setblocking(False)
                self.invitation = [host, self._listener.getsockname()[1], os.urandom(8).hex()]

    def follow(self, rank: int, first: int, pid: int | None, invitation: Sequence[Any] | None) -> None:
        """On any other rank, while the first is still in the call."""
        self._pids = {first: pid} if pid else {}
        if pid or not invitation or invitation == self.invitation:
            return
        self.close()
        host, port, word = self.invitation = invitation
        with contextlib.suppress(OSError), unobserved():
            line = socket.create_connection((host, port), _CONNECT_SECONDS)
            line.sendall(f"{word} {rank}".encode())
            line.setblocking(False)
            self._lines[first] = line

    def ended(self, ranks: Sequence[int]) -> list[int]:
        """Those of `ranks` that are known to have ended."""
        self._accept()
        tasks = ended_tasks()
        return [rank for rank in ranks if rank in tasks or self._has_ended(rank)]

    def close(self) -> None:
        for own in filter(None, [self._listener, *self._lines.values()]):
            own.close()
        self._listener, self._lines = None, {}

    def _has_ended(self, rank: int) -> bool:
        return not is_running(self._pids[rank]) if rank in self._pids else _is_closed(self._lines.get(rank))

    def _accept(self) -> None:
        """Connections stay in the kernel's queue until a rank is late, and get a quarter of our files."""
        while self._listener and self.invitation and len(self._lines) < os.sysconf("SC_OPEN_MAX") // 4:
            try:
                line, _ = self._listener.accept()
            except OSError:
                return
            line.settimeout(_CONNECT_SECONDS)
            word = rank = ""
            with contextlib.suppress(OSError, ValueError):
                word, rank = line.recv(_GREETING_BYTES).decode().split()
            if word == self.invitation[2]:
                line.setblocking(False)
                self._lines[int(rank)] = line
            else:
                line.close()


_peers: dict[tuple[int, ...], Peers] = {}


def peers_at(members: Sequence[int], place: object) -> Peers:
    """In a new group or at another server, other processes may have the same ranks.

    But the ranks that have met at a server are those that go on to make a group.
    """
    peers = _peers.setdefault(tuple(members), Peers(place))
    if isinstance(peers.place, tuple) and not isinstance(place, tuple):
        peers.place = place
    if peers.place != place:
        peers.close()
        peers = _peers[tuple(members)] = Peers(place)
    return peers


def _is_closed(line: socket.socket | None) -> bool:
    try:
        return line is not None and not line.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return isinstance(error, ConnectionResetError)


def _forget() -> None:
    """A forked child would keep a dead rank's connections open."""
    for peers in _peers.values():
        peers.close()
    _peers.clear()


after_fork(_forget)
