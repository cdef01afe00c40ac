"""Normalise a zarr store's fields and their time differences: python examples/normalise_zarr.py

It writes a small store, weather.zarr, if there is none. The first of its two scans is the same as this
command, which a CPU job could run beforehand:

    rank0util array-stats weather.zarr --keep level --select time=2000:2001 --weights coslat
"""

from pathlib import Path

import numpy as np
import xarray

from rank0util.arrays import array_stats

STORE = Path("weather.zarr")
TRAINING = {"time": slice("2000", "2001")}


def write_store() -> None:
    random = np.random.default_rng(0)
    time = xarray.date_range("2000", "2002-12-31", freq="5D")
    temperature = random.normal([[[220]], [[255]], [[285]]], 8, (len(time), 3, 18, 36))
    pressure = random.normal(101325, 900, (len(time), 18, 36))
    xarray.Dataset(
        {"t": (("time", "level", "lat", "lon"), temperature), "sp": (("time", "lat", "lon"), pressure)},
        {"time": time, "level": [250, 500, 850], "lat": np.arange(-85, 90, 10), "lon": np.arange(0, 360, 10)},
    ).astype(np.float32).to_zarr(STORE, zarr_format=2)


if not STORE.exists():
    write_store()
data = xarray.open_zarr(STORE, chunks=None).sel(TRAINING)

for diff, fields in ((None, data), ("time", data.diff("time"))):
    stats = array_stats(
        STORE, key=["t", "sp"], keep="level", select=TRAINING, diff=diff, weights="coslat", cache=True
    )
    for name, moments in stats.items():
        # sp has no levels, and so one channel.
        mean, std = (
            xarray.DataArray(each if moments.dims else each[0], moments.coords, moments.dims)
            for each in (moments.mean, moments.std)
        )
        normalised = ((fields[name] - mean) / std).weighted(np.cos(np.radians(data.lat)))
        what = f"{name}'s differences" if diff else name
        print(f"{what}, normalised: mean {abs(normalised.mean()):.2f} and std {normalised.std():.2f}")
