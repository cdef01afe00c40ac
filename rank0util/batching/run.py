"""One call on all rows, computed on slices: the output is that of the one call, or an error."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from rank0util.base.errors import InexactSplitError
from rank0util.batching.join import SameLength, join
from rank0util.batching.recovery import attempt
from rank0util.batching.rows import Rows

Output = tuple[Any, range]
Results = Callable[[Callable[[range], Output]], Iterator[Output]]
"""Calls its argument on consecutive spans of rows that fit in memory."""


def run_by_rows(
    fn: Callable[..., Any],
    arrays: Sequence[Any],
    rows: Rows,
    results: Results,
    most: Callable[[], int],
    device: str | None,
) -> Any:
    """See `BatchExecutor.run`. `most` gives the number of first rows that a batch may hold."""

    def on_span(span: range) -> Output:
        # Joining one part copies it. CUDA graphs, for one, write each output over the last.
        return join([fn(*rows.part(span))], [len(span)]), span

    if "torch" not in sys.modules:
        return _joined(list(results(on_span)), on_span, device)
    from rank0util.batching.coupling import ModelInTraining, stopping_at_training, why_rows_interact

    def watched(span: range) -> Output:
        is_first_part = span.start == 0 and len(span) < len(rows)
        return stopping_at_training(partial(on_span, span)) if is_first_part else on_span(span)

    try:
        outputs = list(results(watched))
    except ModelInTraining:
        outputs = []
    if not outputs:
        if reason := why_rows_interact(lambda span: on_span(span)[0], most(), arrays, device):
            return _whole(partial(fn, *arrays), len(rows), reason, device)
        outputs = list(results(on_span))
    return _joined(outputs, on_span, device)


def _whole(work: Callable[[], Any], count: int, reason: str, device: str | None) -> Any:
    if done := attempt(work, size=count, device=device, quiet=True):
        return done.value
    raise InexactSplitError(
        f"BatchExecutor.run: {count} rows do not fit, and splitting them would change the result: a model is "
        f"in training mode, and {reason}. Call model.eval(), or use map"
    )


def _joined(outputs: list[Output], on_span: Callable[[range], Output], device: str | None) -> Any:
    with suppress(SameLength):
        return _join(outputs)
    # An output that follows the rows gets another length if they are cut elsewhere.
    for at, (_, span) in enumerate(outputs):
        if len(span) > 1:
            return _join([*outputs[:at], on_span(span[:1]), on_span(span[1:]), *outputs[at + 1 :]])
    if pair := attempt(partial(on_span, range(2)), size=2, device=device, quiet=True):
        return _join([pair.value, *outputs[2:]])
    return _join(outputs, trust=True)


def _join(outputs: list[Output], *, trust: bool = False) -> Any:
    return join([value for value, _ in outputs], [len(span) for _, span in outputs], trust=trust)
