"""Statistics of atomistic datasets: neighbor counts, reference energies and force scales."""

from rank0util.atoms.dataset import dataset_stats
from rank0util.atoms.dataset import is_cached as is_cached
from rank0util.atoms.dataset import scan_dataset as scan_dataset
from rank0util.atoms.frames import Frames
from rank0util.atoms.neighbors import neighbor_stats
from rank0util.atoms.per_frame import FrameResults as FrameResults
from rank0util.atoms.per_frame import is_frame_file as is_frame_file
from rank0util.atoms.readers import Source as Source
from rank0util.atoms.readers import count_frames as count_frames
from rank0util.atoms.readers import find_sources as find_sources
from rank0util.atoms.readers import read_frames
from rank0util.atoms.report import DatasetStats, NeighborStats

__all__ = ["DatasetStats", "Frames", "NeighborStats", "dataset_stats", "neighbor_stats", "read_frames"]
