"""The ranks of one call, linked in a tree. The first failure anywhere spreads along the links to all."""

import collections
import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from rank0util.ranks import sockets
from rank0util.ranks.failure import Failure, lost, overdue
from rank0util.ranks.presence import is_stopped
from rank0util.ranks.rendezvous import Rendezvous
from rank0util.ranks.shared_buffer import Buffer, SharedBuffer
from rank0util.ranks.topology import TreeNode
from rank0util.ranks.waiting import STEP_TIMEOUT, WAKE_SECONDS, BlockingCalls, Reminder, silence_limit

if TYPE_CHECKING:
    from rank0util.ranks.link import Link, Message

# The working rank reports its own timeout, with a traceback. The others give it this long to do so.
_TIMEOUT_GRACE = 2.0
_SECONDS_TO_REPORT = 0.5
_WAKES_BETWEEN_LOOKS = 5
_REPLIES = -1
"""The inbox for replies to `request`, beside one for each peer."""


class Tree:
    """One rank's links. `source` is the rank that computes for it.

    `on_failure` is called once, from any thread, with the first failure.
    """

    def __init__(
        self, title: str, rank: int, place: TreeNode, source: int, on_failure: Callable[[Failure], None]
    ) -> None:
        self.rank = rank
        self.place = place
        self.source = source
        self._title = title
        self._on_failure = on_failure
        self._failure: Failure | None = None
        self._links: dict[int, Link] = {}
        self._inboxes: dict[int, collections.deque[Message]] = collections.defaultdict(collections.deque)
        self._gone: set[int] = set()
        self._activities: dict[int, str] = {}
        self.answer: Callable[[SharedBuffer], Buffer] | None = None
        """On the root: turns a `request` into its reply. It is called from the links' threads."""
        self._changed = threading.Condition()
        self._reminder = Reminder(title, rank)
        self._wakes = 0
        self._pids: dict[int, int] = {}
        self._stopped_for: dict[int, float] = {}
        self._longest_stop = math.inf

    def connect(self, rendezvous: Rendezvous) -> None:
        """Link to the parent and the children. When the root returns, no rank needs the store any more."""
        parent = self.place.parent
        self._pids = {peer: pid for peer, pid in rendezvous.watched.items() if pid}
        self._longest_stop = rendezvous.join_timeout
        with sockets.guard_new_sockets(), contextlib.closing(BlockingCalls()) as calls:
            self._open_links(rendezvous, calls)
        for child in self.place.children:
            theirs = self.receive(child, "the ranks to connect").fields["keys"]
            for key in (*theirs, *self._links[child].handshake.written):
                rendezvous.store.delete(key)
        rendezvous.close()
        if parent is not None:
            self.send(parent, {"keys": list(self._links[parent].handshake.written)})

    def send(self, peer: int, fields: Mapping[str, Any], payload: Buffer | None = None) -> threading.Event:
        if peer not in self._links:  # Connecting failed.
            self.check()
        return self._links[peer].send(fields, payload)

    def announce(self, peers: list[int], doing: str, timeout: float | None = None) -> None:
        """Tell `peers` and the ranks below them what this rank does now, and how long it may take.

        Waits until the note has left, because what comes next may hold the GIL.
        """
        note = {"doing": doing, "rank": self.rank, "timeout": timeout}
        for sent in [self.send(peer, note) for peer in peers]:
            while not sent.wait(WAKE_SECONDS) and self._failure is None:
                self._look_for_stopped_peers()

    def report(self, activity: str) -> None:
        """Tell the neighbours what this rank works on, so that they can name it if the rank dies."""
        deadline = time.monotonic() + _SECONDS_TO_REPORT
        for sent in [self.send(peer, {"activity": activity}) for peer in self.place.neighbours]:
            sent.wait(max(0.0, deadline - time.monotonic()))

    def request(self, payload: Buffer) -> SharedBuffer:
        """Send `payload` to the root, through the ranks between, and wait for its `answer`."""
        assert self.place.parent is not None
        self.send(self.place.parent, {"request": [self.rank]}, payload)
        return self.receive(_REPLIES, f"rank {self.source} to hand out work").payload

    def receive(self, peer: int, waiting_for: str) -> "Message":
        """The next message from `peer`. Notes from `announce` are acted on and passed down."""
        deadline, late = math.inf, None
        while True:
            message = self._next(peer)
            if message is None:
                if late and time.monotonic() > deadline:
                    raise late.error()
                self._look_for_stopped_peers()
                self._reminder.tick(waiting_for)
            elif "doing" in (note := message.fields):
                for child in self.place.children:
                    self.send(child, note)
                waiting_for = f"rank {note['rank']} to {note['doing']}"
                late = overdue(self._title, note["rank"], note["timeout"]) if note["timeout"] else None
                deadline = time.monotonic() + (note["timeout"] or 0) + _TIMEOUT_GRACE
            else:
                return message

    def check(self) -> None:
        """Raise if another rank has failed. Cheap."""
        if self._failure is not None:
            raise self._failure.error()

    def fail(self, failure: Failure) -> None:
        with self._changed:
            if self._failure is not None:
                return
            self._failure = failure
            for link in self._links.values():
                link.say_goodbye(failure)
            self._changed.notify_all()
        self._on_failure(failure)

    def close(self, linger: float) -> None:
        """Give the peers `linger` seconds to read what was sent, then free every socket and thread."""
        with self._changed:
            self._gone.update(self._links)
        deadline = time.monotonic() + linger
        try:
            for link in self._links.values():
                link.say_goodbye(self._failure)
            for link in self._links.values():
                link.ended.wait(max(0.0, deadline - time.monotonic()))
        finally:
            for link in self._links.values():
                link.close()
            self._links.clear()
            self._inboxes.clear()
            sockets.release_sockets()

    def _open_links(self, rendezvous: Rendezvous, calls: BlockingCalls) -> None:
        from rank0util.ranks.link import Handshake, Link, gloo_options

        def check() -> None:
            self.check()
            rendezvous.check()

        parent, peer = self.place.parent, self.place.neighbours[0]
        try:
            choose = functools.partial(gloo_options, self.place.one_machine, rendezvous.store.host)
            options = calls.run(choose, STEP_TIMEOUT, check)
            for peer in self.place.neighbours:
                handshake = Handshake(rendezvous, self.rank if peer == parent else peer)
                link = calls.run(
                    functools.partial(Link, handshake, options, is_parent=peer != parent), STEP_TIMEOUT, check
                )
                with self._changed:
                    self._links[peer] = link
                link.start(functools.partial(self._on_message, peer))
                del rendezvous.watched[peer]
                self.check()
        except (RuntimeError, TimeoutError) as error:
            # A peer's death looks the same to Gloo, and may take a moment to show.
            rendezvous.poll(lambda: None, 1.0 if peer in self._pids else silence_limit(0) + 2, check)
            raise Failure.coordination(
                f"{self._title}: rank {self.rank} could not connect to rank {peer} ({error}). If the nodes "
                "have several networks, set GLOO_SOCKET_IFNAME to an interface on one that they share."
            ).error() from None

    def _look_for_stopped_peers(self) -> None:
        """Fail if a neighbour on this machine stays suspended. This is called at each wake-up."""
        self._wakes += 1
        if self._wakes % _WAKES_BETWEEN_LOOKS:
            return
        for peer, pid in self._pids.items():
            seconds = self._stopped_for.pop(peer, 0.0) + _WAKES_BETWEEN_LOOKS * WAKE_SECONDS
            if is_stopped(pid):
                self._stopped_for[peer] = seconds
                if seconds > self._longest_stop:
                    self.fail(
                        Failure.coordination(
                            f"{self._title}: rank {peer} has been stopped by a signal for longer than "
                            f"join_timeout={self._longest_stop:g} s. Resume it sooner, or raise join_timeout."
                        )
                    )

    def _next(self, peer: int) -> "Message | None":
        with self._changed:
            inbox = self._inboxes[peer]
            if self._changed.wait_for(lambda: inbox or self._failure, WAKE_SECONDS) and not inbox:
                self.check()
            return inbox.popleft() if inbox else None

    def _on_message(self, peer: int, message: "Message | None") -> None:
        if message is not None and ("request" in message.fields or message.fields.get("reply")):
            self._forward(message)
            return
        failure = None
        with self._changed:
            if message is None:
                failure = None if peer in self._gone else lost(self._title, peer, self._activities.get(peer))
            elif "goodbye" in message.fields:
                self._gone.add(peer)
                failure = message.fields["goodbye"] and Failure(*message.fields["goodbye"])
            elif "activity" in message.fields:
                self._activities[peer] = message.fields["activity"]
            else:
                self._inboxes[_REPLIES if "reply" in message.fields else peer].append(message)
                self._changed.notify_all()
        if failure:
            self.fail(failure)

    def _forward(self, message: "Message") -> None:
        """A request lists the ranks that it has passed, and its reply goes back the same way."""
        fields, shared = message
        shared.close()
        try:
            if "reply" in fields:
                self.send(fields["reply"][-1], {"reply": fields["reply"][:-1]}, shared.buffer)
            elif self.place.parent is not None:
                self.send(self.place.parent, {"request": [*fields["request"], self.rank]}, shared.buffer)
            elif self.answer is not None:
                self.send(fields["request"][-1], {"reply": fields["request"][:-1]}, self.answer(shared))
        except Exception as error:
            self.fail(Failure.of(error, self._title, self.rank, working=True))
