"""Putting the global random states back, so that a miss leaves rank 0's streams where a hit would."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def random_states_restored() -> Iterator[None]:
    """Covers Python, and numpy and torch if they are loaded. It neither imports them nor starts a device."""
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            afterwards.callback(numpy_random.set_state, numpy_random.get_state(legacy=False))
        if torch := sys.modules.get("torch"):
            afterwards.callback(torch.set_rng_state, torch.get_rng_state())
            for backend in (torch.cuda, torch.xpu):
                _keep_accelerator(backend, afterwards)
        yield


def _keep_accelerator(backend: Any, afterwards: contextlib.ExitStack) -> None:
    if backend.is_initialized():
        afterwards.callback(backend.set_rng_state_all, backend.get_rng_state_all())
        return
    # Until a backend starts, torch only notes the seeds that it is given. They are noted again afterwards,
    # or applied if the work has started the backend.
    tracker = getattr(backend, "_lazy_seed_tracker", None)
    if tracker is None:
        return
    noted = copy.copy(tracker)

    def restore() -> None:
        vars(tracker).update(vars(noted))
        if backend.is_initialized():
            for apply_seed, _ in filter(None, noted.get_calls()):
                apply_seed()

    afterwards.callback(restore)
