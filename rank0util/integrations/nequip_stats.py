"""NequIP's data statistics: from `dataset_stats` where that is the same, else from its own pass."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from rank0util import DatasetError, __version__, on_rank0
from rank0util.atoms import DatasetStats, dataset_stats
from rank0util.atoms.readers import count_frames, find_sources
from rank0util.base.log import logger

_HARMLESS_TRANSFORMS = (
    "ChemicalSpeciesToAtomTypeMapper",
    "NeighborListTransform",
    "SortedNeighborListTransform",
    "NonPeriodicCellTransform",
    "VirialToStressTransform",
    "StressSignFlipTransform",
    "AddNaNStressTransform",
)
_LABEL_FIELDS = {"energy_key": "total_energy", "forces_key": "forces"}
_LOADER_SPEED = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor")
_LOADER_ORDER = ("_target_", "batch_size", "shuffle", "collate_fn")
_NOT_TRAINING_DATA = ("_", "val_", "test_", "predict_", "trainer", "num_datasets", "generator_state")


class Statistics:
    """NequIP asks for each statistic that the config uses. Every rank asks for the same ones."""

    def __init__(self, datamodule: Any, own_pass: Callable[[Any], dict[str, Any]]) -> None:
        datamodule.prepare_data()  # may download the files that make the key
        self._arguments = datamodule, own_pass
        self._found, self._complete = nequip_statistics(*self._arguments, kernel=True)

    def get(self, name: str, default: object = None) -> Any:
        if name not in self._found and not self._complete:
            logger.info("%s needs NequIP's own pass", name)
            self._found, self._complete = nequip_statistics(*self._arguments, kernel=False)
        return self._found.get(name, default)


def _identity(datamodule: Any) -> object:
    import nequip

    settings = {
        name: _resolved(value)
        for name, value in vars(datamodule).items()
        if not name.startswith(_NOT_TRAINING_DATA)
    }
    return nequip.__version__, type(datamodule), settings


def _resolved(config: Any) -> Any:
    """Plain data, with each `_target_` as the class or function, so that a user's code is in the key."""
    from hydra.utils import get_object
    from omegaconf import ListConfig

    if isinstance(config, Mapping):
        return {
            name: get_object(value) if name == "_target_" else _resolved(value)
            for name, value in config.items()
            if name not in _LOADER_SPEED
        }
    return list(map(_resolved, config)) if isinstance(config, list | ListConfig) else config


@on_rank0(key={"datamodule": _identity, "own_pass": None}, version=(__version__, 1))
def nequip_statistics(
    datamodule: Any, own_pass: Callable[[Any], dict[str, Any]], *, kernel: bool
) -> tuple[dict[str, Any], bool]:
    """The statistics by name, and whether those are all that the stats manager has."""
    if kernel:
        try:
            return _by_kernel(datamodule), False
        except DatasetError as error:
            logger.info("NequIP makes its own pass, once: %s", error)
    return own_pass(datamodule), True


def _by_kernel(datamodule: Any) -> dict[str, Any]:
    """Raises DatasetError for any setup in which NequIP's pass could give other figures."""
    from hydra.utils import instantiate
    from nequip.data.datamodule import NequIPDataModule

    manager = instantiate(datamodule.stats_manager_cfg)
    loader = _resolved({**datamodule.train_dataloader_config, **manager.dataloader_kwargs})
    if type(datamodule).setup is not NequIPDataModule.setup:
        raise DatasetError("the data module has a setup of its own")
    if others := [name for name, value in loader.items() if value and name not in _LOADER_ORDER]:
        raise DatasetError(f"the data loader has {others[0]}")
    if not (_is_stock(loader["_target_"], "DataLoader") and _is_stock(loader["collate_fn"]["_target_"])):
        raise DatasetError("the data loader or its collate_fn is not the usual one")

    report, numbers = _scan(_resolved(datamodule.train_dataset_config[0]))
    figures, found = _figures(report, numbers, manager.type_names or []), {}
    for name, field, metric, per_type in zip(
        manager.names, manager.fields, manager, manager.per_type, strict=True
    ):
        metric = metric[0] if per_type else metric
        which = type(field).__name__, getattr(field, "field", None), type(metric).__name__, per_type
        plain = _is_stock(type(field)) and _is_stock(type(metric)) and getattr(field, "_factor", None) is None
        if plain and which in figures:
            found[name] = figures[which]
            logger.info("%s: %s", name, found[name])
    return found


def _is_stock(target: Any, *names: str) -> bool:
    """Whether this is NequIP's or torch's own class or function, and has one of `names`, if any."""
    return target.__module__.startswith(("nequip.", "torch.")) and (not names or target.__name__ in names)


def _scan(dataset: dict[str, Any]) -> tuple[DatasetStats, dict[str, int]]:
    """The report on the training frames, and the number of the model's type for each of their elements."""
    from ase.data import atomic_numbers

    split = None
    if _is_stock(dataset["_target_"], "RandomSplitAndIndexDataset", "SubsetByRandomSlice"):
        split, dataset = dataset, dataset["dataset"]
    if not _is_stock(dataset["_target_"], "ASEDataset") or set(dataset.get("ase_args") or ()) - {"format"}:
        raise DatasetError("the dataset is not a plain ASEDataset")
    file, (cutoff, mapper) = dataset["file_path"], _cutoff_and_mapper(dataset.get("transforms", []))
    keys = _label_keys(dataset)
    frames = None
    if split:
        count = sum(map(count_frames, find_sources([file])))
        frames = sorted(map(int, _built({**split, "dataset": range(count)}).indices))
    report = dataset_stats(file, cutoff, frames=frames, cache=False, **keys)
    labels = [label for label in (report.energy, report.forces) if label and label.frames == report.frames]
    if len(labels) < 2 or report._unseen:
        raise DatasetError(f"{file} has missing or non-finite labels, or other units")
    rivals = [key for label in labels for key in label.rival_keys]
    if mapped := [key for key in rivals if _key_mapping(dataset).get(key) in _LABEL_FIELDS.values()]:
        raise DatasetError(f"{mapped[0]} is a second key for a label in {file}")
    numbers = {name: int(mapper.lookup_table[atomic_numbers[name]]) for name in report.types}
    if min(numbers.values()) < 0:
        raise DatasetError(f"{file} has an element that the model has no type for")
    return report, numbers


def _built(config: dict[str, Any]) -> Any:
    return config["_target_"](**{name: value for name, value in config.items() if not name.startswith("_")})


def _cutoff_and_mapper(transforms: list[dict[str, Any]]) -> tuple[float, Any]:
    for transform in transforms:
        if not _is_stock(transform["_target_"], *_HARMLESS_TRANSFORMS) or transform.get(
            "per_edge_type_cutoff"
        ):
            raise DatasetError(f"the kernel does not do what this {transform['_target_'].__name__} does")
    cutoffs = [transform["r_max"] for transform in transforms if "r_max" in transform]
    mappers = [transform for transform in transforms if "model_type_names" in transform]
    if len(cutoffs) != 1 or len(mappers) != 1:
        raise DatasetError("the transforms do not hold one neighbor list and one type mapper")
    return cutoffs[0], _built(mappers[0])


def _key_mapping(dataset: dict[str, Any]) -> dict[str, str]:
    mapping = {"energy": "total_energy", "forces": "forces", **(dataset.get("key_mapping") or {})}
    return {key: field for key, field in mapping.items() if key not in (dataset.get("exclude_keys") or ())}


def _label_keys(dataset: dict[str, Any]) -> dict[str, Any]:
    """The keys that NequIP reads the first frame's labels from."""
    import ase.io

    atoms = next(
        ase.io.iread(dataset["file_path"], index=slice(1), parallel=False, **dataset.get("ase_args") or {})
    )
    present = {*atoms.info, *atoms.arrays, *getattr(atoms.calc, "results", ())}
    keys, mapping = {}, _key_mapping(dataset)
    for option, field in _LABEL_FIELDS.items():
        found = [key for key in present if mapping.get(key) == field]
        if len(found) != 1:
            raise DatasetError(f"{len(found)} keys of {dataset['file_path']} map to {field}")
        keys[option] = found[0]
    return keys


def _figures(report: DatasetStats, numbers: dict[str, int], type_names: list[str]) -> dict[object, Any]:
    """By modifier, field, metric, and whether for each type."""

    def per_type(means: Mapping[str, Any], power: int) -> dict[str, float]:
        """Several elements may share a type, and a type that no atom has is NaN."""
        result = {}
        for number, type_name in enumerate(type_names):
            atoms = {name: count for name, count in report.atoms_per_type.items() if numbers[name] == number}
            total = sum(count * means[name] ** power for name, count in atoms.items())
            result[type_name] = (total / sum(atoms.values())) ** (1 / power) if atoms else math.nan
        return result

    (neighbors,), energy, forces = report.neighbors, report.energy, report.forces
    assert energy is not None and forces is not None
    figures: dict[object, Any] = {
        ("NumNeighbors", "edge_index", "Mean", False): neighbors.mean,
        ("PerAtomModifier", "total_energy", "Mean", False): energy.per_atom_mean,
        ("BaseModifier", "forces", "RootMeanSquare", False): forces.rms,
        ("BaseModifier", "forces", "RootMeanSquare", True): per_type(forces.rms_per_type, 2),
    }
    if not neighbors.histogram[0]:  # else NequIP shifts the counts of the atoms that follow in the batch
        figures["NumNeighbors", "edge_index", "Mean", True] = per_type(neighbors.mean_per_type, 1)
    return figures
