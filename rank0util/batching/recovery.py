"""Run one attempt at a batch, and after an out-of-memory error make the process ready for the next.

torch is used only if the caller has imported it, and no device is started unless the caller names it.
"""

import gc
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from rank0util.base.errors import BatchTooLargeError
from rank0util.base.log import logger
from rank0util.batching.sizing import FIXED_SIZE
from rank0util.oom import classify_oom, group_members

T = TypeVar("T")

_BACKENDS = ("cuda", "xpu", "npu", "mlu", "musa", "hpu")


@dataclass(frozen=True)
class Done(Generic[T]):
    """An attempt that succeeded, whatever its value."""

    value: T


def attempt(
    work: Callable[[], T],
    *,
    size: float | None,
    device: str | None,
    last: Callable[[], str] | None = None,
    fixed: bool = False,
    on_unknown: Callable[[Exception], None] | None = None,
    collective_free: bool = False,
    quiet: bool = False,
) -> Done[T] | None:
    """The result of `work`; or None, with its memory freed, if it should be tried again on less.

    `last` is given when there is no smaller batch, and names what would then be too large. With `on_unknown`,
    an error that no rule knows is reported to it and retried too.
    """
    callers_error = sys.exc_info()[1]
    try:
        return _completed(work, device)
    except Exception as error:
        match = classify_oom(error)
        if not (match.retryable if match else on_unknown) or not _responds(device):
            raise
        if last is not None and match and match.certain:
            for link in _chain(error, callers_error):
                traceback.clear_frames(link.__traceback__)
            raise BatchTooLargeError(
                f"{last()} runs out of {match.memory or 'available'} memory, and no smaller batch exists. "
                "Free some memory, make the item smaller, or leave it out"
            ) from error
        if last is not None:
            raise
        if fixed:
            logger.warning("a batch of %.12g does not fit, and %s forbids a smaller one", size, FIXED_SIZE)
            raise
        if on_unknown and not match:
            on_unknown(error)
        _drop_tracebacks(error, callers_error)
    # Only here, outside the handler, is the error itself gone.
    gc.collect()
    for backend in active_backends(device):
        with suppress(Exception):  # Emptying a cache can itself run out of memory.
            backend.empty_cache()
    if match and not quiet:
        what = "ran out of memory" if match.certain else "may have been too large"
        risk = ". If this work runs collectives, the other ranks will hang"
        risk = risk if _has_peers() and not collective_free else ""
        batch = "the batch" if size is None else f"a batch of {size:.12g}"
        logger.info("%s %s (%s); retrying with a smaller batch%s", batch, what, match.rule, risk)
    return None


def active_backends(device: str | None) -> list[Any]:
    """torch's module for `device`, such as `torch.cuda`; with no device, each one that has been started."""
    torch = sys.modules.get("torch")
    if torch is None or device == "cpu":
        return []
    names, test = (
        (_BACKENDS, "is_initialized") if device is None else ([device.split(":")[0]], "is_available")
    )
    backends = (vars(torch).get(name) for name in names)
    return [backend for backend in backends if getattr(backend, test, bool)()]


def devices_in_use(backend: Any) -> list[int]:
    """Those that hold memory. The current one may be number 0 on every rank, and a query would start it."""
    devices = range(backend.device_count())
    try:
        return list(filter(backend.memory_reserved, devices))
    except RuntimeError:  # A pluggable allocator, such as RMM, keeps no statistics.
        if backend.__name__ != "torch.cuda":
            return [backend.current_device()]
        return list(filter(sys.modules["torch"]._C._cuda_hasPrimaryContext, devices))


def _completed(work: Callable[[], T], device: str | None) -> Done[T]:
    done = Done(work())
    synchronize(device)  # A device reports its errors late.
    return done


def synchronize(device: str | None) -> None:
    """Wait for every stream of `device`; with none, of each device in use."""
    for backend in active_backends(device):
        if device is None and backend.__name__ == "torch.cuda":
            for index in devices_in_use(backend):
                backend.synchronize(index)
        elif device is None or device.startswith(("mps", "hpu")):
            backend.synchronize()
        else:
            backend.synchronize(device)


def _responds(device: str | None) -> bool:
    """False after an illegal access or a device assert, which every later call repeats."""
    try:
        synchronize(device)
    except Exception as error:
        match = classify_oom(error)
        return match is not None and match.certain and match.retryable
    return True


def _drop_tracebacks(error: BaseException, callers_error: BaseException | None) -> None:
    """Let go of the batch's local variables, also when something has kept one of the errors."""
    for link in _chain(error, callers_error):
        traceback.clear_frames(link.__traceback__)
        link.__traceback__ = None


def _chain(error: BaseException, callers_error: BaseException | None) -> Iterator[BaseException]:
    """Every error that the attempt raised, but not one that our caller was already handling."""
    pending: list[BaseException | None] = [error]
    seen = {id(None), id(callers_error)}
    while pending:
        link = pending.pop()
        if link is not None and id(link) not in seen:
            seen.add(id(link))
            yield link
            pending += [link.__cause__, link.__context__, *group_members(link)]


def _has_peers() -> bool:
    dist = sys.modules.get("torch.distributed")
    return bool(dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)
