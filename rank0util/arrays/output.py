"""Statistics as JSON, npz or netCDF."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rank0util.arrays.lags import lag_text
from rank0util.arrays.moments import STATISTICS, Moments
from rank0util.arrays.request import Request
from rank0util.base.errors import Rank0Error
from rank0util.base.extras import require

Arrays = Mapping[str | None, Moments]


def check_output(path: Path, inputs: Sequence[str]) -> None:
    """Find out now, and not after the scan, that its results would have nowhere to go."""
    if path.suffix.lower() not in (".json", ".npz", ".nc"):
        raise Rank0Error(f"cannot tell a format from the name {path}; end it in .json, .npz or .nc")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise Rank0Error(f"cannot write {path}: it is a folder, or its folder is missing or read-only")
    if path.exists() and any(os.path.exists(each) and path.samefile(each) for each in inputs):
        raise Rank0Error(f"will not write over {path}: it is one of the inputs")
    if path.suffix.lower() == ".nc":
        require("netCDF4", extra="formats", purpose=f"Writing {path}")


def as_json(arrays: Arrays, request: Request) -> str:
    named = {"keep": request.keep, "select": request.select or None, "diff": request.diff}
    named["lag"] = None if request.diff is None else lag_text(request.lags[0])
    document = {
        "format": 1,
        "axis": request.axis,
        **{name: value for name, value in named.items() if value is not None},
        "arrays": [{"name": name, **moments.to_dict()} for name, moments in arrays.items()],
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def save(arrays: Arrays, request: Request, path: Path) -> None:
    """In the format that the suffix names."""
    if path.suffix.lower() == ".json":
        path.write_text(as_json(arrays, request), encoding="utf-8")
        return
    variables, coordinates = _variables(arrays)
    if path.suffix.lower() == ".npz":
        with path.open("wb") as file:
            np.savez(file, **coordinates, **{name: values for name, (_, values) in variables.items()})
        return
    xarray = require("xarray", extra="formats", purpose=f"Writing {path}")
    # A variable without the channels' dimension has none here either, so that it broadcasts.
    variables = {name: (dims, values if dims else values[0]) for name, (dims, values) in variables.items()}
    xarray.Dataset(variables, coordinates).to_netcdf(path)


def _variables(arrays: Arrays) -> tuple[dict[str, Any], dict[str, Any]]:
    """NAME_mean and so on, each with its dimensions; and the coordinates of those."""
    variables: dict[str, Any] = {}
    axes: dict[str, tuple[int, list[Any] | None]] = {}
    for name, moments in arrays.items():
        prefix = f"{name.replace('/', '_')}_" if name else ""
        shape = moments.count.shape
        own = getattr(moments, "dims", [f"{prefix}channel_{axis}" for axis in range(len(shape))])
        dims = []
        for dim, size in zip(own, shape, strict=False):
            axis = size, getattr(moments, "coords", {}).get(dim)
            dims.append(dim if axes.setdefault(dim, axis) == axis else f"{prefix}{dim}")
            axes[dims[-1]] = axis
        variables |= {f"{prefix}{each}": (dims, getattr(moments, each)) for each in STATISTICS}
    return variables, {dim: np.array(labels) for dim, (_, labels) in axes.items() if labels is not None}
