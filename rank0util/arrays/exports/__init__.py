"""Statistics as a weather or PDE trainer reads them. `tests/integration` holds them against its code."""

from collections.abc import Callable

from rank0util.arrays.exports import anemoi, neural_lam, well
from rank0util.arrays.exports.job import GridExport, Job

__all__ = ["EXPORTS", "GridExport", "Job"]

EXPORTS: dict[str, Callable[[Job], GridExport]] = {
    "well": well.export,
    "neural-lam": neural_lam.export,
    "anemoi": anemoi.export,
}
