"""Jobs in which a random rank gets KILL, TERM, INT or STOP at a random moment, in a call or between two.

`python -m tests.call.chaos ROUNDS [FIRST_SEED]` runs them. A round fails on a hang, a wrong value, an error
that is not one of ours, or a leftover. Its seed fixes the job and the signal, but not the scheduling.
"""

import argparse
import contextlib
import faulthandler
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch

from rank0util import Rank0Error, on_rank0, on_shards
from rank0util.ranks import coordinator, identity, link, rendezvous, tree, waiting
from tests.call.scene import is_running, line_up, mark, marks, start_group
from tests.launch import rank_environments

DEADLINE = 120
JOIN_TIMEOUT = 1.5
KINDS = ("small", "slow", "large", "cached", "per_node", "fails", "shards", "shards")


@dataclass(frozen=True)
class Plan:
    ranks: int
    group: str
    nodes: int
    far: bool
    """Whether the nodes cannot see each other's processes."""
    calls: tuple[str, ...]
    workers: int
    victim: int
    signal: str
    during: int
    """The call that the victim has begun when the delay starts."""
    delay: float
    pause: float | None
    """How long a stopped rank stays so. None is until the others have ended."""
    between: bool
    """Whether the signal comes after that call instead, and before the next."""

    @classmethod
    def of(cls, seed):
        draw = random.Random(seed)
        ranks, nodes = draw.choice([2, 2, 3, 3, 4, 6]), draw.choice([1, 2])
        far = nodes > 1 and draw.random() < 0.5
        return cls(
            ranks,
            draw.choice(["none", "tcp", "file"]),
            nodes,
            far,
            calls=tuple(draw.choice([[draw.choice(KINDS)] * 3, draw.choices(KINDS, k=3)])),
            workers=2 if draw.random() < 0.05 else 1,
            victim=draw.choice([0, draw.randrange(ranks)]),
            signal=("SIGKILL", "SIGTERM", "SIGINT", "SIGSTOP")[seed % 4],
            during=draw.randrange(2),
            delay=10 ** draw.uniform(-3.3, -0.3),
            pause=draw.choice([0.3, 2, 4] if far else [0.3, 2, 4, None]),
            between=draw.random() < 0.3,
        )

    @property
    def join_timeout(self):
        """A death between calls must be noticed without it, so there it is longer than the deadline."""
        return 2 * DEADLINE if self.between and self.signal in ("SIGKILL", "SIGTERM") else JOIN_TIMEOUT

    @property
    def victim_returns(self):
        return self.signal == "SIGINT" or (self.signal == "SIGSTOP" and self.pause is not None)


def work(kind, number):
    time.sleep(0.2 * (kind in ("slow", "cached")))
    if kind == "fails":
        raise Rank0Error("as planned")
    return np.full(300_000 if kind in ("large", "cached", "per_node") else 3, number)


def work_on_shard(shard, number):
    time.sleep(0.02)
    return np.full(3, number * (shard == 4))


def call(plan, kind, number):
    """Nothing but their order tells the calls apart, unless the cache or an interrupt needs it.

    An interrupt that comes before a call has begun makes the rank skip it, which only arguments can show.
    """
    cache = kind == "cached" or (kind == "shards" and plan.signal != "SIGSTOP")
    options = {"cache": cache, "join_timeout": plan.join_timeout}
    options["key"] = None if cache or plan.signal == "SIGINT" else {"number": None}
    if kind == "shards":
        return on_shards(np.add, workers=plan.workers, **options)(work_on_shard)(range(8), number)
    return on_rank0(per_node=kind == "per_node", **options)(work)(kind, number)


def be_a_rank(plan, rank):
    calling = False

    def interrupt(*_):
        if calling:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    faulthandler.register(signal.SIGUSR1, 2)
    if plan.far:
        identity.process_table = lambda: f"node {os.environ['GROUP_RANK']}"
    start_group(plan.group)
    line_up()
    for number, kind in enumerate(plan.calls, 1):
        if plan.between and rank == plan.victim and number == plan.during + 2:
            mark("between")
            while not marks("signalled"):
                time.sleep(0.02)
        mark(f"rank {rank} began")
        try:
            try:
                calling = True
                value = call(plan, kind, number)
            finally:
                calling = False
        except (Rank0Error, KeyboardInterrupt) as error:
            print(f"call {number}: {error!r:.300}", flush=True)
            if kind != "fails" and not plan.victim_returns:
                break
        else:
            assert kind != "fails" and (value == number).all(), f"call {number} gave {value}"
    if plan.victim_returns:
        while not marks("signalled"):
            time.sleep(0.02)
        line_up("again")
        shorten_limits(silence=60, step=60)
        assert on_rank0(cache=False, join_timeout=60)(lambda: rank)() == 0
    # A thread that is abandoned inside torch cannot be ended.
    threads = [t.name for t in threading.enumerate() if t.name in ("rank0util-link", "rank0util-alarm")]
    assert not threads, f"left {threads}"


def shorten_limits(silence, step):
    waiting._SHORTEST_SILENCE = silence
    coordinator._SECONDS_TO_FINISH = coordinator._SECONDS_TO_EXPLAIN = 1
    for module in (coordinator, link, rendezvous, tree):
        module.STEP_TIMEOUT = step


def fork(function, log):
    if pid := os.fork():
        return pid
    code = 1
    try:
        with open(log, "a") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        function()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def until(condition, deadline, pause=0.1):
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(pause)
    return met


def play(plan, folder):
    """Run one round in this process's own process group, and raise if it fails."""
    os.setpgid(0, 0)
    cache, deadline = folder / "cache", time.monotonic() + DEADLINE
    os.environ.update(SCENE=str(folder), RANK0UTIL_CACHE_DIR=str(cache), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RES_OPTIONS="attempts:0", OMP_NUM_THREADS="1")
    tempfile.tempdir = str(folder)
    logging.getLogger("rank0util").setLevel(logging.WARNING)
    shorten_limits(silence=2, step=5)
    pids = []
    for rank, own in enumerate(rank_environments(plan.ranks)):
        os.environ.update(own, GROUP_RANK=str(rank * plan.nodes // plan.ranks))
        pids.append(fork(lambda rank=rank: be_a_rank(plan, rank), folder / f"{rank}.log"))
    victim = pids[plan.victim]

    def await_end(ranks):
        if not until(lambda: not any(map(is_running, ranks)), deadline):
            for pid in ranks:
                os.kill(pid, signal.SIGUSR1)
            time.sleep(1)
            raise AssertionError("ranks hang; their logs say where")

    def is_time():
        return marks("between") if plan.between else len(marks(f"rank {plan.victim} began")) > plan.during

    until(lambda: is_time() or not is_running(victim), deadline, 0.005)
    time.sleep(plan.delay)
    os.kill(victim, signal.Signals[plan.signal])
    if plan.signal == "SIGSTOP":
        others = [pid for pid in pids if pid != victim]
        await_end(others) if plan.pause is None else time.sleep(plan.pause)
        os.kill(victim, signal.SIGCONT)
    mark("signalled")
    await_end(pids)
    codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    killed = plan.signal in ("SIGKILL", "SIGTERM") and codes[plan.victim] == -signal.Signals[plan.signal]
    assert sum(code != 0 for code in codes) == killed, f"the exit codes are {codes}"

    def leftovers():
        # A process that is killed while it writes cannot remove its temporary file.
        kept = (".r0", ".r0memo", *[".r0tmp"] * killed)
        files = [path.name for path in cache.rglob("*") if path.is_file() and path.suffix not in kept]
        return files + [pid for pid in psutil.pids() if pid != os.getpid() and in_this_round(pid)]

    assert until(lambda: not leftovers(), time.monotonic() + 30), f"left {leftovers()}"


def in_this_round(pid):
    with contextlib.suppress(OSError):
        return os.getpgid(pid) == os.getpid() and is_running(pid)
    return False


def run_rounds(seeds, at_once):
    """The story of each round that failed. Rounds mostly sleep, so several run at once."""
    torch.set_num_threads(1)
    waiting_seeds, running, failures = list(seeds)[::-1], {}, []
    try:
        while waiting_seeds or running:
            while waiting_seeds and len(running) < at_once:
                seed, folder = waiting_seeds.pop(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
                path = Path(folder.name)
                running[fork(lambda s=seed, p=path: play(Plan.of(s), p), path / "round.log")] = seed, folder
            pid, status = os.wait()
            seed, folder = running.pop(pid)
            if seed % 100 == 99:
                print(f"at seed {seed}, {len(failures)} rounds have failed", flush=True)
            with folder, contextlib.suppress(ProcessLookupError):
                if status:
                    logs = [
                        f"--- {log.name}\n{log.read_text()}"
                        for log in sorted(Path(folder.name).glob("*.log"))
                    ]
                    failures.append("\n".join([f"=== seed {seed}: {Plan.of(seed)}", *logs]))
                    print(failures[-1], flush=True)
                os.killpg(pid, signal.SIGKILL)
    finally:
        for pid in running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rounds", type=int)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("--at-once", type=int, default=8)
    given = parser.parse_args()
    failed = run_rounds(range(given.first_seed, given.first_seed + given.rounds), given.at_once)
    print(f"{len(failed)} of {given.rounds} rounds failed")
    sys.exit(bool(failed))
