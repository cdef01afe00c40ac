"""The rendezvous: every rank hands the first its `RankInfo` through the store, and gets one reply for it.

The first rank opens it by posting a random token, under which the messages are filed. So nothing that an
earlier call or a killed attempt left in the store is mistaken for one. A call that succeeds deletes every key
that it wrote.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rank0util.base.errors import CoordinationError
from rank0util.ranks import identity
from rank0util.ranks.failure import Failure, lost, name_ranks
from rank0util.ranks.history import given_up, history_with
from rank0util.ranks.peers import peers_at
from rank0util.ranks.presence import Presence, is_running
from rank0util.ranks.store import Store, StoreAddress, store_survives_restarts
from rank0util.ranks.topology import MissedCall, RankInfo
from rank0util.ranks.waiting import STEP_TIMEOUT, Reminder, check_interval, poll

T = TypeVar("T")


class Rendezvous:
    """One rank's side of one rendezvous. The first rank calls `collect` and `reply`; the others `join`."""

    def __init__(
        self, address: StoreAddress, title: str, call: str, join_timeout: float, *, per_node: bool
    ) -> None:
        self._history = history_with(address.members)
        self._peers = peers_at(address.members, address.place)
        where = identity.machine(), identity.node(), identity.process_table(), os.getpid()
        missed = list(self._history.missed.values())
        self.info = RankInfo(call, {}, None, *where, number=self._history.next_number, missed=missed)
        self.token = os.urandom(8).hex() if address.rank == address.first else ""
        self.arrived: dict[int, RankInfo] = {}
        self.watched: dict[int, int | None] = {}
        """The ranks whose death `check` reports, each with its process id if that can be seen from here."""
        self._address, self._title, self._per_node = address, title, per_node
        self.join_timeout = join_timeout
        self._met = False
        self._checked_at = time.monotonic()
        self._record_as_missed(f"{self._title} was interrupted.")
        self.store = Store(address, title, self._check_first_rank)
        self._presence = Presence(address, self.store)
        self._reminder = Reminder(title, address.rank)

    def describe_call(self, **fields: Any) -> None:
        """Fill in more of `info`."""
        self.info = self.info._replace(**fields)
        self._record_as_missed(f"{self._title} was interrupted.")

    def collect(self) -> None:
        """Fill `arrived`, in the order of the members. After an error it holds those who came."""
        if not self.poll(self.store.connect, self.join_timeout, lambda: self._reminder.tick("the store")):
            raise CoordinationError(
                f"{self._title}: the launcher's store at {self._address.server} did not answer within "
                f"join_timeout={self.join_timeout:g} s. Check MASTER_ADDR and MASTER_PORT."
            )
        self.arrived[self._address.rank] = self.info
        self.store.write("open", json.dumps([self.token, self.info]).encode())

        def take_all() -> bool:
            absent = self._absent()
            found = self.store.read_all([self._slot(rank) for rank in absent])
            for rank, text in zip(absent, found or [], strict=False):
                self._admit(rank, text)
            return found is not None and not self._absent()

        def check() -> None:
            self._admit_newcomers()
            self._check_not_late(self.arrived)
            for rank in (absent := self._absent()):
                self._check_notice(rank)
            self.check()
            self._check_not_ended(absent)
            if absent:
                self._reminder.tick(f"{name_ranks(absent)} to make the same call")

        if not self.poll(take_all, self.join_timeout, check):
            self._admit_newcomers()
        self._check_not_late(self.arrived)
        if absent := self._absent():
            raise self._timed_out(absent)
        self.arrived = {rank: self.arrived[rank] for rank in self._address.members}
        self._peers.invite(self.info, self.arrived, self.store.host)
        self._note_meeting(self._agreed_number())

    def reply(self, replies: Mapping[int, Mapping[str, Any]], payload: bytes = b"") -> None:
        self.store.delete("open")
        common = {"number": self._agreed_number(), "invitation": self._peers.invitation}
        self.store.write_all(
            (self._slot(rank), json.dumps({**reply, **common}).encode() + b"\n" + payload)
            for rank, reply in replies.items()
        )

    def pids_seen_by(self, rank: int, peers: list[int]) -> list[tuple[int, int | None]]:
        """The items of `watched` with which `rank` would watch `peers`."""
        return [(peer, _visible_pid(self.arrived[peer], self.arrived[rank])) for peer in peers]

    def reply_to_all(self, reply: Mapping[str, Any], seconds: float, payload: bytes = b"") -> None:
        """End the call through the store. This process may host it, so it stays until all have read."""
        others = [rank for rank in self._in_this_call() if rank != self._address.rank]
        self.reply({rank: {**reply, "last": True} for rank in others}, payload)

        def count_the_dead_as_done() -> None:
            for rank in others:
                if self._presence.is_gone(rank, self.watched.get(rank)) and self.store.read(self._slot(rank)):
                    self.store.delete(self._slot(rank))
                    self.store.add(f"{self.token}/done", 1)

        self.poll(
            lambda: self.store.add(f"{self.token}/done", 0) >= len(others), seconds, count_the_dead_as_done
        )
        self.store.delete(f"{self.token}/done")

    def cancel(self, failure: Failure, seconds: float) -> None:
        """On the first rank: fail the call for every rank that has come, or comes later."""
        try:
            if self.arrived:
                self._admit_newcomers()
                self.reply_to_all({"failure": failure}, seconds)
                self.store.delete(f"{self.token}/left")
        finally:
            self._leave_notice(failure)

    def join(self) -> tuple[dict[str, Any], bytes]:
        """Hand in `info`, and return the first rank's reply with its payload."""
        first, rank, handed_in = self._address.first, self._address.rank, json.dumps(self.info).encode()

        def replied() -> bytes | None:
            text = self.store.read(self._slot(rank))
            return None if text == handed_in else text

        def check() -> None:
            self._presence.post(self.info, waiting=True)
            # What we joined may have been left open by an attempt that was killed.
            if self.token and (replied() or (self._hand_in(handed_in, rejoining=True) and replied())):
                return
            self._check_notice(first)
            self._check_first_rank()
            self._check_not_ended([first])
            self._reminder.tick(
                f"rank {first} to {'finish the rendezvous' if self.token else 'make the same call'}"
            )

        joined = self.poll(lambda: self._hand_in(handed_in), self.join_timeout, check)
        # The first rank's own deadline started no later than now, and only it can name the absent.
        text = joined and self.poll(replied, self.join_timeout + STEP_TIMEOUT / 4, check)
        if not text:
            raise self._timed_out([first])
        head, _, payload = text.partition(b"\n")
        reply: dict[str, Any] = json.loads(head)
        if "late" in reply:  # The slot stays, since the first rank is still reading the slots.
            self.token = self._history.used_token = ""
            raise self._too_late(MissedCall(*reply["late"]), first)
        self.store.delete(self._slot(rank))
        self._note_meeting(reply["number"])
        self._peers.follow(rank, first, self.watched.get(first), reply["invitation"])
        self.watched = dict(reply.get("watch", ()))
        if reply.get("last"):
            token, self.token = self.token, ""
            with contextlib.suppress(CoordinationError):
                self.store.add(f"{token}/done", 1)
        return reply, payload

    def leave(self, failure: Failure) -> None:
        """Tell the ranks that still look at the store, and those that have yet to, that this one is gone."""
        self._leave_notice(failure)
        if self.token:
            with contextlib.suppress(CoordinationError):
                self.store.write(f"{self.token}/left", json.dumps(failure).encode())
                self.store.add(f"{self.token}/done", 1)

    def check(self) -> None:
        """Show that this rank lives, and raise if another has left or a `watched` one has died."""
        if time.monotonic() - self._checked_at < 0.9 * check_interval(len(self._address.members)):
            return
        self._checked_at = time.monotonic()
        self._check_first_rank()
        self._presence.post(self.info, waiting=True, to_file=not self._met)
        if text := self.store.read(f"{self.token}/left"):
            raise Failure(*json.loads(text)).error()
        for rank, pid in list(self.watched.items()):
            if self._presence.is_gone(rank, pid):
                self._presence.discard_file(rank)
                raise lost(self._title, rank).error()

    def close(self) -> None:
        """Let go of the store. The notice of a rank that gave up stays."""
        try:
            with contextlib.suppress(CoordinationError):
                if self._met:
                    self._presence.withdraw()
        finally:
            self.store.close()

    def poll(
        self, attempt: Callable[[], T | None], seconds: float, check: Callable[[], None] = lambda: None
    ) -> T | None:
        return poll(attempt, seconds=seconds, ranks=len(self._address.members), check=check)

    def _hand_in(self, info: bytes, *, rejoining: bool = False) -> bool:
        """Whether the first rank has opened this call's rendezvous, and has our `info`."""
        try:
            text = self.store.read("open") if self.store.connect() else None
            if text is None:
                return False
            token, fields = json.loads(text)
            if token == self._history.used_token:
                return bool(token == self.token)
            first = RankInfo(*fields)
            self.store.write(f"{token}/rank/{self._address.rank}", info)
        except CoordinationError:
            # A temporary store of an earlier call, or of a group that was just destroyed, has closed.
            if rejoining or not self._address.temporary:
                raise
            return False
        self._history.used_token = token
        if given_up(self.info, first):  # The first rank is late for a call that we left, and now hears so.
            return False
        if self.token:
            self.store.delete(self._slot(self._address.rank))
        self.token = token
        pid = _visible_pid(first, self.info)
        stale = store_survives_restarts() and not (pid and is_running(pid))
        self.watched = {} if stale else {self._address.first: pid}
        return True

    def _admit_newcomers(self) -> None:
        for rank in self._absent():
            if text := self.store.read(self._slot(rank)):
                self._admit(rank, text)

    def _admit(self, rank: int, text: bytes) -> None:
        """File a rank's info, or turn the rank away if it is late for an earlier call."""
        if b"\n" in text:  # It has yet to read that it was turned away.
            return
        info = RankInfo(*json.loads(text))
        if missed := given_up(self.info, info):
            self.store.write(self._slot(rank), json.dumps({"late": missed}).encode() + b"\n")
        else:
            self.arrived[rank], self.watched[rank] = info, _visible_pid(info, self.info)

    def _in_this_call(self) -> dict[int, RankInfo]:
        return {rank: info for rank, info in self.arrived.items() if not given_up(info, self.info)}

    def _agreed_number(self) -> int:
        """A rank that has skipped calls takes on the others' number."""
        return max(info.number for info in (self.info, *self._in_this_call().values()))

    def _check_not_late(self, peers: Mapping[int, RankInfo]) -> None:
        for rank, peer in peers.items():
            if missed := given_up(peer, self.info):
                raise self._too_late(missed, rank)

    def _too_late(self, missed: MissedCall, peer: int) -> Exception:
        self.info = self.info._replace(number=missed.number)
        when = f"Rank {peer} had given up the call when rank {self._address.rank} came."
        return Failure.coordination(f"{missed.reason}\n{when}").error()

    def _check_notice(self, rank: int) -> None:
        """Raise if a rank that we wait for was here before us, and has left or died."""
        if notice := self._presence.read(rank):
            pid = _visible_pid(notice.info, self.info)
            try:
                self._check_not_late({rank: notice.info})
                if (pid or notice.waiting) and self._presence.is_gone(rank, pid):
                    raise lost(self._title, rank).error()
            except CoordinationError:
                if rank != self._address.first:  # Only the first rank reads the others' notices.
                    self._presence.discard_file(rank)
                raise

    def _check_not_ended(self, ranks: list[int]) -> None:
        for rank in self._peers.ended(ranks):
            self._check_notice(rank)  # It may have said why, since we last looked.
            raise lost(self._title, rank).error()

    def _check_first_rank(self) -> None:
        if (pid := self.watched.get(self._address.first)) and not is_running(pid):
            raise lost(self._title, self._address.first).error()

    def _record_as_missed(self, reason: str) -> None:
        """Done in advance, and undone by `_note_meeting`, so that no interrupt can get in between."""
        arguments = {} if self._per_node else self.info.arguments
        self._history.miss(MissedCall(self.info.number, self.info.call, arguments, reason))

    def _note_meeting(self, number: int) -> None:
        self._met = True
        self._history.meet(number)
        self._presence.withdraw(earlier=bool(self.info.missed))

    def _leave_notice(self, failure: Failure) -> None:
        if self._met:
            return
        self.info = self.info._replace(number=self._agreed_number())
        self._record_as_missed(failure.message.partition("\n")[0])
        if not self._address.temporary and not self.store.trouble:
            self.store.connect()
        self._presence.post(self.info._replace(missed=list(self._history.missed.values())), waiting=False)

    def _slot(self, rank: int) -> str:
        return f"{self.token}/rank/{rank}"

    def _absent(self) -> list[int]:
        return [rank for rank in self._address.members if rank not in self.arrived]

    def _timed_out(self, absent: list[int]) -> Exception:
        return Failure.coordination(
            f"{self._title}: {name_ranks(absent)} did not arrive within "
            f"join_timeout={self.join_timeout:g} s. Every rank must make the call. "
            "Use .local(...) for a call that only some ranks make, or raise join_timeout for a slow one."
        ).error()


def _visible_pid(info: RankInfo, viewer: RankInfo) -> int | None:
    return info.pid if info.process_table == viewer.process_table else None
