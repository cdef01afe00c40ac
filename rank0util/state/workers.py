"""A DataLoader's persistent workers, which no other process can be given.

Stored entries name `StoppedWorkers`: it may not move.
"""

import sys
from typing import Any

import xxhash


class StoppedWorkers:
    """Stands for the iterator of a loader whose workers the work started.

    The plain program would use them again, and draw no base seed. So the next epoch starts new ones, and
    draws none either. Their seed comes from the generator's state and from a count of such restarts.
    """

    @staticmethod
    def _reset(loader: Any) -> None:
        torch, own = sys.modules["torch"], loader.generator
        state = (own or torch.default_generator).get_state().numpy().tobytes()
        loader._restarts = vars(loader).get("_restarts", 0) + 1
        loader.generator = torch.Generator("cpu").manual_seed(
            xxhash.xxh3_64_intdigest(state, loader._restarts)
        )
        try:
            loader._iterator = loader._get_iterator()
        finally:
            loader.generator = own


def workers_of(loader: Any) -> dict[str, Any]:
    """The loader's `_iterator` as keys and changes see it, and whether it keeps one: later draws differ."""
    own = vars(loader)
    if not (own.get("persistent_workers") and own.get("num_workers")):
        return {"_iterator": None}
    return {"_iterator": None if own.get("_iterator") is None else StoppedWorkers, "persistent": True}
