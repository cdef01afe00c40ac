"""Differences at a lag, along a named dimension or a numbered axis."""

import h5py
import numpy as np
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st

from rank0util import DatasetError
from rank0util.arrays import array_stats, blocks, moments, pieces, plan
from tests.arrays.test_labelled import assert_describes, weather


@settings(max_examples=40)
@given(
    st.data(),
    st.integers(1, 5),
    st.sampled_from([30, 100, 999]),
    st.sampled_from([1, 1 << 20]),
    st.booleans(),
)
def test_a_lag_in_time_pairs_the_steps_that_are_there(monkeypatch, draw, days, size, held, backwards):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 8 * size)
    monkeypatch.setattr(plan, "PIECE_VALUES", 4 * size)
    monkeypatch.setattr(pieces, "_HELD_BYTES", held)
    whole = weather(16).t
    kept = [step for step in range(16) if step in (0, days) or draw.draw(st.integers(0, 4))][
        :: -1 if backwards else 1
    ]
    cuts = sorted(draw.draw(st.sets(st.integers(1, len(kept) - 1), max_size=3)))
    parts = [whole.isel(time=steps) for steps in np.split(kept, cuts)]
    there = whole.isel(time=kept).reindex_like(whole)
    expected = there - there.shift(time=days)
    assert_describes(array_stats(parts[::-1], keep="level", diff="time", lag=f"{24 * days}h"), expected)


@pytest.mark.parametrize("form", ["npy", "fortran", "npz", "h5", "memory"])
@pytest.mark.parametrize(("axis", "lag"), [(0, 1), (1, 3), (-2, 2)])
def test_a_numbered_axis_stays_within_each_file(tmp_path, monkeypatch, form, axis, lag):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 4 * 40)
    monkeypatch.setattr(moments, "_WORTH_A_KERNEL", 1)
    monkeypatch.setattr(moments, "_SHORTEST_RUN", 4)
    arrays = list(np.random.default_rng(0).random((2, 3, 9, 4, 2), np.float32))
    paths = [tmp_path / name for name in "ab"]
    for path, array in zip(paths, arrays, strict=True):
        with open(path, "w+b") as file:
            if form == "h5":
                with h5py.File(file, "w") as hdf5:
                    hdf5["u"] = array
            else:
                (np.savez_compressed if form == "npz" else np.save)(
                    file, array.copy("F" if form == "fortran" else "C")
                )
    steps = np.moveaxis(np.array(arrays, float)[:, :, 1:], axis % 4 + 1, 0)
    expected = (steps[lag:] - steps[:-lag]).reshape(-1, 2)
    found = array_stats(arrays if form == "memory" else paths, -1, diff=axis, lag=lag, select={1: "1:"})
    assert found.count.tolist() == [len(expected)] * 2
    np.testing.assert_allclose(
        [found.mean, found.std, found.min], [expected.mean(0), expected.std(0), expected.min(0)]
    )


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_months_are_even_steps_and_a_missing_one_is_not(calendar):
    series = xarray.DataArray(
        np.arange(14.0), {"time": xarray.date_range("2000", periods=14, freq="MS", calendar=calendar)}
    )
    assert array_stats(series, diff="time", lag=12).mean == [12]
    assert array_stats(series, diff="time", lag="31d").count == [8]
    with pytest.raises(DatasetError, match="1 uneven steps"):
        array_stats(series.drop_isel(time=5), diff="time")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lag": 2}, "needs --diff"),
        ({"diff": "time", "lag": 0}, "above zero"),
        ({"diff": "time", "lag": "1 month"}, "such as 6h"),
        ({"diff": "time", "lag": "6h"}, "no two of the selected times are 6h apart"),
        ({"diff": "lon", "lag": "6h"}, "needs a coordinate of times"),
        ({"diff": "time", "lag": 8}, "there is no data"),
        ({"diff": 7}, "does not fit"),
    ],
)
def test_a_mistake_is_named(options, words):
    with pytest.raises(DatasetError, match=words):
        array_stats(weather().t, **options)
