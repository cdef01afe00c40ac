"""What the first rank makes of the rendezvous: whether the ranks agree, and who is linked to whom."""

from collections.abc import Mapping
from typing import NamedTuple

from rank0util.ranks.failure import Failure, name_ranks

_NODES_FED_BY_ONE = 4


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


def build_tree(cards: Mapping[int, RankInfo]) -> dict[int, TreeNode]:
    """A tree with its root at the first card, in which no rank's links grow with the number of nodes."""
    nodes = _nodes(cards)
    heads = [ranks[0] for ranks in nodes]
    one_machine = len({card.machine for card in cards.values()}) == 1
    seats = {}
    for index, (head, *others) in enumerate(nodes):
        parent = heads[(index - 1) // _NODES_FED_BY_ONE] if index else None
        first_fed = index * _NODES_FED_BY_ONE + 1
        seats[head] = TreeNode(
            parent, others, heads[first_fed : first_fed + _NODES_FED_BY_ONE], True, one_machine
        )
        seats.update({rank: TreeNode(head, [], [], False, one_machine) for rank in others})
    return seats


def disagreement(title: str, cards: Mapping[int, RankInfo], *, per_node: bool) -> Failure | None:
    """Arguments are compared with those of the rank that will compute: the first, or the node's head."""
    first = next(iter(cards))
    strays = [rank for rank, card in cards.items() if card.call != cards[first].call]
    if strays:
        calls = ", ".join(sorted({cards[rank].call for rank in strays}))
        return Failure(
            "coordination",
            f"rank {first} called {cards[first].call}, but {name_ranks(strays)} called {calls}. "
            "Every rank must make the same decorated calls in the same order; "
            "use .local(...) for a call that only some ranks make.",
        )
    computing = _nodes(cards) if per_node else [list(cards)]
    for rank in (rank for head, *others in computing if not cards[head].problem for rank in others):
        if cards[rank].problem:
            return Failure(
                "coordination", f"{title}: the call on rank {rank} is wrong: {cards[rank].problem}"
            )
    differing: dict[tuple[str, int], list[int]] = {}
    for head, *others in computing:
        for rank in others:
            for name, digest in cards[rank].arguments.items():
                # A rank that will not compute may pass None, so that it need not load the data.
                if digest != "None" and cards[head].arguments.get(name, digest) != digest:
                    differing.setdefault((name, head), []).append(rank)
    if not differing:
        return None
    findings = "; ".join(
        f"argument {name!r} on {name_ranks(ranks)} differs from rank {head}'s"
        for (name, head), ranks in list(differing.items())[:8]
    )
    name, _ = next(iter(differing))
    return Failure(
        "coordination",
        f"{title}: {findings}. One rank computes for all, so all must pass the same. "
        f"If the argument does not change the result, say so with key={{{name!r}: None}}.",
    )


def sharing_a_device(cards: Mapping[int, RankInfo]) -> list[int]:
    """The first set of ranks that would all work on one accelerator, if there is one."""
    users: dict[tuple[str, str], list[int]] = {}
    for rank, card in cards.items():
        if card.accelerator:
            users.setdefault((card.node, card.accelerator), []).append(rank)
    return next((ranks for ranks in users.values() if len(ranks) > 1), [])


def _nodes(cards: Mapping[int, RankInfo]) -> list[list[int]]:
    nodes: dict[str, list[int]] = {}
    for rank, card in cards.items():
        nodes.setdefault(card.node, []).append(rank)
    return list(nodes.values())
