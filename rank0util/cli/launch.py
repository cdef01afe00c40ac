"""`rank0util launch`: run a program as it is, with some of its functions under `@on_rank0`."""

import argparse
import os
import sys

from rank0util.base.context import precomputing
from rank0util.cli import wrapping
from rank0util.cli.program import Program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--wrap MODULE:FUNCTION]... -- COMMAND [ARG ...]"
    wrapping.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """The program takes this process's place, so its signals, exit status and `__main__` are its own."""
    program = Program.of(args.command)
    of_each_rank = program.of_each_rank()
    wrapping.export(args, of_each_rank)
    if not precomputing():
        os.execv(sys.executable, [sys.executable, *program.words])
    wrapping.resume(is_starting=False)  # This is the job's command under `precompute`, which has to stay.
    of_each_rank.run_here()
    return 0
