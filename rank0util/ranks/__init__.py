"""How the ranks of a job find each other, agree on a call, wait for it, and get its result.

A call meets at torch.distributed's store (`roll_call`). A small result that is ready at once goes back the
same way. Anything slower or larger gets a `tree` of private Gloo links, which shows a death at once and
carries the result (`delivery`). `meeting` puts these in order.
"""

from rank0util.ranks.identity import World, world
from rank0util.ranks.meeting import Meeting, meet
from rank0util.ranks.parcel import Parcel

__all__ = ["Meeting", "Parcel", "World", "meet", "world"]
