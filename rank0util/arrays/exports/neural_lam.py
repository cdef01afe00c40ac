"""neural-lam's means and deviations of states and of their differences, for either of its datastores."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from rank0util.arrays.coordinates import Bounds
from rank0util.arrays.exports.job import GridExport, Job, finite
from rank0util.arrays.exports.stores import write_arrays
from rank0util.arrays.fields import naming
from rank0util.arrays.files import is_zarr_store, open_fields, open_zarr
from rank0util.base.errors import DatasetError, Rank0Error

_CATEGORIES = ("forcing", "state", "static")
_MEPS_STATE = re.compile(r"nwp_(\d{10})_mbr(\d{3})\.npy")
_INITIAL_STATES = 2
"""A sample's first steps, whose forcing the model is not given."""


def export(job: Job) -> GridExport:
    if len(job.paths) > 1:
        raise Rank0Error("--export neural-lam takes one datastore: its zarr store, or its YAML file")
    path = Path(job.paths[0])
    if path.suffix.lower() not in (".yaml", ".yml"):
        return _for_zarr(job, path)
    with naming(str(path)):
        try:
            config = yaml.load(path.read_bytes(), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise DatasetError(f"it is not YAML: {' '.join(str(error).split())}") from None
        dataset = config.get("dataset") if isinstance(config, dict) else None
    return _for_meps(job, path, dataset) if dataset else _for_zarr(job, path.with_suffix(".zarr"))


def _for_zarr(job: Job, store: Path) -> GridExport:
    """mllam-data-prep's store. neural-lam looks for the statistics nowhere else."""
    if not is_zarr_store(str(store)) or "state" not in (root := open_zarr(str(store))):
        raise DatasetError(
            f"{store} is not a datastore of mllam-data-prep: a zarr store with an array `state`"
        )
    output = job.required_output(f"{store}, since neural-lam reads them from the datastore itself")
    if not (output.exists() and output.samefile(store)):
        raise Rank0Error(f"neural-lam reads the statistics from the datastore itself. Give --output {store}")
    keys = tuple(name for name in _CATEGORIES if name in root)
    select = (
        job.request.select
        if "time" in job.request.select
        else job.request.select | {"time": _training_period(store)}
    )
    keep = tuple(f"{name}_feature" for name in keys)
    if set(keep) & set(select):
        raise Rank0Error("neural-lam needs the statistics of every feature, so do not select among them")
    request = replace(job.request, keys=keys, keep=keep, select=select, diff="time", lags=(0, job.lag))
    found = job.scan([str(store)], request)
    arrays = {
        f"{name}__train__{prefix}{statistic}": (
            f"{name}_feature",
            getattr(finite(name, moments, what), statistic),
        )
        for prefix, what, each in zip(("", "diff_"), ("values", "differences"), found.by_lag, strict=True)
        for name, moments in each.items()
        for statistic in ("mean", "std")
    }
    first, last = select["time"]
    instructions = (
        f"{store} now holds the statistics of {first or 'its start'} to {last or 'its end'}, and "
        "neural-lam reads them.\n"
    )
    return GridExport(found, instructions, save=lambda: write_arrays(store, arrays, {}))


def _training_period(store: Path) -> Bounds:
    with naming(str(store)), open_fields(str(store)) as fields:
        splits = fields.get("splits")
        names = None if splits is None else splits.labels("split_name")
        if splits is None or names is None or "train" not in (known := names.tolist()):
            raise DatasetError("it has no split `train`. Give its dates, as in --select time=1990:2010")
        ((first, last),) = splits.take((range(known.index("train"), known.index("train") + 1), range(2)))
        return str(first), str(last)


def _for_meps(job: Job, config: Path, dataset: dict[str, Any]) -> GridExport:
    """A file is one forecast, of [step, y, x, feature]. Differences are of the standardised states."""
    output = job.required_output(str(config.parent / "static"))
    if job.request.select or not isinstance(lag := job.lag, int):
        raise Rank0Error("MEPS's files have no dates, so give no --select, and --lag as a number of steps")
    with naming(str(config)):
        steps, members = int(dataset["num_timesteps"]), int(dataset["num_ensemble_members"])
        removed, features = (
            list(map(int, dataset.get("remove_state_features_with_index") or ())),
            len(dataset["var_names"]),
        )
    states, fluxes = _meps_files(config.parent / "samples" / "train", members)
    request = replace(job.request, axis=-1, diff=0, lags=(0, lag))
    found = job.scan(states, request)
    values, differences = (arrays[None] for arrays in found.by_lag)
    if steps % lag:  # neural-lam leaves out the steps that do not fill a whole lag.
        differences = job.scan(
            states, replace(request, select={"0": ("", str(steps - steps % lag - 1))}, lags=(lag,))
        ).arrays[None]
    if len(values.mean) != features + len(removed):
        raise DatasetError(
            f"{config} names {features} features and removes {len(removed)}, but the files have "
            f"{len(values.mean)}"
        )
    flux = finite(
        "the flux",
        job.scan(fluxes, replace(job.request, select={"0": (str(_INITIAL_STATES), "")})).arrays[None],
    )
    mean, std, diff_mean, diff_std = (
        np.delete(getattr(each, name), removed) for each in (values, differences) for name in ("mean", "std")
    )
    if not (np.isfinite(diff_std).all() and (std > 0).all()):
        raise DatasetError("cannot export: a feature is constant, or has no finite differences")
    tensors = {
        "parameter_mean": mean,
        "parameter_std": std,
        "diff_mean": diff_mean / std,
        "diff_std": diff_std / std,
        "flux_stats": np.concatenate([flux.mean, flux.std]),
    }
    instructions = (
        f"neural-lam reads {', '.join(f'{name}.pt' for name in tensors)} from {config.parent / 'static'}.\n"
    )
    return GridExport(found, instructions, save=lambda: _save_tensors(output, tensors))


def _meps_files(folder: Path, members: int) -> tuple[list[str], list[str]]:
    """The states of every member, and the flux, for each time of analysis."""
    times = sorted({match[1] for file in folder.glob("*.npy") if (match := _MEPS_STATE.fullmatch(file.name))})
    if not times:
        raise DatasetError(f"{folder} holds no file named like nwp_2022040100_mbr000.npy")
    states = [str(folder / f"nwp_{time}_mbr{member:03}.npy") for time in times for member in range(members)]
    return states, [str(folder / f"nwp_toa_downwelling_shortwave_flux_{time}.npy") for time in times]


def _save_tensors(folder: Path, arrays: dict[str, Any]) -> None:
    import torch

    folder.mkdir(exist_ok=True)
    for name, values in arrays.items():
        torch.save(torch.tensor(values, dtype=torch.float32), folder / f"{name}.pt")
