"""Work out a logged value, a buffer or an output of the whole batch from those of its parts.

Nothing says whether a value is a mean, a sum, a maximum or a row for each item. The right rule is the one
that gives the same result for two different partitions.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rank0util.batching.records import fields_of, rebuilt


class Piece(NamedTuple):
    """What one part gave."""

    value: Any
    weights: dict[Any, float]
    """Each thing that a mean could be over. The key "rows" is always there."""


Column = list[Piece]
"""The pieces of one partition."""
Rule = Callable[[list[Tensor], Column], Tensor]

_SCALES: list[tuple[Callable[[Tensor], Tensor], Callable[[Any], Tensor]]] = [
    (torch.clone, torch.clone),
    (torch.square, torch.sqrt),
    (torch.log, torch.exp),
    (lambda decibels: 10 ** (-decibels / 10), lambda error: -10 * torch.log10(error)),
]
"""Where a value may be a mean, and the way back: its own, then an RMSE's, a perplexity's and a PSNR's."""
_EXACT = 1e-6
"""A rule that fits this well is not given up for a later one."""
_NOISE_MARGIN = 10


class Unmergeable(Exception):
    """Its argument is the name of the value."""


@dataclass(frozen=True)
class Merger:
    tolerance: float
    """The relative difference that rounding explains. With infinity, the closest rule is taken."""
    hints: Mapping[str, str] = field(default_factory=dict)
    """By a value's name, the rule to try first: "sum", "count", "max" or "min"."""
    last_is_repeat: bool = False
    """Whether the last column is the one before it run again, and so shows the noise."""

    def merged(self, columns: Sequence[Column], name: str, before: Any = None) -> Any:
        """The whole batch's value for `columns[0]`.

        Any further columns are partitions that choose the rule. A sum counts from `before`.
        """
        if not all(columns):
            return self._fail(columns[0], name)
        values = [piece.value for column in columns for piece in column]
        if all(map(_is_numeric, values)):
            return self._numeric(columns, name, before)
        if all(isinstance(value, list | tuple) for value in values) and _has_entry_for_each_row(columns):
            return self._chained(columns, name)
        if all(_is_record(value) and type(value) is type(values[0]) for value in values):
            return self._by_field(columns, name)
        return values[0] if all(same(value, values[0]) for value in values) else self._fail(columns[0], name)

    def _chained(self, columns: Sequence[Column], name: str) -> Any:
        chains = [[entry for piece in column for entry in piece.value] for column in columns]
        if len(chains) > 1 and self.tolerance < math.inf:
            if len(set(map(len, chains[1:]))) > 1:
                raise Unmergeable(name)
            self.merged(
                [[Piece(_numbers_in(chain), {"rows": 0})] for chain in (chains[1], *chains[1:])], name
            )
        return tuple(chains[0]) if isinstance(columns[0][0].value, tuple) else chains[0]

    def _by_field(self, columns: Sequence[Column], name: str) -> Any:
        fields = [[(fields_of(piece.value), piece.weights) for piece in column] for column in columns]
        merged = {
            key: self.merged(
                [[Piece(each[key], weights) for each, weights in column if key in each] for column in fields],
                f"{name}[{key!r}]" if name else str(key),
            )
            for key in {key: None for each, _ in fields[0] for key in each}
        }
        return rebuilt(columns[0][0].value, merged)

    def _numeric(self, columns: Sequence[Column], name: str, before: Any) -> Any:
        tensors = [[_as_tensor(piece.value) for piece in column] for column in columns]
        rules = list(_rules(columns, tensors, self.hints.get(name), before))
        scale = max(_distance(each.nan_to_num(0, 0, 0), torch.zeros_like(each)) for each in tensors[-1])
        best, least = rules[0] if rules else None, math.inf if len(columns) > 1 else 0
        for rule in rules if len(columns) > 1 else ():
            first, *others = map(rule, tensors[1:], columns[1:])
            noise = _distance(others.pop(), others[-1]) if self.last_is_repeat else 0
            misfit = (max(_distance(first, other) for other in others) - _NOISE_MARGIN * noise) / (scale or 1)
            if least > _EXACT and misfit < least / 2:
                best, least = rule, misfit
        if best is None or least > self.tolerance:
            return self._fail(columns[0], name)
        return _like(columns[0][0].value, best(tensors[0], columns[0]))

    def _fail(self, column: Column, name: str) -> Any:
        if self.tolerance < math.inf:
            raise Unmergeable(name)
        return column[-1].value


def same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if _is_numeric(first) and _is_numeric(second):
        return _distance(_as_tensor(first), _as_tensor(second)) == 0
    return type(first) is type(second) and not _is_record(first) and (first == second) is True


def _rules(
    columns: Sequence[Column], tensors: list[list[Tensor]], hint: str | None, before: Any
) -> Iterator[Rule]:
    """Those that suit the shapes, the likeliest first."""
    shapes = {each.shape for column in tensors for each in column}
    one_shape = len(shapes) == 1
    joinable = all(shapes) and len({shape[1:] for shape in shapes}) == 1
    by_row = joinable and all(len(piece.value) == piece.weights["rows"] for piece in columns[0])
    if by_row or (joinable and (len(columns) > 1 or not one_shape)):
        yield lambda values, _: torch.cat(values)
    if not one_shape:
        return
    start = _as_tensor(before) if _is_numeric(before) and np.shape(before) in shapes else 0
    totals: dict[str | None, Rule] = {
        "sum": lambda values, _: (torch.stack(values) - start).sum(0) + start,
        "max": lambda values, _: torch.stack(values).amax(0),
        "min": lambda values, _: torch.stack(values).amin(0),
    }
    if first := totals.get("sum" if hint == "count" else hint):
        yield first
    for at, scale in enumerate(_SCALES):
        yield from (_mean(over, *scale) for over in columns[0][0].weights)
        yield from () if at else totals.values()


def _mean(over: Any, to_scale: Callable[[Tensor], Tensor], back: Callable[[Any], Tensor]) -> Rule:
    def rule(values: list[Tensor], column: Column) -> Tensor:
        weighted = [(value, piece.weights.get(over, 0)) for value, piece in zip(values, column, strict=True)]
        if all(torch.equal(value, values[0]) for value in values) or not any(w for _, w in weighted):
            return values[0]
        mean = back(sum(to_scale(value) * w for value, w in weighted if w) / sum(w for _, w in weighted))
        # NaN would agree with NaN, so a value outside the scale's range gets the plain mean.
        return (
            mean
            if to_scale is torch.clone or mean.isfinite().all()
            else _mean(over, *_SCALES[0])(values, column)
        )

    return rule


def _has_entry_for_each_row(columns: Sequence[Column]) -> bool:
    """Whether the sequences grow with the rows, as opposed to having a fixed set of fields."""
    if len({len(piece.value) for column in columns for piece in column}) > 1:
        return True
    by_row = all(len(piece.value) == piece.weights["rows"] for piece in columns[0])
    return len(columns) == 1 and by_row and isinstance(columns[0][0].value, list)


def _numbers_in(value: Any) -> Any:
    """All of them, in one array."""
    if _is_record(value):
        return np.concatenate([[], *map(_numbers_in, fields_of(value).values())])
    return _as_tensor(value).numpy().ravel() if _is_numeric(value) else []


def _distance(first: Tensor, second: Tensor) -> float:
    if first.shape != second.shape:
        return math.inf
    agree = (first == second) | (first.isnan() & second.isnan())
    return (
        float((first - second).abs().nan_to_num(math.inf).masked_fill(agree, 0).max()) if agree.numel() else 0
    )


def _is_numeric(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.layout == torch.strided and not value.is_complex()
    return (
        value.dtype.kind in "biuf"
        if isinstance(value, np.ndarray | np.generic)
        else isinstance(value, int | float)
    )


def _is_record(value: object) -> bool:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_instance or isinstance(value, Mapping | list | tuple)


def _as_tensor(value: Any) -> Tensor:
    return (
        value.detach().cpu().double() if isinstance(value, Tensor) else torch.tensor(np.array(value, float))
    )


def _like(model: Any, value: Tensor) -> Any:
    """`value` with the type of `model`."""
    is_whole = torch.equal(value, value.round())
    if isinstance(model, Tensor):
        return value.to(model if model.is_floating_point() or is_whole else model.device)
    if isinstance(model, np.ndarray | np.generic):
        return value.numpy().astype(model.dtype if model.dtype.kind == "f" or is_whole else float)[()]
    return type(model)(value.item()) if is_whole else value.item()
