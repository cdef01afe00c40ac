"""`rank0util array-stats`: per-channel statistics of the arrays in files and zarr stores."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from rank0util.arrays import Moments
from rank0util.arrays.moments import Axis
from rank0util.arrays.output import as_json, check_output, save
from rank0util.arrays.request import Request
from rank0util.arrays.stats import read_weights, reviewed, scan_files
from rank0util.base.errors import Rank0Error
from rank0util.cli.cache_flags import add_cache_arguments, chosen_cache
from rank0util.cli.columns import aligned
from rank0util.ranks import world

_ROWS_SHOWN = 200
_COLUMNS = {
    "count": ",",
    "mean": ".8g",
    "std": ".8g",
    "rms": ".8g",
    "min": ".8g",
    "max": ".8g",
    "nan_count": ",",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="netCDF, zarr, HDF5, npy or npz; arrays of one name are pooled",
    )
    parser.add_argument(
        "--key", action="append", default=[], metavar="NAME", help="only this array; may be repeated"
    )
    channels = parser.add_mutually_exclusive_group()
    channels.add_argument(
        "--axis",
        type=_axis,
        default=...,
        metavar="A",
        help='the channel axis, several as in "1,2", or "none" for one channel in all (default: 1)',
    )
    channels.add_argument(
        "--keep", action="extend", nargs="+", metavar="DIM", help="the channels' dimensions, by name"
    )
    parser.add_argument(
        "--select",
        action="append",
        type=_selection,
        default=[],
        metavar="DIM=FIRST:LAST",
        help="only these labels, both included, as in time=1979:2015; may be repeated",
    )
    parser.add_argument("--diff", metavar="DIM", help="of the differences along DIM, across files too")
    parser.add_argument(
        "--weights", metavar="FILE", help='"coslat", or a file of one array: npy, or netCDF to align by name'
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write a .json, .npz or .nc file")
    parser.add_argument("--threads", type=int, metavar="N", help="CPUs to use (default: all that it may)")
    parser.add_argument(
        "--distributed", action="store_true", help="under torchrun, share the scan among ranks"
    )
    add_cache_arguments(parser)


def run(args: argparse.Namespace) -> int:
    speaks = world().rank == 0
    if args.output and speaks:
        check_output(args.output, [*args.files, args.weights or ""])
    if len(select := dict(args.select)) < len(args.select):
        raise Rank0Error("--select names one dimension twice")
    weights = args.weights and read_weights(args.weights)
    request = Request.of(
        args.key, 1 if args.axis is ... else args.axis, args.keep, select, args.diff, weights
    )
    found = scan_files(
        args.files,
        request,
        cache=chosen_cache(args),
        threads=args.threads,
        distributed=args.distributed,
        together=True,
    )
    if speaks:
        arrays = reviewed(found, default_axis=args.axis is ... and not args.keep)
        tables = (_table(name, moments) for name, moments in arrays.items())
        print(as_json(arrays, request) if args.json else "\n\n".join(tables) + "\n", end="")
        if args.output:
            save(arrays, request, args.output)
    return 0


def _selection(text: str) -> tuple[str, str]:
    dim, _, labels = text.partition("=")
    if not (dim and labels):
        raise argparse.ArgumentTypeError(f"{text!r} is not DIM=FIRST:LAST, as in time=1979:2015")
    return dim, labels


def _axis(text: str) -> Axis:
    try:
        axes = None if text.lower() == "none" else tuple(int(word) for word in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f'{text!r} is not a number, a list such as "1,2", or "none"'
        ) from None
    return axes[0] if axes and len(axes) == 1 else axes


def _table(name: str | None, moments: Moments) -> str:
    columns: dict[str, Any] = {column: getattr(moments, column) for column in _COLUMNS}
    rows = [[",".join(getattr(moments, "dims", ())) or "channel", *_COLUMNS]]
    for _, index in zip(range(_ROWS_SHOWN), np.ndindex(moments.count.shape), strict=False):
        cells = (format(columns[column][index], style) for column, style in _COLUMNS.items())
        label = moments._label(index)
        rows.append([",".join(map(str, label if isinstance(label, tuple) else [label])), *cells])
    lines = [name, aligned(rows, ">" * len(rows[0]))]
    if moments.count.size > _ROWS_SHOWN:
        lines.append(f"and {moments.count.size - _ROWS_SHOWN:,} more channels; --json has them all")
    return "\n".join(filter(None, lines))
