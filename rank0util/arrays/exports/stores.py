"""Put statistics into a zarr store, under either version of the library and of the format."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from rank0util.arrays.files import open_zarr
from rank0util.base.extras import require


def write_arrays(
    store: Path, arrays: Mapping[str, tuple[str, NDArray[Any]]], attributes: Mapping[str, Any]
) -> None:
    """Each array comes with its one dimension. It replaces one of its name; all else stays as it is."""
    zarr = require("zarr", extra="formats", purpose=f"Writing {store}")
    root, is_version_3 = open_zarr(str(store), "r+"), (store / "zarr.json").exists()
    consolidated = (store / ".zmetadata").exists() or (
        is_version_3 and zarr.open_group(store, mode="r").metadata.consolidated_metadata
    )
    create = getattr(root, "create_array", None) or root.create_dataset
    for name, (dim, values) in arrays.items():
        named = {"dimension_names": [dim]} if is_version_3 else {}
        # With zarr 2's default fill value, xarray would read a mean of 0 as a gap.
        array = create(
            name, shape=values.shape, dtype=values.dtype, fill_value=float("nan"), overwrite=True, **named
        )
        array[:] = values
        if not is_version_3:
            array.attrs["_ARRAY_DIMENSIONS"] = [dim]
    root.attrs.update(attributes)
    if consolidated:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that format 3 does not specify it yet
            zarr.consolidate_metadata(str(store))
