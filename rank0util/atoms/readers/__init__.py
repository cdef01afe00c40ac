"""Dataset files in, `Frames` out.

`find_sources` lists what the user's paths hold without opening a file. Each format's module turns one source
into blocks, and `read_chunks` joins the blocks into chunks of a steady size. Only `read_frames` is public.
"""

from rank0util.atoms.readers.chunks import Chunk
from rank0util.atoms.readers.discovery import find_sources
from rank0util.atoms.readers.elements import ATOMIC_NUMBERS
from rank0util.atoms.readers.formats import dataset_format
from rank0util.atoms.readers.npy import open_npy
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Indices, Selection, as_array, within
from rank0util.atoms.readers.sources import Source, source_name
from rank0util.atoms.readers.stream import (
    count_frames,
    paths_or_objects,
    read_chunks,
    read_frames,
    read_objects,
    split_source,
)

__all__ = [
    "ATOMIC_NUMBERS",
    "Chunk",
    "Indices",
    "ReadOptions",
    "Selection",
    "Source",
    "as_array",
    "count_frames",
    "dataset_format",
    "find_sources",
    "open_npy",
    "paths_or_objects",
    "read_chunks",
    "read_frames",
    "read_objects",
    "source_name",
    "split_source",
    "within",
]
