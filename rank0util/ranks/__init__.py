"""How the ranks of a job find each other, agree on a call, wait for it, and get its result.

A call meets at torch.distributed's store (`rendezvous`). A small result that is ready at once goes back the
same way. Anything slower or larger gets a `tree` of private Gloo links, which shows a death at once and
carries the result (`delivery`). `coordinator` puts these in order.
"""

from rank0util.ranks.coordinator import Coordinator, coordinate
from rank0util.ranks.failure import overdue, summarise
from rank0util.ranks.identity import World, node, world
from rank0util.ranks.shared_buffer import MAP_FROM_BYTES, SharedBuffer

__all__ = [
    "MAP_FROM_BYTES",
    "Coordinator",
    "SharedBuffer",
    "World",
    "coordinate",
    "node",
    "overdue",
    "summarise",
    "world",
]
