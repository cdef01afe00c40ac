"""Energy and force statistics, from accumulators that merge exactly."""

from rank0util.atoms.labels.energies import Energies
from rank0util.atoms.labels.fit import EnergyBlock
from rank0util.atoms.labels.forces import ForceSums, squared_forces
from rank0util.atoms.labels.outliers import force_limit
from rank0util.atoms.labels.stresses import TENSORS, StressSums, squared_tensors
from rank0util.atoms.labels.table import Flag, FrameTable, usable_label

__all__ = [
    "TENSORS",
    "Energies",
    "EnergyBlock",
    "Flag",
    "ForceSums",
    "FrameTable",
    "StressSums",
    "force_limit",
    "squared_forces",
    "squared_tensors",
    "usable_label",
]
