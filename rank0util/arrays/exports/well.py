"""The Well's `stats.yaml`: each field's mean, deviation and RMS by component, and those of its deltas."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rank0util.arrays.exports.job import GridExport, Job, finite
from rank0util.arrays.fields import naming
from rank0util.arrays.files import open_fields
from rank0util.arrays.layouts import WELL_COMPONENTS, WELL_FIELD
from rank0util.base.errors import DatasetError, Rank0Error
from rank0util.scan.output import as_yaml

_STATISTICS = ("mean", "std", "rms")


def export(job: Job) -> GridExport:
    if job.output and job.required_output("stats.yaml").suffix.lower() not in (".yaml", ".yml"):
        raise Rank0Error(f"will not write YAML to {job.output}; end its name in .yaml")
    paths = [file for path in job.paths for file in _files(Path(path))]
    with naming(paths[0]), open_fields(paths[0]) as fields:
        dims = {
            name: field.dims
            for name, field in fields.items()
            if name and WELL_FIELD.fullmatch(name) and field.dims
        }
        if not dims:
            raise DatasetError(
                "it is not in the Well's format: no array in t0_fields to t2_fields says if it is "
                "time_varying"
            )
    known = {dim for each in dims.values() for dim in each}
    keep, diff = tuple(dim for dim in WELL_COMPONENTS if dim in known), "time" if "time" in known else None
    found = job.scan(
        paths, replace(job.request, keys=tuple(sorted(dims)), keep=keep, diff=diff, lags=(0, job.lag))
    )
    document: dict[str, dict[str, Any]] = {}
    for suffix, what, arrays in zip(("", "_delta"), ("values", "deltas"), found.by_lag, strict=True):
        for statistic in _STATISTICS:
            document[statistic + suffix] = {
                # A scalar field has one number, and not a list of one.
                str(name).partition("/")[2]: values.item() if str(name).startswith("t0") else values.tolist()
                for name, moments in arrays.items()
                for values in [getattr(finite(name, moments, what), statistic)]
            }
    instructions = (
        "Save it as stats.yaml beside the dataset's `data` folder, or give WellDataset its full path as "
        "normalization_path.\nIt serves ZScoreNormalization and RMSNormalization, also in DeltaWellDataset.\n"
    )
    return GridExport(found, instructions, as_yaml(document))


def _files(path: Path) -> list[str]:
    """A dataset's own folder stands for its training split."""
    if not path.is_dir():
        return [str(path)]
    folder = next(filter(Path.is_dir, (path / "data" / "train", path / "train", path)))
    if not (
        files := sorted(str(file) for suffix in ("h5", "hdf5") for file in folder.glob(f"[!.]*.{suffix}"))
    ):
        raise DatasetError(f"{folder} holds no .h5 or .hdf5 file")
    return files
