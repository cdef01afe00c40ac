"""Streaming per-channel moments. The size and order of the batches change the result only by rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.arrays.blocks import as_numpy, broadcast_part, everything, real_array, regions
from rank0util.arrays.coordinates import permutation
from rank0util.arrays.labelled import fields_of, is_labelled
from rank0util.arrays.weights import Weights
from rank0util.base.errors import DatasetError
from rank0util.scan.machine_code import Call, Kernel

Axis = int | Sequence[int] | None
_Floats = NDArray[np.float64]

STATISTICS = ("count", "mean", "std", "rms", "min", "max", "nan_count", "inf_count")

_MAX_CHANNELS = 1 << 25
_DOT_LENGTH = 4096
_WORTH_A_KERNEL, _SHORTEST_RUN = 1 << 14, 64
"""Values in a block, and in each of its channels. With fewer, numpy does as well."""
_SEGMENT = 2048
_WORKING_BYTES = 16
"""For each weighted value: float64 copies of it and of its weight."""
# The rows of the state, each with the shape of the channels. Counts are exact in float64 up to 2**53.
_COUNT, _NANS, _INFS, _WEIGHT, _MEAN, _SQUARES, _MIN, _MAX = range(8)
_NOTHING = (0, 0, 0, 0, 0, 0, np.inf, -np.inf)


@dataclass(eq=False, repr=False, init=False)
class Moments:
    """Count, mean, standard deviation, RMS, minimum and maximum of each channel, accumulated in float64.

    `axis` is the channel axis, several of them, or None for one channel in all; every other axis is reduced.
    With the default, a batch is [N, C, ...], and a flat batch is one channel. NaN and infinite values are
    counted and left out of the rest. A channel with no value has NaN for its statistics.
    """

    axis: int | tuple[int, ...] | None
    _state: _Floats | None

    def __init__(self, axis: Axis = 1) -> None:
        self.axis = tuple(axis) if isinstance(axis, Sequence) else axis
        self._state = None

    def update(self, array: Any, weights: Any = None) -> "Moments":
        """Add an array or tensor, and return self.

        `weights` must broadcast to its shape, or both be DataArrays. A value whose weight is zero is left out
        altogether.
        """
        array = real_array(array)
        shape = tuple(array.shape)
        axes = channel_axes(self.axis, shape)
        spread = None
        if weights is not None and is_labelled(array):
            spread = Weights.of(weights).aligned(fields_of(array)[None], everything(shape))
        elif weights is not None:
            spread = Weights.of(weights).by_position(shape)
        self._state_for(tuple(shape[axis] for axis in axes) or (1,))
        self._add(array, spread, axes, [0] * len(axes))
        return self

    def merge(self, other: "Moments") -> "Moments":
        """Add all that `other` has seen, and return self."""
        if other._state is not None:
            _combine(self._state_for(other._state.shape[1:]), other._state.copy())
        return self

    @property
    def count(self) -> NDArray[np.int64]:
        """How many finite values there were, whatever their weights."""
        return self._row(_COUNT).astype(np.int64)

    @property
    def nan_count(self) -> NDArray[np.int64]:
        return self._row(_NANS).astype(np.int64)

    @property
    def inf_count(self) -> NDArray[np.int64]:
        return self._row(_INFS).astype(np.int64)

    @property
    def min(self) -> _Floats:
        return np.where(self.count > 0, self._row(_MIN), np.nan)

    @property
    def max(self) -> _Floats:
        return np.where(self.count > 0, self._row(_MAX), np.nan)

    @property
    def mean(self) -> _Floats:
        return np.clip(self._row(_MEAN), self.min, self.max)  # Exact for a constant channel.

    @property
    def std(self) -> _Floats:
        """The population standard deviation (ddof = 0)."""
        with np.errstate(invalid="ignore"):
            return np.where(self.min == self.max, 0.0, np.sqrt(self._row(_SQUARES) / self._row(_WEIGHT)))

    @property
    def rms(self) -> _Floats:
        rms: _Floats = np.hypot(self.mean, self.std)
        return rms

    def to_dict(self) -> dict[str, Any]:
        """A list for each statistic, fit for strict JSON: None stands for NaN."""
        columns = {name: getattr(self, name) for name in STATISTICS}
        return {
            name: np.where(np.isfinite(column), column.astype(object), np.array(None)).tolist()
            for name, column in columns.items()
        }

    def __repr__(self) -> str:
        return f"Moments(count={self.count}, mean={self.mean}, std={self.std})"

    def _row(self, row: int) -> _Floats:
        return np.empty(0) if self._state is None else self._state[row]

    def _label(self, channel: Sequence[int]) -> Any:
        """What messages and tables call a channel."""
        return channel[0] if len(channel) == 1 else tuple(channel)

    def _state_for(self, channels: tuple[int, ...]) -> _Floats:
        check_channels(self.axis, channels, None if self._state is None else self._state.shape[1:])
        if self._state is None:
            self._state = _no_values(channels)
        return self._state

    def _add(
        self,
        array: Any,
        weights: _Floats | None,
        axes: tuple[int, ...],
        first: Sequence[int],
        earlier: Any = None,
    ) -> None:
        """Add an array, less `earlier`, a block at a time. Its channels start at `first`."""
        assert self._state is not None
        itemsize = getattr(array.dtype, "itemsize", 8) if weights is None else _WORKING_BYTES
        for region in regions(everything(array.shape), itemsize):
            block, before = as_numpy(array[region]), None if earlier is None else earlier[region]
            if weights is None and _suits_the_kernel(block.shape, axes):
                state = _measure_with_kernel(block, before, axes)
            else:
                own = (
                    None if weights is None else np.broadcast_to(broadcast_part(weights, region), block.shape)
                )
                with np.errstate(invalid="ignore"):
                    block = block if before is None else np.subtract(block, before, dtype=np.float64)
                state = _measure(block, own, axes)
            channels = (
                slice(at + region[axis].start, at + region[axis].stop)
                for at, axis in zip(first, axes, strict=True)
            )
            _combine(self._state[(slice(None), *channels)], state)

    def _merge_at(self, channels: Sequence[Sequence[int]], other: "Moments") -> None:
        """Add `other`, whose channels are at these positions of each axis."""
        assert self._state is not None and other._state is not None
        where: Any = (slice(None), *np.ix_(*channels))
        state = self._state[where]
        _combine(state, other._state)
        self._state[where] = state


@dataclass(eq=False, repr=False, init=False)
class LabelledMoments(Moments):
    """Of channels along named dimensions. `coords` has the labels of each of `dims` that has any."""

    dims: tuple[str, ...]
    coords: dict[str, list[Any]]

    def __init__(self, axis: Axis, dims: Sequence[str], coords: dict[str, list[Any]]) -> None:
        super().__init__(axis)
        self.dims, self.coords = tuple(dims), coords

    def merge(self, other: Moments) -> Moments:
        """Channels are matched by their labels."""
        if not isinstance(other, LabelledMoments) or not (self.dims or other.dims):
            return super().merge(other)
        if other.dims != self.dims:
            raise DatasetError(
                f"its channels are along {other.dims}, but those of earlier data along {self.dims}"
            )
        channels = [
            permutation(dim, _labels(other, dim), _labels(self, dim), size, "earlier data")
            for dim, size in zip(self.dims, other.count.shape, strict=True)
        ]
        self._state_for(other.count.shape)
        self._merge_at(channels, other)
        return self

    def to_dict(self) -> dict[str, Any]:
        coords = {
            dim: [None if each != each else each for each in labels] for dim, labels in self.coords.items()
        }
        return {"dims": list(self.dims), "coords": coords, **super().to_dict()}

    def _label(self, channel: Sequence[int]) -> Any:
        labels = [
            self.coords[dim][at] if dim in self.coords else at
            for dim, at in zip(self.dims, channel, strict=False)
        ]
        return super()._label(labels or channel)


def _labels(moments: LabelledMoments, dim: str) -> NDArray[Any] | None:
    return np.array(moments.coords[dim]) if dim in moments.coords else None


def to_data(moments: Moments) -> dict[str, Any]:
    """Plain values, which a cache shared between users can hold."""
    return dict(vars(moments))


def from_data(data: dict[str, Any]) -> Moments:
    moments = (
        LabelledMoments(data["axis"], data["dims"], data["coords"])
        if "dims" in data
        else Moments(data["axis"])
    )
    moments._state = np.array(data["_state"])
    return moments


def check_channels(axis: object, channels: tuple[int, ...], earlier: tuple[int, ...] | None) -> None:
    if math.prod(channels) > _MAX_CHANNELS:
        raise DatasetError(
            f"axis {axis} gives {math.prod(channels):,} channels, and the limit is {_MAX_CHANNELS:,}; "
            "is it the channel axis?"
        )
    if earlier not in (None, channels):
        before, now = ("×".join(map(str, shape or ())) for shape in (earlier, channels))
        raise DatasetError(
            f"{now} channels on axis {axis}, after {before} in earlier data; is it the channel axis?"
        )


def channel_axes(axis: Axis, shape: tuple[int, ...]) -> tuple[int, ...]:
    if axis is None or (axis == 1 and len(shape) < 2):
        return ()
    given = tuple(axis) if isinstance(axis, Sequence) else (axis,)
    axes = tuple(index % len(shape) for index in given if -len(shape) <= index < len(shape))
    if len(set(axes)) != len(given):
        raise DatasetError(f"axis {axis} does not fit an array of shape {shape}")
    return axes


def _by_channel(block: NDArray[Any], axes: tuple[int, ...]) -> NDArray[Any]:
    """[*channels, values], with each channel's values side by side so that numpy sums them pairwise."""
    moved = np.moveaxis(block, axes, range(len(axes)))
    return np.ascontiguousarray(moved).reshape(*(moved.shape[: len(axes)] or (1,)), -1)


def _dot(one: _Floats, other: _Floats) -> _Floats:
    """Along the last axis. BLAS is several times as fast as einsum, and keeps to one thread on short runs."""
    cut = one.shape[-1] - one.shape[-1] % _DOT_LENGTH
    rows = one[..., :cut].reshape(*one.shape[:-1], cut // _DOT_LENGTH, 1, _DOT_LENGTH)
    columns = other[..., :cut].reshape(*one.shape[:-1], cut // _DOT_LENGTH, _DOT_LENGTH, 1)
    total: _Floats = np.einsum("...i,...i->...", one[..., cut:], other[..., cut:])
    return total + (rows @ columns).sum((-3, -2, -1)) if cut else total


@np.errstate(over="ignore", invalid="ignore")
def _measure(block: NDArray[Any], given: _Floats | None, axes: tuple[int, ...]) -> _Floats:
    """The state of one block. Squares are taken about the block's own mean, so nothing large cancels."""
    stored = _by_channel(block, axes)
    state = np.zeros((len(_NOTHING), *stored.shape[:-1]))
    state[_MIN], state[_MAX] = stored.min(-1), stored.max(-1)
    finite = np.isfinite(state[_MIN : _MAX + 1]).all()
    weights = None if given is None else _by_channel(given, axes).copy()
    state[_COUNT] = stored.shape[-1]
    if not finite or (weights is not None and not weights.all()):
        stored, weights = _without_gaps(stored, weights, state)
    # In place, since page faults in temporaries cost more than the sums.
    values = stored.astype(np.float64)
    state[_WEIGHT] = values.shape[-1] if weights is None else weights.sum(-1)
    state[_MEAN] = _ratio(values.sum(-1) if weights is None else _dot(values, weights), state[_WEIGHT])
    values -= state[_MEAN][..., None]
    state[_SQUARES] = _dot(values, values if weights is None else np.multiply(weights, values, out=weights))
    return state


def _measures(measure: Call) -> bool:
    """The differences 1, 3 and NaN in one channel, and 2, 2 and 8 in the other."""
    values, state = np.array([2, 3, 4, 3, np.nan, 9], np.float32), _no_values((2,))
    measure(values, np.ones(6, np.float32), (3, 2, 1), state, np.empty(2))
    return bool(np.allclose(state.T, [[2, 1, 0, 2, 2, 2, 1, 3], [3, 0, 0, 3, 4, 24, 2, 8]]))


_kernel = Kernel("moments kernel", "rank0util.arrays.kernel:measure", check=_measures)


def _suits_the_kernel(shape: tuple[int, ...], axes: tuple[int, ...]) -> bool:
    size, adjacent = math.prod(shape), all(other == one + 1 for one, other in pairwise(axes))
    return (
        adjacent
        and size >= _WORTH_A_KERNEL
        and size >= _SHORTEST_RUN * math.prod(shape[axis] for axis in axes)
    )


def _measure_with_kernel(block: NDArray[Any], earlier: NDArray[Any] | None, axes: tuple[int, ...]) -> _Floats:
    """The state of one block, less `earlier`."""
    parts = (block, block[:0] if earlier is None else earlier)
    dtype = np.float32 if all(part.dtype.str[1:] == "f4" for part in parts) else np.float64
    start, stop = (axes[0], axes[-1] + 1) if axes else (0, 0)
    shape = tuple(map(math.prod, (block.shape[:start], block.shape[start:stop], block.shape[stop:])))
    state = _no_values((shape[1],))
    _kernel(
        *(np.require(part, dtype, ["C", "A"]).ravel() for part in parts), shape, state, np.empty(_SEGMENT)
    )
    return state.reshape(-1, *(block.shape[start:stop] or (1,)))


def _no_values(channels: tuple[int, ...]) -> _Floats:
    return np.multiply.outer(_NOTHING, np.ones(channels))


def _without_gaps(
    stored: NDArray[Any], weights: _Floats | None, state: _Floats
) -> tuple[NDArray[Any], _Floats]:
    """The values and weights, both 0 where one is left out. Corrects the counts and extremes in `state`."""
    wanted = True if weights is None else weights > 0
    used = np.isfinite(stored) & wanted
    state[_COUNT], state[_NANS] = used.sum(-1), (np.isnan(stored) & wanted).sum(-1)
    state[_INFS] = (
        (stored.shape[-1] if weights is None else np.sum(wanted, -1)) - state[_COUNT] - state[_NANS]
    )
    marked = np.where(used, stored, np.nan)
    state[_MIN] = np.fmin.reduce(marked, -1, initial=np.inf)
    state[_MAX] = np.fmax.reduce(marked, -1, initial=-np.inf)
    return np.where(used, stored, 0), used.astype(np.float64) if weights is None else weights * used


@np.errstate(over="ignore", invalid="ignore")
def _combine(state: _Floats, added: _Floats) -> None:
    """Add one state to another, by the pairwise update of Chan, Golub and LeVeque."""
    share = _ratio(added[_WEIGHT], state[_WEIGHT] + added[_WEIGHT])
    shift = added[_MEAN] - state[_MEAN]
    state[_SQUARES] += added[_SQUARES] + state[_WEIGHT] * share * shift * shift
    state[_MEAN] += share * shift
    for row in (_COUNT, _NANS, _INFS, _WEIGHT):
        state[row] += added[row]
    state[_MIN], state[_MAX] = np.minimum(state[_MIN], added[_MIN]), np.maximum(state[_MAX], added[_MAX])


def _ratio(numerator: _Floats, denominator: _Floats) -> _Floats:
    ratio: _Floats = np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)
    return ratio
