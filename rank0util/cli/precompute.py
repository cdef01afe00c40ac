"""`rank0util precompute`: run a training script as a job of one CPU process, and stop it before it trains."""

import argparse
import contextlib
import importlib.util
import os
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import psutil

from rank0util.base.context import PRECOMPUTING
from rank0util.base.errors import Rank0Error
from rank0util.call import Call
from rank0util.cli.columns import aligned
from rank0util.integrations import keep_ranks_on_the_cpu

_ENVIRONMENT = {
    PRECOMPUTING: "1",
    **dict.fromkeys(["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"], ""),
    **dict.fromkeys(["RANK", "LOCAL_RANK", "GROUP_RANK"], "0"),
    **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "1"),
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29500",  # for scripts that read it; nothing listens there
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--until FUNCTION] -- SCRIPT|-m MODULE [ARG ...]"
    parser.add_argument(
        "--until",
        metavar="FUNCTION",
        help="stop once this function's result is stored, and not at the first optimizer step",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what follows `python` in the job")


def run(args: argparse.Namespace) -> int:
    program = _program(args.command[1:] if args.command[:1] == ["--"] else args.command)
    os.environ.update(_ENVIRONMENT)
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    _make_a_world_of_one()
    watcher = _Watcher(args.until)
    Call.around = watcher.listing
    register_optimizer_step_pre_hook(watcher.before_step)
    try:
        program()
    except SystemExit as stop:
        if stop.code:
            how = f"status {stop.code}" if isinstance(stop.code, int) else f"the message: {stop.code}"
            return watcher.report(failure=f"it exited with {how}")
    except Exception as error:
        traceback.print_exc()
        return watcher.report(failure=f"{type(error).__name__}: {str(error).strip()}".splitlines()[0])
    return watcher.report()


def _program(words: Sequence[str]) -> Callable[[], object]:
    """Set up `sys.argv` and `sys.path` as `python WORDS` does, and return what runs the rest."""
    if not words or list(words) == ["-m"]:
        raise Rank0Error("name the training script, as in: rank0util precompute -- train.py ARG...")
    if words[0] == "-m":
        module, sys.argv, sys.path[0] = words[1], list(words[1:]), os.getcwd()
        top = module.partition(".")[0]
        if not top or importlib.util.find_spec(top) is None:
            raise Rank0Error(f"there is no module {module} here or on the Python path")
        return lambda: runpy.run_module(module, run_name="__main__", alter_sys=True)
    script = Path(words[0]).absolute()
    if not script.is_file() or script.name in ("python", "python3", "torchrun"):
        raise Rank0Error(
            f"there is no script {words[0]}. Give the script or `-m MODULE`, without python or torchrun"
        )
    sys.argv, sys.path[0] = list(words), str(script.resolve().parent)
    return lambda: runpy.run_path(str(script), run_name="__main__")


def _make_a_world_of_one() -> None:
    """Whatever backend, address and number of ranks the script asks for."""
    import torch

    keep_ranks_on_the_cpu()
    distributed: Any = torch.distributed
    multiprocessing: Any = torch.multiprocessing
    stock_init = distributed.init_process_group
    if sys.platform == "linux":  # The job's network interface may not exist on this node.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group = lambda *args, **options: stock_init(
        store=distributed.HashStore(), rank=0, world_size=1
    )
    multiprocessing.spawn = multiprocessing.start_processes = lambda fn, args=(), *rest, **options: fn(
        0, *args
    )


class _Result(NamedTuple):
    function: str
    state: str
    seconds: float
    entry: Path | None


class _Watcher:
    """Notes what the script's calls leave in the cache, and ends the script."""

    def __init__(self, until: str | None) -> None:
        self._pid = os.getpid()
        self._until = until
        self._results: dict[int, list[_Result]] = {}
        """By thread."""
        self._running: list[threading.Thread] = []
        """The thread of each call."""

    @contextlib.contextmanager
    def listing(self, call: Call) -> Iterator[None]:
        results = self._results.setdefault(threading.get_ident(), [])
        inner = len(results)
        self._running.append(threading.current_thread())
        try:
            yield
            self._note(call, results, inner)
        finally:
            self._running.remove(threading.current_thread())

    def _note(self, call: Call, results: list[_Result], inner: int) -> None:
        """`results[inner:]` are those of the calls within it."""
        if call.entry is not None:  # On a hit, the job does not make the calls within it.
            results[inner:] = [
                _Result(call.title, "stored" if call.stored else "found", call.seconds, call.entry)
            ]
        elif not results[inner:]:
            why = "cache=False" if call.cache is None else "see the warning"
            results.append(_Result(call.title, f"not stored ({why})", call.seconds, None))
        if self._until and f".{call.title}".endswith(f".{self._until}") and os.getpid() == self._pid:
            self._stop(f"after {call.title}", reached=call.entry is not None)

    def before_step(self, *step: object) -> None:
        """A decorated function may fit something with an optimizer of its own, also in threads of its own."""
        thread = threading.current_thread()
        if os.getpid() != self._pid or thread in self._running:
            return
        if thread is threading.main_thread() or not self._running:
            while self._running:  # The job needs the results of the calls in the background too.
                time.sleep(0.1)
            self._stop("before its first optimizer step")

    def _stop(self, when: str, *, reached: bool = False) -> NoReturn:
        """No exception, whose handlers and `finally` blocks would save the untrained model."""
        status = 1
        try:
            print(f"rank0util: stopped the script {when}", file=sys.stderr)
            status = self.report(reached=reached)
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.terminate()
        finally:
            os._exit(status)

    def report(self, *, failure: str | None = None, reached: bool = False) -> int:
        """Print the results, and return the exit status."""
        distinct: dict[object, _Result] = {}
        for results in self._results.values():
            for result in results:
                distinct.setdefault(result.entry or result.function, result)
        kept = [result for result in distinct.values() if result.entry]
        sys.stdout.flush()
        if distinct:
            rows = [(each.function, each.state, f"{each.seconds:,.1f} s") for each in distinct.values()]
            print(aligned(rows, "<<>"), file=sys.__stdout__, flush=True)
        if kept:
            folders = ", ".join(sorted({str(result.entry.parent) for result in kept if result.entry}))
            saved = sum(result.seconds for result in kept)
            print(
                f"The job will save {saved:,.1f} s with the cache in {folders}",
                file=sys.__stdout__,
                flush=True,
            )
        problem = self._problem(kept, failure, reached)
        if problem:
            print(f"rank0util: error: {problem}", file=sys.__stderr__, flush=True)
        return 1 if problem else 0

    def _problem(self, kept: list[_Result], failure: str | None, reached: bool) -> str | None:
        if failure and kept:
            return (
                f"the script failed ({failure}), but what it had stored stays in the cache. If that is all "
                f"that the job needs, stop there with --until {kept[-1].function}"
            )
        if failure:
            return f"the script failed ({failure}), and nothing was stored"
        if not kept:
            return (
                "nothing was stored. Before it trains, the script must call dataset_stats or a function with "
                "@on_rank0 or @on_shards, in its own process and with a cache that can be written"
            )
        if self._until and not reached:
            return f"no result of {self._until} was stored; those above stay in the cache"
        return None
