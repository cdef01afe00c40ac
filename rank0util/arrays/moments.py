"""Streaming per-channel moments. The size and order of the batches change the result only by rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rank0util.arrays.blocks import Region, as_float64, in_blocks
from rank0util.errors import DatasetError

Axis = int | Sequence[int] | None
_Floats = NDArray[np.float64]

_MAX_CHANNELS = 1 << 25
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

        `weights` must broadcast to its shape. A value whose weight is zero is left out altogether.
        """
        source = in_blocks(array)
        axes = channel_axes(self.axis, source.shape)
        channels = tuple(source.shape[axis] for axis in axes) or (1,)
        spread = None if weights is None else _spread(weights, source.shape)
        state = self._state_for(channels)
        for region, block in source.blocks:
            values = _by_channel(block, axes)
            added = _measure(values, None if spread is None else _by_channel(spread[region], axes))
            _combine(state, tuple(region[axis] for axis in axes), added)
        return self

    def merge(self, other: "Moments") -> "Moments":
        """Add all that `other` has seen, and return self."""
        if other._state is not None:
            _combine(self._state_for(other._state.shape[1:]), (), other._state.copy())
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
        names = ("count", "mean", "std", "rms", "min", "max", "nan_count", "inf_count")
        columns = {name: getattr(self, name) for name in names}
        return {
            name: np.where(np.isfinite(column), column.astype(object), np.array(None)).tolist()
            for name, column in columns.items()
        }

    def __repr__(self) -> str:
        return f"Moments(count={self.count}, mean={self.mean}, std={self.std})"

    def _row(self, row: int) -> _Floats:
        return np.empty(0) if self._state is None else self._state[row]

    def _state_for(self, channels: tuple[int, ...]) -> _Floats:
        if self._state is None:
            if math.prod(channels) > _MAX_CHANNELS:
                raise DatasetError(
                    f"axis {self.axis} gives {math.prod(channels):,} channels, and the limit is "
                    f"{_MAX_CHANNELS:,}; is it the channel axis?"
                )
            self._state = np.multiply.outer(_NOTHING, np.ones(channels))
        if self._state.shape[1:] != channels:
            before, now = ("×".join(map(str, shape)) for shape in (self._state.shape[1:], channels))
            raise DatasetError(
                f"{now} channels on axis {self.axis}, after {before} in earlier data; is it the channel axis?"
            )
        return self._state


def channel_axes(axis: Axis, shape: tuple[int, ...]) -> tuple[int, ...]:
    if axis is None or (axis == 1 and len(shape) < 2):
        return ()
    given = tuple(axis) if isinstance(axis, Sequence) else (axis,)
    axes = tuple(index % len(shape) for index in given if -len(shape) <= index < len(shape))
    if len(set(axes)) != len(given):
        raise DatasetError(f"axis {axis} does not fit an array of shape {shape}")
    return axes


def _spread(weights: Any, shape: tuple[int, ...]) -> _Floats:
    try:
        values = as_float64(weights)
        spread = np.broadcast_to(values, shape)
    except (TypeError, ValueError):
        given = tuple(getattr(weights, "shape", ())) or type(weights).__name__
        raise DatasetError(f"the weights, {given}, do not broadcast to the array's shape {shape}") from None
    if not np.all(np.isfinite(values) & (values >= 0)):
        raise DatasetError("weights must be finite and not negative")
    return spread


def _by_channel(block: _Floats, axes: tuple[int, ...]) -> _Floats:
    """[*channels, values], with each channel's values side by side so that numpy sums them pairwise."""
    moved = np.moveaxis(block, axes, range(len(axes)))
    return np.ascontiguousarray(moved).reshape(*(moved.shape[: len(axes)] or (1,)), -1)


@np.errstate(over="ignore", invalid="ignore")
def _measure(values: _Floats, weights: _Floats | None) -> _Floats:
    """The state of one block. Squares are taken about the block's own mean, so nothing large cancels."""
    state = np.zeros((len(_NOTHING), *values.shape[:-1]))
    used = np.isfinite(values)
    if weights is None and used.all():
        state[_COUNT] = state[_WEIGHT] = values.shape[-1]
        state[_MIN], state[_MAX], state[_MEAN] = values.min(-1), values.max(-1), values.mean(-1)
        state[_SQUARES] = np.square(values - state[_MEAN][..., None]).sum(-1)
        return state

    wanted = True if weights is None else weights > 0
    used &= wanted
    state[_COUNT] = used.sum(-1)
    state[_NANS], state[_INFS] = (np.isnan(values) & wanted).sum(-1), (np.isinf(values) & wanted).sum(-1)
    state[_MIN] = values.min(-1, where=used, initial=np.inf)
    state[_MAX] = values.max(-1, where=used, initial=-np.inf)
    weights = np.where(used, 1.0 if weights is None else weights, 0.0)
    state[_WEIGHT] = weights.sum(-1)
    state[_MEAN] = _ratio((weights * np.where(used, values, 0.0)).sum(-1), state[_WEIGHT])
    state[_SQUARES] = (weights * np.square(np.where(used, values - state[_MEAN][..., None], 0.0))).sum(-1)
    return state


@np.errstate(over="ignore", invalid="ignore")
def _combine(whole: _Floats, channels: Region, added: _Floats) -> None:
    """Add one state to some channels of another, by the pairwise update of Chan, Golub and LeVeque."""
    state = whole[(slice(None), *channels)]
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
