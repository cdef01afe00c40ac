"""A DataLoader's persistent workers, which no other process can be given.

Stored entries name `StoppedWorkers`: it may not move.
"""

import sys
from typing import Any

import xxhash


class StoppedWorkers:
    """Stands for the iterator of a loader whose workers the work started.

    The plain program would use them again, and draw no base seed. So the next epoch starts new ones, and
    draws none either.
    """

    @staticmethod
    def _reset(loader: Any) -> None:
        torch, own = sys.modules["torch"], loader.generator
        seed = xxhash.xxh3_64_intdigest((own or torch.default_generator).get_state().numpy().tobytes())
        loader.generator = torch.Generator("cpu").manual_seed(seed)
        try:
            loader._iterator = loader._get_iterator()
        finally:
            loader.generator = own


def workers_of(loader: Any) -> dict[str, Any]:
    """The loader's `_iterator` as keys and changes see it."""
    is_plain = type(loader).__iter__ is sys.modules["torch.utils.data"].DataLoader.__iter__
    return {"_iterator": StoppedWorkers if is_plain and vars(loader).get("_iterator") is not None else None}
