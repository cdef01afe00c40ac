"""`--max-edges`: MACE trains on batches of about one number of edges, in place of one number of frames."""

import logging
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util import BalancedBatchSampler, DatasetError, Rank0Error, __version__
from rank0util.atoms import read_frames
from rank0util.atoms.neighbors import Engine
from rank0util.base.context import precomputing
from rank0util.base.log import logger
from rank0util.call import Call, Options
from rank0util.integrations.mace_totals import _files, _identity, _label_keys, _parts

_SPOT_CHECKS = 8


def batch_by_edges(max_edges: int) -> None:
    """The statistics and the validation keep MACE's own loaders, and so a stock run's figures."""
    from mace import tools
    from mace.cli import run_train

    stock_train, stock_neighbors = tools.train, run_train.get_avg_num_neighbors

    def train(*, train_loader: Any, **rest: Any) -> Any:
        if rest.get("data_aug_magmom"):
            raise Rank0Error("--max-edges cannot be used with --data_aug_magmom, which makes its own batches")
        loader = _balanced(train_loader, max_edges, rest["distributed"])
        return stock_train(train_loader=loader, **rest)

    def get_avg_num_neighbors(heads: Any, args: Any, loader: Any, *rest: Any) -> Any:
        edges_of(loader.dataset)
        return stock_neighbors(heads, args, loader, *rest)

    tools.train = train
    _set_each_epoch()
    if precomputing():
        run_train.get_avg_num_neighbors = get_avg_num_neighbors


def _set_each_epoch() -> None:
    """MACE calls `set_epoch` only in a distributed run, and only on its own sampler."""
    training: Any = sys.modules["mace.tools.train"]
    stock = training.train_one_epoch

    def train_one_epoch(*, data_loader: Any, epoch: int, **rest: Any) -> Any:
        data_loader.batch_sampler.set_epoch(epoch)
        return stock(data_loader=data_loader, epoch=epoch, **rest)

    training.train_one_epoch = train_one_epoch


def _balanced(loader: Any, max_edges: int, distributed: bool) -> Any:
    from torch.utils.data import DataLoader

    # A frame with no edges still takes memory.
    edges = np.maximum(edges_of(loader.dataset), 1)
    seed, ranks = loader.generator.initial_seed(), None if distributed else 1
    try:
        sampler = BalancedBatchSampler(edges, max_edges, seed=seed, num_replicas=ranks)
    except ValueError as error:
        raise Rank0Error(f"--max-edges {max_edges}: {str(error).replace('max_cost', 'it')}") from None
    logging.info(
        "Batches of at most %d edges: %d steps an epoch, in place of %d", max_edges, len(sampler), len(loader)
    )
    if larger := int((edges > max_edges).sum()):
        logging.warning(
            "%d frames have more edges than that, up to %d, and each is a batch", larger, edges.max()
        )
    kept = ("collate_fn", "num_workers", "pin_memory", "multiprocessing_context", "generator")
    return DataLoader(loader.dataset, batch_sampler=sampler, **{name: getattr(loader, name) for name in kept})


def edges_of(dataset: Any) -> NDArray[np.int64]:
    """Of each frame. Every rank calls this."""
    return np.concatenate([_edges_of_part(part) for part in _parts(dataset) if len(part)])


def _edges_of_part(part: Any) -> Any:
    if hasattr(part, "num_edges"):
        return part.num_edges
    if isinstance(part, list):
        return _as_mace_counts(part, range(len(part)))
    call = Call(mace_edges, (part,), {}, Options(key={"part": _identity}, version=(__version__, 1)))
    call.observed = False  # The key holds all that it reads.
    return call.run().value


def mace_edges(part: Any) -> NDArray[np.int64]:
    """Of an HDF5 or LMDB dataset, whose graphs MACE would have to build."""
    try:
        engine = Engine.chosen("cpu", None)
        chunks = (frames for file in _files(part) for frames in read_frames(file, **_label_keys(part)))
        edges = np.concatenate([engine.count(frames, part.r_max).frame_edges for frames in chunks])
        spots = range(0, len(part), len(part) // _SPOT_CHECKS + 1)
        if len(edges) != len(part) or not np.allclose(edges[spots], _as_mace_counts(part, spots), rtol=0.01):
            raise DatasetError(f"MACE reads other frames from {_files(part)[0]}")
    except DatasetError as error:
        logger.warning("counting the edges as MACE loads the frames, which is slower: %s", error)
        return _as_mace_counts(part, range(len(part)))
    return edges


def _as_mace_counts(part: Any, frames: range) -> NDArray[np.int64]:
    return np.array([part[frame].edge_index.shape[1] for frame in frames], np.int64)
