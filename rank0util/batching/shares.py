"""How much each part of a batch counts in the whole batch's mean loss."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Weight = Callable[[Any], Any] | Mapping[Any, Callable[[Any], Any]]
ByTerm = dict[Any, float]
"""A number for each term of the loss. The key None stands for all terms."""


class BadWeight(ValueError):
    """It does not suit the loss, whichever part shows that."""


class Shares:
    """Made from one partition of the batch, and valid for any part of it, since weights add up."""

    def __init__(self, weight: Weight | None, part: Callable[[range], Any], spans: Sequence[range]) -> None:
        self._weight, self._part = weight, part
        self._rows = sum(map(len, spans))
        self._known: dict[range, ByTerm] = {}
        weights = list(map(self._weigh, spans))
        if any(each.keys() != weights[0].keys() for each in weights):
            raise BadWeight("weight must return the same keys for every part of a batch")
        self._totals = {term: sum(each[term] for each in weights) for term in weights[0]}

    def of(self, span: range) -> ByTerm:
        """A term that weighs nothing in the whole batch goes by rows."""
        weights = self._weigh(span)
        return {
            term: weights[term] / total if total else len(span) / self._rows
            for term, total in self._totals.items()
        }

    def _weigh(self, span: range) -> ByTerm:
        if self._weight is None:
            return {None: len(span)}
        if span not in self._known:
            part = self._part(span)
            if isinstance(self._weight, Mapping):
                given = {term: weigh(part) for term, weigh in self._weight.items()}
            else:
                given = self._weight(part)
            weights = given.items() if isinstance(given, Mapping) else [(None, given)]
            self._known[span] = {term: _checked(each) for term, each in weights}
        return self._known[span]


def weighted_terms(loss: object, shares: ByTerm) -> list[tuple[Tensor, float]]:
    """Each term of `loss` with its share. One with no share is left out: the mean over no tokens is NaN."""
    terms = loss if isinstance(loss, Mapping) else {None: loss}
    if None not in shares and shares.keys() != terms.keys():
        found = f"the terms {list(terms)}" if isinstance(loss, Mapping) else "is no dict of terms"
        raise BadWeight(f"weight has the keys {list(shares)}, but the loss {'has ' * (terms is loss)}{found}")
    if not terms:
        raise TypeError("loss_fn returned a dict with no terms")
    pairs = [(_as_loss(value, term), shares.get(term, shares.get(None))) for term, value in terms.items()]
    return [(value, share) for value, share in pairs if share]


def weighted_sum(terms: Sequence[tuple[Tensor, float]]) -> Tensor:
    """In float32 at least, unless the batch is whole: a share of a half-precision loss would be rounded."""
    if not terms:
        return torch.zeros(())
    first, *rest = (
        value if share == 1 else value.to(torch.promote_types(value.dtype, torch.float32)) * share
        for value, share in terms
    )
    return sum(rest, first)


def _as_loss(value: object, term: object) -> Tensor:
    if term is not None and isinstance(value, int | float):
        return torch.tensor(float(value))
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = (
            f"one of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        )
        where = "" if term is None else f" for {term!r}"
        raise TypeError(
            f"loss_fn must return the mean loss of its part as a tensor of one element, not {found}{where}"
        )
    return value


def _checked(weight: Any) -> float:
    if not 0 <= float(weight) < math.inf:
        raise BadWeight(f"a weight must be finite and not negative, but a part weighs {float(weight)}")
    return float(weight)
