"""Runs in the trainers' own environments: `grid_peers.py FUNCTION...`, in the folder of the data."""

import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import yaml
from numpy.testing import assert_allclose

RANDOM = np.random.default_rng(0)


def weather(path, steps=24, shape=(6, 8), names=("t", "sp")):
    import xarray

    time = np.datetime64("2020-01-01", "ns") + np.arange(steps) * np.timedelta64(6, "h")
    grid = {"latitude": np.linspace(40, 60, shape[0]), "longitude": np.linspace(0, 20, shape[1])}
    fields = {
        name: (
            ("time", *grid),
            RANDOM.normal(0, 1 + place, (steps, *shape)).cumsum(0).astype("f4") + 300 * place,
        )
        for place, name in enumerate(names)
    }
    data = xarray.Dataset(fields, {"time": time, **grid}).assign(height=(tuple(grid), RANDOM.random(shape)))
    data.latitude.attrs["units"], data.longitude.attrs["units"] = "degrees_north", "degrees_east"
    data.to_netcdf(path) if path.endswith(".nc") else data.chunk(time=1).to_zarr(path)


def write_well(names="ab"):
    from the_well.utils.dummy_data import write_dummy_data

    Path("dummy/data/train").mkdir(parents=True)
    for name in names:
        write_dummy_data(f"dummy/data/train/{name}.hdf5")


def check_well():
    """Whole trajectories, as its datasets serve them, have a mean of 0 and a scale of 1."""
    import torch
    from the_well.data.datasets import DeltaWellDataset, WellDataset
    from the_well.data.normalization import RMSNormalization, ZScoreNormalization

    for norm in ZScoreNormalization, RMSNormalization:
        options = {"use_normalization": True, "normalization_type": norm, "n_steps_output": 9}
        states, deltas = (
            torch.utils.data.default_collate([data[index] for index in range(len(data))])
            for kind in (WellDataset, DeltaWellDataset)
            for data in [
                kind(
                    path="dummy/data/train",
                    normalization_path=str(Path("dummy/stats.yaml").resolve()),
                    **options,
                )
            ]
        )
        whole = torch.cat([states["input_fields"], states["output_fields"]], 1)
        for values in whole, states["constant_fields"], deltas["output_fields"]:
            values = values.flatten(0, -2).double()
            assert_allclose(values.square().mean(0), 1, atol=1e-5)
            assert norm is RMSNormalization or values.mean(0).abs().max() < 1e-5


def create_anemoi(name, start, end, statistics, names=("t", "sp"), **dates):
    from anemoi.datasets.commands.create import task

    recipe = {
        "dates": {"start": start, "end": end, "frequency": "6h", **dates},
        "input": {"netcdf": {"path": "weather.nc", "param": list(names)}},
        "statistics": statistics,
    }
    Path("recipe.yaml").write_text(yaml.dump(recipe))
    task("init", {"path": f"{name}.zarr", "recipe": "recipe.yaml", "check_name": False})
    for step in ("load", "finalise", "statistics", "patch", "cleanup"):
        task(step, {"path": f"{name}.zarr"})


def write_anemoi():
    weather("weather.nc")
    end, lags = {"end": "2020-01-06T06:00:00"}, {"tendencies": ["6h", "24h"]}
    create_anemoi("whole", "2020-01-01T00:00:00", "2020-01-06T18:00:00", end | lags)
    create_anemoi("early", "2020-01-01T00:00:00", "2020-01-03T18:00:00", lags)
    create_anemoi("late", "2020-01-04T00:00:00", "2020-01-06T18:00:00", end)


def check_anemoi():
    from anemoi.datasets import open_dataset

    whole, early, mended = map(open_dataset, ("whole.zarr", "early.zarr", "mended.zarr"))
    alone = open_dataset("late.zarr", statistics="stats.zarr")
    joined = open_dataset(concat=["early.zarr", "late.zarr"], statistics="joined.zarr")
    for ours, theirs in (alone, whole), (joined, whole), (mended, early):
        for name, values in theirs.statistics.items():
            assert_allclose(ours.statistics[name], values, rtol=1e-10)
            for lag in (None, "24h"):  # anemoi subtracts in float32.
                expected = theirs.statistics_tendencies(lag)[name]
                assert_allclose(ours.statistics_tendencies(lag)[name], expected, rtol=1e-6, atol=1e-6)
    assert (mended.statistics_tendencies("18h")["stdev"] > mended.statistics_tendencies()["stdev"]).all()


def write_mllam(steps=24, shape=(6, 8), names=("t", "sp")):
    import mllam_data_prep

    weather("weather.zarr", steps, shape, names)
    dims = {name: ["time", "grid_index", f"{name}_feature"] for name in ("state", "forcing")}
    dims["static"] = ["grid_index", "static_feature"]
    inputs = {
        name: {
            "path": "weather.zarr",
            "dims": ["time"] * (name != "static") + ["latitude", "longitude"],
            "variables": variables,
            "dim_mapping": {
                **({} if name == "static" else {"time": {"method": "rename", "dim": "time"}}),
                "grid_index": {"method": "stack", "dims": ["latitude", "longitude"]},
                f"{name}_feature": {"method": "stack_variables_by_var_name", "name_format": "{var_name}"},
            },
            "target_output_variable": name,
        }
        for name, variables in {"state": list(names), "forcing": ["t"], "static": ["height"]}.items()
    }
    end = str(np.datetime64("2020-01-01T00:00") + (steps - 5) * np.timedelta64(6, "h"))
    splits = {name: {"start": "2020-01-01T06:00", "end": end} for name in ("train", "val", "test")}
    output = {"variables": dims, "chunking": {"time": 1}, "splitting": {"dim": "time", "splits": splits}}
    config = {"schema_version": "v0.5.0", "dataset_version": "v0.1.0", "output": output, "inputs": inputs}
    Path("mdp.yaml").write_text(yaml.dump(config, sort_keys=False))
    mllam_data_prep.create_dataset(mllam_data_prep.Config.from_yaml_file("mdp.yaml")).to_zarr("mdp.zarr")


def mllam_statistics():
    """One operation a call: given two of differences, `calc_stats` takes differences of differences."""
    import xarray
    from mllam_data_prep.config import Statistics
    from mllam_data_prep.ops.statistics import calc_stats

    data = xarray.open_zarr("mdp.zarr")
    data = data[["state", "forcing"]].sel(time=slice(*data.splits.sel(split_name="train").values))
    ops = "mean", "std", "diff_mean", "diff_std"
    return xarray.Dataset(
        {
            f"{name}_{op}": values
            for op in ops
            for name, values in calc_stats(data, Statistics([op], ["grid_index", "time"]), "time")[op].items()
        }
    ).compute()


def check_mllam():
    from neural_lam.datastore import MDPDatastore

    store, theirs = MDPDatastore("mdp.yaml"), mllam_statistics()
    for op in ("mean", "std"):
        theirs[f"state_diff_{op}_standardized"] = theirs[f"state_diff_{op}"] / theirs.state_std
    for category in ("state", "forcing"):
        for name, ours in store.get_standardization_dataarray(category).items():
            assert_allclose(ours, theirs[name], rtol=1e-5, atol=1e-6)
    assert_allclose(
        store.get_standardization_dataarray("static").static_std, store._ds.static.std("grid_index")
    )


def write_meps(days=1, side=4, features=3):
    samples, static, names = (
        Path("meps/samples/train"),
        Path("meps/static"),
        list(map("v{}".format, range(features - 1))),
    )
    samples.mkdir(parents=True), static.mkdir()
    np.save(static / "nwp_xy.npy", np.indices((side, side), "f4")[::-1])
    for time in (f"202204{day + 1:02}00" for day in range(days)):
        np.save(samples / f"wtr_{time}.npy", RANDOM.random((side, side), "f4"))
        np.save(
            samples / f"nwp_toa_downwelling_shortwave_flux_{time}.npy", RANDOM.random((65, side, side), "f4")
        )
        for member in range(2):
            np.save(
                samples / f"nwp_{time}_mbr{member:03}.npy",
                RANDOM.random((65, side, side, features), "f4").cumsum(0),
            )
    dataset = dict.fromkeys(("var_names", "var_units", "var_longnames"), names) | {
        "name": "meps",
        "num_forcing_features": 6,
        "num_timesteps": 65,
        "step_length": 3600,
        "num_ensemble_members": 2,
        "remove_state_features_with_index": [1],
    }
    config = {
        "dataset": dataset,
        "grid_shape_state": [side, side],
        "projection": {"class_name": "PlateCarree", "kwargs": {}},
    }
    Path("meps/config.yaml").write_text(yaml.dump(config))


def meps_statistics(lag=1):
    from neural_lam.datastore.npyfilesmeps.compute_standardization_stats import main

    main("meps/config.yaml", batch_size=4, step_length=timedelta(hours=lag), n_workers=0, distributed=False)


def check_meps():
    import torch

    meps_statistics(lag=3)
    files = list(Path("meps/static").glob("*.pt"))
    assert len(files) == 5
    for file in files:
        torch.testing.assert_close(torch.load(f"ours/{file.name}"), torch.load(file), rtol=1e-3, atol=1e-6)


if __name__ == "__main__":
    for function in sys.argv[1:]:
        globals()[function]()
