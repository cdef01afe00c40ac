"""What the ranks say at the rendezvous, whether they agree, and which of them are then linked."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rank0util.ranks.failure import Failure, name_ranks

_NODES_FED_BY_ONE = 4


class MissedCall(NamedTuple):
    """A call that a rank left before all ranks had met in it."""

    number: int
    call: str
    arguments: dict[str, str]
    reason: str


class RankInfo(NamedTuple):
    """What a rank says at the rendezvous. `problem` says why its arguments could not be digested."""

    call: str
    arguments: dict[str, str]
    problem: str | None
    machine: str
    node: str
    process_table: str
    pid: int
    accelerator: str | None = None
    number: int = 0
    """How many calls this rank has made before, with the same ranks."""
    missed: Sequence[MissedCall] = ()


class TreeNode(NamedTuple):
    """A rank's place in the tree. A node's first rank is its head; the node's other ranks hang from it."""

    parent: int | None
    same_node: list[int]
    other_nodes: list[int]
    head: bool
    one_machine: bool

    @property
    def children(self) -> list[int]:
        return self.other_nodes + self.same_node

    @property
    def neighbours(self) -> list[int]:
        return self.children if self.parent is None else [self.parent, *self.children]


def build_tree(infos: Mapping[int, RankInfo]) -> dict[int, TreeNode]:
    """A tree with its root at the first rank, in which no rank's links grow with the number of nodes."""
    nodes = _nodes(infos)
    heads = [ranks[0] for ranks in nodes]
    one_machine = len({info.machine for info in infos.values()}) == 1
    tree = {}
    for index, (head, *others) in enumerate(nodes):
        parent = heads[(index - 1) // _NODES_FED_BY_ONE] if index else None
        first_fed = index * _NODES_FED_BY_ONE + 1
        tree[head] = TreeNode(
            parent, others, heads[first_fed : first_fed + _NODES_FED_BY_ONE], True, one_machine
        )
        tree.update({rank: TreeNode(head, [], [], False, one_machine) for rank in others})
    return tree


def disagreement(title: str, infos: Mapping[int, RankInfo], *, per_node: bool) -> Failure | None:
    """Arguments are compared with those of the rank that will compute: the first, or the node's head."""
    first = next(iter(infos))
    strays = [rank for rank, info in infos.items() if info.call != infos[first].call]
    if strays:
        calls = ", ".join(sorted({infos[rank].call for rank in strays}))
        return Failure.coordination(
            f"rank {first} called {infos[first].call}, but {name_ranks(strays)} called {calls}. "
            "Every rank must make the same decorated calls in the same order; "
            "use .local(...) for a call that only some ranks make.",
        )
    computing = _nodes(infos) if per_node else [list(infos)]
    for rank in (rank for head, *others in computing if not infos[head].problem for rank in others):
        if infos[rank].problem:
            return Failure.coordination(f"{title}: the call on rank {rank} is wrong: {infos[rank].problem}")
    differing: dict[tuple[str, int], list[int]] = {}
    for head, *others in computing:
        for rank in others:
            for name in differing_arguments(infos[head].arguments, infos[rank].arguments):
                differing.setdefault((name, head), []).append(rank)
    if not differing:
        return None
    findings = "; ".join(
        f"argument {name!r} on {name_ranks(ranks)} differs from rank {head}'s"
        for (name, head), ranks in list(differing.items())[:8]
    )
    name, _ = next(iter(differing))
    return Failure.coordination(
        f"{title}: {findings}. One rank computes for all, so all must pass the same. "
        f"If the argument does not change the result, say so with key={{{name!r}: None}}.",
    )


def differing_arguments(computing: Mapping[str, str], waiting: Mapping[str, str]) -> list[str]:
    """A rank that will not compute may pass None, so that it need not load the data."""
    return [name for name, digest in waiting.items() if digest not in ("None", computing.get(name, digest))]


def sharing_a_device(infos: Mapping[int, RankInfo]) -> list[int]:
    """The first set of ranks that would all work on one accelerator, if there is one."""
    users: dict[tuple[str, str], list[int]] = {}
    for rank, info in infos.items():
        if info.accelerator:
            users.setdefault((info.node, info.accelerator), []).append(rank)
    return next((ranks for ranks in users.values() if len(ranks) > 1), [])


def _nodes(infos: Mapping[int, RankInfo]) -> list[list[int]]:
    nodes: dict[str, list[int]] = {}
    for rank, info in infos.items():
        nodes.setdefault(info.node, []).append(rank)
    return list(nodes.values())
