"""Per-channel statistics of arrays, streamed from files, xarray objects or any iterable such as a DataLoader.

The names outside `__all__` are for the package's own use.
"""

from rank0util.arrays.moments import Axis as Axis
from rank0util.arrays.moments import Moments
from rank0util.arrays.output import as_json as as_json
from rank0util.arrays.output import check_output as check_output
from rank0util.arrays.output import save as save
from rank0util.arrays.request import Request as Request
from rank0util.arrays.stats import array_stats
from rank0util.arrays.stats import read_weights as read_weights
from rank0util.arrays.stats import reviewed as reviewed
from rank0util.arrays.stats import scan_files as scan_files

__all__ = ["Moments", "array_stats"]
