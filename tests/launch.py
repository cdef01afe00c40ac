"""Run test code in several real processes, on loopback, with a deadline.

`launch` starts new interpreters, by hand or under torchrun. `fork_ranks` and `fork_python` fork them from a
server that has already imported torch and rank0util, which saves seconds a rank. Whatever the ranks start is
killed with them.
"""

import contextlib
import functools
import logging
import multiprocessing.forkserver
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

DEADLINE = 150
ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Finished:
    """One process: its exit code, its stdout and stderr together, and what a forked rank returned."""

    code: int
    output: str
    value: object = None


def free_port():
    """From below the range for outgoing connections, so that none of those takes it in the meantime."""
    while True:
        port = random.SystemRandom().randrange(15000, 32000)
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


def rank_environments(ranks):
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def torchrun(ranks, *options):
    """The command up to the script's name."""
    place = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *place, *options]


def launch(arguments, ranks, *, use_torchrun=False, **options):
    """Run `python ARGUMENTS` as `ranks` ranks. Returns a Finished for each, or one for torchrun itself."""
    if use_torchrun:
        return fork_python([*torchrun(ranks)[1:], *arguments], [{}], **options)
    return run_commands([([sys.executable, *arguments], own) for own in rank_environments(ranks)], **options)


def run_commands(commands, *, env=None, cwd=None, deadline=DEADLINE, check=True):
    """Run (command, its own environment variables) pairs side by side."""
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"{index}.log") for index in range(len(commands))]
        processes = []
        try:
            for (command, own), log in zip(commands, logs, strict=True):
                with log.open("wb") as output:
                    processes.append(
                        subprocess.Popen(
                            [str(word) for word in command],
                            env=_environment(env, own),
                            cwd=cwd,
                            stdin=subprocess.DEVNULL,
                            stdout=output,
                            stderr=output,
                            start_new_session=True,
                        )
                    )
            codes = _exit_codes([process.poll for process in processes], deadline)
        finally:
            for process in processes:
                _kill_family(process.pid, running=process.poll() is None)
                process.wait()
        return _finished(codes, logs, check)


def fork_ranks(function, ranks, *arguments, env=None, deadline=DEADLINE, check=True):
    """Run `function(rank, *arguments)`, a module-level function, in each rank.

    `ranks` is a number, or a list with each process's own environment variables.
    """
    context = _fork_server()
    environments = rank_environments(ranks) if isinstance(ranks, int) else ranks
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"{rank}.log") for rank in range(len(environments))]
        processes = []
        try:
            for rank, (own, log) in enumerate(zip(environments, logs, strict=True)):
                job = (function, (rank, *arguments), _environment(env, own), log)
                log.touch()
                process = context.Process(target=_be_a_rank, args=job)
                process.start()
                processes.append(process)
            codes = _exit_codes([lambda p=process: p.exitcode for process in processes], deadline)
        finally:
            for process in processes:
                _kill_family(process.pid, running=process.is_alive())
                process.join()
        return _finished(codes, logs, check)


def fork_python(arguments, ranks, *, cwd=None, **options):
    """Like `launch`, for a script or `-m MODULE` whose test does not depend on a new interpreter."""
    return fork_ranks(_be_python, ranks, list(map(str, arguments)), cwd or Path.cwd(), **options)


def values(finished):
    return [process.value for process in finished]


def wait_for(condition, deadline=DEADLINE):
    end = time.monotonic() + deadline
    while not condition():
        assert time.monotonic() < end, f"{condition} did not come true in {deadline} s"
        time.sleep(0.02)


def _be_python(rank, arguments, cwd):
    from rank0util.cli.program import Program

    os.chdir(cwd)
    multiprocessing.set_start_method(None, force=True)
    Program.of(arguments).run_here()


@functools.cache
def _fork_server():
    from unittest import mock  # Workers import this module, and mock is slow to load.

    multiprocessing.forkserver._forkserver._stop()  # A test may have started it, with nothing loaded.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preload"])
    with mock.patch.dict(os.environ, _environment({}, {})):
        multiprocessing.forkserver.ensure_running()
    return context


def _be_a_rank(function, arguments, environment, log):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with log.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    assert "tests.preload" in sys.modules, "the fork server could not import it"
    logging.getLogger("rank0util").setLevel(os.environ.get("RANK0UTIL_LOG", "info").upper())
    log.with_suffix(".value").write_bytes(pickle.dumps(function(*arguments)))


def _environment(shared, own):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    defaults = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path}
    # torch asks the name server about every store connection, even on loopback, and may wait 5 s for it.
    defaults["RES_OPTIONS"] = "attempts:0"
    merged = {**os.environ, **defaults, **(shared or {}), **own}
    return {name: str(value) for name, value in merged.items() if value is not None}


def _exit_codes(polls, deadline):
    end = time.monotonic() + deadline
    while None in (codes := [poll() for poll in polls]) and time.monotonic() < end:
        time.sleep(0.02)
    return codes


def _kill_family(pid, *, running):
    if running:
        with contextlib.suppress(psutil.Error):
            for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _finished(codes, logs, check):
    finished = []
    for code, log in zip(codes, logs, strict=True):
        value = log.with_suffix(".value")
        returned = pickle.loads(value.read_bytes()) if value.exists() else None
        finished.append(Finished(code, log.read_text(errors="replace"), returned))
    story = "".join(f"\n--- process {i}, exit code {p.code} ---\n{p.output}" for i, p in enumerate(finished))
    assert None not in codes, f"the deadline passed{story}"
    assert not check or not any(codes), f"a process failed{story}"
    return finished
