"""`rank0util array-stats`: per-channel statistics of the arrays in files and zarr stores."""

import argparse
import functools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rank0util.arrays import Moments
from rank0util.arrays.exports import EXPORTS, Job
from rank0util.arrays.lags import parse_lag
from rank0util.arrays.moments import Axis
from rank0util.arrays.output import as_json, check_output, save
from rank0util.arrays.request import Request
from rank0util.arrays.scan import Scanned
from rank0util.arrays.stats import read_weights, reviewed, scan_files
from rank0util.base.errors import Rank0Error
from rank0util.base.text import printable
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
    parser.add_argument(
        "--diff",
        metavar="DIM|AXIS",
        help="of the differences along DIM, across files too; or along an axis of each file",
    )
    parser.add_argument(
        "--lag",
        action="append",
        default=[],
        metavar="TIME|STEPS",
        help="between the two values of a difference, as in 6h (default: 1)",
    )
    parser.add_argument(
        "--rename",
        action="append",
        type=_renaming,
        default=[],
        metavar="OLD=NEW",
        help="a dimension that some files call otherwise",
    )
    parser.add_argument(
        "--zeros", choices=("data", "missing"), help="what they are in zarr 2 arrays whose fill value is 0"
    )
    parser.add_argument(
        "--same-units", action="store_true", help="pool arrays whose units are spelled differently"
    )
    parser.add_argument("--export", choices=EXPORTS, help="write what this trainer reads; say how to pass it")
    parser.add_argument(
        "--weights", metavar="FILE", help='"coslat", or a file of one array: npy, or netCDF to align by name'
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="also write a .json, .npz or .nc file; or where the export goes",
    )
    parser.add_argument("--threads", type=int, metavar="N", help="CPUs to use (default: all that it may)")
    parser.add_argument(
        "--distributed", action="store_true", help="under torchrun, share the scan among ranks"
    )
    add_cache_arguments(parser)


def run(args: argparse.Namespace) -> int:
    speaks = world().rank == 0
    if len(dict(args.select)) < len(args.select):
        raise Rank0Error("--select names one dimension twice")
    if args.export:
        return _export(args, speaks)
    if len(args.lag) > 1:
        raise Rank0Error("only --export anemoi takes several lags")
    if args.output and speaks:
        check_output(args.output, [*args.files, args.weights or ""])
    request = _request(args, args.axis, keep=args.keep, diff=args.diff, lag=next(iter(args.lag), None))
    found = _scan(args, args.files, request)
    if speaks:
        arrays = reviewed(found)
        print(as_json(arrays, request) if args.json else _tables(arrays), end="")
        if args.output:
            save(arrays, request, args.output)
    return 0


def _export(args: argparse.Namespace, speaks: bool) -> int:
    if args.key or args.keep or args.diff or args.json or args.axis is not ...:
        raise Rank0Error(
            "--export chooses the arrays and their channels, so it takes no --key, --keep, --axis, "
            "--diff or --json"
        )
    scan = functools.partial(_scan, args)
    exported = EXPORTS[args.export](
        Job(args.files, _request(args, None), tuple(map(parse_lag, args.lag)), args.output, scan)
    )
    if not speaks:
        return 0
    tables = _tables(reviewed(exported.scanned))
    if exported.save is not None:
        exported.save()
    elif args.output:
        args.output.write_text(exported.text, encoding="utf-8")
    print(tables if args.output else exported.text, end="", flush=True)
    print(f"\n{exported.instructions}", end="", file=sys.stdout if args.output else sys.stderr)
    return 0


def _request(args: argparse.Namespace, axis: Any, **choices: Any) -> Request:
    return Request.of(
        args.key,
        axis,
        select=dict(args.select),
        weights=args.weights and read_weights(args.weights),
        rename=dict(args.rename),
        zeros=args.zeros,
        same_units=args.same_units,
        **choices,
    )


def _scan(args: argparse.Namespace, paths: Sequence[str], request: Request) -> Scanned:
    return scan_files(
        paths,
        request,
        cache=chosen_cache(args),
        threads=args.threads,
        distributed=args.distributed,
        together=True,
    )


def _renaming(text: str) -> tuple[str, str]:
    old, _, new = text.partition("=")
    if not (old and new):
        raise argparse.ArgumentTypeError(f"{text!r} is not OLD=NEW, as in valid_time=time")
    return old, new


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


def _tables(arrays: Mapping[str | None, Moments]) -> str:
    return "\n\n".join(_table(name, moments) for name, moments in arrays.items()) + "\n"


def _table(name: str | None, moments: Moments) -> str:
    columns: dict[str, Any] = {column: getattr(moments, column) for column in _COLUMNS}
    rows = [[",".join(getattr(moments, "dims", ())) or "channel", *_COLUMNS]]
    for _, index in zip(range(_ROWS_SHOWN), np.ndindex(moments.count.shape), strict=False):
        cells = (format(columns[column][index], style) for column, style in _COLUMNS.items())
        label = moments._label(index)
        rows.append([",".join(map(str, label if isinstance(label, tuple) else [label])), *cells])
    lines = [
        printable(name or ""),
        aligned([[printable(row[0]), *row[1:]] for row in rows], ">" * len(rows[0])),
    ]
    if moments.count.size > _ROWS_SHOWN:
        lines.append(f"and {moments.count.size - _ROWS_SHOWN:,} more channels; --json has them all")
    return "\n".join(filter(None, lines))
