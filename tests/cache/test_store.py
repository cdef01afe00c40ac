import datetime
import logging
import os
import shutil
import stat
import struct
import subprocess
import tempfile
import tracemalloc
import types
from pathlib import Path

import numpy as np
import psutil
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from rank0util import codec, on_rank0
from rank0util.cache import Cache, cache_directory
from rank0util.state import digest_of
from tests.project import Project

DIGEST = digest_of("an entry")
DATA = {"counts": np.arange(5), "name": "water"}
PICKLED = [np.arange(5), datetime.date(2026, 1, 1)]
NOBODY = 65534

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


def save(directory, value):
    return Cache(directory).save(DIGEST, value, name="f", seconds=1.0)


@pytest.mark.parametrize("value", [DATA, PICKLED])
def test_every_truncation_and_every_flipped_byte_is_a_warning_and_a_miss(cache_dir, caplog, value):
    path = save(cache_dir, value)
    whole = path.read_bytes()
    assert Cache(cache_dir).load(DIGEST).header["name"] == "f"
    for index in range(len(whole)):
        flipped = whole[:index] + bytes([whole[index] ^ 1 << index % 8]) + whole[index + 1 :]
        for damaged in (whole[:index], flipped):
            path.write_bytes(damaged)
            assert Cache(cache_dir).load(DIGEST) is None
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2 * len(whole)


@given(start=st.integers(0, 60) | st.integers(0, 500), length=st.integers(0, 9), junk=st.binary(max_size=9))
def test_any_splice_is_a_miss_in_bounded_memory(cache_dir, start, length, junk):
    path = save(cache_dir, DATA)
    whole = path.read_bytes()
    damaged = whole[:start] + junk + whole[start + length :]
    path.write_bytes(damaged)
    tracemalloc.start()
    try:
        assert (Cache(cache_dir).load(DIGEST) is None) == (damaged != whole)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
    path.unlink()


@pytest.mark.parametrize("size", [10, 1_000_000])
def test_a_damaged_entry_is_recomputed_and_replaced(cache_dir, caplog, size):
    count = on_rank0(lambda size: np.arange(size))
    count(size)
    (path,) = cache_dir.glob("*.r0")
    with path.open("r+b") as file:
        file.seek(-20, os.SEEK_END)
        file.write(b"\xff")
    for _ in range(2):
        assert np.array_equal(count(size), np.arange(size))
    assert caplog.text.count("checksum does not match") == caplog.text.count("cache hit") == 1


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink(path, path)])
def test_something_else_under_an_entrys_name_is_a_miss(cache_dir, caplog, make):
    make(cache_dir / f"{DIGEST}.r0")
    assert Cache(cache_dir).load(DIGEST) is None
    assert "ignoring the cache entry" in caplog.text


def test_an_entry_under_another_name_is_a_miss(cache_dir):
    other = digest_of("another entry")
    shutil.copy(save(cache_dir, DATA), cache_dir / f"{other}.r0")
    assert Cache(cache_dir).load(other) is None


def test_an_entry_in_a_newer_format_is_left_for_the_release_that_wrote_it(cache_dir, caplog):
    path = save(cache_dir, 1)
    newer = path.read_bytes()[:8] + struct.pack("<Q", codec.FORMAT + 1) + path.read_bytes()[16:-16]
    path.write_bytes(newer := newer + xxhash.xxh3_128_digest(newer))
    assert Cache(cache_dir).load(DIGEST) is None
    assert "format 2" in caplog.text
    save(cache_dir, 2)
    assert (Cache(cache_dir).load(DIGEST).value, path.read_bytes()) == (2, newer)


def test_a_mapped_value_is_private_and_outlives_its_entry(cache_dir):
    save(cache_dir, np.zeros(1 << 18))
    one, other = (Cache(cache_dir).load(DIGEST).value for _ in range(2))
    one += 1
    assert not Cache(cache_dir).load(DIGEST).value.any()
    save(cache_dir, np.full(5, 7.0)).unlink()
    assert one.all()
    assert not other.any()


@pytest.mark.parametrize(("umask", "data", "pickled"), [(0o002, 0o664, 0o644), (0o077, 0o600, 0o600)])
def test_the_umask_is_respected_and_our_own_pickle_stays_loadable(cache_dir, umask, data, pickled):
    before = os.umask(umask)
    try:
        for value, mode in [(DATA, data), (PICKLED, pickled)]:
            assert stat.S_IMODE(save(cache_dir / "new", value).stat().st_mode) == mode
            assert Cache(cache_dir / "new").load(DIGEST)
    finally:
        os.umask(before)
    assert stat.S_IMODE((cache_dir / "new").stat().st_mode) == 0o777 & ~umask


def test_a_pickle_that_others_can_write_is_not_loaded(cache_dir, caplog):
    save(cache_dir, PICKLED).chmod(0o664)
    assert Cache(cache_dir).load(DIGEST) is None
    assert "can write to it" in caplog.text


def test_a_pickle_from_another_python_is_not_loaded(cache_dir, caplog, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(codec.layout, "PYTHON", "cpython-3.9")
        save(cache_dir, PICKLED)
    assert Cache(cache_dir).load(DIGEST) is None
    assert "pickled by cpython-3.9" in caplog.text


def test_the_default_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("RANK0UTIL_CACHE_DIR", "here")
    assert [cache_directory(cache) for cache in (False, True, "~/c")] == [
        None,
        tmp_path / "here",
        Path("/home/someone/c"),
    ]
    monkeypatch.setenv("RANK0UTIL_CACHE_DIR", "")
    for base, expected in [("/xdg", "/xdg/rank0util"), ("relative", "/home/someone/.cache/rank0util")]:
        monkeypatch.setenv("XDG_CACHE_HOME", base)
        assert cache_directory(True) == Path(expected)


SUM = """
    @on_rank0
    def f(size): return bytes(size)
    print(len(f(int(sys.argv[1]))))
    """


def test_a_cache_that_cannot_be_created_warns_and_delivers(project):
    project.write("job.py", SUM)
    run = project.run("job.py", 5, env={"RANK0UTIL_CACHE_DIR": str(project.folder / "job.py" / "cache")})
    assert (run.out, run.log.count("warning: cannot write to the cache")) == ("5", 1)


def test_a_quota_warns_delivers_and_leaves_nothing(project, cache_dir):
    project.write(
        "job.py",
        "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
        + SUM.replace("\n    ", "\n"),
    )
    run = project.run("job.py", 50_000)
    assert (run.out, "File too large" in run.log) == ("50000", True)
    assert not list(cache_dir.iterdir())


@pytest.fixture
def small_disk(cache_dir):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", cache_dir], capture_output=True
    ).returncode:
        pytest.skip("no tmpfs can be mounted here")
    yield cache_dir
    subprocess.run(["umount", "--lazy", cache_dir], check=True)


def test_a_full_disk_warns_delivers_and_leaves_nothing(project, small_disk):
    project.write("job.py", SUM)
    run = project.run("job.py", 3_000_000)
    assert (run.out, "No space left" in run.log) == ("3000000", True)
    assert not list(small_disk.iterdir())

    with pytest.raises(OSError, match="No space left"):
        (small_disk / "filler").write_bytes(bytes(1 << 20))
    run = project.run("job.py", 5)
    assert (run.out, "No space left" in run.log) == ("5", True)
    assert os.listdir(small_disk) == ["filler"]


def test_a_read_only_disk_serves_hits_and_warns_of_the_rest(project, small_disk):
    project.write("job.py", SUM)
    project.run("job.py", 5)
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    hit, miss = project.run("job.py", 5), project.run("job.py", 6)
    assert (hit.hit, hit.out, "warning" in hit.log) == (True, "5", False)
    assert (miss.out, "Read-only file system" in miss.log) == ("6", True)


USERS = """
    class Tattler:
        def __init__(self): self.maker = os.geteuid()
        def __setstate__(self, state): print('unpickled', state['maker'])
    @on_rank0(version=1)
    def f(kind): return Tattler() if kind == 'pickled' else os.geteuid()
    # Load all that a call needs while the interpreter's own files can still be read.
    for kind in ('pickled', 'data'):
        on_rank0(cache=sys.argv[3])(lambda kind: range if kind == 'pickled' else 1)(kind)
    print('-', file=sys.stderr, flush=True)
    os.setuid(int(sys.argv[1]))
    result = f(sys.argv[2])
    if sys.argv[2] == 'data': print(result)
    """


@pytest.fixture
def as_user(tmp_path_factory):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o1777)
        project = Project(folder)
        project.write("job.py", USERS)

        def as_user(uid, kind):
            scratch = tmp_path_factory.mktemp("scratch")
            run = project.run("job.py", uid, kind, scratch, env={"RANK0UTIL_CACHE_DIR": folder}, umask=0o022)
            return type(run)(run.code, run.out, run.log.partition("\n-\n")[2])

        yield as_user


@needs_root
@pytest.mark.parametrize(("first", "second"), [(0, NOBODY), (NOBODY, 0)])
def test_users_share_data_but_never_pickles(as_user, first, second):
    as_user(first, "data")
    shared = as_user(second, "data")
    assert (shared.hit, shared.out) == (True, str(first))

    runs = [as_user(uid, "pickled") for uid in (first, second, second, first)]
    assert [run.out for run in runs] == [f"unpickled {uid}" for uid in (first, second, second, first)]
    assert [run.hit for run in runs] == [False, False, True, True]
    assert "another user owns it" in runs[1].log


@pytest.mark.parametrize("kind", ["nfs4", "lustre", "fuse.sshfs"])
def test_on_a_network_file_system_a_large_entry_is_copied(kind, cache_dir, monkeypatch):
    mounts = [("/", "ext4"), (str(cache_dir), kind), (f"{cache_dir}-other", "ext4")]
    listed = [types.SimpleNamespace(mountpoint=place, fstype=name, opts="rw") for place, name in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
    ones = on_rank0(lambda: np.ones(1 << 18))
    results = ones(), ones()
    (entry,) = cache_dir.glob("*.r0")
    with entry.open("r+b") as file:  # A mapping of the entry would now show zeros.
        file.write(bytes(entry.stat().st_size))
    assert [result.sum() for result in results] == [1 << 18] * 2


def test_a_pickle_that_remapped_owners_keep_from_hitting_is_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    on_rank0(lambda: 1)()
    assert "never be a hit" not in caplog.text
    on_rank0(lambda: object())()
    assert "never be a hit" in caplog.text and f"to uid {os.getuid()}" in caplog.text
