"""Work that every rank takes a share of, between a plan and a merge on the first."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rank0util import codec
from rank0util.cache import digest_of
from rank0util.decorator.options import JOIN_TIMEOUT
from rank0util.log import logger
from rank0util.ranks import Meeting, Parcel, meet
from rank0util.ranks.parcel import Buffer

Plan = TypeVar("Plan")
Share = TypeVar("Share")
T = TypeVar("T")


def spread(
    name: str,
    plan: Callable[[], Plan],
    work: Callable[[Plan, int, int, Callable[[], None]], Share],
    finish: Callable[[Plan, list[Share]], T],
    *,
    agree: Mapping[str, Any],
    join_timeout: float = JOIN_TIMEOUT,
) -> T:
    """Every rank calls this with equal `agree` values, and gets what `finish` returns on the first rank.

    The first rank runs `plan()`. Each then runs `work(plan, rank, size, check)`, where `check()` is cheap and
    raises once another rank has failed. Ranks that cannot reach each other each do everything.
    """
    with (
        meet(
            name,
            lambda: {label: digest_of(value) for label, value in agree.items()},
            join_timeout=join_timeout,
            all_work=True,
        ) as meeting,
        meeting.alarm.armed(),
    ):
        if meeting.stranded:
            logger.warning(
                "%s: the ranks cannot reach each other, so the work is not divided. "
                "Start them with torchrun, or set MASTER_ADDR and MASTER_PORT.",
                name,
            )
        planned = _from_first(meeting, "plan the work", plan)
        share = work(planned, meeting.index, meeting.size, meeting.check)
        if meeting.size == 1:
            return finish(planned, [share])
        pieces = meeting.gather(bytearray().join(codec.encode(share).pieces()))
        return _from_first(meeting, "merge the shares", lambda: finish(planned, list(map(_decode, pieces))))


def _from_first(meeting: Meeting, doing: str, produce: Callable[[], T]) -> T:
    value: T
    if meeting.computes:
        meeting.begin(doing)
        value = produce()
        if meeting.size > 1:
            with contextlib.closing(Parcel.of(codec.encode(value))) as parcel:
                meeting.share(parcel, {})
    else:
        value = _decode(meeting.receive()[0].buffer)
    return value


def _decode(buffer: Buffer) -> Any:
    return codec.decode(buffer, allow_pickle=True, verify=False).value
