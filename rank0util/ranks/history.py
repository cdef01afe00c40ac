"""Which call a rank is making, so that a late rank never takes another call's value for its own.

Each rank numbers its calls, and remembers those that it left before all ranks had met. A rank that is behind
in the numbering is late if its call is one of those. Otherwise it has skipped them, and catches up.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rank0util.ranks.topology import MissedCall, RankInfo, differing_arguments


@dataclass
class History:
    """This process's calls with one set of ranks."""

    next_number: int = 0
    missed: dict[int, MissedCall] = field(default_factory=dict)
    used_token: str = ""
    """Of the last rendezvous that this rank joined. Its reply is not for any later call."""

    def miss(self, call: MissedCall) -> None:
        self.missed[call.number] = call
        self.next_number = max(self.next_number, call.number + 1)

    def meet(self, number: int) -> None:
        self.missed.clear()
        self.next_number = max(self.next_number, number + 1)


_histories: dict[tuple[int, ...], History] = {}


def history_with(members: Sequence[int]) -> History:
    return _histories.setdefault(tuple(members), History())


def given_up(peer: RankInfo, caller: RankInfo) -> MissedCall | None:
    """The record of `caller`'s present call, if `peer` has already left it."""
    for call in map(MissedCall._make, peer.missed):
        # Either of the two ranks may be the one that passes None.
        differing = set(differing_arguments(call.arguments, caller.arguments))
        differing.intersection_update(differing_arguments(caller.arguments, call.arguments))
        if call.number >= caller.number and call.call == caller.call and not differing:
            return call
    return None
