"""DeePMD-kit's statistics after the neighbor pass: `davg` and `dstd`, biases, fparam, aparam, observed types.

Its own code computes them, into a `stat_file`. The cache holds that file's arrays, under a key made of the
data and the model's settings, and DeePMD-kit loads them from a new `stat_file` in each run.
"""

import collections
import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from numpy.typing import NDArray

from rank0util import __version__, by_content, on_rank0
from rank0util.base.context import precomputing
from rank0util.base.errors import Rank0Error
from rank0util.cache import cache_directory
from rank0util.state import FileSet

_Arrays = dict[str, NDArray[Any]]
"""What a `stat_file` holds, by path within it."""
_INITIAL_STATES = ("init_model", "restart_model", "finetune_model", "init_frz_model")


def replace_data_stat() -> None:
    from deepmd.pt.train import training

    stock_init, stock_sample = training.Trainer.__init__, training.make_stat_input

    def init(trainer: Any, config: dict[str, Any], training_data: Any, **options: Any) -> None:
        tasks = list(_tasks(trainer, config, training_data, options))
        if precomputing() and not tasks:
            sys.exit(0)
        for task in tasks:
            task.intercept(last=task is tasks[-1])
        stock_init(trainer, config, training_data, **options)

    def make_stat_input(datasets: Any, loaders: Any, *args: Any, **options: Any) -> Any:
        return stock_sample(datasets, list(map(_as_in_one_process, loaders)), *args, **options)

    training.Trainer.__init__, training.make_stat_input = init, make_stat_input


def _as_in_one_process(loader: Any) -> Any:
    """On several ranks DeePMD-kit would sample rank 0's share of each system alone."""
    from torch.utils.data import DataLoader, DistributedSampler

    if not isinstance(loader.sampler, DistributedSampler):
        return loader
    return DataLoader(loader.dataset, loader.batch_size, shuffle=True, collate_fn=loader.collate_fn)


def _tasks(trainer: Any, config: dict[str, Any], data: Any, options: dict[str, Any]) -> Iterator["_Task"]:
    """Those whose statistics will not come from a checkpoint."""
    fresh, links = all(options.get(name) is None for name in _INITIAL_STATES), options.get("finetune_links")
    training = config["training"]
    if "model_dict" in config["model"]:
        parts = {
            name: (data[name], model, config["loss_dict"][name], training["data_dict"][name])
            for name, model in config["model"]["model_dict"].items()
        }
    else:
        parts = {"Default": (data, config["model"], config["loss"], training)}
    for name, sections in parts.items():
        if fresh or (links and links[name].get_has_new_type()):
            yield _Task(trainer, name, *sections, seed=training.get("seed"), fine_tuning=not fresh)


@dataclass(eq=False)
class _Task:
    """One model and its training data, while `Trainer.__init__` sets them up."""

    trainer: Any
    name: str
    data: Any
    model_section: dict[str, Any]
    loss_section: dict[str, Any]
    data_section: dict[str, Any]
    seed: int | None
    fine_tuning: bool

    def intercept(self, *, last: bool) -> None:
        """Only rank 0 asks its model for statistics. Just before that, all ranks name the labels."""

        def without_collective(action: Callable[[], None], operation: str) -> None:
            """3.2 would broadcast a failure to open the `stat_file`, to ranks that are waiting elsewhere."""
            del self.trainer._run_stat_on_chief
            if self.trainer.rank == 0:
                action()

        def add_data_requirement(labels: list[Any]) -> None:
            del self.data.add_data_requirement
            self.data.add_data_requirement(labels)
            self.trainer._run_stat_on_chief = without_collective
            if self.trainer.rank == 0:
                self._model.compute_or_load_stat = functools.partial(self._on_rank0, labels, last)
            else:
                deepmd_start_up(None)

        self.data.add_data_requirement = add_data_requirement

    @property
    def _model(self) -> Any:
        return self.trainer.model[self.name] if self.trainer.multi_task else self.trainer.model

    @property
    def _files(self) -> list[str]:
        if hasattr(self.data, "lmdb_path"):
            return [self.data.lmdb_path]
        names = (str(system.system) for system in self.data.systems)
        return list(dict.fromkeys(name if os.path.isdir(name) else name.partition("#")[0] for name in names))

    def _on_rank0(
        self,
        labels: list[Any],
        last: bool,
        sampled_func: Callable[[], Any],
        stat_file_path: Any,
        **options: Any,
    ) -> None:
        del self._model.compute_or_load_stat
        compute_or_load = functools.partial(self._model.compute_or_load_stat, sampled_func, **options)

        def work() -> None:
            if self.fine_tuning:
                sampled_func()  # DeePMD-kit keeps this sample to correct the bias, so a hit needs it too.
            self._obtain(compute_or_load, labels, stat_file_path)

        deepmd_start_up(work)
        if precomputing() and last:
            sys.exit(0)

    def _obtain(self, compute_or_load: Callable[[Any], None], labels: list[Any], stat_file: Any) -> None:
        found = _read(stat_file) if stat_file else {}
        if found or self.data_section.get("stat_file_mode") == "read":
            self._use_filled(compute_or_load, stat_file, found)
            return
        arrays = _sampled_as_at_first(compute_or_load, self._identity(labels))
        if precomputing():
            return
        with contextlib.nullcontext(stat_file) if stat_file else _scratch_stat_file() as root:
            for name, array in arrays.items():
                for folder in reversed(PurePosixPath(name).parents[:-1]):
                    (root / str(folder)).mkdir(parents=True, exist_ok=True)
                (root / name).save_numpy(array)
            compute_or_load(root)
        if stat_file:
            deepmd_stat_file_origin.refresh(_read(stat_file), self._data_digests())

    def _identity(self, labels: list[Any]) -> object:
        import deepmd
        from deepmd.env import GLOBAL_NP_FLOAT_PRECISION

        sampling = self.data_section["training_data"]
        return {
            "release": (deepmd.__version__, GLOBAL_NP_FLOAT_PRECISION.__name__),
            "files": by_content(self._files),
            "groups": [str(getattr(system, "system", "")).partition("#")[2] for system in self.data.systems],
            "sampling": (self.seed, self.fine_tuning, sampling["batch_size"], sampling.get("min_pair_dist")),
            "labels": (self.loss_section.get("type"), [label.dict for label in labels]),
            "model": self.model_section,
        }

    def _data_digests(self) -> list[str]:
        return sorted(FileSet(self._files, cache_directory(True)).digests)

    def _use_filled(self, compute_or_load: Callable[[Any], None], stat_file: Any, found: _Arrays) -> None:
        """The user's `stat_file` is used, unless it is stale. One that is new to us is judged by its age."""
        path, data = self.data_section["stat_file"], self._data_digests()
        origin = data
        if found:
            older = _last_written([path]) < _last_written(self._files)
            origin = deepmd_stat_file_origin(found, data, path if older else None)
        if origin != data:
            raise _stale(path, "To train with the old ones on purpose, run `dp` itself.")
        if not precomputing():
            compute_or_load(stat_file)
            if (now := _read(stat_file)).keys() != found.keys():
                deepmd_stat_file_origin.refresh(now, origin)


@on_rank0(cache=False, key={"work": None})
def deepmd_start_up(work: Any) -> Any:
    """Every rank calls this, so the others wait outside any collective, and learn of a failure."""
    return work()


@on_rank0(key={"compute_or_load": None, "identity": lambda identity: identity}, version=(__version__, 2))
def deepmd_data_stat(compute_or_load: Callable[[Any], None], identity: object) -> _Arrays:
    with _scratch_stat_file() as root:
        compute_or_load(root)
        names: list[str] = []
        root.root.visit(names.append)
        return {name: root.root[name][()] for name in names if hasattr(root.root[name], "dtype")}


@on_rank0(key={"state": None, "identity": lambda identity: identity}, version=1)
def deepmd_random_state(identity: object, state: Any) -> Any:
    """torch's state in the first run with these data and settings."""
    return state.clone()


def _sampled_as_at_first(compute_or_load: Callable[[Any], None], identity: object) -> _Arrays:
    """A job without a seed, or with its model on a GPU, is never in the random state that `precompute` was
    in, and would miss. So it borrows that state. One that has it already goes on as a stock run would."""
    import torch

    own = torch.get_rng_state()
    first = deepmd_random_state(identity, own)
    with torch.random.fork_rng(devices=[], enabled=not torch.equal(own, first)):
        torch.set_rng_state(first)
        return deepmd_data_stat(compute_or_load, identity)


@on_rank0(key={"data": None, "older_file": None}, version=1)
def deepmd_stat_file_origin(arrays: _Arrays, data: list[str], older_file: str | None = None) -> list[str]:
    """The digests of the data that a `stat_file` with these arrays was first accepted with."""
    if older_file:
        raise _stale(older_file, "If the data was only copied, `touch` the stat_file, or a file in it.")
    return list(data)  # For `data` itself, a hit would give the later caller's own list.


def _stale(path: str, otherwise: str) -> Rank0Error:
    return Rank0Error(
        f"the training data has changed since the stat_file {path} was written, and DeePMD-kit would use its "
        f"old statistics. Delete it, or remove stat_file from the input, to compute them again. {otherwise}"
    )


@contextlib.contextmanager
def _scratch_stat_file() -> Iterator[Any]:
    """In HDF5, since a long type map is too long for the name of a folder."""
    import h5py
    from deepmd.pt.utils.env_mat_stat import EnvMatStatSe
    from deepmd.utils.path import DPPath

    stock_hash, seen = EnvMatStatSe.get_hash, collections.Counter[str]()

    def get_hash(statistics: Any) -> str:
        """Two descriptors that differ only in `exclude_types`, say, would share one place in the file."""
        name = stock_hash(statistics)
        seen[name] += 1
        return f"{name}-{seen[name]}" if seen[name] > 1 else str(name)

    with tempfile.TemporaryDirectory() as folder:
        file = os.path.join(folder, "stat.hdf5")
        h5py.File(file, "w").close()
        root, EnvMatStatSe.get_hash = DPPath(file, "a"), get_hash
        try:
            yield root
        finally:
            EnvMatStatSe.get_hash = stock_hash
            root.root.close()


def _read(path: Any, prefix: str = "") -> _Arrays:
    arrays: _Arrays = {}
    for name, item in sorted({item.name: item for item in path.glob("*")}.items()):
        arrays.update(
            _read(item, f"{prefix}{name}/") if item.is_dir() else {prefix + name: item.load_numpy()}
        )
    return arrays


def _last_written(paths: list[str]) -> float:
    roots = [Path(path).expanduser() for path in paths]
    files = (file for root in roots for file in [root, *root.rglob("*")])
    return max(file.stat().st_mtime for file in files if file.is_file() and file.name != "lock.mdb")
