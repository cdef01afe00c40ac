"""The `rank0util` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args) -> int`. Only the one that is asked
for is imported. Results go to stdout, and everything else to stderr.
"""

import argparse
import atexit
import gc
import importlib
import os
import sys
from collections.abc import Sequence

from rank0util import __version__
from rank0util.base.errors import ComputeError, DatasetError, Rank0Error
from rank0util.base.text import printable

_COMMANDS = {
    "stats": "neighbor, energy and force statistics of an atomistic dataset",
    "neighbor-stat": "neighbor statistics with DeePMD-kit's flags and result lines",
    "array-stats": "per-channel statistics of arrays in netCDF, zarr, HDF5, npy or npz files",
    "launch": "run a training command with some of its functions under @on_rank0, with no edit",
    "precompute": "run a training script on the CPU up to its first step, so that the job finds its results",
    "run": "call a decorated function, so that a training job finds its result",
    "cache": "list, show, verify, prune or clear cache entries",
    "explain-oom": "find the out-of-memory error in a log and say what to try",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    args = _parser(words[0] if words else None).parse_args(words)
    atexit.register(gc.freeze)  # The last collections would take a tenth of a second.
    try:
        status: int = args.run_command(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader of a pipe has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Rank0Error, OSError) as error:
        print(f"rank0util: error: {_message(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("rank0util: interrupted", file=sys.stderr)
        return 130
    return status


def _message(error: Exception) -> str:
    """A bad file that another rank met needs no traceback either."""
    cause = str(error).partition("\n")[0]
    if isinstance(error, ComputeError) and DatasetError.__name__ in cause:
        return printable(cause)
    return printable(str(error)) if isinstance(error, DatasetError) else str(error)


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rank0util", description="Scan training data once, before the job.")
    parser.add_argument("--version", action="version", version=f"rank0util {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run_command=module.run)
    return parser
