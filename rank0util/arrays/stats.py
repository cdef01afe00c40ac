"""One pass over files or batches."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rank0util.arrays.blocks import REAL_KINDS
from rank0util.arrays.files import StoredArray, arrays_in, naming
from rank0util.arrays.moments import Axis, Moments, channel_axes
from rank0util.errors import DatasetError
from rank0util.log import logger

_LISTED = 10


def array_stats(data: Any, axis: Axis = 1, *, weights: Any = None, key: int | str | None = None) -> Moments:
    """The statistics of each channel, in one streaming pass. Warns of constant and empty channels.

    `data` is an array, a tensor or the path of an npy, npz or HDF5 file, or any iterable of those, such as a
    DataLoader. `axis` is as for `Moments`. `key` picks the array from a batch that is a tuple (by default the
    first) or a dict, or from a file that holds several. `weights` must broadcast to each array, or be a
    function from a batch to such weights.
    """
    moments = Moments(axis)
    single = isinstance(data, str | os.PathLike | Mapping) or hasattr(data, "shape")
    for index, item in enumerate([data] if single else data):
        if isinstance(item, str | os.PathLike):
            _add_file(moments, os.fspath(item), weights, key)
            continue
        try:
            moments.update(_pick(item, key), weights(item) if callable(weights) else weights)
        except DatasetError as error:
            raise DatasetError(f"batch {index}: {error}") from None
    _review(moments, "array_stats")
    return moments


def file_stats(
    paths: Iterable[str], axis: Axis, weights: Any, keys: Sequence[str]
) -> dict[str | None, Moments]:
    """Statistics by array name, pooled over the files. With no `keys`, of every array that suits `axis`."""
    results: dict[str | None, Moments] = {}
    for path in paths:
        with naming(path):
            for name, moments in _scan(path, axis, weights, keys).items():
                with naming(name or "the array"):
                    results.setdefault(name, Moments(axis)).merge(moments)
    empty = [name for name, moments in results.items() if _is_empty(moments)]
    for name in empty if len(empty) < len(results) else ():
        logger.warning("leaving out %s: it has no data", name or "the npy files' array")
        del results[name]
    for name, moments in results.items():
        _review(moments, name or "the array")
    return results


def _scan(path: str, axis: Axis, weights: Any, keys: Sequence[str]) -> dict[str | None, Moments]:
    wanted = [key.strip("/") for key in keys]
    results, names, skipped = {}, [], []
    for array in arrays_in(path):
        names.append(array.name)
        if wanted and array.name not in wanted:
            continue
        if reason := _unsuitable(array, axis, weights):
            skipped.append(f"{array.name}: {reason}" if array.name else reason)
            continue
        with naming(array.name or "the array"):
            results[array.name] = Moments(axis).update(array.content, weights)
    if missing := [key for key in wanted if key not in names]:
        raise DatasetError(f"no array is named {missing[0]!r}; it holds {_listed(names)}")
    if not results or (wanted and skipped):
        raise DatasetError(skipped[0] if skipped else "it holds no array")
    for reason in skipped:
        logger.warning("%s: leaving out %s", path, reason)
    return results


def _unsuitable(array: StoredArray, axis: Axis, weights: Any) -> str | None:
    shape = array.content.shape
    if array.dtype.hasobject:
        return "it holds Python objects, which are never unpickled"
    if array.dtype.kind not in REAL_KINDS:
        return f"statistics need real numbers, not {array.dtype}"
    try:
        channel_axes(axis, shape)
        np.broadcast_to(False if weights is None else weights, shape)
    except DatasetError as error:
        return str(error)
    except ValueError:
        return f"weights of shape {np.shape(weights)} do not broadcast to its shape {shape}"
    return None


def _add_file(moments: Moments, path: str, weights: Any, key: int | str | None) -> None:
    if callable(weights):
        raise TypeError("for a file, weights must be an array and not a function")
    with naming(path):
        if key is None and len(names := [array.name for array in arrays_in(path)]) > 1:
            raise DatasetError(f"it holds {_listed(names)}; choose one with key=")
        (found,) = _scan(path, moments.axis, weights, [] if key is None else [str(key)]).values()
        moments.merge(found)


def _pick(batch: Any, key: int | str | None) -> Any:
    if isinstance(batch, Mapping):
        if key not in batch:
            raise DatasetError(f"it is a dict of {_listed(list(batch))}; choose one with key=")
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


def _review(moments: Moments, name: str) -> None:
    if _is_empty(moments):
        raise DatasetError(f"{name}: there is no data, or none with a weight above zero")
    findings = {
        "constant, so dividing by the standard deviation would fail": moments.min == moments.max,
        "without any finite value": moments.count == 0,
        "partly infinite, and those values are left out": moments.inf_count > 0,
    }
    for finding, mask in findings.items():
        if channels := [
            index[0] if len(index) == 1 else tuple(index) for index in np.argwhere(mask).tolist()
        ]:
            subject = "channel {} is" if len(channels) == 1 else "channels {} are"
            logger.warning("%s: %s %s", name, subject.format(_listed(channels)), finding)


def _listed(items: Sequence[Any]) -> str:
    shown = ", ".join("one unnamed array" if item is None else repr(item) for item in items[:_LISTED])
    return f"{shown} and {len(items) - _LISTED} more" if len(items) > _LISTED else shown or "nothing"
