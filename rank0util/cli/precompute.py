"""`rank0util precompute`: run a training script as a job of one CPU process, and stop it before it trains."""

import argparse
import contextlib
import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil

from rank0util.base.log import logger
from rank0util.call import Call, Definition
from rank0util.call.options import title_of
from rank0util.cli import wrapping
from rank0util.cli.columns import aligned
from rank0util.cli.one_process import make_a_world_of_one
from rank0util.cli.program import Program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--wrap MODULE:FUNCTION]... [--until FUNCTION] -- COMMAND [ARG ...]"
    parser.add_argument(
        "--until",
        metavar="FUNCTION",
        help="stop once this function's result is stored, and not at the first optimizer step",
    )
    wrapping.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    program = Program.of(args.command).of_each_rank()
    wrapping.export(args, program)
    make_a_world_of_one()
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    until = args.until and args.until.rpartition(":")[2]
    if any(text.endswith(f":{until}") for text in (*args.wrap, *args.wrap_local)):
        until = until.rpartition(".")[2]  # The class may have inherited the method.
    watcher = _Watcher(until)
    Call.around = watcher.listing
    register_optimizer_step_pre_hook(watcher.before_step)
    wrapping.resume(is_starting=False)
    try:
        program.run_here()
    except SystemExit as stop:
        if stop.code:
            how = f"status {stop.code}" if isinstance(stop.code, int) else f"the message: {stop.code}"
            return watcher.report(failure=f"it exited with {how}")
    except Exception as error:
        traceback.print_exc()
        return watcher.report(failure=f"{type(error).__name__}: {str(error).strip()}".splitlines()[0])
    return watcher.report()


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
        if self._is_the_last(call.title) and os.getpid() == self._pid:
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
        wrapping.report_uncalled()
        if not failure and not distinct:
            logger.warning(
                "nothing was stored, since no decorated or wrapped function was called before the training. "
                "Unless the trainer has a cache of its own, add @on_rank0 or --wrap MODULE:FUNCTION"
            )
        problem = self._problem(list(distinct.values()), failure, reached)
        if problem:
            print(f"rank0util: error: {problem}", file=sys.__stderr__, flush=True)
        return 1 if problem else 0

    def _problem(self, results: list[_Result], failure: str | None, reached: bool) -> str | None:
        """A call that was never made is none: a trainer with a cache of its own may skip it."""
        kept = [result for result in results if result.entry]
        if failure and kept:
            return (
                f"the script failed ({failure}), but what it had stored stays in the cache. If that is all "
                f"that the job needs, stop there with --until {kept[-1].function}"
            )
        if failure:
            return f"the script failed ({failure}), and nothing was stored"
        if results and not kept:
            return "nothing was stored. The calls above need a cache that can be written, and may say more"
        if results and self._until and not reached and not self._was_skipped(results):
            return f"no result of {self._until} was stored; those above stay in the cache"
        return None

    def _is_the_last(self, title: str) -> bool:
        return bool(self._until) and f".{title}".endswith(f".{self._until}")

    def _was_skipped(self, results: list[_Result]) -> bool:
        """Whether --until names a decorated function that was not called, and is no misspelling."""
        decorated = (title_of(each.function) for each in gc.get_objects() if type(each) is Definition)
        called = (result.function for result in results)
        return not any(map(self._is_the_last, called)) and any(map(self._is_the_last, decorated))
