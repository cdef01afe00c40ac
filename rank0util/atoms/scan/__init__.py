"""One pass over a dataset, as a sharded call: which frames, in which shards, and what becomes of them."""

from rank0util.atoms.scan.call import DatasetCall, Scan
from rank0util.atoms.scan.choice import FrameChoice, chosen_chunks, parse_choice
from rank0util.atoms.scan.files import Dataset
from rank0util.atoms.scan.job import Job

__all__ = ["Dataset", "DatasetCall", "FrameChoice", "Job", "Scan", "chosen_chunks", "parse_choice"]
