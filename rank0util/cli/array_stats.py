"""`rank0util array-stats`: per-channel statistics of the arrays in npy, npz and HDF5 files."""

import argparse
from typing import Any

import numpy as np

from rank0util.arrays.files import naming
from rank0util.arrays.moments import Axis, Moments
from rank0util.arrays.npy_header import HEAD_BYTES, parse_header
from rank0util.arrays.stats import file_stats
from rank0util.cli.columns import aligned
from rank0util.cli.json_text import json_text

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
        "files", nargs="+", metavar="FILE", help="arrays of one name are pooled over the files"
    )
    parser.add_argument(
        "--axis",
        type=_axis,
        default=1,
        metavar="A",
        help='the channel axis, several as in "1,2", or "none" for one channel in all (default: 1)',
    )
    parser.add_argument(
        "--key", action="append", default=[], metavar="NAME", help="only this array of an npz or HDF5 file"
    )
    parser.add_argument("--weights", metavar="FILE", help="an npy file that broadcasts to each array")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    weights = None
    if args.weights:
        with naming(args.weights), open(args.weights, "rb") as file:
            parse_header(file.read(HEAD_BYTES), "it")
            weights = np.load(args.weights, mmap_mode="r", allow_pickle=False)
    results = file_stats(args.files, args.axis, weights, args.key)
    if args.json:
        arrays = [{"name": name, **moments.to_dict()} for name, moments in results.items()]
        print(json_text({"format": 1, "axis": args.axis, "arrays": arrays}), end="")
    else:
        print("\n\n".join(_table(name, moments) for name, moments in results.items()))
    return 0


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
    rows = [["channel", *_COLUMNS]]
    for _, index in zip(range(_ROWS_SHOWN), np.ndindex(moments.count.shape), strict=False):
        cells = (format(columns[column][index], style) for column, style in _COLUMNS.items())
        rows.append([",".join(map(str, index)), *cells])
    lines = [name, aligned(rows, ">" * len(rows[0]))]
    if moments.count.size > _ROWS_SHOWN:
        lines.append(f"and {moments.count.size - _ROWS_SHOWN:,} more channels; --json has them all")
    return "\n".join(filter(None, lines))
