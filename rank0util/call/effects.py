"""What the work does besides returning a value, and a hit will therefore not repeat."""

import collections
import contextlib
import functools
import itertools
import random
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from rank0util.codec import per_class, slots_of
from rank0util.state import (
    class_names,
    is_library_class,
    known_identity,
    no_effect,
    without_cached_properties,
)

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_NAMED = 4
# Of a library's private attributes, those that hold its user's data. The others are mostly caches.
_HOLD_DATA = ("_parameters", "_buffers", "_modules", "_content", "_val", "_store", "_mapping", "_hparams")
_NOT_DATA = (
    "rank0util",
    "tqdm",
    "threading",
    "queue",
    "multiprocessing",
    "concurrent",
    "tokenizers",
    "transformers",
)
_LAZY = {
    "polars LazyFrame",
    "pyarrow Dataset",
    "pyarrow Scanner",
    "datasets IterableDataset",
    "zarr Array",
    "torch DataLoader",
    "builtins map",
    "builtins filter",
}


class ArgumentWatch:
    """The arguments' state before the work, nearest objects first, up to `budget` objects."""

    def __init__(self, arguments: Mapping[str, Any], budget: int) -> None:
        self._budget = budget
        self._before: list[tuple[str, Any, dict[str, Any]]] = []
        self._restorers: list[Callable[[], object]] = []
        pending = collections.deque(arguments.items())
        seen: set[int] = set()
        while pending and len(seen) < budget:
            label, value = pending.popleft()
            if type(value) in _SCALARS or id(value) in seen:
                continue
            seen.add(id(value))
            if restore := _restorer(value):
                self._restorers.append(restore)
            elif (state := self._state(value)) is not None:
                self._before.append((label, value, state))
                if len(pending) < budget:
                    pending += [
                        (label + name, item) for name, item in state.items() if type(item) not in _SCALARS
                    ]

    def restore_generators(self) -> None:
        """Leave them where a hit would, as the global ones are."""
        for restore in self._restorers:
            restore()

    def note(self, ignored: Collection[str]) -> str | None:
        changed = [
            label + name
            for label, value, before in self._before
            for now in [self._state(value) or {}]
            for name in before | now
            if name not in before or name not in now or not _is_same(before[name], now[name])
        ]
        prefixes = tuple(name + end for name in ignored if name != "self" for end in ".[")
        labels = list(dict.fromkeys(label for label in changed if not f"{label}.".startswith(prefixes)))
        if not labels:
            return None
        listed = ", ".join(labels[:_NAMED]) + " and more" * (len(labels) > _NAMED)
        return (
            f"the work changed {listed}. That happens neither on a hit nor on the other ranks: "
            "return the new value, and assign it outside the function."
        )

    def _state(self, value: Any) -> dict[str, Any] | None:
        """What it holds, by the text that follows its label. "" is for what has no name of its own."""
        cls, np, torch = type(value), sys.modules.get("numpy"), sys.modules.get("torch")
        if np and issubclass(cls, np.ndarray):
            if (
                cls is not np.ndarray
                or not value.flags.writeable
                or (not value.flags.owndata and _is_mapped(value))
            ):
                return None
            return {"": hash(value.flat[:: value.size // (32 * self._budget) | 1].tobytes())}
        if torch and issubclass(cls, torch.Tensor):
            with contextlib.suppress(RuntimeError, ValueError):  # Inference and lazy tensors have no version.
                return {"": value._version, ".grad": value.grad if value.is_leaf else None}
            return None
        if issubclass(cls, dict):
            items = itertools.islice(dict.items(value), self._budget)
            named = {
                f"[{name!r}]" if type(name) in _SCALARS else f"[{id(name)}]": item for name, item in items
            }
            return named if len(value) <= self._budget else {"": len(value), **named}
        if issubclass(cls, list | tuple):
            first = enumerate(itertools.islice(value, self._budget))
            return {"": len(value), **{f"[{index}]": item for index, item in first}}
        if issubclass(cls, set | collections.deque | bytearray):
            return {"": len(value)}
        if cls.__module__.startswith("pandas") and hasattr(cls, "columns"):
            return {"": len(value), ".columns": str(list(value.columns))}
        attributes = _attributes(value)
        return attributes if attributes is None else {f".{name}": item for name, item in attributes.items()}


def _is_mapped(array: Any) -> bool:
    """Whether looking at its elements might read a file."""
    while type(base := getattr(array, "base", None)) is type(array):
        array = base
    return base is not None


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and type(now) in (int, str) and before == now)


def _attributes(value: Any) -> dict[str, Any] | None:
    cls = type(value)
    if (
        issubclass(cls, type | types.ModuleType | types.FunctionType | Path)
        or known_identity(cls) is no_effect
    ):
        return None
    if cls.__module__.partition(".")[0] in _NOT_DATA or (cls.__name__ == "Trainer" and is_library_class(cls)):
        return None
    attributes: dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        attributes = without_cached_properties(cls, object.__getattribute__(value, "__dict__"))
    for name, slot in slots_of(cls).items():
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    if is_library_class(cls):
        return {name: item for name, item in attributes.items() if name[:1] != "_" or name in _HOLD_DATA}
    return attributes


def _restorer(value: Any) -> Callable[[], object] | None:
    """If it is a random generator, what puts it back to its present state."""
    cls, np, torch = type(value), sys.modules.get("numpy.random"), sys.modules.get("torch")
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return functools.partial(value.setstate, value.getstate())
    if torch and issubclass(cls, torch.Generator):
        return functools.partial(value.set_state, value.get_state())
    if np and issubclass(cls, np.RandomState):
        return functools.partial(value.set_state, value.get_state(legacy=False))
    if np and issubclass(cls, np.Generator | np.BitGenerator):
        bits = getattr(value, "bit_generator", value)
        return functools.partial(setattr, bits, "state", bits.state)
    return None


class RandomWatch:
    """The global random generators on the CPU, before the work."""

    def __init__(self) -> None:
        self._before = _random_states()

    def note(self, seeded: Collection[str], loader_seeds: int) -> str | None:
        now = _random_states()
        drawn = [name for name, state in self._before.items() if name not in seeded and now[name] != state]
        if "torch" in drawn and now["torch"] in self._after_loader_seeds(loader_seeds):
            drawn.remove("torch")
        if not drawn:
            return None
        return (
            f"the work drew from the global random generator of {' and '.join(drawn)}, whose seed is not in "
            "the key: every seed gets this one result. Pass a seed or a generator as an argument."
        )

    def _after_loader_seeds(self, count: int) -> Iterator[bytes]:
        """torch's states after each of the seeds that a DataLoader and its sampler draw."""
        torch = sys.modules["torch"]
        generator = torch.Generator("cpu")
        generator.set_state(torch.frombuffer(bytearray(self._before["torch"]), dtype=torch.uint8))
        for _ in range(count):
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
            yield generator.get_state().numpy().tobytes()


def _random_states() -> dict[str, Any]:
    states: dict[str, Any] = {"random": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        state = numpy_random.get_state(legacy=False)
        states["numpy"] = [
            item.tobytes() if hasattr(item, "tobytes") else item for item in state["state"].values()
        ]
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy().tobytes()
    return states


def survey_result(result: Any, written: Collection[str] = ()) -> tuple[list[str], str | None]:
    """The paths in a result, with text that names a file in `written`, and a note if part of it is lazy."""
    paths, note, pending, seen = [], None, [result], set()
    while pending:
        value = pending.pop()
        cls = type(value)
        if cls is str and value in written:
            paths.append(value)
        if cls in _SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(cls, Path):
            paths.append(str(value))
        elif issubclass(cls, dict):
            pending += [*dict.keys(value), *dict.values(value)]
        elif issubclass(cls, list | tuple | set | frozenset | collections.deque):
            pending += value
        elif _is_lazy(value):
            note = (
                f"it returned a lazy {cls.__module__.partition('.')[0]} {cls.__name__}. Only the recipe is "
                "cached, so every rank does the work again. Compute or load it before returning."
            )
        elif not is_library_class(cls) or cls.__module__ in ("types", "argparse"):
            pending += (_attributes(value) or {}).values()
    return paths, note


def _is_lazy(value: Any) -> bool:
    cls = type(value)
    if cls.__module__.startswith("xarray") and (hasattr(cls, "variables") or hasattr(cls, "variable")):
        variables = value.variables.values() if hasattr(cls, "variables") else [value.variable]
        return not all(getattr(variable, "_in_memory", True) for variable in variables)
    return _is_lazy_class(cls)


@per_class
def _is_lazy_class(cls: type) -> bool:
    return hasattr(cls, "__dask_graph__") or not _LAZY.isdisjoint(class_names(cls))
