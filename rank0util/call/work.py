"""Running the user's function once: pinned, guarded and observed, then encoded with its effects."""

import contextlib
import importlib
import os
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rank0util import codec
from rank0util.base.context import unobserved
from rank0util.base.errors import ComputeError
from rank0util.base.origins import class_names
from rank0util.call.carried import Carried
from rank0util.call.effects import Recording, Step
from rank0util.call.guards import guarded
from rank0util.call.loaders import replicas_of
from rank0util.dataset import Items, Staging, consumed, header_of
from rank0util.observe import Journal, Record, Recorder, Reporting, Row, Watch, draws, job, watching
from rank0util.observe.record import OR_UNSET
from rank0util.processes import pinned
from rank0util.ranks import world
from rank0util.state import Invocation, Scope
from rank0util.state.calls import texts_in
from rank0util.state.changes import Change
from rank0util.state.handles import without_first_use
from rank0util.state.introspection import switches, torch_modes
from rank0util.state.shapes import cached_properties
from rank0util.state.snapshot import Snapshot
from rank0util.state.walk import digest_of

_LAZY = {
    *("polars LazyFrame", "pyarrow Dataset", "pyarrow Scanner", "datasets IterableDataset", "zarr Array"),
    *("torch DataLoader", "builtins map", "builtins filter", "xarray LazilyIndexedArray"),
}


class Produced(NamedTuple):
    encoded: codec.Encoded
    referents: list[Any] | None = None
    """The objects in its table of paths, if the work has run in this process."""
    original: Sequence[Any] = ()
    """The value itself, if this process must keep it: it may share new objects with those that were
    changed."""


class Work(NamedTuple):
    """One call of the user's function. It may be pickled, to run in a child process."""

    title: str
    call: Invocation
    staging: Staging
    header: Mapping[str, Any] | None
    """Of the entry that the result becomes. None without a cache. With a `scope`, the work is observed."""
    separate_results: float = 1
    """As `Coordinator.separate_results`."""
    wants_all: bool = False
    """As in `Asker`."""
    is_own: bool = False
    """Our own scans have no effects, and name all their inputs."""
    reporting: Reporting | None = None
    """Makes a child part of the enclosing calls, which depend on what this one reads."""
    carried: Carried | None = None
    """What this process keeps from one shard to the next, if this is a shard."""
    merges: tuple[Callable[..., Any], float, Record] | None = None
    """If this merges shards: their function, when they began, and what they read."""
    is_alone: bool = True
    """False for one of several shards."""
    is_divided: bool = False
    """Whether several processes take the shards."""

    def value(self) -> Any:
        """Call the function. A generator is run to its end, and `Items` stands for what it yields."""
        value = self.call.function(*self.call.args, **self.call.kwargs)
        result = consumed(value, self.staging, self.title, alone=self.is_alone, is_own=self.is_own)
        return Items(result.parts) if result is not value and not self.is_own else result

    @contextlib.contextmanager
    def scope(self, device: str) -> Iterator[None]:
        """Pin and guard a block. Within one such block, another costs little."""
        if not self.is_own:
            with unobserved():
                importlib.import_module("numpy.random")  # Or a draw could not be told from its import.
        watched = contextlib.nullcontext() if self.is_own else watching(None)
        with pinned(device, self.title), guarded(self.title, self.separate_results), watched:
            yield

    def produce(self, device: str, finished: Callable[[], object] = lambda: None) -> Produced:
        """Run on `device` and encode the result. `finished` is called between the two."""
        home, started, _ = self.merges or (self.call.function, time.monotonic(), None)
        header = dict(self.header or {})
        with self.scope(device):
            if self.is_own:
                body = codec.Body(value := self.value(), home)
                finished()
                header |= header_of(value, (), self.staging)
                return Produced(body.encoded(header and header | {"seconds": time.monotonic() - started}))
            return _Run(self, home, header, device).produce(finished, started)


class _Run:
    def __init__(self, work: Work, home: Callable[..., Any], header: dict[str, Any], device: str) -> None:
        self._work, self._home, self._header, self._device = work, home, header, device
        self._scope = Scope(*header.pop("scope")) if "scope" in header else None
        self._has_effects = work.carried is None and work.merges is None
        with codec.without_collections():
            enters = not (self._scope and self._scope.has_plain_arguments)
            self._reached = work.call.reach(skim=True, enters=enters) if self._has_effects else None
            self._snapshot = Snapshot(self._reached.variables if self._reached else {}, work.call.ignored)
        origins = Invocation(home, (), {}, {}).origins()
        directory = Path(self._scope.directory) if self._scope and self._scope.directory else None
        self._watch = Watch(job.Asker(origins, work.wants_all, work.carried is not None), directory)
        self._folder, self._modes, self._modules = _working_directory(), torch_modes(), list(sys.modules)
        self._consumed: list[Change] = []
        self._import_path = list(sys.path)
        self._switches = switches() if self._has_effects else {}
        self._on_accelerator, self._hook_id = _accelerator_state(device), _next_hook_id()

    def produce(self, finished: Callable[[], object], started: float) -> Produced:
        work, header = self._work, self._header
        with contextlib.ExitStack() as observed:
            journal = self._scope and observed.enter_context(Journal())
            with watching(self._watch):
                value = work.value()
                self._watch.draws.stop_workers()
            finished()
            with unobserved(), codec.without_collections():
                recorder = Recorder(journal, self._scope, self._modules) if journal and self._scope else None
                changes = self._changes()
                given = value, *work.call.args, *work.call.kwargs.values()
                self._texts = (text for each in given for text in texts_in(each))
                self._has_changes = bool(changes)
                recording = Recording(work.title, self._snapshot, changes)
                drawn = self._drawn(recorder)
                body, effects = recording.encode(value, self._settings(drawn), self._home)
                header |= ({"effects": effects} if effects else {}) | (
                    {"notes": notes} if not changes and (notes := _notes(body)) else {}
                )
                header |= header_of(value, body.objects, work.staging)
                rows = self._rows_of_result(body)
                record = None
                if recorder is not None:
                    record = self._record(recorder, body, drawn, changes, [*rows, *self._sharing(effects)])
                if work.carried is not None:
                    header |= work.carried.after_shard(value, body, record)
                if record is not None and recorder is not None:
                    header |= {
                        "record": record.to_json(),
                        "written_in": [*header.get("written_in", ()), *recorder.written_in],
                    }
        encoded = body.encoded(header | {"seconds": time.monotonic() - started})
        return Produced(encoded, recording.referents, [value] if changes and self._device == "cpu" else ())

    def _changes(self) -> list[Change]:
        if self._reached is None:
            return []
        helpers = [function for function in self._reached.functions if function is not self._work.call.root]
        changes = without_first_use(self._snapshot.changes(), self._snapshot, helpers, self._work.call.root)
        if world().size == 1:  # No other rank needs to follow, so it is enough that there is no hit.
            self._consumed = [
                it
                for it in changes
                if it.is_of_content and it.target.cls in (types.GeneratorType, threading.Event)
            ]
        return [change for change in changes if not any(change is it for it in self._consumed)]

    def _drawn(self, recorder: Recorder | None) -> set[str]:
        """The global generators on whose earlier state the result depends."""
        own = self._watch.draws
        drawn, in_workers = (
            own.drawn(),
            {event.text for event in (recorder.events if recorder else ()) if event.kind == "r"},
        )
        uses_seed = self._scope is not None and "seed" in self._scope.mentions and "torch" in own.before
        if uses_seed or ("loader" in in_workers and (own.loader_seeds or own.restarts)):
            drawn |= {"torch"} - own.seeded
        if recorder is not None and "loader" in in_workers and not own.loaders:
            recorder.doubts.append(
                "the workers of a DataLoader that is older than the call drew random numbers"
            )
        return drawn | (in_workers - {"loader", *own.seeded})

    def _settings(self, drawn: set[str]) -> list[Step]:
        """What the work has changed of the process itself."""
        own, steps = self._watch.draws, list[Step]()
        changed = own.changed()
        if not self._has_effects:
            # A rank ends as it began, however many shards it took. A lone one draws as a plain loop would.
            kept = set() if self._work.is_divided else drawn
            for name in changed.keys() & own.before.keys() - kept if _is_main_thread() else ():
                draws.set_state(name, own.before[name])
            if drawn and self._work.is_divided and _is_main_thread():
                raise ComputeError(
                    f"{self._work.title} drew from the global generator of {min(drawn)} without seeding it. "
                    "The numbers would depend on which process took which shard, and ranks with one seed "
                    "would draw the same. Seed it in the function, from the shard, or pass unsharded(loader)."
                )
            return steps
        for name, state in changed.items():
            if name not in own.before and name not in own.seeded:
                continue  # The work imported it, so its state is as good as any.
            if name in own.seeded or name in drawn:
                steps.append(Step("generator", name, name in own.seeded, state, f"the generator of {name}"))
            else:
                steps.append(Step("loader seeds", name, None, own.loader_seeds, f"the generator of {name}"))
        steps += [
            Step("variable", name, None, os.environ.get(name), name)
            for name in sorted(self._watch.asker.assigned)
        ]
        steps += [
            Step("folder", None, None, now, "the working directory")
            for now in {_working_directory()} - {self._folder}
        ]
        if self._has_changes and (hook_id := _next_hook_id()) != self._hook_id:
            steps.append(Step("hook ids", None, None, hook_id, "the ids of torch's hooks"))
        steps += [
            Step("switch", name, None, state, name)
            for name, state in switches().items()
            if state != self._switches.get(name, state)
        ]
        if added := self._added_to_import_path():
            steps.append(Step("import path", None, None, added, "sys.path"))
        if shared := [tensor for each in self._watch.shared if (tensor := each()) is not None]:
            steps.append(Step("shared memory", None, None, shared, "the tensors in shared memory"))
        if torch_modes() != self._modes:
            steps.append(Step("modes", None, None, torch_modes(), "torch's modes"))
        return steps

    def _added_to_import_path(self) -> list[tuple[int | None, str]]:
        """By the user's code, since libraries add their own. Each has its index, or None at the end."""
        functions = self._reached.functions if self._reached and sys.path != self._import_path else ()
        names = [set(function.__code__.co_names) for function in functions]
        if not any({"sys", "path"} <= each or "addsitedir" in each for each in names):
            return []
        earlier, added = [folder for folder in self._import_path if folder in sys.path], []
        for at, folder in enumerate(sys.path):
            if earlier[:1] == [folder]:
                del earlier[0]
            else:
                added.append((at if earlier else None, folder))
        return added

    def _rows_of_result(self, body: codec.Body) -> list[Row]:
        """A sampler or a stream that the work made holds this rank's part of the data, and suits no other."""
        counts = [(type(item), count) for item in body.objects if (count := replicas_of(item))]
        for cls, count in counts:
            if count > self._work.separate_results:
                raise ComputeError(
                    f"{self._work.title} made a {cls.__name__} for one of {count} ranks, so every rank would "
                    "get the same part of the data. Make it outside the function."
                )
        if any("tempfile TemporaryDirectory" in class_names(cls) for cls in set(map(type, body.objects))):
            raise ComputeError(
                f"{self._work.title} made a TemporaryDirectory that outlives the call. Only this process "
                "would own it, and a hit would not. Make it outside the function, or use a lasting folder."
            )
        holds_argv = any(type(item).__name__ == "CommandLine" for item in body.objects)
        asked = [*(job.SIZE, job.RANK) * bool(counts), *[job.COMMAND_LINE] * holds_argv]
        return [Row("job", name, job.answer(name)) for name in asked]

    def _sharing(self, effects: Mapping[str, Any] | None) -> list[Row]:
        assert self._scope is not None
        sharing = self._scope.facts["sharing"] if effects and effects["on_objects"] else {}
        return [Row("sharing", name, digest) for name, digest in sharing.items()]

    def _record(
        self, recorder: Recorder, body: codec.Body, drawn: set[str], changes: list[Change], rows: list[Row]
    ) -> Record:
        assert self._scope is not None
        if drawn and (not self._has_effects or not _is_main_thread()):
            whose = (
                "a shard, which should seed its own"
                if not self._has_effects
                else "a thread beside the main one"
            )
            recorder.doubts.append(f"the global generator of {min(drawn)} was drawn from in {whose}")
        elif drawn:
            before = draws.digests(self._watch.draws.before)
            rows += [Row("generator", name, before.get(name)) for name in drawn]
        if (
            "torch" not in self._watch.draws.seeded
            and _accelerator_state(self._device) != self._on_accelerator
        ):
            recorder.doubts.append(f"it drew from the generator of {self._device} without seeding it")
        for change in self._consumed:
            did = "set or cleared" if change.target.cls is threading.Event else "took items from"
            recorder.record.problem = f"it {did} the {change.label}, which a hit would not"
        for label in self._snapshot.written_to():
            recorder.record.problem = f"it wrote to the {label}, which a hit would not"
        rows += [row for row in _memos_filled(changes) if row.name not in self._scope.facts["memo"]]
        if _working_directory() != self._folder:
            rows.append(Row("job", job.FOLDER, self._folder))
        if self._has_effects:
            earlier, changed = self._scope.facts["earlier"], {change.label for change in changes}
            rows += [Row("earlier", label, earlier[label]) for label in earlier.keys() - changed]
        with _back_in(self._folder):
            record = recorder.finish(
                (str(item) for item in body.objects if issubclass(type(item), Path)), self._texts
            )
        record.rows.update(rows)
        if self._work.merges is not None:
            record.include(self._work.merges[2])
        return record


def _memos_filled(changes: Sequence[Change]) -> list[Row]:
    """A hit overwrites a `cached_property` that the work filled, so it must be empty or hold that value."""
    filled: dict[str, list[Any]] = {}
    for change in changes:
        if change.how == "attribute" and change.name in cached_properties(change.target.cls):
            for name in {change.label, f"{change.target.cls.__name__}.{change.name}"}:
                filled.setdefault(name, []).append(change.new)
    return [
        Row("memo", name, digest_of(values[0]) if len(values) == 1 else None, OR_UNSET)
        for name, values in filled.items()
    ]


def _notes(body: codec.Body) -> list[str]:
    classes = {type(item) for item in body.objects}
    lazy = [cls for cls in classes if hasattr(cls, "__dask_graph__") and "xarray" not in cls.__module__]
    lazy += [cls for cls in classes if not _LAZY.isdisjoint(class_names(cls))]
    return [
        f"its result holds a lazy {class_names(cls)[0]}. Only the recipe is cached, so every rank does that "
        "work again. Compute or load it before returning."
        for cls in lazy[:1]
    ]


def _accelerator_state(device: str) -> bytes | None:
    backend = getattr(sys.modules.get("torch"), device.partition(":")[0], None) if device != "cpu" else None
    return (
        bytes(backend.get_rng_state(device).numpy())
        if hasattr(backend, "get_rng_state") and backend
        else None
    )


def _next_hook_id() -> int:
    """A hook that is registered after a hit must not take the id of one that the work registered."""
    hooks = sys.modules.get("torch.utils.hooks")
    return int(hooks.RemovableHandle.next_id) if hooks else 0


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _working_directory() -> str:
    with unobserved(), contextlib.suppress(OSError):
        return os.getcwd()
    return ""


@contextlib.contextmanager
def _back_in(folder: str) -> Iterator[None]:
    """The record's relative names are relative to where the work began."""
    if (now := _working_directory()) != folder:
        os.chdir(folder)
    try:
        yield
    finally:
        if now != folder:
            os.chdir(now)
