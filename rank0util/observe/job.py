"""What the user's code asks about its job: variables, the command line, the working directory and the ranks.

No call of libc shows these, so Python's own ways to them are watched while the work runs.
"""

import contextlib
import ctypes
import json
import os
import pathlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import xxhash

from rank0util.base.origins import Origins, class_names
from rank0util.base.patches import check_before, wrap
from rank0util.observe.journal import hooks, note
from rank0util.ranks import JOB_VARIABLES, LAUNCHERS, World, world

ALL_NAMES = "(any that is set or unset)"
"""In place of a variable's name: which variables there are."""
FOLDER, COMMAND_LINE, SIZE, RANK = "working directory", "command line", "world's size", "rank"
WHOLE = "share of a stream that this rank reads"
_LAUNCHERS = ("SLURM_", "TORCHELASTIC_", "OMPI_", "PMI_", "PMIX_", "PALS_", "MASTER_", "RANK0UTIL_")
_HOW_IT_RUNS = ("_VISIBLE_DEVICES", "_NUM_THREADS")
_CHOOSES_DATA = ("SLURM_ARRAY_TASK_", "SLURM_TMPDIR", "SLURM_SUBMIT_DIR")
# These ask on behalf of whoever calls them.
_HELPERS = (
    "os",
    "collections.abc",
    "posixpath",
    "ntpath",
    "pathlib",
    "rank0util.base.patches",
    "rank0util.observe.job",
)
_HELPERS += ("rank0util.ranks.identity", "rank0util.ranks.launchers", "torch.distributed.distributed_c10d")  # type: ignore[assignment]
_CALLS_THE_WORK = "rank0util.call.work", "value"
"""The asker's frame, where the decorated function is itself one of the helpers."""
_PARSERS = {
    "argparse",
    "optparse",
    "getopt",
    "click",
    "omegaconf",
    "hydra",
    "absl",
    "fire",
    "jsonargparse",
    "tyro",
}
_ALONE = {
    name: "0" for launcher in LAUNCHERS for name in f"{launcher.rank} {launcher.local_rank}".split()
} | {name: "1" for launcher in LAUNCHERS for name in f"{launcher.size} {launcher.local_size}".split()}
_GROUP_OF_ONE = types.SimpleNamespace(rank=lambda: 0, size=lambda: 1)


@dataclass
class Asker:
    """One piece of work. If it `wants_all` the data, an IterableDataset is told that there is one rank."""

    origins: Origins
    wants_all: bool = False
    is_shard: bool = False
    assigned: set[str] = field(default_factory=set)
    """The variables that the user's code has set."""


class _Thread(threading.local):
    busy = False
    copying: tuple[int, int] | None = None
    """The frame and instruction that last went through the whole environment."""
    pattern: bytes | None = None


_thread = _Thread()


def is_launcher_variable(name: str) -> bool:
    is_its = name in JOB_VARIABLES or name.startswith(_LAUNCHERS) or name.endswith(_HOW_IT_RUNS)
    return is_its and not name.startswith(_CHOOSES_DATA)


def variable(name: str, *, isolated: bool = False) -> str | None:
    """A digest of its value, which may be a secret. Any work that this is part of now depends on it."""
    with _unwatched():
        value = None if isolated and name in JOB_VARIABLES else os.environ.get(name)
        if name == ALL_NAMES:
            value = "=".join(sorted(other for other in os.environ if not is_launcher_variable(other)))
    return _noted("variable", name, None if value is None else xxhash.xxh3_128_hexdigest(os.fsencode(value)))


def answer(question: str, *, isolated: bool = False, wants_all: bool = False) -> str | None:
    with _unwatched():
        if question == COMMAND_LINE:
            state = xxhash.xxh3_128_hexdigest(ascii(list.__getitem__(sys.argv, slice(1, None))).encode())
        elif question == WHOLE:
            state = "all" if wants_all or world().size == 1 else "a part"
        elif question == FOLDER:
            state = os.getcwd()
        else:
            own = World(0, 1, 0, "") if isolated else world()
            state = str(own.size if question == SIZE else own.rank)
    return _noted("job", question, state)


@contextlib.contextmanager
def matching(pattern: str) -> Iterator[None]:
    """Of the folders that this thread lists in the block, only the names that the glob could match count."""
    before, _thread.pattern = _thread.pattern, os.fsencode(pattern) or None
    tell = getattr(hooks(), "r0_match", lambda _: None)
    try:
        tell(ctypes.c_char_p(_thread.pattern))
        yield
    finally:
        tell(ctypes.c_char_p(before))
        _thread.pattern = before


def install(askers: Callable[[], list[Asker]], removal: contextlib.ExitStack) -> None:
    def by_user(frame: types.FrameType | None, also: Any = ()) -> bool:
        if frame is None or _thread.busy:
            return False
        with _unwatched():
            module = str(frame.f_globals.get("__name__"))
            if module.partition(".")[0] in also or (module, frame.f_code.co_name) == _CALLS_THE_WORK:
                return True
            return any(asker.origins.is_at_home(frame.f_globals) for asker in askers())

    def in_shard() -> bool:
        """Any rank may take a shard, so none's number can count for it."""
        return any(asker.is_shard for asker in askers())

    def in_whole_stream() -> bool:
        is_whole = (
            not _thread.busy and any(asker.wants_all for asker in askers()) and _inside_iterable_dataset()
        )
        return is_whole and bool(_noted("job", WHOLE, "all"))

    def get_variable(original: Any, environment: Any, key: Any) -> Any:
        if key in _ALONE and in_whole_stream():
            return original(environment, key) and _ALONE[key]
        frame, through = _asker()
        if isinstance(key, str | bytes) and by_user(frame, ("omegaconf",)) and "identity" not in through:
            is_copy = frame is not None and _thread.copying == (id(frame), frame.f_lasti)
            if not (is_copy and is_launcher_variable(os.fsdecode(key))) and not (
                _ALONE.get(str(key)) == "0" and in_shard()
            ):
                variable(os.fsdecode(key))
        return original(environment, key)

    def list_variables(_: Any) -> None:
        if by_user(frame := _asker()[0]) and frame is not None:
            _thread.copying = id(frame), frame.f_lasti
            variable(ALL_NAMES)

    def set_variable(_: Any, key: Any, *value: Any) -> None:
        note("s", os.fsdecode(key))
        for asker in askers() if by_user(_asker()[0]) else ():
            asker.assigned.add(os.fsdecode(key))

    def default_group(original: Any, state: Any) -> Any:
        group, (frame, through) = original(state), _asker()
        if in_whole_stream():
            return group and _GROUP_OF_ONE
        if frame is not None and "identity" not in through and (by_user(frame) or _inside_iterable_dataset()):
            if {"get_world_size", "size"} & {*through, *frame.f_code.co_names}:
                answer(SIZE)
            if "get_rank" in through and not in_shard():
                answer(RANK)
        return group

    def world_field(own: World, name: str) -> Any:
        if name in ("size", "rank") and by_user(sys._getframe(1)):
            answer(SIZE) if name == "size" else in_shard() or answer(RANK)
        return object.__getattribute__(own, name)

    environment = type(os.environ)
    wrap(environment, "__getitem__", get_variable, removal)
    check_before(environment, "__iter__", list_variables, removal)
    check_before(environment, "__setitem__", set_variable, removal)
    check_before(environment, "__delitem__", set_variable, removal)
    for name in "getcwd", "getcwdb":
        check_before(os, name, lambda: by_user(_asker()[0]) and answer(FOLDER), removal)
    # Python 3.10's pathlib keeps a reference of its own to that function.
    wrap(getattr(pathlib, "_NormalAccessor", None), "getcwd", lambda *_: os.getcwd(), removal)
    wrap(
        getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_World", None),
        "default_pg",
        default_group,
        removal,
    )
    if "__getattribute__" not in vars(World):
        removal.callback(delattr, World, "__getattribute__")
        World.__getattribute__ = world_field  # type: ignore[method-assign, assignment]
        _watch_command_line(lambda: by_user(sys._getframe(2), _PARSERS) and answer(COMMAND_LINE), removal)


def _watch_command_line(asked: Callable[[], object], removal: contextlib.ExitStack) -> None:
    class CommandLine(list[str]):
        def __getitem__(self, index: Any) -> Any:
            if index != 0:
                asked()
            return super().__getitem__(index)

        def __reduce_ex__(self, _: Any) -> Any:
            return list, (super().copy(),)

    def asking(name: str) -> Callable[..., Any]:
        def method(words: list[str], *others: Any) -> Any:
            asked()
            return getattr(list, name, lambda words, other: other + list.copy(words))(words, *others)

        return method

    special = ("iter", "len", "contains", "add", "radd", "eq", "ne", "repr", "reversed")
    for name in (*(f"__{name}__" for name in special), "index", "count", "copy", "pop"):
        setattr(CommandLine, name, asking(name))
    given, watched = sys.argv, CommandLine(sys.argv)
    removal.callback(_put_back, given, watched)
    sys.argv = watched


def _put_back(given: list[str], watched: list[str]) -> None:
    if sys.argv is watched:
        given[:], sys.argv = list.copy(watched), given


def _asker() -> tuple[types.FrameType | None, set[str]]:
    """The nearest frame that is no helper's, and the names of the helpers between."""
    frame: types.FrameType | None = sys._getframe(1)
    through = set()
    while (
        frame is not None
        and (name := str(frame.f_globals.get("__name__"))).removesuffix("._local") in _HELPERS
    ):
        through |= {frame.f_code.co_name, name.rpartition(".")[2]}
        frame = frame.f_back
    return frame, through


def _inside_iterable_dataset() -> bool:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith("rank0util.call.work"):
        if frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self":
            names = class_names(type(frame.f_locals.get("self")))
            if "torch IterableDataset" in names or "torch _IterableDatasetFetcher" in names:
                return True
        frame = frame.f_back
    return False


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    before, _thread.busy = _thread.busy, True
    try:
        yield
    finally:
        _thread.busy = before


def _noted(kind: str, name: str, state: str | None) -> str | None:
    note("v", json.dumps([kind, name, state]))
    return state
