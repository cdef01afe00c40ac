"""Finding objects that nothing names."""

import gc
from typing import TypeVar

T = TypeVar("T")


def instances_of(cls: type[T], *, collect: bool = False) -> list[T]:
    """Also those that `gc.freeze` has hidden. With `collect`, garbage is not among them."""
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    if collect:
        gc.collect()
    found = [each for each in gc.get_objects() if issubclass(type(each), cls)]
    if frozen:
        gc.freeze()
    return found
