"""anemoi's statistics and tendencies, in the dataset itself or in a small store for `statistics=`."""

import os
import re
import shutil
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from rank0util.arrays.coordinates import Bounds, selected
from rank0util.arrays.exports.job import GridExport, Job
from rank0util.arrays.exports.stores import write_arrays
from rank0util.arrays.fields import naming
from rank0util.arrays.files import ZARR_METADATA, is_zarr_store, open_zarr
from rank0util.arrays.lags import lag_text, parse_lag
from rank0util.arrays.layouts import is_anemoi
from rank0util.base.errors import DatasetError, Rank0Error

_STATISTICS = {"mean": "mean", "stdev": "std", "minimum": "min", "maximum": "max"}
_TENDENCY = re.compile(r"statistics_tendencies_(\w+)_mean")
_PERIOD = ("statistics_start_date", "statistics_end_date")
_MARK = "statistics_only"
"""An attribute of the stores that we create, which may be replaced."""


def export(job: Job) -> GridExport:
    output = job.required_output("with a new store's name, ending in .zarr, or with the dataset's own")
    roots = list(map(_open, job.paths))
    in_place = output.exists() and any(output.samefile(path) for path in job.paths)
    if (
        not in_place
        and output.exists()
        and not (is_zarr_store(str(output)) and _MARK in open_zarr(str(output)).attrs)
    ):
        raise Rank0Error(
            f"will not write over {output}: it is neither one of the datasets nor an earlier export"
        )
    if in_place and _names(open_zarr(str(output))) != _names(roots[0]):
        raise Rank0Error(f"{output} has its variables in another order than {job.paths[0]}. Name it first")
    dates = np.sort(np.concatenate([root["dates"][:] for root in roots]))
    lags = _lags(job, roots, dates)
    select = {"time": _period(roots)} | job.request.select
    request = replace(
        job.request, keys=("data",), keep=("variable",), select=select, diff="time", lags=(0, *lags)
    )
    if "variable" in select:
        raise Rank0Error("anemoi needs the statistics of every variable, so do not select among them")
    found = job.scan(job.paths, request)
    prefixes = ["", *(f"statistics_tendencies_{lag_text(lag)}_" for lag in lags)]
    arrays = {
        prefix + theirs: ("variable", getattr(each["data"], ours))
        for prefix, each in zip(prefixes, found.by_lag, strict=True)
        for theirs, ours in _STATISTICS.items()
    }
    used = dates[np.array(selected("time", dates, len(dates), select["time"]), np.intp)]
    period = dict(zip(_PERIOD, np.datetime_as_string(used[[0, -1]], "s").tolist(), strict=True))

    def save() -> None:
        if not in_place:
            _copy_without_data(job.paths[0], output)
        write_arrays(output, arrays, period | ({} if in_place else {_MARK: True}))

    usage = (
        f"{output} now holds them"
        if in_place
        else f"Use them with open_dataset(..., statistics={str(output)!r})"
    )
    instructions = (
        f"The statistics are of {used[0]} to {used[-1]}, with tendencies over "
        f"{', '.join(map(lag_text, lags))}.\n{usage}.\n"
    )
    return GridExport(found, instructions, save=save)


def _open(path: str) -> Any:
    with naming(path):
        root = open_zarr(path) if is_zarr_store(path) else None
        if root is None or hasattr(root, "shape") or not is_anemoi(root):
            raise DatasetError(
                "it is not a gridded anemoi dataset: a zarr store with data, dates and variables"
            )
        if _MARK in root.attrs:
            raise DatasetError("it holds statistics alone, and no data")
        return root


def _names(root: Any) -> object:
    return root.attrs.get("variables") or root.attrs["name_to_index"]


def _lags(job: Job, roots: list[Any], dates: Any) -> list[timedelta]:
    """The dataset's frequency, those that were asked for, and those that it has, which must not go stale."""
    if len(dates) < 2:
        raise DatasetError("tendencies need at least two dates")
    step = timedelta(seconds=float(np.diff(dates).min() / np.timedelta64(1, "s")))
    stored = (match[1] for root in roots for name in root if (match := _TENDENCY.fullmatch(name)))
    lags = (1, *job.lags, *map(parse_lag, stored))
    return sorted({lag * step if isinstance(lag, int) else lag for lag in lags})


def _period(roots: list[Any]) -> Bounds:
    """That of the datasets' own statistics, which leaves out the dates for validation."""
    starts, ends = ([str(root.attrs.get(name, "")) for root in roots] for name in _PERIOD)
    return min(starts), max(ends) if all(ends) else ""


def _copy_without_data(dataset: str, output: Path) -> None:
    """What `open_dataset` looks at: the metadata, the dates and the grid."""

    def unwanted(folder: str, names: list[str]) -> list[str]:
        kept = {".": (*metadata, "data", "dates", "latitudes", "longitudes"), "data": metadata}
        return [name for name in names if name not in kept.get(os.path.relpath(folder, dataset), names)]

    metadata = tuple(name for name in ZARR_METADATA if name != ".zmetadata")
    if output.exists():
        shutil.rmtree(output)
    shutil.copytree(dataset, output, ignore=unwanted, copy_function=shutil.copyfile)
    for folder, _, _ in os.walk(output):  # The dataset may be read-only.
        os.chmod(folder, os.stat(folder).st_mode | 0o700)
