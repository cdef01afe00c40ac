"""The rendezvous: every rank hands the first rank a card through the store, and gets one reply in its place.

The first rank opens the roll by posting a random token, under which all else is filed. So nothing that an
earlier call or a killed attempt left in the store can be mistaken for a message, and ranks need not count
their calls. A call that succeeds deletes every key that it wrote.
"""

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rank0util.errors import CoordinationError
from rank0util.ranks import identity
from rank0util.ranks.failure import Failure, lost, name_ranks
from rank0util.ranks.store import Store, StoreAddress
from rank0util.ranks.topology import RankInfo
from rank0util.ranks.waiting import Reminder, poll

T = TypeVar("T")

# How long a rank that has answered the rendezvous may then take over a step that needs no work.
STEP_TIMEOUT = 60.0


class Rendezvous:
    """One rank's side of one rendezvous. The first rank calls `collect` and `reply`; the others `answer`."""

    def __init__(self, venue: StoreAddress, title: str, join_timeout: float) -> None:
        self.store = Store(venue, title)
        self.token = os.urandom(8).hex() if venue.rank == venue.first else ""
        self.cards: dict[int, RankInfo] = {}
        self._venue = venue
        self._title = title
        self._join_timeout = join_timeout
        self._reminder = Reminder(title, venue.rank)
        self._watched: dict[int, int] = {}

    def collect(self, card: RankInfo) -> None:
        """Fill `cards`, in the order of the members. After an error it holds those who came."""
        if not self.poll(self.store.connect, self._join_timeout, lambda: self._reminder.tick("the store")):
            raise CoordinationError(
                f"{self._title}: the launcher's store at {self._venue.address} did not answer within "
                f"join_timeout={self._join_timeout:g} s. Check MASTER_ADDR and MASTER_PORT."
            )
        self.cards[self._venue.rank] = card
        self.store.write("open", json.dumps([self.token, card.process_table, card.pid]).encode())

        def take_all() -> bool:
            absent = self._absent()
            found = self.store.read_all([self._slot(rank) for rank in absent])
            for rank, text in zip(absent, found or [], strict=False):
                self._file(rank, text)
            return found is not None

        def look_around() -> None:
            self._take_stock()
            self.check()
            if absent := self._absent():
                self._reminder.tick(f"{name_ranks(absent)} to make the same call")

        if not self.poll(take_all, self._join_timeout, look_around):
            self._take_stock()
            if absent := self._absent():
                raise self._missed(absent)
        self.cards = {rank: self.cards[rank] for rank in self._venue.members}

    def reply(self, replies: Mapping[int, Mapping[str, Any]], payload: bytes = b"") -> None:
        self.store.delete("open")
        self.store.write_all(
            (self._slot(rank), json.dumps(reply).encode() + b"\n" + payload)
            for rank, reply in replies.items()
        )

    def pids_seen_by(self, rank: int, peers: list[int]) -> list[tuple[int, int]]:
        """Those of `peers` whose processes `rank` can watch. It does if they come in its reply as "watch"."""
        table = self.cards[rank].process_table
        return [(peer, self.cards[peer].pid) for peer in peers if self.cards[peer].process_table == table]

    def tell_all(
        self, reply: Mapping[str, Any], payload: bytes = b"", *, patience: float = STEP_TIMEOUT
    ) -> None:
        """End the call through the store. This process may host it, so it stays until all have read."""
        others = [rank for rank in self.cards if rank != self._venue.rank]
        self.reply({rank: {**reply, "last": True} for rank in others}, payload)

        def excuse_the_dead() -> None:
            for rank in self._dead():
                if self.store.read(self._slot(rank)):
                    self.store.delete(self._slot(rank))
                    self.store.add(f"{self.token}/done", 1)

        self.poll(lambda: self.store.add(f"{self.token}/done", 0) >= len(others), patience, excuse_the_dead)
        self.store.delete(f"{self.token}/done")

    def call_off(self, failure: Failure, patience: float) -> None:
        """Fail the call for every rank that has come."""
        if self.cards:
            self._take_stock()
            self.tell_all({"failure": failure}, patience=patience)
            self.store.delete(f"{self.token}/left")

    def answer(self, card: RankInfo) -> tuple[dict[str, Any], bytes]:
        """Hand in `card`, and return the reply with its payload."""
        first, handed_in = self._venue.first, json.dumps(card).encode()

        def join() -> bool:
            return self._join(handed_in, card.process_table)

        def replied() -> bytes | None:
            text = self.store.read(self._slot(self._venue.rank))
            return None if text == handed_in else text

        def look_around() -> None:
            # What we joined may have been left open by an attempt that was killed.
            join()
            if not replied():
                self._check_processes()
            self._reminder.tick(f"rank {first} to finish the rendezvous")

        waiting_for = f"rank {first} to make the same call"
        joined = self.poll(join, self._join_timeout, lambda: self._reminder.tick(waiting_for))
        # The first rank's own deadline started no later than now, and only it can name the absent.
        text = joined and self.poll(replied, self._join_timeout + STEP_TIMEOUT / 4, look_around)
        if not text:
            raise self._missed([first])
        head, _, payload = text.partition(b"\n")
        reply: dict[str, Any] = json.loads(head)
        self.store.delete(self._slot(self._venue.rank))
        self._watched.update(reply.get("watch", ()))
        if reply.get("last"):
            token, self.token = self.token, ""
            with contextlib.suppress(CoordinationError):
                self.store.add(f"{token}/done", 1)
        return reply, payload

    def leave(self, failure: Failure) -> None:
        """Tell the ranks that still look at the store that this one is gone."""
        if self.token:
            with contextlib.suppress(CoordinationError):
                self.store.write(f"{self.token}/left", json.dumps(failure).encode())
                self.store.add(f"{self.token}/done", 1)

    def check(self) -> None:
        """Raise if a rank has left, or has died on this machine."""
        if text := self.store.read(f"{self.token}/left"):
            raise Failure(*json.loads(text)).error()
        self._check_processes()

    def poll(
        self, attempt: Callable[[], T | None], seconds: float, now_and_then: Callable[[], None]
    ) -> T | None:
        return poll(attempt, seconds=seconds, ranks=len(self._venue.members), now_and_then=now_and_then)

    def _slot(self, rank: int) -> str:
        return f"{self.token}/rank/{rank}"

    def _join(self, card: bytes, own_process_table: str) -> bool:
        try:
            text = self.store.read("open") if self.store.connect() else None
        except CoordinationError:
            # The server of a group that the user has just destroyed can outlive it by a moment.
            if self.token or not self._venue.temporary:
                raise
            self.store.close()
            return False
        if text is None:
            return False
        token, process_table, pid = json.loads(text)
        if token != self.token:
            if self.token:
                self.store.delete(self._slot(self._venue.rank))
            self.token = token
            self.store.write(self._slot(self._venue.rank), card)
            visible = process_table == own_process_table and _exists(pid)
            self._watched = {self._venue.first: pid} if visible else {}
        return True

    def _take_stock(self) -> None:
        """File the cards that have come so far."""
        for rank in self._absent():
            if text := self.store.read(self._slot(rank)):
                self._file(rank, text)

    def _file(self, rank: int, text: bytes) -> None:
        card = self.cards[rank] = RankInfo(*json.loads(text))
        if card.process_table == self.cards[self._venue.rank].process_table:
            self._watched[rank] = card.pid

    def _check_processes(self) -> None:
        if dead := self._dead():
            raise lost(self._title, dead[0]).error()

    def _dead(self) -> list[int]:
        return [rank for rank, pid in self._watched.items() if not _exists(pid) or _is_zombie(pid)]

    def _absent(self) -> list[int]:
        return [rank for rank in self._venue.members if rank not in self.cards]

    def _missed(self, absent: list[int]) -> Exception:
        return Failure(
            "coordination",
            f"{self._title}: {name_ranks(absent)} did not arrive within "
            f"join_timeout={self._join_timeout:g} s. Every rank must make the call. "
            "Use .local(...) for a call that only some ranks make, or raise join_timeout for a slow one.",
        ).error()


def rank_info(call: str, arguments: Mapping[str, str | None], problem: str | None = None) -> RankInfo:
    compared = {name: digest for name, digest in arguments.items() if digest is not None}
    where = identity.machine(), identity.node(), identity.process_table()
    return RankInfo(call, compared, problem, *where, os.getpid())


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _is_zombie(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
