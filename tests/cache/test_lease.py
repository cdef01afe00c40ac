import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest

from rank0util.cache import Cache, lease
from rank0util.state import digest_of
from tests.launch import fork_ranks, values, wait_for
from tests.project import finish

JOB = """
    import ctypes, time
    from rank0util.cache import lease
    from rank0util.base.context import unobserved
    name, how = sys.argv[1:]
    lease.LEASE_SECONDS = float(os.environ['LEASE'])

    @on_rank0(version=1)
    def f():
        if how == 'fork' and os.fork() == 0:
            os.close(1), os.close(2)
            while not os.path.exists('go'): time.sleep(0.02)
            os._exit(0)
        Path(name).touch()
        with unobserved():  # The signal is no input.
            while how != 'quick' and not os.path.exists('go'):
                time.sleep(0.02)
        if how == 'gil':
            ctypes.PyDLL(None).sleep(int(2.5 * lease.LEASE_SECONDS))
        return name
    print(f())
    """


@pytest.fixture
def start(project):
    """Start a job, and wait until it computes or says that it waits."""
    project.write("job.py", JOB)
    processes = []

    def start(name, how, *, waits=False, lease=600):
        process = project.start("job.py", name, how, env={"LEASE": str(lease)})
        processes.append(process)
        if waits:
            assert "waiting for another process" in process.stderr.readline()
        else:
            wait_for((project.folder / name).exists)
        return process

    yield start
    (project.folder / "go").touch()
    for process in processes:
        process.kill()
        process.wait()


def test_of_three_jobs_one_computes(start, project, cache_dir):
    jobs = [start("a", "slow"), start("b", "quick", waits=True), start("c", "quick", waits=True)]
    (project.folder / "go").touch()
    assert [finish(job).out for job in jobs] == ["a", "a", "a"]
    assert [path.suffix for path in cache_dir.iterdir()] == [".r0"]


@pytest.mark.parametrize("how", ["slow", "fork"])
def test_a_killed_holder_is_replaced_without_waiting_out_its_lease(start, cache_dir, how):
    holder, other = start("a", how), start("b", "quick", waits=True)
    holder.kill()  # Nobody reaps it, so its process number stays in use.
    assert finish(other).out == "b"
    assert [path.suffix for path in cache_dir.iterdir()] == [".r0"]


def test_the_lease_of_a_lost_node_expires(start):
    holder = start("a", "slow", lease=1.5)
    other = start("b", "quick", waits=True, lease=1.5)
    for process in [*psutil.Process(holder.pid).children(), holder]:
        process.kill()
    assert finish(other).out == "b"


def test_a_suspended_holder_is_replaced_and_still_finishes(start, project):
    holder, other = start("a", "slow", lease=1.5), start("b", "quick", waits=True, lease=1.5)
    holder.send_signal(signal.SIGSTOP)
    assert finish(other).out == "b"
    holder.send_signal(signal.SIGCONT)
    (project.folder / "go").touch()
    assert finish(holder).out == "a"


def test_a_holder_that_keeps_the_gil_keeps_the_lease(start, project):
    holder = start("a", "gil", lease=1.5)
    other = start("b", "quick", waits=True, lease=1.5)
    (project.folder / "go").touch()
    assert [finish(job).out for job in (holder, other)] == ["a", "a"]


def test_ctrl_c_ends_a_waiter_and_a_holder_and_leaves_nothing(start, cache_dir):
    for job in reversed([start("a", "slow"), start("b", "quick", waits=True)]):
        job.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in finish(job, check=False).log
    assert not list(cache_dir.iterdir())


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_lease_holds_while_it_is_renewed_whatever_the_holders_clock_says(cache_dir, monkeypatch, skew):
    monkeypatch.setattr("rank0util.cache.lease.LEASE_SECONDS", 0.3)
    digest, renewals = digest_of(1), []
    (path := cache_dir / f"{digest}.r0.lease").touch()

    def renew():
        if len(renewals) < 6:
            renewals.append(os.utime(path, (time.time() + skew,) * 2))

    with Cache(cache_dir).lease(digest, check=renew):
        assert len(renewals) == 6
    assert not path.exists()


def wait_for_a_teammate(rank, folder):
    lease.LEASE_SECONDS, polls = 0.3, []
    os.chdir(folder)
    os.seteuid(12345)
    with lease.lease(Path("lease"), "f", lambda: not polls.append(1)):
        os.seteuid(0)
    return len(polls)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_a_dead_teammates_lease_that_cannot_be_removed_costs_one_lease(cache_dir):
    cache_dir.chmod(0o1777)
    (cache_dir / "lease").touch()
    (polls,) = values(fork_ranks(wait_for_a_teammate, [{}], cache_dir))
    assert 0 < polls <= 4


def test_leases_nest_and_leak_nothing(cache_dir):
    def resources():
        process = psutil.Process()
        return process.num_fds(), threading.active_count(), len(process.children()), os.listdir(cache_dir)

    cache, digest = Cache(cache_dir), digest_of(1)
    before = resources()
    for _ in range(20):
        with cache.lease(digest), cache.lease(digest):
            assert os.listdir(cache_dir) == [f"{digest}.r0.lease"]
    assert resources() == before


@pytest.mark.parametrize("make", [lambda path: path.write_text("junk"), os.mkdir, os.mkfifo])
def test_junk_in_place_of_a_lease_holds_nobody_up_for_ever(cache_dir, monkeypatch, make):
    monkeypatch.setattr("rank0util.cache.lease.LEASE_SECONDS", 0.2)
    digest, deadline = digest_of(1), time.monotonic() + 60
    make(cache_dir / f"{digest}.r0.lease")

    def check():
        assert time.monotonic() < deadline

    with Cache(cache_dir).lease(digest, check=check):
        assert Cache(cache_dir).save(digest, 1, name="f", seconds=0)
