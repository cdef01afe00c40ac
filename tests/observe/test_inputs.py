"""Inputs that no argument names: the work's reads are recorded on a miss, and checked before a hit."""

import builtins
import collections
import ctypes.util
import errno
import fnmatch
import functools
import glob
import io
import multiprocessing
import os
import random
import runpy
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from os import listdir
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from rank0util import by_content, on_rank0, on_shards
from rank0util.arrays import array_stats
from rank0util.atoms import dataset_stats
from rank0util.observe.system import is_system
from rank0util.state import files
from tests.launch import fork_ranks, values
from tests.state.calls import follows_edits, stamp, stamped, warnings_in


def write_number(number, path="data/n.txt"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(str(number))


def read_number(_=None):
    return int(Path("data/n.txt").read_text())


def with_default(opener=open):
    with opener("data/n.txt") as file:
        return int(file.read())


class Reader:
    opener = open
    static = staticmethod(io.FileIO)


OPEN_BINARY = functools.partial(open, mode="rb")


def read_all(file):
    with file:
        return int(file.read())


def read_descriptor():
    return read_all(os.fdopen(os.open("data/n.txt", os.O_RDONLY)))


def read_below_a_descriptor():
    folder = os.open("data", os.O_RDONLY)
    try:
        return read_all(os.fdopen(os.open("n.txt", os.O_RDONLY, dir_fd=folder)))
    finally:
        os.close(folder)


def read_with_libc():
    return read_all(os.fdopen(ctypes.CDLL(None).open(b"data/n.txt", os.O_RDONLY)))


def in_a_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(read_number).result()


def in_a_pool(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return int(pool.apply(Path("data/n.txt").read_text))


def after_chdir():
    os.chdir("data")
    try:
        return int(Path("n.txt").read_text())
    finally:
        os.chdir("..")


def through_a_temporary_link():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "link").symlink_to(Path("data").absolute())
        return int(Path(folder, "link", "n.txt").read_text())


def through_a_temporary_copy():
    with tempfile.TemporaryDirectory() as folder:
        return int(Path(shutil.copy2("data/n.txt", folder)).read_text())


class Numbers:
    def __len__(self):
        return 1

    __getitem__ = staticmethod(read_number)


READERS = {
    "pathlib": read_number,
    "a default": with_default,
    "a class attribute": lambda: read_all(Reader().opener("data/n.txt")),
    "a static method": lambda: read_all(Reader.static("data/n.txt")),
    "a partial": lambda: read_all(OPEN_BINARY("data/n.txt")),
    "a closure": (lambda opener: lambda: read_all(opener(b"data/n.txt")))(open),
    "a tuple": (lambda held: lambda: read_all(held[0]("data/n.txt")))((open,)),
    "a descriptor": read_descriptor,
    "a folder's descriptor": read_below_a_descriptor,
    "libc through ctypes": read_with_libc,
    "a program": lambda: int(subprocess.check_output(["cat", "data/n.txt"])),
    "a program with no environment": lambda: int(subprocess.check_output(["/bin/cat", "data/n.txt"], env={})),
    "a program in another folder": lambda: int(subprocess.check_output("cat <n.txt", shell=True, cwd="data")),
    "os.system": lambda: os.waitstatus_to_exitcode(os.system("exit $(cat 'data/n.txt')")),
    "a program's program": lambda: int(
        subprocess.check_output("find data -type f -exec cat {} +", shell=True)
    ),
    "a forkserver": lambda: in_a_pool("forkserver"),
    "loadtxt": lambda: int(np.loadtxt("data/n.txt")),
    "fromfile": lambda: int(np.fromfile("data/n.txt", np.uint8)[0]) - ord("0"),
    "a thread": in_a_thread,
    "a forked pool": lambda: in_a_pool("fork"),
    "a spawned pool": lambda: in_a_pool("spawn"),
    "a DataLoader's worker": lambda: int(next(iter(DataLoader(Numbers(), num_workers=1)))),
    "chdir": after_chdir,
    "a temporary link": through_a_temporary_link,
    "a temporary copy": through_a_temporary_copy,
    "a nested call": lambda: on_rank0(read_number)(),
    "a nested call without a cache": lambda: on_rank0(cache=False)(read_number)(),
    "nested shards": lambda: on_shards(max)(read_number)([1, 2]),
}


@pytest.mark.parametrize("name", READERS)
def test_a_file_that_the_work_reads_counts(name, caplog):
    follows_edits(write_number, stamped(READERS[name]))
    assert warnings_in(caplog) == []
    assert "changed: file " in caplog.text


def test_reads_count_in_an_isolated_child_and_in_the_workers_of_shards():
    def read(_=None):
        return int(Path("data/n.txt").read_text())

    follows_edits(write_number, stamped(on_rank0(isolate=True, cache=False)(read)))
    follows_edits(write_number, stamped(lambda: on_shards(max, workers=2)(read)([1, 2])))


def test_reads_count_in_workers_that_were_started_before_the_call():
    write_number(0)
    loader = DataLoader(Numbers(), num_workers=1, persistent_workers=True)
    list(loader)
    follows_edits(write_number, lambda: stamped(lambda loader: int(next(iter(loader))))(loader))
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(int).result()
        read = on_rank0(key={"pool": None})(lambda pool: (pool.submit(read_number).result(), stamp()))
        follows_edits(write_number, lambda: read(pool))


def write_sqlite(number):
    with closing(sqlite3.connect("n.db")) as database:
        database.executescript(f"drop table if exists t; create table t(x); insert into t values({number})")


def read_sqlite():
    with closing(sqlite3.connect("file:n.db?mode=ro", uri=True)) as database:
        return database.execute("select x from t").fetchone()[0]


def write_lmdb(number):
    with lmdb.open("n.lmdb") as environment, environment.begin(write=True) as transaction:
        transaction.put(b"x", b"%d" % number)


def read_lmdb():
    with lmdb.open("n.lmdb", readonly=True) as environment, environment.begin() as transaction:
        assert isinstance(environment, lmdb.Environment)
        return int(transaction.get(b"x"))


def write_hdf5(number):
    Path("h5").mkdir(exist_ok=True)
    with h5py.File("h5/part.h5", "w") as file:
        file["x"] = [number]
    for name, source in {"inner": "part.h5", "all": "inner.h5"}.items():
        if not os.path.exists(f"h5/{name}.h5"):
            layout = h5py.VirtualLayout((1,), "i8")
            layout[:] = h5py.VirtualSource(source, "x", (1,))
            with h5py.File(f"h5/{name}.h5", "w") as file:
                file.create_virtual_dataset("x", layout)
                file["linked"] = h5py.ExternalLink("part.h5", "x")


def read_hdf5(name, dataset, mode="r"):
    with h5py.File(f"h5/{name}.h5", mode) as file:
        return int(file[dataset][0])


def write_frames(number):
    Path("frames").mkdir(exist_ok=True)
    for index in range(number):
        Path(f"frames/{index}.xyz").write_text("2\n\nH 0 0 0\nH 0 0 1\n")


def write_names(number):
    Path("data").mkdir(exist_ok=True)
    for index in range(number):
        Path(f"data/{index}.npy").touch()


def write_link(number):
    write_number(number, f"v{number}/n.txt")
    Path("latest").unlink(missing_ok=True)
    Path("latest").symlink_to(f"v{number}")


FORMATS = {
    "sqlite": (write_sqlite, read_sqlite),
    "lmdb": (write_lmdb, read_lmdb),
    "HDF5": (write_hdf5, lambda: read_hdf5("part", "x")),
    "HDF5 open for updates": (write_hdf5, lambda: read_hdf5("part", "x", "a")),
    "a virtual dataset of a virtual dataset": (write_hdf5, lambda: read_hdf5("all", "x")),
    "an external link": (write_hdf5, lambda: read_hdf5("all", "linked")),
    "torch.load": (lambda number: torch.save(number, "n.pt"), lambda: torch.load("n.pt")),
    "a size": (lambda number: write_number("x" * number), lambda: os.path.getsize("data/n.txt")),
    "an absent file": (lambda n: n > 1 and write_number(n), lambda: 1 + 2 * os.path.exists("data/n.txt")),
    "scandir's sizes": (
        lambda n: write_number("x" * n),
        lambda: sum(e.stat().st_size for e in os.scandir("data")),
    ),
    "torch.from_file": (
        write_number,
        lambda: int(torch.from_file("data/n.txt", size=1, dtype=torch.uint8)) - 48,
    ),
    "a storage": (write_number, lambda: torch.UntypedStorage.from_file("data/n.txt", False, 1)[0] - 48),
    "a link below a descriptor": (
        write_link,
        lambda: int(subprocess.check_output(["cat", "n.txt"], cwd="latest")),
    ),
    "listdir": (write_names, lambda: len(listdir("data"))),
    "walk": (write_names, lambda: sum(len(names) for _, _, names in os.walk("data"))),
    "glob": (write_names, lambda: len(glob.glob("*/*.npy"))),
    "rglob": (write_names, lambda: len(list(Path().rglob("*.npy")))),
    "a resolved link": (write_link, lambda: int(Path("latest/n.txt").resolve().read_text())),
    "a config in Python": (
        lambda n: write_number(f"n = {n}", "c/c.py"),
        lambda: runpy.run_path("c/c.py")["n"],
    ),
    "dataset_stats": (write_frames, lambda: dataset_stats("frames", 2).frames),
    "array_stats": (lambda n: np.save("n.npy", [[n - 1], [n + 1]]), lambda: array_stats("n.npy").mean.item()),
}


@pytest.mark.parametrize("name", FORMATS)
def test_other_ways_to_look_at_files_count(name):
    write, read = FORMATS[name]
    follows_edits(write, stamped(read, version=name))


@pytest.mark.parametrize("name", ["dataset_stats", "array_stats"])
def test_a_nested_hit_passes_its_inputs_on(name):
    write, read = FORMATS[name]
    outer = stamped(stamped(read, version=1), version=2)
    write(1)
    read(), outer.__wrapped__()
    assert outer()[0][0] == 1
    write(3)
    assert outer()[0][0] == 3


def test_a_library_that_the_work_imports_is_observed(project):
    project.write(
        "job.py",
        """
        @on_rank0
        def read():
            from netCDF4 import Dataset
            return int(Dataset('h5/part.h5')['x'][0])
        print(read())
        """,
    )
    for number in (1, 3):
        write_hdf5(number)
        assert project.run("job.py").out == str(number)


def test_the_work_sees_the_real_functions_and_nothing_stays_replaced_after_an_error():
    def replaced():
        return os.getcwd, type(os.environ).__getitem__, glob.iglob, Path.glob, sys.argv, random.seed

    originals, untouched = replaced(), (builtins.open, os.stat, io.FileIO)

    @on_rank0(version=1)
    def work():
        assert (builtins.open, os.stat, io.FileIO) == untouched
        raise KeyError

    with pytest.raises(KeyError):
        work()
    assert list(map(id, originals)) == list(map(id, replaced()))


def test_logs_the_systems_files_and_names_that_a_glob_cannot_match_do_not_count(caplog, capsys):
    def work():
        with open("calls.log", "a") as log:
            log.write("called\n")
        Path("/proc/self/stat").exists() and Path("/proc/self/stat").read_text()
        Path("/etc/passwd").read_text(), ctypes.util.find_library("m")
        warnings.warn("showing this reads the source", stacklevel=1)
        return glob.glob("*.npy"), read_number()

    write_number(1)
    call = stamped(work)
    first = call()
    Path("calls.log").write_text("other"), Path("slurm-1.out").touch()
    write_number(1)
    assert call() == first
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("path", "is_the_systems"),
    [
        *((path, True) for path in ("/etc/hosts", "/usr/lib/libcuda.so.1", "/run/nvidia/x", "/dev/nvidia0")),
        *(
            (path, False)
            for path in ("/usr/src/app/a", "/run/media/me/a", "/dev/shm/a", "/usr/share/nltk_data")
        ),
    ],
)
def test_only_the_systems_own_folders_are_left_out(path, is_the_systems):
    assert is_system(path) == is_the_systems


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from(["a.x", "b.x", "c.y", "d/a.x"]), st.integers(0, 2)), max_size=4))
def test_after_any_edits_the_result_is_that_of_the_plain_function(edits):
    def work():
        return {str(path): path.read_text() for path in Path().rglob("*.x")}, os.path.isfile("c.y")

    for name, number in edits:
        write_number(number, name) if number else Path(name).unlink(missing_ok=True)
        assert on_rank0(work)() == work()


@pytest.mark.parametrize("resolve", [str, os.path.abspath])
@pytest.mark.parametrize("name", ["n.txt", "../n.txt"])
def test_a_relative_name_means_another_file_in_another_folder(resolve, name, monkeypatch, tmp_path):
    read = on_rank0(version=1)(lambda: int(Path(resolve(name)).read_text()))
    for number in (1, 2):
        (tmp_path / f"{number}/run").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / f"{number}/run")
        write_number(number, name)
        assert read() == number


class Lazy:
    number = functools.cached_property(read_number)


@pytest.mark.parametrize("maxsize", [None, 8])
def test_what_was_memoised_before_the_call_counts(maxsize):
    memoised = functools.lru_cache(maxsize)(read_number)

    def call():
        memoised.cache_clear(), memoised()
        return stamped(lambda: memoised())()

    follows_edits(write_number, call)
    for work in (lambda lazy: lazy.number, lambda lazy: (lazy,)[0].number):
        decorated = on_rank0(work)
        for number in (1, 3):
            write_number(number)
            assert (lazy := Lazy()).number == decorated(lazy) == number


def test_a_memo_that_the_work_fills_is_no_reason_to_miss():
    write_number(1)
    memoised = functools.cache(read_number)
    call = stamped(lambda: memoised())
    assert call() == call()


DATA = Path("data")


def test_a_path_in_a_global_counts_whole_if_no_use_of_it_is_seen():
    def call():
        fnmatch.cached = read_number()  # As in a library's own cache.
        return stamped(lambda: DATA and fnmatch.cached)()

    try:
        follows_edits(write_number, call)
    finally:
        del fnmatch.cached


def test_a_file_beside_a_by_content_path_counts_beside_its_copy():
    read = on_rank0(key={"path": by_content})(lambda path: (path.with_suffix(".idx").read_text(), stamp()))
    for name, number in {"a": 1, "b": 1, "c": 2}.items():
        write_number(0, f"{name}/x.bin"), write_number(number, f"{name}/x.idx")
    first, same, other = (read(Path(name, "x.bin")) for name in "abc")
    assert first == same and other[0] == "2"


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_side_file_that_only_one_copy_has(order):
    labelled = on_rank0(key={"path": by_content})(lambda path: path.with_suffix(".idx").exists())
    for name in "a.bin", "b.bin", "a.idx":
        write_number(0, f"data/{name}")
    assert {name: labelled(Path(f"data/{name}.bin")) for name in order} == {"a": True, "b": False}


def test_an_input_that_changes_during_the_work_is_not_stored(cache_dir, caplog):
    write_number(1)
    time.sleep(0.02)
    count = on_rank0(lambda: write_number(number := read_number() + 1) or number)
    assert [count(), count()] == [2, 3]
    assert "data/n.txt changed during the work" in caplog.text


def test_each_shard_has_its_own_record_on_every_rank(tmp_path):
    for name in "abc":
        write_number(1, f"data/{name}.txt")
    (first, _) = values(fork_ranks(read_shards, 2, tmp_path))
    assert values(fork_ranks(read_shards, 2, tmp_path)) == [first, first]
    write_number(2, "data/c.txt")
    second = read_shards(0, tmp_path)
    assert second[:2] == first[:2] and second[2][0] == "2"


def read_shards(rank, folder):
    os.chdir(folder)
    return on_shards()(lambda name: (Path(f"data/{name}.txt").read_text(), stamp()))(list("abc"))


def failing(monkeypatch, name):
    """Fails as a file server may, for the key and the work alike."""
    original = getattr(os, name)

    def fail(path, *args, **kwargs):
        if "data" in Path(str(path)).parts:
            raise OSError(errno.EIO, "Input/output error")
        return original(path, *args, **kwargs)

    monkeypatch.setattr(files, "os", type("os", (), {**vars(os), name: staticmethod(fail)}))


@pytest.mark.parametrize("name", ["open", "stat", "listdir"])
@pytest.mark.parametrize("key", [None, {"folder": by_content}])
def test_a_failed_read_never_stands_for_the_content(name, key, monkeypatch):
    failing(monkeypatch, name)
    read = on_rank0(key=key)(lambda folder: int((folder / "n.txt").read_text()))
    for number in (1, 2):
        write_number(number)
        assert read(Path("data")) == number


def test_a_failed_read_that_the_work_passes_over_is_not_stored(cache_dir, caplog):
    def work():
        try:
            return Path("socket").read_text()
        except OSError:
            return "skipped"

    with socket.socket(socket.AF_UNIX) as unopenable:
        unopenable.bind("socket")
        assert on_rank0(work)() == "skipped"
    assert "failed" in caplog.text and not list(cache_dir.glob("*.r0"))


def test_past_the_limit_files_count_by_their_signatures(monkeypatch):
    def write(number):
        Path("store").mkdir(exist_ok=True)
        with open("store/huge", "wb") as file:
            file.write(bytes([number]))
            file.truncate(1 << 40)

    head = stamped(lambda store: int(np.fromfile(store / "huge", np.uint8, 1)[0]))
    follows_edits(write, lambda: head(Path("store")))


@pytest.mark.parametrize("cls", [str, Path])
def test_a_long_list_of_paths_counts_by_signatures(cls):
    write_number(0, "data/other")
    paths = [cls("data/other")] * files.MANY_FILES + [cls("data/n.txt")]
    size = stamped(lambda paths: int(subprocess.check_output(["cat", paths[-1]])))
    follows_edits(write_number, lambda: size(paths))


def test_an_installed_library_counts_by_its_release_and_is_not_walked(project):
    def install(version, number):
        shutil.rmtree("site-packages", ignore_errors=True)
        project.write("site-packages/pkg/__init__.py", "from pkg.a import g\ndef f(): return g()")
        project.write("site-packages/pkg/a.py", f"PID = os.getpid()\ndef g(): return {number} if PID else 0")
        project.write(f"site-packages/my_pkg-{version}.dist-info/RECORD", f"pkg/a.py,sha256={number},1\n")
        run = project.run(
            "job.py", env={"PYTHONPATH": os.pathsep.join([os.path.abspath("site-packages"), *sys.path])}
        )
        return run.out, run.log.count("cache hit")

    project.write("job.py", "import pkg\nprint(on_rank0(pkg.f)(), on_rank0(lambda: pkg.f())())")
    runs = [install(*release) for release in [("1.0", 1), ("1.0", 1), ("1.1", 2), ("1.1", 3)]]
    assert runs == [("1 1", 0), ("1 1", 2), ("2 2", 0), ("3 2", 1)]


def test_a_write_ahead_log_that_appears_later_counts():
    write_sqlite(1)
    with closing(sqlite3.connect("n.db")) as database:
        database.execute("pragma journal_mode=wal")
    read = stamped(read_sqlite)
    assert read()[0] == 1
    with closing(sqlite3.connect("n.db")) as writer:
        writer.executescript("update t set x = 3")
        assert read()[0] == 3


def test_a_time_of_modification_counts_if_the_code_asks_for_one():
    def write(number):
        write_number(0), os.utime("data/n.txt", (number, number))

    follows_edits(write, stamped(lambda: os.path.getmtime("data/n.txt")))


@pytest.mark.parametrize("how", ["read", "named", "by_content"])
def test_two_images_with_fixed_times_are_told_apart(how, tmp_path):
    def mount(number):
        subprocess.run(["umount", "data"], capture_output=True)
        (
            write_number(number, "source/n.txt"),
            os.utime("source/n.txt", (1, 1)),
            Path("data").mkdir(exist_ok=True),
        )
        build = f"mke2fs -q -t ext2 -I 128 -b 4096 -d source {number}.img 2M"
        fix = f"debugfs -w -R 'set_inode_field n.txt ctime 1' {number}.img"
        command = f"{build} && {fix} && mount -o loop,ro {number}.img data"
        if subprocess.run(command, shell=True, capture_output=True).returncode:
            pytest.skip("no image can be mounted here")
        signatures.add(files.signature_of(os.stat("data/n.txt"), collections.defaultdict(int)))

    signatures = set()
    call = stamped(read_number, key={"args": by_content} if how == "by_content" else None)
    try:
        follows_edits(mount, lambda: call() if how == "read" else call(Path("data/n.txt")))
    finally:
        subprocess.run(["umount", "--lazy", tmp_path / "data"], capture_output=True)
    assert len(signatures) == 1


def test_what_a_library_lists_and_draws_when_the_work_imports_it_does_not_count(project):
    project.write("site-packages/noisy.py", "import random\nID, PLUGINS = random.random(), os.listdir('.')")
    project.write(
        "job.py",
        """
        sys.path.append(os.path.abspath('site-packages'))
        on_rank0(lambda: __import__('noi' + 'sy').__name__)()
        Path(f'slurm-{os.getpid()}.out').touch()
        """,
    )
    assert [project.run("job.py").hit for _ in range(2)] == [False, True]
