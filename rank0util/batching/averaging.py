"""Read from a loss's graph what it is the mean of.

This is a second opinion, for where two partitions cannot be compared or differ by little more than rounding.
It sees only the last steps of the loss, from its reductions on.
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

_NOT_LINEAR = ("Sqrt", "Log", "Exp", "Pow", "Reciprocal")
_NO_MEANS = ("MaxBackward1", "MinBackward1", "Amax", "Amin", "Median", "Std", "Var", "LinalgVectorNorm")
_UNTAGGED = ("ToCopy", "Clone", "Alias", "View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Rsub")
_MEAN, _SUM = 1, 2  # torch's codes for a loss's `reduction`
_CURVED, _SUMMED = -1.0, 0.0
_NOTHING = 1e-30
"""The count of a mean over no values, which is still a mean."""


def counts_per_share(terms: Sequence[tuple[Tensor, float]]) -> list[tuple[float, float]]:
    """For each reduction behind the terms: the number that it divides by, and its term's share."""
    with _disable_current_modes():  # A mode cannot pass on a saved Python number.
        return [(count, share) for value, share in terms for count in _counts(value.grad_fn)]


def flaw_in(parts: Sequence[list[tuple[float, float]]], *, strict: bool) -> str | None:
    """What `counts_per_share` of each part shows to be wrong. Only `strict` objects to a regulariser."""
    for reduction in zip(*parts, strict=True) if len(set(map(len, parts))) == 1 else ():
        counts = [count for count, _ in reduction]
        if _CURVED in counts:
            return "it is a root, an extreme or another function that does not average"
        if _SUMMED in counts:
            if strict:
                return "it is a sum, not a mean"
        elif strict or len(set(counts)) > 1:
            ratios = [count / share for count, share in reduction]
            if not math.isclose(min(ratios), max(ratios), rel_tol=1e-5):
                shown = ", ".join(f"{round(count, 6):.6g}" for count in counts[:4]) + ", ..." * (
                    len(counts) > 4
                )
                return f"it is a mean over {shown} values in the parts, which is not how they are weighted"
    return None


def _counts(root: Any) -> list[float]:
    counts, seen = [], set()
    pending: list[tuple[Any, float | None]] = [(root, None)]
    while pending:
        node, divisor = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        name, children = node.name(), [child for child, _ in node.next_functions]
        if _is_regulariser(node):
            continue
        if name.startswith(_NO_MEANS):
            counts.append(_CURVED)
        elif (count := _reduced_by(node, name)) is not None:
            counts.append(count * (divisor or 1) if count else divisor or _SUMMED)
        elif name.startswith(_NOT_LINEAR) and _counts(children[0]):
            counts.append(_CURVED)
        elif name.startswith("DivBackward") and children[1:] in ([], [None]):
            pending.append((children[0], (divisor or 1) * (abs(float(node._saved_other)) or _NOTHING)))
        elif _keeps_size(name):
            pending += [(child, divisor) for child in children]
    return counts


@functools.cache
def _keeps_size(name: str) -> bool:
    """Whether a node of that name makes a single number only from single numbers."""
    operation = re.sub(r"(?<=.)(?=[A-Z])", "_", name.partition("Backward")[0]).lower()
    packet: Any = getattr(torch.ops.aten, operation, None) if operation.isidentifier() else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return name.startswith(_UNTAGGED) or any(torch.Tag.pointwise in each.tags for each in overloads)


def _is_regulariser(reduction: Any) -> bool:
    """Whether it reduces an elementwise function of one parameter."""
    node = reduction
    while len(children := [child for child, _ in node.next_functions if child is not None]) == 1:
        (node,) = children
        if not _keeps_size(node.name()):
            break
    return isinstance(weights := getattr(node, "variable", None), nn.Parameter) and weights.numel() > 1


def _reduced_by(node: Any, name: str) -> float | None:
    """The divisor of a mean, 0 for a sum, and None for any other node."""
    reduction = getattr(node, "_saved_reduction", None)
    if reduction == _SUM or name.startswith("SumBackward"):
        return 0
    if name.startswith("MeanBackward"):
        return float(math.prod(node._saved_self_sym_sizes)) or _NOTHING
    if reduction == _MEAN and name.startswith("NllLoss"):
        return float(node._saved_total_weight) or _NOTHING
    if reduction == _MEAN and hasattr(type(node), "_saved_target"):
        return float(node._saved_target.numel()) or _NOTHING
    return None
