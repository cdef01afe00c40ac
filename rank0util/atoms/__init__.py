"""Statistics of atomistic datasets: neighbor counts, reference energies and force scales."""

from rank0util.atoms.dataset import dataset_stats
from rank0util.atoms.frames import Frames
from rank0util.atoms.graphs import read_graphs
from rank0util.atoms.neighbors import neighbor_stats
from rank0util.atoms.readers import read_frames
from rank0util.atoms.report import DatasetStats, NeighborStats

__all__ = [
    "DatasetStats",
    "Frames",
    "NeighborStats",
    "dataset_stats",
    "neighbor_stats",
    "read_frames",
    "read_graphs",
]
