"""Statistics of atomistic datasets."""

from rank0util.atoms.frames import Frames

__all__ = ["Frames"]
