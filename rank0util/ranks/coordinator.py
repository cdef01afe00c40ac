"""One call, as one rank sees it: rendezvous, work or wait, delivery, and leaving nothing behind.

However a rank leaves a call, the others hear of it. One process is the trivial case and needs no torch.
"""

import contextlib
import json
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rank0util.base import context
from rank0util.base.errors import Rank0Error
from rank0util.base.log import logger
from rank0util.ranks import delivery, identity
from rank0util.ranks.alarm import Alarm
from rank0util.ranks.failure import Failure, name_ranks, summarise
from rank0util.ranks.rendezvous import Rendezvous
from rank0util.ranks.shared_buffer import Buffer, SharedBuffer
from rank0util.ranks.store import StoreAddress, find_store
from rank0util.ranks.topology import TreeNode, build_tree, disagreement, sharing_a_device
from rank0util.ranks.tree import Tree
from rank0util.ranks.waiting import STEP_TIMEOUT

# The store cannot show that a rank has died. So links are made if the first rank has no answer by then.
_LINK_AFTER_SECONDS = 0.1
_MOST_BYTES_BY_STORE = 256 << 10
_MOST_BYTES_BY_STORE_TO_ALL = 32 << 20
# Once a rank is lost the job is too, but work that ends within this time still reaches the cache.
_SECONDS_TO_FINISH = 10.0
_SECONDS_TO_EXPLAIN = 10.0


class Coordinator:
    """A call of one process. `peers_unreachable` means that the job has other ranks, out of reach."""

    def __init__(self, title: str, *, peers_unreachable: bool = False) -> None:
        self.title = title
        self.peers_unreachable = peers_unreachable
        self.alarm = Alarm()
        self.computes = True
        self.index = 0
        self.size = 1
        self.rank = 0
        self.separate_results: float = 1
        """How many results the job computes for this call: several, if each node or group has its own."""

    def begin(self, doing: str, timeout: float | None = None) -> None:
        """Say what the waiting ranks now wait for, and after how long they may give up."""

    def check(self) -> None:
        """Raise if another rank has failed. Cheap."""

    def share(self, shared: SharedBuffer, metadata: Mapping[str, Any]) -> None:
        """Deliver a result from the rank that `computes`. `metadata` is a small JSON object."""

    def receive(self, fetch: delivery.Fetch | None = None) -> tuple[SharedBuffer, dict[str, Any]]:
        """The other side of `share`."""
        raise AssertionError("a process alone always computes")

    def serve(self, answer: Callable[[SharedBuffer], Buffer]) -> None:
        """On the first rank: reply to each `request` with what `answer` returns, from other threads."""

    def request(self, payload: Buffer) -> SharedBuffer:
        """The other side of `serve`."""
        raise AssertionError("a process alone has nobody to ask")

    def links(self) -> tuple[Tree, list[int]] | None:
        """The tree, and the ranks that get a result from this one. It needs a `begin` before `share`."""

    def report(self, activity: str) -> None:
        """Say what this rank works on, for the message that the others give if it dies."""

    def arrive(self) -> None:
        """Say that this rank has done its share. On the first rank it returns once all have."""


@contextlib.contextmanager
def coordinate(
    title: str,
    arguments: Callable[[], Mapping[str, str | None]],
    *,
    join_timeout: float,
    group: object = None,
    per_node: bool = False,
    all_work: bool = False,
    accelerator: Callable[[], str | None] = lambda: None,
    local: bool = False,
) -> Iterator[Coordinator]:
    """Meet the other ranks. `arguments` gives digests to compare, and is not called by a process alone.

    With `all_work`, every rank takes a share. `accelerator` then identifies the device that this rank uses.
    """
    alone = local or identity.acts_alone()
    address = None if alone else find_store(group)
    with context.inside_call(joint=address is not None, rank=identity.rank_variables()):
        if address is None:
            unreachable = not alone and group is None and identity.is_multi_rank()
            single = Coordinator(title, peers_unreachable=unreachable)
            single.separate_results = math.inf if alone or group is not None else 1
            yield single
            return
        coordinator = _JointCoordinator(title, address, join_timeout, per_node=per_node, all_work=all_work)
        pid, linger = os.getpid(), STEP_TIMEOUT
        try:
            coordinator.open(arguments, accelerator)
            yield coordinator
        except BaseException as error:
            # A rank that is out of time, or holds the GIL, may never confirm that it has heard.
            linger = 1.0 if isinstance(error, KeyboardInterrupt | TimeoutError) else _SECONDS_TO_EXPLAIN
            if os.getpid() == pid:
                coordinator.abandon(error, linger)
            raise
        finally:
            # A child that the work forked may come through here on its way out. The links are not its own.
            if os.getpid() == pid:
                coordinator.close(linger)


class _JointCoordinator(Coordinator):
    def __init__(
        self, title: str, address: StoreAddress, join_timeout: float, *, per_node: bool, all_work: bool
    ) -> None:
        super().__init__(title)
        self.rank, self.index, self.size = (
            address.rank,
            address.members.index(address.rank),
            len(address.members),
        )
        self.computes = self.index == 0
        self._address = address
        self._per_node = per_node
        self._all_work = all_work
        if per_node or address.group is not None:
            sharing = identity.ranks_on_node() if per_node else self.size
            self.separate_results = math.ceil(identity.world().size / sharing)
        call = title + (" (per_node)" if per_node else " (on_shards)" if all_work else "")
        self._rendezvous = Rendezvous(address, title, call, join_timeout, per_node=per_node)
        self._places: dict[int, TreeNode] = {}
        self._tree: Tree | None = None
        self._answer: tuple[SharedBuffer, dict[str, Any]] | None = None
        self._replying = threading.Lock()
        self._replied = False
        self._link_timer = threading.Timer(_LINK_AFTER_SECONDS, self._link_in_background)

    def open(
        self, arguments: Callable[[], Mapping[str, str | None]], accelerator: Callable[[], str | None]
    ) -> None:
        problem = None
        try:
            compared = {name: digest for name, digest in arguments().items() if digest is not None}
            self._rendezvous.describe_call(arguments=compared, accelerator=accelerator())
        except Exception as error:
            problem = error
            self._rendezvous.describe_call(problem=summarise(error))

        if self.index == 0:
            self._rendezvous.collect()
            self._places = build_tree(self._rendezvous.arrived)
            if problem:
                raise problem
            if failure := disagreement(self.title, self._rendezvous.arrived, per_node=self._per_node):
                raise failure.error()
            if ranks := sharing_a_device(self._rendezvous.arrived):
                logger.warning(
                    "%s: %s would share one GPU, and its memory. "
                    'Give each its own with device="local" (--device local), or start one rank for each GPU.',
                    self.title,
                    name_ranks(ranks),
                )
            if self._per_node or self._address.temporary:
                self._link()
            else:
                self._link_timer.start()
            return

        reply, payload = self._rendezvous.join()
        if "failure" in reply:
            raise Failure(*reply["failure"]).error()
        if "metadata" in reply:
            self._answer = SharedBuffer(bytearray(payload)), reply["metadata"]
        else:
            tree = self._connect(TreeNode(*reply["place"]))
            self.computes = self._per_node and tree.place.head
            if self.computes and problem:
                raise problem

    def begin(self, doing: str, timeout: float | None = None) -> None:
        tree = self._link()
        tree.announce(self._audience(tree), doing, timeout)

    def check(self) -> None:
        if self._tree is not None:
            self._tree.check()

    def share(self, shared: SharedBuffer, metadata: Mapping[str, Any]) -> None:
        size = len(shared.buffer) + len(json.dumps(metadata))
        small = size <= min(_MOST_BYTES_BY_STORE, _MOST_BYTES_BY_STORE_TO_ALL // self.size)
        if small and self._claim_reply():
            self._rendezvous.reply_to_all({"metadata": metadata}, STEP_TIMEOUT, bytes(shared.buffer))
            return
        tree = self._link()
        if self._per_node:
            self._wait_for_every_node(tree)
        delivery.broadcast(tree, self._audience(tree), shared, metadata)

    def receive(self, fetch: delivery.Fetch | None = None) -> tuple[SharedBuffer, dict[str, Any]]:
        if self._answer is not None:
            return self._answer
        tree = self._link()
        assert tree.place.parent is not None
        shared, metadata = delivery.receive(tree, tree.place.parent, fetch)
        try:
            if tree.place.children:
                delivery.broadcast(tree, tree.place.children, shared, metadata)
        finally:
            shared.close()
        return shared, metadata

    def serve(self, answer: Callable[[SharedBuffer], Buffer]) -> None:
        self._link().answer = answer

    def request(self, payload: Buffer) -> SharedBuffer:
        return self._link().request(payload)

    def links(self) -> tuple[Tree, list[int]] | None:
        return self._link(), self._audience(self._link())

    def report(self, activity: str) -> None:
        self._link().report(activity)

    def arrive(self) -> None:
        tree = self._link()
        for child in tree.place.children:
            tree.receive(child, f"rank {child} to finish its shards")
        if tree.place.parent is not None:
            tree.send(tree.place.parent, {})

    def abandon(self, error: BaseException, seconds: float) -> None:
        """Tell the others of `error`, by whatever way they are listening."""
        failure = Failure.of(error, self.title, self.rank, working=self._is_working(error))
        if self.index == 0 and self._places and self._address.temporary:
            # The others must not go on while our store lives: their init_process_group would attach to it.
            with contextlib.suppress(Rank0Error):
                self._link()
        if self.index == 0 and self._claim_reply():
            with contextlib.suppress(Rank0Error):
                self._rendezvous.cancel(failure, seconds)
            return
        self._rendezvous.leave(failure)
        if self._tree is not None:
            self._tree.fail(failure)

    def close(self, linger: float) -> None:
        self._link_timer.cancel()
        self.alarm.cancel()
        try:
            if self._link_timer.is_alive():
                self._link_timer.join()
        finally:
            self._rendezvous.close()
            if self._tree is not None:
                self._tree.close(linger)

    def _is_working(self, error: BaseException) -> bool:
        """Whether `error` is the work's own failure, and not this rank's leaving while it waits."""
        if self.index == 0:
            return bool(self._places)
        return self.computes or (self._all_work and self._tree is not None and isinstance(error, Exception))

    def _audience(self, tree: Tree) -> list[int]:
        return tree.place.same_node if self._per_node else tree.place.children

    def _wait_for_every_node(self, tree: Tree) -> None:
        """So that a failure on one node stops all, and none goes on alone into a collective."""
        tree.announce(tree.place.same_node, "hear from the other nodes")
        for child in tree.place.other_nodes:
            tree.receive(child, f"the node of rank {child} to finish")
        if tree.place.parent is not None:
            tree.send(tree.place.parent, {})
            tree.receive(tree.place.parent, "the other nodes to finish")
        for child in tree.place.other_nodes:
            tree.send(child, {})

    def _claim_reply(self) -> bool:
        """True for the one caller that gets to reply to the rendezvous."""
        with self._replying:
            first, self._replied = not self._replied, True
            return first and self.index == 0

    def _link(self) -> Tree:
        """The tree, once it is whole. On the first rank, the first call is what makes all ranks build it."""
        if self._claim_reply():
            self._connect(self._places[self.rank])
        elif self._link_timer.is_alive():
            self._link_timer.cancel()
            self._link_timer.join()
        assert self._tree is not None
        return self._tree

    def _link_in_background(self) -> None:
        # A failure is kept by the tree, and the main thread meets it there.
        with contextlib.suppress(Rank0Error):
            if self._claim_reply():
                self._connect(self._places[self.rank])

    def _link_instructions(self, rank: int) -> dict[str, Any]:
        place = self._places[rank]
        return {"place": place, "watch": self._rendezvous.pids_seen_by(rank, place.neighbours)}

    def _connect(self, place: TreeNode) -> Tree:
        source = place.parent if self._per_node and place.parent is not None else self._address.first
        tree = self._tree = Tree(
            self.title, self.rank, place, source, lambda failure: self.alarm.set(_SECONDS_TO_FINISH, failure)
        )
        try:
            if self.index == 0:
                self._rendezvous.watched = dict(self._rendezvous.pids_seen_by(self.rank, place.neighbours))
                self._rendezvous.reply(
                    {rank: self._link_instructions(rank) for rank in self._address.members[1:]}
                )
            tree.connect(self._rendezvous)
        except Rank0Error as error:
            failure = Failure.of(error, self.title, self.rank, working=False)
            self._rendezvous.leave(failure)
            tree.fail(failure)
            raise
        return tree
