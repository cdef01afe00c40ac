"""Parts of an HDF5 dataset that were never written. The library reads them as its fill value, usually 0."""

import math
import sys
from typing import Any

import numpy as np


def unwritten(handle: Any, missing: Any = ()) -> str | None:
    """What a `DatasetID` lacks, in words. A gap that reads as NaN, or as one of `missing`, is no fault."""
    if not math.prod(handle.shape):
        return None
    if not handle.get_storage_size():
        return "was created, but never written"
    h5py, layout = sys.modules["h5py"], handle.get_create_plist()
    if layout.get_layout() != h5py.h5d.CHUNKED or handle.dtype.kind not in "biuf":
        return None
    chunks = math.prod(-(-size // step) for size, step in zip(handle.shape, layout.get_chunk(), strict=True))
    if chunks == 1 or (written := handle.get_num_chunks()) >= chunks:
        return None
    layout.get_fill_value(fill := np.zeros(1, handle.dtype))
    if np.isnan(fill[0]) or fill[0] in missing:
        return None
    return f"was written only in part: {chunks - written:,} of its {chunks:,} chunks would read as {fill[0]}"
