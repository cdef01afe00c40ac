"""`array-stats --export` on small files in each trainer's layout. `tests/integration` runs the trainers."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
import yaml
import zarr

from rank0util.cli import main
from tests.arrays.stores import add_array, needs_zarr_3, new_group

RANDOM = np.random.default_rng(0)
DATES = np.datetime64("2020-01-01", "s") + np.arange(12) * np.timedelta64(6, "h")
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(trainer, *words):
    return main(["array-stats", *words, "--export", trainer])


def test_the_well_by_component_and_within_each_trajectory(capsys):
    Path("set/data/train").mkdir(parents=True)
    stress, wall = RANDOM.random((2, 3, 5, 4, 2, 2)), RANDOM.random((2, 4))
    for number in range(2):
        with h5py.File(f"set/data/train/{number}.hdf5", "w") as file:
            for name, values, varies in ("t2_fields/s", stress, True), ("t0_fields/wall", wall, False):
                file[name] = values[number]
                file[name].attrs.update(sample_varying=varies, time_varying=varies)
    assert export("well", "set") == 0
    found = yaml.safe_load(capsys.readouterr().out)
    np.testing.assert_allclose(found["std_delta"]["s"], np.diff(stress, axis=2).std((0, 1, 2, 3)))
    assert (
        found["rms"]["wall"] == pytest.approx(np.sqrt(np.mean(wall**2))) and "wall" not in found["rms_delta"]
    )


def anemoi_store(path, data, dates, **attributes):
    (root := new_group(path)).attrs.update({"variables": ["t", "q"], **attributes})
    add_array(root, "data", data=data, chunks=(1, 2, 1, 5), fill_value=np.nan)
    add_array(root, "dates", data=dates)


def test_anemoi_over_several_datasets_with_a_missing_date(capsys):
    data = RANDOM.random((12, 2, 1, 5))
    data[3] = np.nan
    anemoi_store("a.zarr", data[:6], DATES[:6], statistics_end_date="2020-01-01T18:00:00")
    anemoi_store("b.zarr", data[6:], DATES[6:], statistics_end_date="2020-01-03T06:00:00")
    for _ in range(2):
        assert export("anemoi", "b.zarr", "a.zarr", "--lag", "24h", "--output", "stats.zarr") == 0
    found, data = zarr.open_group("stats.zarr"), data[:10]
    expected = {
        "": data,
        "statistics_tendencies_6h_": data[1:] - data[:-1],
        "statistics_tendencies_1d_": data[4:] - data[:-4],
    }
    for prefix, values in expected.items():
        np.testing.assert_allclose(found[f"{prefix}stdev"][:], np.nanstd(values, (0, 2, 3)))
    assert found["data"].nchunks_initialized == 0
    assert (
        export("anemoi", "a.zarr", "--output", "b.zarr") == 1
        and "will not write over" in capsys.readouterr().err
    )


@pytest.mark.parametrize("version", [2, needs_zarr_3(3)])
def test_neural_lam_gets_its_training_split_in_the_store(capsys, version):
    data = xarray.Dataset(
        {
            "state": (("state_feature", "time", "grid_index"), RANDOM.random((2, 12, 5))),
            "static": (("grid_index", "static_feature"), [[-1.0], [1], [0], [2], [-2]]),
            "state__train__diff_std": ("state_feature", [9.0, 9]),
            "splits": (
                ("split_name", "split_part"),
                [["2020-01-03", "2020-01-03"], ["2020-01-01T06:00", "2020-01-02"]],
            ),
        },
        {"time": DATES, "split_name": ["val", "train"], "state_feature": ["t", "q"]},
        {"kept": "yes"},
    )
    data.to_zarr("a.zarr", zarr_format=version)
    assert export("neural-lam", "a.zarr") == 1 and "Give --output a.zarr" in capsys.readouterr().err
    assert export("neural-lam", "a.zarr", "--output", "a.zarr") == 0
    found = xarray.open_zarr("a.zarr", consolidated=True)
    np.testing.assert_allclose(
        found.state__train__diff_std, data.state[:, 1:8].diff("time").std(["time", "grid_index"])
    )
    assert (
        found.static__train__mean.values == [0]
        and found.attrs == data.attrs
        and found.state.equals(data.state)
    )


def test_neural_lams_meps_files_get_standardised_differences():
    import torch

    Path("samples/train").mkdir(parents=True)
    dataset = {
        "var_names": ["t"],
        "num_timesteps": 7,
        "num_ensemble_members": 1,
        "remove_state_features_with_index": [0],
    }
    Path("config.yaml").write_text(json.dumps({"dataset": dataset}))
    np.save("samples/train/nwp_2022040100_mbr000.npy", state := RANDOM.random((7, 2, 2, 2)))
    np.save(
        "samples/train/nwp_toa_downwelling_shortwave_flux_2022040100.npy", flux := RANDOM.random((7, 2, 2))
    )
    assert export("neural-lam", "config.yaml", "--lag", "2", "--output", "static") == 0
    t = state[..., 1]
    assert torch.load("static/diff_std.pt").tolist() == pytest.approx([(t[2:6] - t[:4]).std() / t.std()])
    assert torch.load("static/flux_stats.pt").tolist() == pytest.approx([flux[2:].mean(), flux[2:].std()])


@pytest.mark.parametrize("trainer", ["well", "neural-lam", "anemoi"])
def test_other_data_is_refused(capsys, trainer):
    np.save("a.npy", np.ones(3))
    assert export(trainer, "a.npy", "--output", "out.yaml") == 1 and "is not" in capsys.readouterr().err
