"""The table of everything that reads, writes or starts something, and observing work through it."""

import contextlib
import os
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rank0util.state.files import signature_of
from rank0util.state.hdf5 import files_behind
from rank0util.state.observed import notes
from rank0util.state.observed.events import (
    Journal,
    Observer,
    caller,
    emit,
    is_users,
    journals,
    listeners,
    paused,
    this_thread,
)
from rank0util.state.observed.notes import note_failure, note_file, note_sources, note_status, text_of
from rank0util.state.observed.spies import Handler, Spies
from rank0util.state.source import nested_code

_READING = frozenset({"r", "rb", "rt"})
# These read a variable for whoever calls them.
_ENVIRONMENT_HELPERS = ("os", "collections.abc", "posixpath", "ntpath", "pathlib", "pathlib._local")


def depends_on(*paths_or_globs: str | os.PathLike[str]) -> None:
    """Inside decorated work, declare inputs that rank0util cannot see being read, such as a subprocess's.

    Each is a file, a directory with all below it, or a glob pattern, in which `**` spans directories. Call
    it before they are read. Outside a decorated call it does nothing.
    """
    paths = list(map(os.fsdecode, paths_or_globs))
    if listeners:
        emit("declared", "")
        note_sources(paths)


@contextlib.contextmanager
def observing(home: str) -> Iterator[Observer]:
    """Observe this process and the workers that it uses. `home` is the package of the work."""
    observer = Observer(home, _spies.remove)
    _spies.install()
    listeners.append(observer)
    try:
        yield observer
    finally:
        if observer in listeners:  # It is not in a forked child.
            observer.end()
            observer.collect()


@contextlib.contextmanager
def ready_to_observe() -> Iterator[None]:
    """Within this block, `observing` costs little."""
    _spies.install()
    try:
        yield
    finally:
        _spies.remove()


def reporting_to(wanted: Mapping[str, str]) -> None:
    """Report to the observers whose `journals` these are, for as long as they last."""
    known = journals() if wanted else {}
    for path, home in wanted.items():
        if path not in known:
            _spies.install()
            listeners.append(Journal(path, home, _spies.remove))


class _Reported:
    """Unpickles as `value`, and makes the process that unpickles it report to this one's observers."""

    def __init__(self, value: object = None) -> None:
        self._contents = journals(), value

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, self._contents


def _received(wanted: Mapping[str, str], value: object) -> object:
    reporting_to(wanted)
    return value


def _opened(path: Any, mode: str, descriptor: int | None = None) -> None:
    """`mode` is that of `open`, or of a library that imitates it."""
    if (text := text_of(path)) is None:
        return
    if "w" in mode or "x" in mode:
        emit("written", text)
    elif "a" in mode:
        emit("updated" if "+" in mode else "appended", text)
    elif descriptor is None:
        note_file(text)
    else:
        note_status(text, os.fstat(descriptor), "read")


def _failed(path: Any, error: OSError) -> None:
    if (text := text_of(path)) is not None and caller() is not None:
        note_failure(text, error)


def _open(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    try:
        stream = original(file, mode, *args, **kwargs) if args or kwargs else original(file, mode)
    except OSError as error:
        if "r" in mode:
            _failed(file, error)
        raise
    if mode in _READING and type(file) is str and "opener" not in kwargs:  # The short way.
        status = os.fstat(stream.fileno())
        if stat.S_ISREG(status.st_mode):
            for listener in () if this_thread.paused else listeners[:]:
                listener.add_read(file, signature_of(status))
            return stream
    if kwargs.get("opener") is None:  # An opener may mean another file, and reports through `os.open`.
        _opened(file, mode, stream.fileno())
    return stream


def _os_open(original: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("dir_fd") is not None:
        return original(path, flags, *args, **kwargs)
    if flags & (os.O_TRUNC | os.O_EXCL):
        mode = "w"
    else:
        mode = "a" if flags & os.O_WRONLY else "a+" if flags & os.O_CREAT else "r"
    try:
        descriptor = original(path, flags, *args, **kwargs)
    except OSError as error:
        if mode == "r":
            _failed(path, error)
        raise
    _opened(path, mode, descriptor)
    return descriptor


def _stat(original: Any, path: Any, **kwargs: Any) -> Any:
    try:
        status = original(path, **kwargs)
    except OSError as error:
        if kwargs.get("dir_fd") is None:
            _failed(path, error)
        raise
    if kwargs.get("dir_fd") is None and caller() is not None and (text := text_of(path)) is not None:
        note_status(text, status, "found")
    return status


def _list(original: Any, path: Any = None) -> Any:
    if (text := text_of("." if path is None else path)) is not None and caller() is not None:
        names, frame = notes.note_listing(text), sys._getframe(2)
        # `DirEntry.stat` cannot be replaced, so code that mentions it is taken to ask about every entry.
        if original.__name__ == "scandir" and is_users(frame):
            for name in names if any("stat" in code.co_names for code in nested_code(frame.f_code)) else ():
                _looked_for(os.path.join(text, name))
    return original(path)


def _mkdir(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    text = text_of(path) if kwargs.get("dir_fd") is None else None
    try:
        original(path, *args, **kwargs)
    except FileExistsError:
        if text is not None:
            emit("appended", text)
        raise
    if text is not None:
        emit("made", text)


def _rename(original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
    source, destination = text_of(src), text_of(dst)
    if source is None or destination is None or kwargs.get("src_dir_fd") is not None:
        return original(src, dst, **kwargs)  # type: ignore[no-any-return]
    is_folder = note_file(source)
    original(src, dst, **kwargs)
    emit("written", source)
    emit("made" if is_folder else "written", destination)


def _link(original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
    """What is read through the link would otherwise pass for the work's own."""
    original(src, dst, *args, **kwargs)
    if (source := text_of(src)) is not None and (link := text_of(dst)) is not None:
        symbolic = original.__name__ == "symlink"
        notes.note_tree(os.path.join(os.path.dirname(link), source) if symbolic else source)
        emit("written", link)


def _chdir(original: Any, path: Any) -> None:
    original(path)
    for listener in listeners:
        listener.change_folder(text_of(path) or os.getcwd())


def _glob(position: int, keyword: str) -> Handler:
    def handler(original: Any, *args: Any, **kwargs: Any) -> Any:
        pattern = text_of(args[position] if len(args) > position else kwargs.get(keyword)) or "*"
        if kwargs.get("case_sensitive") is False:
            pattern = "*"
        recursive = "**/" if original.__name__ == "rglob" else ""
        return notes.matching(recursive + pattern, original(*args, **kwargs))

    return handler


def _variable(key: Any = notes.ALL_NAMES) -> None:
    frame = sys._getframe(3)  # Past `_before` and the spy.
    while frame.f_back and frame.f_globals.get("__name__") in _ENVIRONMENT_HELPERS:
        frame = frame.f_back
    counts = is_users(frame) or str(frame.f_globals.get("__name__")).startswith("omegaconf.resolvers")
    if counts and isinstance(key, str | bytes):
        notes.note_variable(os.fsdecode(key))


def _before(note: Callable[..., object], *parameters: tuple[int, str] | tuple[int, str, Any]) -> Handler:
    """Calls `note` first, with some of the arguments: each by position, keyword and perhaps a default."""

    def handler(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not this_thread.paused and kwargs.get("dir_fd") is None:
            note(*(args[at] if len(args) > at else kwargs.get(*named) for at, *named in parameters))
        return original(*args, **kwargs)

    return handler


def _emits(kind: str) -> Callable[..., None]:
    def note(path: Any = "") -> None:
        if (text := text_of(path)) is not None:
            emit(kind, text)

    return note


def _program(command: Any) -> None:
    module = caller()
    if module is not None and not module.startswith("rank0util.atoms"):
        first = command[0] if isinstance(command, list | tuple) and command else command
        words = [word for word in (text_of(first) or "").split() if "=" not in word]  # Not KEY=secret.
        emit("program", os.path.basename(words[0]) if words else "a command")


def _library_file(path: Any, mode: Any) -> None:
    """A library may rewrite a file that it has open for updates, even if the work only reads."""
    mode = mode if isinstance(mode, str) else "r"
    _opened(path, "a+" if "a" in mode or mode.startswith("r+") else mode)


def _looked_for(path: Any) -> None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        os.stat(path)


def _above(path: Any) -> None:
    if (text_of(path) or "").startswith(".."):
        emit("cwd", "..")


def _sqlite(database: Any) -> None:
    if (text := text_of(database)) not in (None, "", ":memory:"):
        path = str(text).removeprefix("file:").partition("?")[0]
        note_file(path)
        emit("updated", f"{path}-wal")


def _lmdb(path: Any) -> None:
    if (text := text_of(path)) is not None:
        with paused():
            is_file = os.path.isfile(text)
        emit("updated", text if is_file else os.path.join(text, "data.mdb"))


def _hdf5_object(original: Any, item: Any, *args: Any, **kwargs: Any) -> None:
    """An external link or a virtual dataset leads to other files than the one that was opened."""
    original(item, *args, **kwargs)
    if not this_thread.paused:
        with paused():
            paths = files_behind(item)
        note_sources(paths)


def _start_process(process: Any) -> None:
    process._rank0util_reads = _Reported()  # A spawned process is sent this object.


def _message(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A pool that was started before the work learns of the observers with its tasks."""
    children = sys.modules["multiprocessing.process"]._children
    if any(not _knows_listeners(child) for child in list(children)):
        position = isinstance(args[0], type)  # ForkingPickler.dumps is a class method.
        args = (*args[:position], _Reported(args[position]), *args[position + 1 :])
    return original(*args, **kwargs)


def _knows_listeners(process: Any) -> bool:
    reported = vars(process).get("_rank0util_reads")
    return reported is not None and journals().keys() <= reported._contents[0].keys()


_SOURCE = _before(note_sources, (0, "source"))
_SELF_AND_SOURCE = _before(note_sources, (1, "source"))
_INPUT_FILE = _before(note_sources, (0, "input_file"))
_POLARS_FORMATS = ("csv", "parquet", "ipc", "ndjson", "lines", "delta")

_HANDLERS: dict[str, dict[str, Handler]] = {
    "io": {"open": _open, "FileIO": _open, "open_code": _before(note_sources, (0, "path"))},
    "os": {
        "open": _os_open,
        **dict.fromkeys(("stat", "lstat"), _stat),
        **dict.fromkeys(("listdir", "scandir"), _list),
        # On Windows these do not go through `os.stat`.
        **dict.fromkeys(
            ("access", *(f"path.{name}" for name in ("exists", "isfile", "isdir") if os.name == "nt")),
            _before(_looked_for, (0, "path")),
        ),
        "mkdir": _mkdir,
        **dict.fromkeys(("rename", "replace"), _rename),
        **dict.fromkeys(("link", "symlink"), _link),
        **dict.fromkeys(("remove", "unlink"), _before(_emits("written"), (0, "path"))),
        "chdir": _chdir,
        "getcwd": _before(_emits("cwd")),
        **dict.fromkeys(("path.abspath", "path.realpath"), _before(_above, (0, "path"))),
        "_Environ.__getitem__": _before(_variable, (1, "key")),
        "_Environ.__iter__": _before(_variable),
        "_Environ.__setitem__": _before(_emits("set"), (1, "key")),
        **dict.fromkeys(("system", "posix_spawn", "posix_spawnp"), _before(_program, (0, "command"))),
    },
    "glob": {"iglob": _glob(0, "pathname")},
    "pathlib": dict.fromkeys(("Path.glob", "Path.rglob"), _glob(1, "pattern")),
    "importlib.machinery": {
        "SourceFileLoader.get_code": _before(lambda loader: emit("imported", loader.path), (0, "self"))
    },
    "subprocess": {"Popen.__init__": _before(_program, (1, "args"))},
    "multiprocessing.process": {"BaseProcess.start": _before(_start_process, (0, "self"))},
    "multiprocessing.reduction": {"ForkingPickler.dumps.__func__": _message},
    "joblib.externals.loky.backend.reduction": {"dumps": _message},
    "sqlite3": {"connect": _before(_sqlite, (0, "database"))},
    "torch": dict.fromkeys(("from_file", "UntypedStorage.from_file"), _before(note_sources, (0, "filename"))),
    "torchvision.io.image": {"read_file": _before(note_sources, (0, "path"))},
    "torch.serialization": {"save": _before(_emits("written"), (1, "f"))},
    "torch.utils.data.dataloader": {"_BaseDataLoaderIter.__init__": _before(_emits("loader"))},
    "torch.utils.data.sampler": {"RandomSampler.__iter__": _before(_emits("loader"))},
    "h5py": {
        "File.__init__": _before(_library_file, (1, "name"), (2, "mode")),
        **dict.fromkeys(("Group.__init__", "Dataset.__init__"), _hdf5_object),
    },
    "tables.file": {"File.__init__": _before(_library_file, (1, "filename"), (2, "mode"))},
    "netCDF4": {
        "Dataset": _before(_library_file, (0, "filename"), (1, "mode")),
        "MFDataset": _before(note_sources, (0, "files")),
    },
    "lmdb": {"open": _before(_lmdb, (0, "path"))},
    "safetensors": {"safe_open": _before(note_sources, (0, "filename"))},
    "tokenizers": {"Tokenizer.from_file": _before(note_sources, (0, "path"))},
    "cv2": dict.fromkeys(("imread", "imreadmulti", "VideoCapture"), _before(note_sources, (0, "filename"))),
    "soundfile": {"SoundFile.__init__": _before(_library_file, (1, "file"), (2, "mode"))},
    "rasterio": {"open": _before(_library_file, (0, "fp"), (1, "mode"))},
    "pyarrow": {
        **dict.fromkeys(("memory_map", "OSFile"), _before(_library_file, (0, "path"), (1, "mode"))),
        "input_stream": _SOURCE,
    },
    "pyarrow.ipc": dict.fromkeys(
        ("RecordBatchFileReader.__init__", "RecordBatchStreamReader.__init__"), _SELF_AND_SOURCE
    ),
    "pyarrow.parquet": {
        "read_table": _SOURCE,
        "ParquetFile.__init__": _SELF_AND_SOURCE,
        "ParquetDataset.__init__": _before(note_sources, (1, "path_or_paths")),
    },
    "pyarrow.dataset": {"dataset": _SOURCE},
    "pyarrow.feather": {"read_table": _SOURCE, "read_feather": _SOURCE},
    "pyarrow.orc": {"read_table": _SOURCE, "ORCFile.__init__": _SELF_AND_SOURCE},
    "pyarrow.csv": {"read_csv": _INPUT_FILE, "open_csv": _INPUT_FILE},
    "pyarrow.json": {"read_json": _INPUT_FILE, "open_json": _INPUT_FILE},
    "polars": {
        **{f"{verb}_{format}": _SOURCE for verb in ("read", "scan") for format in _POLARS_FORMATS},
        **{f"read_{format}": _SOURCE for format in ("json", "avro", "excel", "ipc_stream")},
    },
}

_spies = Spies(_HANDLERS, listeners)
