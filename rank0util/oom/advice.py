"""What a log shows about an out-of-memory error, and what to try because of it."""

import re
from dataclasses import dataclass

from rank0util.oom.logs import OomReport
from rank0util.oom.rules import RULES

_SMALLER = "Use a smaller batch. rank0util.BatchExecutor finds one that fits."
_ONCE = "If every rank scans or loads the same data, do that once with @rank0util.on_rank0."
_GENERAL = {
    "host": ["Ask for more memory, or run fewer ranks or DataLoader workers on each node."],
    "shm": [
        "Enlarge /dev/shm: `docker run --shm-size`, or a memory-backed emptyDir in Kubernetes.",
        "Use fewer DataLoader workers, or a lower prefetch_factor.",
    ],
}
_SAVING = re.compile(r", in _?(?:\w*save\w*|\w*state_dict|dump_checkpoint)$|torch\.save\(", re.MULTILINE)
_COLLECTIVE = re.compile(r"distributed_c10d\.py|c10d_logger\.py")
_GIB = 2**30
_CONTEXT = 2 * _GIB
"""More than a process's own context and libraries take outside PyTorch's allocator."""


@dataclass(frozen=True)
class Explanation:
    """Sentences for a person."""

    facts: list[str]
    advice: list[str]


def explain(report: OomReport) -> Explanation:
    """Only the advice that fits the circumstances of `report`."""
    facts, advice, memory = [], [], report.match.memory
    if report.ranks:
        ranks = sorted(report.ranks)
        more = f" and {len(ranks) - 16} more" * (len(ranks) > 16)
        facts.append(f"It happened on rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:16]))}{more}.")
    if report.survived:
        facts.append("The job carried on afterwards, so this may not be what ended it.")
    figures = _from_figures(report.text) if memory == "device" else None
    if figures:
        facts += figures.facts
        advice += figures.advice
    else:
        advice += [rule.advice for rule in RULES if rule.name == report.match.rule and rule.advice]
    # With such a cause, a smaller batch is no remedy.
    explained = bool(figures and figures.advice)
    if _SAVING.search(report.traceback) and memory != "shm":
        facts.append("It happened while saving.")
        advice.append(
            "Save each rank's shard with torch.distributed.checkpoint, and free the gradients first."
            if memory == "host"
            else "Gather the state on the CPU, or save each rank's shard with torch.distributed.checkpoint."
        )
        explained = True
    elif memory == "device" and (_COLLECTIVE.search(report.traceback) or "collective" in report.match.rule):
        facts.append("It happened in a collective.")
        advice.append("Call torch.cuda.set_device(local_rank) before the first collective.")
        advice.append("Collectives allocate outside PyTorch's cache: empty that cache before the first one.")
        explained = True
    if memory == "device" and not figures:
        advice.append(
            "Check that each rank uses its own device, and that nothing else holds it (`nvidia-smi`)."
        )
    advice += _GENERAL.get(str(memory), [])
    if not explained and memory != "shm":
        advice.append(_SMALLER)
        if memory and not report.progress_before and not (figures and not report.ranks):
            advice.append(_ONCE)
    return Explanation(facts, advice)


def _from_figures(message: str) -> Explanation | None:
    """From the amounts that PyTorch's allocator reports, in its old wording or its new one."""
    total = _amount(message, r"total capaci?ty of {}", r"{} total capacity")
    allocated = _amount(message, r"{} is allocated by", r"{} already allocated")
    if total is None or allocated is None:
        return None
    asked = _amount(message, r"ried to allocate {}") or 0
    free = _amount(message, r"{} (?:is )?free")
    reserved = _amount(message, r"{} reserved in total")
    idle = reserved - allocated if reserved else _amount(message, r"{} is reserved by PyTorch but") or 0
    own = _amount(message, r"this process has {}")
    others = 0 if free is None else total - free - (own or allocated + idle)
    facts, advice = [], []
    if asked > total:
        facts.append(f"One allocation of {_gib(asked)} is more than the whole device, {_gib(total)}.")
        advice.append("Look for a tensor that grows with the square of a size, or use a much smaller batch.")
        return Explanation(facts, advice)
    if others > max(total / 10, 0 if own else _CONTEXT):
        who = "Other processes hold" if own else "Other processes, or libraries other than PyTorch, hold"
        facts.append(f"{who} {_gib(others)} of the device's {_gib(total)}.")
        advice.append("Give each rank its own device, and end whatever else uses it (`nvidia-smi`).")
    if idle > allocated / 5 and idle + (free or 0) > asked and idle > total / 20:
        facts.append(
            f"{_gib(idle)} is reserved but unallocated, beside {_gib(allocated)} in use: fragmentation."
        )
        advice.append("Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.")
    if not facts:
        facts.append(
            f"Its tensors take {_gib(allocated)} of {_gib(total)}, and it asked for {_gib(asked)} more."
        )
    return Explanation(facts, advice)


def _amount(message: str, *wordings: str) -> float | None:
    """In bytes."""
    for wording in wordings:
        if found := re.search(wording.format(r"\b(\d{1,20}(?:\.\d+)?) (bytes|[KMGT]iB)"), message[:4000]):
            return float(found[1]) * 1024.0 ** "bKMGT".index(found[2][0])
    return None


def _gib(amount: float) -> str:
    return f"{amount / _GIB:.2f} GiB"
