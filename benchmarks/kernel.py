"""`neighbor_stats` on frames in memory: against vesin, and on two threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import workloads
from measure import median_times, report, require_equal
from peer import Answer, each_frame, vesin_answer
from workloads import CUTOFF, REAL_WATER, WORKLOADS

from rank0util.atoms import Frames, neighbor_stats, read_frames
from rank0util.base.limits import usable_cpus

TARGETS = {"water": 12, "crystals": 15, "molecules": 40, "large": 10}


def against_vesin() -> None:
    print("Times as fast as vesin's half list and bincount, one thread each")
    cases = {name: (WORKLOADS[name](), target) for name, target in TARGETS.items()}
    if REAL_WATER.is_dir():
        cases["DeePMD-kit's water example"] = next(read_frames(REAL_WATER)), 12
    for name, (frames, target) in cases.items():
        ours, peer = partial(neighbor_stats, frames, CUTOFF, threads=1), partial(_peer, frames)
        require_equal(name, [Answer.of(ours()), peer()])
        mine, theirs = (1e6 * seconds / len(frames.types) for seconds in median_times(ours, peer, rounds=31))
        report(name, theirs / mine, f"{mine:.3f} against {theirs:.2f} µs an atom", least=target)


def two_threads() -> None:
    print("The gain from a second thread, as a share of a plain compute loop's gain")
    if usable_cpus() < 2:
        print("  skipped: this process has one CPU")
        return
    cases = {
        "4,000 frames of water": workloads.water(4000),
        "one frame of 648,000 atoms": workloads.water(1, 15),
    }
    for name, frames in cases.items():
        ours = [partial(neighbor_stats, frames, CUTOFF, threads=threads) for threads in (1, 2)]
        require_equal(name, [side() for side in ours])
        controls = partial(_loops, 1), partial(_loops, 2), partial(_twice_at_once, ours[0])
        one, two, loop_one, loop_two, twice = median_times(*ours, *controls, rounds=31)
        gain, loop, apart = one / two, loop_one / loop_two, 2 * one / twice
        detail = f"{gain:.2f} times against {loop:.2f}; two separate calls at once gain {apart:.2f}"
        report(name, gain / loop, detail, least=0.9)


def _twice_at_once(call: Callable[[], object]) -> None:
    """The most that this machine allows: two CPUs may share a core's vector units, or its memory bus."""
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(call)
        call()
        other.result()


def _peer(frames: Frames) -> Answer:
    return vesin_answer(each_frame(frames), frames.type_names, CUTOFF)


def _loops(threads: int) -> None:
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(_loop, [80_000_000 // threads] * threads))


@numba.njit(nogil=True)
def _loop(steps: int) -> float:
    total = 0.0
    for step in range(steps):
        total += (step + 1.0) ** 0.5
    return total
