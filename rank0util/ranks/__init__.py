"""How the ranks of a job find each other, agree on a call, wait for it, and get its result.

A call meets at torch.distributed's store (`rendezvous`), where `history` shows who is late and `presence` and
`peers` who is gone. A small result that is ready at once goes back the same way. Anything slower or larger
gets a `tree` of private Gloo links, which shows a death at once and carries the result (`delivery`).
`coordinator` puts these in order.
"""

from rank0util.ranks.collectives import forbid_collectives
from rank0util.ranks.coordinator import Coordinator, coordinate
from rank0util.ranks.failure import overdue, summarise
from rank0util.ranks.identity import World, node, process_table, ranks_on_node, world
from rank0util.ranks.launchers import JOB_VARIABLES, LAUNCHERS
from rank0util.ranks.shared_buffer import MAP_FROM_BYTES, Handle, SharedBuffer, map_file, nameless_file
from rank0util.ranks.tree import Tree

__all__ = [
    "JOB_VARIABLES",
    "LAUNCHERS",
    "MAP_FROM_BYTES",
    "Coordinator",
    "Handle",
    "SharedBuffer",
    "Tree",
    "World",
    "coordinate",
    "forbid_collectives",
    "map_file",
    "nameless_file",
    "node",
    "overdue",
    "process_table",
    "ranks_on_node",
    "summarise",
    "world",
]
