"""Watching one piece of work, in this process and in the Python workers that it uses."""

import builtins
import contextlib
import glob
import importlib.machinery
import json
import multiprocessing.process
import multiprocessing.reduction
import os
import pathlib
import sys
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rank0util.base.context import after_fork, unobserved
from rank0util.base.origins import Origins
from rank0util.base.patches import Patches, check_before, wrap
from rank0util.observe import draws, job, journal
from rank0util.observe.draws import Draws
from rank0util.observe.record import tree_digest

_SERVERS = {"distributed.client": "Client.gather Future.result", "ray": "get"}
"""Clients whose connections are older than the work, and are served by threads of their own."""


@dataclass
class Watch:
    asker: job.Asker
    directory: pathlib.Path | None = None
    draws: Draws = field(default_factory=Draws)
    pid: int = field(default_factory=os.getpid)
    in_loader: bool = False
    shared: list[weakref.ref[Any]] = field(default_factory=list)
    """The tensors that the work has moved to shared memory."""


class _Importing(threading.local):
    is_library = False


_importing = _Importing()


def watching(watch: Watch | None) -> contextlib.AbstractContextManager[None]:
    """With None nothing is watched, but within the block another `watching` costs little."""
    return _patches.active(watch)


def depends_on(*paths_or_globs: str | os.PathLike[str]) -> None:
    """Inside decorated work, vouch for what cannot be observed, and name the files that it depends on.

    That is a download, a server, or a static program. Each argument is a file, a folder with all below it, or
    a glob pattern, in which `**` spans folders. There may be none. Outside a decorated call it does nothing.
    """
    paths = [os.path.expanduser(os.fsdecode(path)) for path in paths_or_globs]
    if addresses := journal.addresses():
        journal.note("d", addresses[-1])
        for path in paths:
            is_pattern, directory = glob.escape(path) != path, next((each.directory for each in _all()), None)
            with unobserved():
                digest = tree_digest(path, is_pattern, directory)[0]
            journal.note("v", json.dumps(["tree", path, digest, "pattern" * is_pattern]))


class Reporting:
    """Unpickles as `value`, and makes the process that unpickles it part of the work that runs here."""

    def __init__(self, value: object = None, *, is_new: bool = False) -> None:
        askers = [(watch.asker.origins.package, watch.asker.wants_all) for watch in _all()]
        self._contents = journal.addresses(), askers[:1], value, is_new

    def __reduce__(self) -> tuple[Any, ...]:
        return _report, self._contents


_reporting = contextlib.ExitStack()


def _report(addresses: list[str], askers: list[tuple[str, bool]], value: object, is_new: bool) -> object:
    if is_new or not set(addresses) <= set(journal.addresses()):
        journal.attach(addresses)
        _reporting.close()
        for package, wants_all in askers:
            watch = Watch(
                job.Asker(Origins({"__name__": package}), wants_all), pid=0, in_loader=_is_in_loader()
            )
            _reporting.enter_context(_patches.active(watch))
    return value


def _is_in_loader() -> bool:
    return getattr(sys.modules.get("torch.utils.data"), "get_worker_info", lambda: None)() is not None


def _all() -> list[Watch]:
    return [watch for watch in _patches.values(all_threads=True) if watch is not None]


def _install(removal: contextlib.ExitStack) -> None:
    job.install(lambda: [watch.asker for watch in _all()], removal)
    draws.install(lambda: [watch.draws for watch in _all()], removal)
    wrap(glob, "iglob", _glob, removal)
    for name in ("glob", "rglob"):
        wrap(pathlib.Path, name, _glob, removal)
    wrap(sys.modules["importlib._bootstrap"], "_find_and_load", _import, removal)
    # An import lists the script's folder, whose other files are none of its business.
    wrap(importlib.machinery.FileFinder, "_fill_cache", _unobserved, removal)
    for name in ("importlib.metadata", "importlib_metadata"):
        wrap(getattr(sys.modules.get(name), "FastPath", None), "children", _unobserved, removal)
    check_before(builtins, "input", lambda *_: journal.note("!", "it read the standard input"), removal)
    wrap(multiprocessing.process.BaseProcess, "start", _start, removal)
    wrap(sys.modules.get("multiprocessing.util"), "spawnv_passfds", _unobserved, removal)
    had_workers = bool(multiprocessing.process._children)  # type: ignore[attr-defined]

    def send(original: Any, *args: Any, **kwargs: Any) -> Any:
        """A pool that is older than the work learns of it with its tasks."""
        _report_draws()
        at = (
            isinstance(args[0], type)
            and original.__name__ == "dumps"
            and "ForkingPickler" in original.__qualname__
        )
        message = Reporting(args[at]) if had_workers and multiprocessing.process._children else args[at]  # type: ignore[attr-defined]
        return original(*args[:at], message, *args[at + 1 :], **kwargs)

    wrap(multiprocessing.reduction.ForkingPickler, "dumps", send, removal)
    for name in ("joblib.externals.loky.backend", "loky.backend"):
        wrap(sys.modules.get(f"{name}.queues"), "dumps", send, removal)
    check_before(getattr(sys.modules.get("torch"), "Tensor", None), "share_memory_", _note_shared, removal)
    fetching = getattr(sys.modules.get("torch.utils.data.dataloader"), "_DatasetKind", None)
    check_before(fetching, "create_fetcher", _start_fetching, removal)
    for module, names in _SERVERS.items():
        for *owners, name in (name.split(".") for name in names.split() if module in sys.modules):
            owner = getattr(sys.modules[module], owners[0], None) if owners else sys.modules[module]
            check_before(
                owner,
                name,
                lambda *_, __module=module, **__: journal.note("!", f"it used a cluster of {__module}"),
                removal,
            )


def _import(original: Any, name: str, *others: Any) -> Any:
    """The folders that a library lists on its import are no inputs. It may bring something to patch."""
    watches = [] if _importing.is_library else _all()
    if not watches or any(watch.asker.origins.is_users(name) for watch in watches):
        return original(name, *others)
    with contextlib.ExitStack() as meanwhile:
        meanwhile.callback(setattr, _importing, "is_library", False)
        _importing.is_library = True
        meanwhile.enter_context(job.matching("*.dist-info"))
        for watch in watches:
            meanwhile.enter_context(watch.draws.excusing())
        module = original(name, *others)
    _patches.renew()
    return module


def _unobserved(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    with unobserved():
        return original(*args, **kwargs)


def _glob(original: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    given = [*args[original.__name__ != "iglob" :], kwargs.get("pathname", kwargs.get("pattern", ""))][0]
    pattern = "**/" * (original.__name__ == "rglob") + os.fsdecode(given)
    pattern = "" if kwargs.get("case_sensitive") is False else pattern.replace(os.sep, "/")
    with job.matching(pattern):
        matches = original(*args, **kwargs)
    return _matches(pattern, matches)


def _matches(pattern: str, matches: Iterator[Any]) -> Iterator[Any]:
    while True:
        with job.matching(pattern):
            if (match := next(matches, None)) is None:
                return
        yield match


def _start(original: Any, process: Any) -> None:
    """A spawned worker joins once it has imported the script, whose reads were this process's too."""
    method = getattr(process, "_start_method", None) or multiprocessing.get_start_method()
    if method == "fork" and not type(process).__module__.endswith("loky.backend.process"):
        return original(process)  # type: ignore[no-any-return]
    process._rank0util = Reporting(is_new=True)
    with unobserved():
        original(process)


def _note_shared(tensor: Any) -> None:
    for watch in _all():
        watch.shared.append(weakref.ref(tensor))


def _start_fetching(*_: Any) -> None:
    """A DataLoader's worker has just been seeded from the base seed, which counts only if it now draws."""
    for watch in _all() if _is_in_loader() else ():
        watch.draws, watch.in_loader = Draws(), True


def _report_draws() -> None:
    for watch in _all():
        for name in watch.draws.drawn() if watch.pid != os.getpid() else ():
            journal.note("r", "loader" if watch.in_loader else name)


def _forked() -> None:
    """The child's draws start here. Python has just given its own generator a new seed."""
    for watch in _all():
        seeded, watch.draws = watch.draws.seeded, Draws()
        watch.draws.seeded = seeded | {"random"}


_patches: Patches[Watch | None] = Patches(_install)
after_fork(_forked)
