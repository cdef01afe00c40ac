"""The global random generators: whether the work depends on their state, and where it leaves them."""

import contextlib
import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import xxhash

from rank0util.base.patches import check_before, unpatched
from rank0util.state.workers import StoppedWorkers, workers_of


def states() -> dict[str, Any]:
    """Of the generators that are loaded."""
    found: dict[str, Any] = {"random": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        found["numpy"] = numpy_random.get_state(legacy=False)
    if hasattr(torch := sys.modules.get("torch"), "get_rng_state"):
        found["torch"] = torch.get_rng_state()  # type: ignore[union-attr]
    return found


def portable_states() -> dict[str, Any]:
    """For a process that may have no use for torch."""
    return {name: state.numpy() if name == "torch" else state for name, state in states().items()}


def digests(of: Mapping[str, Any] | None = None) -> dict[str, str]:
    return {name: _digest(state) for name, state in (states() if of is None else of).items()}


def set_state(name: str, state: Any, seeded: bool = False) -> None:
    """If the work `seeded` it, that is done too: for the accelerators' generators, and for an enclosing
    call."""
    if name == "random":
        random.seed(0) if seeded else None
        unpatched(random.setstate)(state)
    elif name == "numpy":
        import numpy.random

        numpy.random.seed(0) if seeded else None
        unpatched(numpy.random.set_state)(state)
    else:
        import torch

        state = torch.as_tensor(state, device="cpu").clone()
        torch.manual_seed(torch.Generator("cpu").set_state(state).initial_seed()) if seeded else None
        torch.default_generator.set_state(state)


def after_loader_seeds(state: Any, count: int) -> Any:
    """torch's state once that many DataLoaders have drawn their workers' base seed."""
    torch = sys.modules["torch"]
    generator = torch.Generator("cpu").set_state(state)
    for _ in range(count):
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
    return generator.get_state()


class Draws:
    """What has happened to the generators since this was made."""

    def __init__(self) -> None:
        self.before = states()
        self.seeded: set[str] = set()
        self.loaders = self.loader_seeds = self.restarts = 0
        self._persistent: list[Any] = []
        self._thread = threading.get_ident()
        self._digests, self._drawn = digests(self.before), set[str]()

    def about_to_seed(self, name: str) -> None:
        if name in self.drawn():
            self._drawn.add(name)
        self.seeded.add(name)

    def about_to_restore(self, name: str) -> None:
        """What was drawn since the state was saved would leave no trace, and a seed no longer holds."""
        self.about_to_seed(name)
        self.seeded.remove(name)

    @contextlib.contextmanager
    def excusing(self) -> Iterator[None]:
        """What a library draws while it is imported, for a name or an id, is not in the work's result."""
        self._drawn |= self.drawn()
        try:
            yield
        finally:
            self._digests |= {name: digest for name, digest in digests().items() if name != "torch"}

    def stop_workers(self) -> None:
        """The persistent ones that the work started, so that this rank goes on as the others do."""
        for loader in self._persistent:
            loader._iterator = workers_of(loader)["_iterator"]

    def changed(self) -> dict[str, Any]:
        """The present states of those that were seeded or drawn from."""
        now = states()
        changed = {name for name in now if _digest(now[name]) != self._digests.get(name)}
        if "torch" in changed and "torch" not in self.before:  # The work has imported it.
            torch = sys.modules["torch"]
            if torch.equal(
                now["torch"], torch.Generator("cpu").manual_seed(torch.initial_seed()).get_state()
            ):
                changed.remove("torch")
        return {name: now[name] for name in sorted(changed | self.seeded | self._drawn) if name in now}

    def drawn(self) -> set[str]:
        """Those whose earlier state the work has used, other than for a DataLoader's base seed."""
        changed = self.changed()
        drawn = changed.keys() - self.seeded
        if "torch" in drawn & self.before.keys() and self.loader_seeds:
            expected = after_loader_seeds(self.before["torch"], self.loader_seeds)
            drawn -= {"torch"} if _digest(changed["torch"]) == _digest(expected) else set()
        return drawn | self._drawn


def install(each: Callable[[], list[Draws]], removal: contextlib.ExitStack) -> None:
    """Tell `each()` of the seeding that goes through the usual names. Any other passes for a draw."""

    def seeding(name: str) -> Callable[..., None]:
        def tell(*_: Any, **__: Any) -> None:
            if name != "torch" or sys._getframe(3).f_globals["__name__"] == "torch.random":
                for draws in each():
                    draws.about_to_seed(name)

        return tell

    def restoring(name: str) -> Callable[..., object]:
        def tell(*_: Any, **__: Any) -> None:
            for draws in each():
                draws.about_to_restore(name)

        return tell

    def loading(_: Any, loader: Any) -> None:
        for draws in each():
            draws.loaders += 1
            draws._persistent += [loader] * (
                loader.persistent_workers and draws._thread == threading.get_ident()
            )
            draws.loader_seeds += loader.generator is None
            draws.restarts += (is_restart := loader._iterator is StoppedWorkers)
            if loader.num_workers and loader.worker_init_fn and (loader.generator is None or is_restart):
                draws._drawn.update({"torch"} - draws.seeded)  # It is there to use the seed.

    check_before(random, "seed", seeding("random"), removal)
    check_before(sys.modules.get("numpy.random"), "seed", seeding("numpy"), removal)
    # `torch.manual_seed` has many names, but calls this first under all.
    check_before(sys.modules.get("torch.cuda"), "manual_seed_all", seeding("torch"), removal)
    setters = {
        "random": "setstate",
        "numpy.random": "set_state",
        "torch": "set_rng_state",
        "torch.random": "set_rng_state",
    }
    for module, setter in setters.items():
        check_before(sys.modules.get(module), setter, restoring(module.partition(".")[0]), removal)
    iterator = getattr(sys.modules.get("torch.utils.data.dataloader"), "_BaseDataLoaderIter", None)
    check_before(iterator, "__init__", loading, removal)


def _digest(state: Any) -> str:
    if isinstance(state, dict):
        return xxhash.xxh3_128_hexdigest(" ".join(map(_digest, state.values())).encode())
    if hasattr(state, "nbytes"):
        return xxhash.xxh3_128_hexdigest((state.numpy() if hasattr(state, "numpy") else state).tobytes())
    return f"{hash(state[1]):x} {state[2]}" if isinstance(state, tuple) else str(state)
