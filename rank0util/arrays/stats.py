"""One pass over files, xarray objects or batches."""

import itertools
import numbers
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from types import EllipsisType
from typing import Any, overload

import numpy as np

from rank0util.arrays.blocks import REAL_KINDS, as_numpy, real_array
from rank0util.arrays.dimensions import check_default_axis
from rank0util.arrays.fields import Field, listed, naming
from rank0util.arrays.files import open_fields
from rank0util.arrays.labelled import fields_of, is_labelled
from rank0util.arrays.moments import Axis, LabelledMoments, Moments
from rank0util.arrays.pieces import measure
from rank0util.arrays.plan import Plan
from rank0util.arrays.request import Request
from rank0util.arrays.scan import ArrayScan, Scanned
from rank0util.arrays.units import require_same_units
from rank0util.arrays.weights import COSLAT, Weights
from rank0util.base.errors import DatasetError, Rank0Error
from rank0util.base.limits import usable_cpus
from rank0util.base.log import logger
from rank0util.base.text import printable
from rank0util.ranks import ranks_on_node, world

Cache = bool | str | os.PathLike[str]


@overload
def array_stats(
    data: Any, axis: Axis | EllipsisType = ..., *, key: list[str], **options: Any
) -> dict[str, Moments]: ...
@overload
def array_stats(
    data: Any, axis: Axis | EllipsisType = ..., *, key: int | str | None = None, **options: Any
) -> Moments: ...
def array_stats(  # type: ignore[misc]
    data: Any,
    axis: Axis | EllipsisType = ...,
    *,
    weights: Any = None,
    key: int | str | list[str] | None = None,
    keep: str | Iterable[str] | None = None,
    select: Mapping[str, Any] | None = None,
    diff: str | int | None = None,
    lag: int | str | timedelta | None = None,
    rename: Mapping[str, str] | None = None,
    zeros: str | None = None,
    same_units: bool = False,
    cache: Cache = False,
    threads: int | None = None,
    distributed: bool = False,
) -> Moments | dict[str, Moments]:
    """The statistics of each channel, in one streaming pass. Warns of constant and empty channels.

    Args:
        data: An array, a tensor, a DataArray, a Dataset, or the path of a file or a zarr store. Or any
            iterable of those, such as a DataLoader.
        axis: The channel axis, as for `Moments`. The default is 1, unless the data's dimensions or shape
            speak against it.
        weights: Numbers that broadcast to each array, a DataArray, which is aligned by name, "coslat", or a
            function from a batch to weights.
        key: Picks the array from a batch that is a tuple (by default the first) or a dict, or from a file or
            a Dataset that holds several. With a list of names, the result is a dict.
        keep: The dimensions of the channels, by name, in place of `axis`.
        select: For each dimension, a label or a slice of labels. Both ends are included.
        diff: Take the statistics of the differences along this dimension, across files too; or along the
            axis with this number, within each file or batch.
        lag: How far apart the two values of a difference are: a number of steps, or a time such as "6h".
        rename: A new name for each dimension that some files call otherwise.
        zeros: "data" or "missing", for zarr 2 arrays whose fill value is 0.
        same_units: Pool arrays whose `units` differ, since they mean the same.
        cache: True or a directory, for files. Every rank then calls this, and rank 0 scans unless the cache
            has the result, as it has after `rank0util array-stats`.
        threads: The most CPUs that a scan of files takes on this rank.
        distributed: Share the scan of files between all ranks, which must all call this and see the files.
    """
    keys = key if isinstance(key, list) else [] if key is None else [key]
    request = Request.of(
        keys,
        axis,
        keep=keep,
        select=select,
        diff=diff,
        lag=lag,
        weights=None if callable(weights) else weights,
        rename=rename,
        zeros=zeros,
        same_units=same_units,
    )
    single = isinstance(data, str | os.PathLike | Mapping) or hasattr(data, "shape")
    items = iter([data] if single else data)
    first = list(itertools.islice(items, 1))
    if first and (_is_path(first[0]) or isinstance(request.diff, str)):
        first += items
    all_paths = bool(first) and all(map(_is_path, first))
    if callable(weights) and any(map(_is_path, first)):
        raise TypeError("for a file, weights must be an array and not a function")
    if all_paths:
        paths = list(map(os.fspath, first))
        found = scan_files(
            paths, request, single=key is None, cache=cache, threads=threads, distributed=distributed
        )
    elif cache or distributed:
        raise DatasetError("cache and distributed are for files; put a pass over other data under @on_rank0")
    elif isinstance(request.diff, str) and all(map(is_labelled, first)) and not callable(weights):
        found = _scan_objects(first, [f"batch {index}" for index in range(len(first))], request)
    else:
        found = _scan_batches(itertools.chain(first, items), request, key, weights)
    if isinstance(key, list):
        arrays = reviewed(found)
        return {name: arrays[name.strip("/")] for name in key}
    name = key if isinstance(key, str) else "array_stats"
    pooled = replace(found, by_lag=[{name: _only(found)}])
    return reviewed(pooled)[name]


def scan_files(
    paths: Sequence[str],
    request: Request,
    *,
    cache: Cache,
    threads: int | None,
    distributed: bool,
    single: bool = False,
    together: bool = False,
) -> Scanned:
    """Other ranks take part if there is a cache, or with `distributed` or `together`."""
    if threads is not None and (not isinstance(threads, numbers.Integral) or threads < 1):
        raise Rank0Error(f"threads must be a whole number of at least 1, not {threads!r}")
    if twice := [path for path, count in Counter(map(os.path.realpath, paths)).items() if count > 1]:
        raise DatasetError(f"{twice[0]} is given twice, and would count twice")
    local = not (cache or distributed or together)
    share = (os.cpu_count() or 1) // ranks_on_node() if local or distributed else usable_cpus()
    workers = int(threads or max(1, min(usable_cpus(), share)))
    scan = ArrayScan(paths, request, single=single, cache=cache, workers=workers, distributed=distributed)
    found = scan.scanned(local=local)
    return found if local or world().rank == 0 else replace(found, notes=[])


def read_weights(path: str) -> Weights | str:
    """From a file of one array, unless `path` is "coslat"."""
    if path == COSLAT:
        return path
    with naming(path), open_fields(path) as fields:
        found = [field for field in fields.values() if field.is_data]
        if len(found) != 1 or found[0].dtype.kind not in REAL_KINDS:
            raise DatasetError("it is not an npy file of numbers, nor another that holds just one array")
        return Weights.of(found[0])


def reviewed(found: Scanned) -> dict[str | None, Moments]:
    """The arrays that have data, after warnings of all that is odd."""
    for note in found.notes:
        logger.warning("%s", printable(note))
    arrays = {name: moments for name, moments in found.arrays.items() if not _is_empty(moments)}
    for name in (name for name in found.arrays if name not in arrays):
        if not arrays or found.named:
            raise DatasetError(
                f"{name or 'the array'}: there is no data, or none selected with a weight above zero"
            )
        logger.warning("leaving out %s: it has no data", printable(name or "the npy files' array"))
    for name, moments in arrays.items():
        _warn_of_odd_channels(moments, name or "the array")
    return arrays


def _is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def _scan_objects(objects: Sequence[Any], places: Sequence[str], request: Request) -> Scanned:
    plan, sources = Plan(request, places, single=True), list(map(_fields, objects))
    for source, fields in enumerate(sources):
        if None in fields and request.keys == (getattr(objects[source], "name", None),):
            sources[source] = fields = {request.keys[0]: fields[None]}
        with naming(places[source]):
            plan.add(source, fields)
    results = (
        (
            each,
            measure(each.piece, lambda part: request.view.of(sources[part.source][part.name])),
        )
        for each in list(plan.pieces())
    )
    return Scanned(plan.merged(results), list(plan.notes.values()), None, bool(request.keys), plan.units())


def _scan_batches(batches: Iterator[Any], request: Request, key: Any, weights: Any) -> Scanned:
    totals: dict[str | None, Moments] = {}
    notes: dict[str, None] = {}
    units: dict[str | None, tuple[str | None, str]] = {}
    for index, batch in enumerate(batches):
        place = os.fspath(batch) if _is_path(batch) else f"batch {index}"
        own = request.with_weights(weights(batch)) if callable(weights) else request
        found = _scan_labelled(batch, place, own, single=key is None)
        try:
            for name in key if isinstance(key, list) else [None]:
                moments = totals.setdefault(name, Moments(request.axis))
                if found is None:
                    _add_batch(moments, _pick(batch, key if name is None else name), own)
                    continue
                notes |= dict.fromkeys(found.notes)
                added = _only(found) if name is None else found.arrays[name]
                if (unit := found.units.get(name or next(iter(found.arrays)))) and not request.same_units:
                    require_same_units(name or "it", units.setdefault(name, (unit, place)), (unit, place))
                if not moments.count.size:
                    totals[name] = added
                elif not _is_empty(added):
                    moments.merge(added)
        except DatasetError as error:
            raise DatasetError(f"{place}: {error}") from None
    return Scanned([totals or {None: Moments(request.axis)}], list(notes), None, named=True, units={})


def _scan_labelled(batch: Any, place: str, request: Request, *, single: bool) -> Scanned | None:
    """None unless the batch is a file or an xarray object."""
    if not (_is_path(batch) or is_labelled(batch)):
        return None
    if isinstance(request.diff, str):
        raise DatasetError("diff needs all files, or all xarray objects and weights that are no function")
    if _is_path(batch):
        return scan_files([place], request, single=single, cache=False, threads=1, distributed=False)
    return _scan_objects([batch], [place], request)


def _add_batch(moments: Moments, array: Any, request: Request) -> None:
    if request.dims or request.keep is not None or isinstance(request.weights, str):
        raise DatasetError(
            "keep, select, diff and coslat need named dimensions: a file, a DataArray or a Dataset. "
            "For diff and select, give an axis's number"
        )
    array = real_array(array)
    if request.diff is not None or request.select:
        moments.merge(_scan_objects([array], ["the array"], replace(request, keys=())).arrays[None])
        return
    if request.axis_is_default:
        check_default_axis(_fields(array)[None])
    if isinstance(request.weights, Weights):
        request.weights.check_axis(tuple(array.shape))
    moments.update(array, request.weights)


def _fields(data: Any) -> dict[str | None, Field]:
    if is_labelled(data):
        return fields_of(data)
    return {None: Field(np.dtype(float), tuple(data.shape), lambda region: as_numpy(data[region]))}


def _only(found: Scanned) -> Moments:
    """Plain files of one array each are pooled, whatever it is called."""
    first, *others = found.arrays.values()
    if found.ambiguity or (
        others and any(isinstance(each, LabelledMoments) for each in found.arrays.values())
    ):
        raise DatasetError(
            f"{found.ambiguity or f'the files hold {listed(list(found.arrays))}'}; choose one with key="
        )
    for moments in others:
        first.merge(moments)
    return first


def _pick(batch: Any, key: int | str | None) -> Any:
    if isinstance(batch, Mapping):
        if key not in batch:
            raise DatasetError(f"it is a dict of {listed(list(batch))}; choose one with key=")
        return batch[key]
    if key is None:
        first = batch[0] if isinstance(batch, tuple | list) and batch else None
        return first if getattr(first, "ndim", 0) else batch
    try:
        if isinstance(key, str):
            return getattr(batch, key)
        if isinstance(batch, tuple | list):
            return batch[key]
    except (AttributeError, IndexError):
        pass
    raise DatasetError(f"a {type(batch).__name__} has no item {key!r}")


def _is_empty(moments: Moments) -> bool:
    return not np.any(moments.count + moments.nan_count + moments.inf_count)


def _warn_of_odd_channels(moments: Moments, name: str) -> None:
    findings = {
        "constant, so dividing by the standard deviation would fail": moments.min == moments.max,
        "without any finite value": moments.count == 0,
        "partly infinite, and those values are left out": moments.inf_count > 0,
    }
    for finding, mask in findings.items():
        if channels := [moments._label(index) for index in np.argwhere(mask).tolist()]:
            subject = "channel {} is" if len(channels) == 1 else "channels {} are"
            logger.warning("%s: %s %s", printable(name), subject.format(listed(channels)), finding)
