"""Work that every rank takes a share of, between a plan and a merge on the first."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rank0util import codec
from rank0util.call.options import JOIN_TIMEOUT
from rank0util.keys import digest_of
from rank0util.log import logger
from rank0util.ranks import Coordinator, SharedBuffer, coordinate
from rank0util.ranks.shared_buffer import Buffer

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
        coordinate(
            name,
            lambda: {label: digest_of(value) for label, value in agree.items()},
            join_timeout=join_timeout,
            all_work=True,
        ) as coordinator,
        coordinator.alarm.armed(),
    ):
        if coordinator.peers_unreachable:
            logger.warning(
                "%s: the ranks cannot reach each other, so the work is not divided. "
                "Start them with torchrun, or set MASTER_ADDR and MASTER_PORT.",
                name,
            )
        planned = _from_first(coordinator, "plan the work", plan)
        share = work(planned, coordinator.index, coordinator.size, coordinator.check)
        if coordinator.size == 1:
            return finish(planned, [share])
        pieces = coordinator.gather(bytearray().join(codec.encode(share).pieces()))
        return _from_first(
            coordinator, "merge the shares", lambda: finish(planned, list(map(_decode, pieces)))
        )


def _from_first(coordinator: Coordinator, doing: str, produce: Callable[[], T]) -> T:
    value: T
    if coordinator.computes:
        coordinator.begin(doing)
        value = produce()
        if coordinator.size > 1:
            with contextlib.closing(SharedBuffer.of(codec.encode(value))) as parcel:
                coordinator.share(parcel, {})
    else:
        value = _decode(coordinator.receive()[0].buffer)
    return value


def _decode(buffer: Buffer) -> Any:
    return codec.decode(buffer, allow_pickle=True, verify=False).value
