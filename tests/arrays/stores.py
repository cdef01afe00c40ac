"""Writing zarr stores with either release of the library. Python 3.10 has only the older."""

import pytest
import zarr

IS_OLD = zarr.__version__.startswith("2.")


def needs_zarr_3(value):
    return pytest.param(value, marks=pytest.mark.skipif(IS_OLD, reason="zarr 2 cannot write format 3"))


def new_group(path, version=2):
    return zarr.open_group(path, mode="w", **({} if IS_OLD else {"zarr_format": version}))


def add_array(group, name, **options):
    return (group.create_dataset if IS_OLD else group.create_array)(name, **options)
