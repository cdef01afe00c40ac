"""Print the page of out-of-memory rules: python docs/oom_rules.py > docs/oom-rules.md"""

from rank0util.oom import OomRule, vocabulary
from rank0util.oom.rule import phrases
from rank0util.oom.rules import RULES

INTRODUCTION = """\
# Out-of-memory rules

<!-- Generated: python docs/oom_rules.py > docs/oom-rules.md -->

These are the rules of [`classify_oom`](oom.md). The first that matches decides. Patterns are regular
expressions and ignore case; names in capitals stand for the [shared wordings](#shared-wordings) below. A
source shows one of a rule's wordings. No device message has been reproduced on an accelerator.

The rules follow each vendor's naming scheme, so they match many wordings that they do not list. These were
searched for reports of a failed allocation:

| Software | Searched |
| --- | --- |
| PyTorch with inductor: 2.13 for the CPU, 2.14.1 for CUDA 13 and macOS | The wheels' strings and sources |
| NCCL 2.30, NVSHMEM 3.4, cuDNN 9.24, CUDA 13, Triton 3.8, cuEquivariance 0.14, Warp 1.20, CuPy 14.3 | Same |
| DeePMD-kit 3.2, XLA (jaxlib 0.10 and its CUDA plugin 0.12), MindSpore 2.10's own libraries | Same |
| Slurm 22.05, Grid Engine 8.1.9 | The strings of Debian's builds |
| ROCm, XPU, TPUs, Neuron, PBS, LSF | No build: status names, documentation and public reports |

A message that names neither memory nor its library matches no rule. Nor does a kernel that needs more
registers or on-chip memory than the GPU has, since no batch size changes that.

| Rule | Vendor | Memory | Certain | Retryable | Patterns | Example | Source |
| --- | --- | --- | --- | --- | --- | --- | --- |"""

SHARED = {name: value for name, value in vars(vocabulary).items() if name.isupper() and name[0] != "_"}


def code(pattern: str) -> str:
    for name, value in sorted(SHARED.items(), key=lambda item: -len(item[1])):  # One may hold another.
        if isinstance(value, str) and pattern != value:
            pattern = pattern.replace(value, name)
    return "`" + pattern.replace("|", "\\|") + "`"


def abridged(patterns: tuple[str, ...]) -> str:
    names = []
    for name, value in SHARED.items():
        group = value if isinstance(value, tuple) else (value,)
        if set(group) <= set(patterns):
            names.append(name)
            patterns = tuple(pattern for pattern in patterns if pattern not in group)
    return ", ".join([*names, *map(code, patterns)])


def row(rule: OomRule) -> str:
    patterns = abridged(phrases(rule))
    for word, pattern in (("near", rule.near), ("unless near", rule.unless)):
        patterns += f"; {word} {abridged((pattern,))}" if pattern else ""
    source = rule.source
    if source.startswith("https://github.com/"):
        source = f"[{'/'.join(source.split('/')[3:5])}]({source})"
    flags = ["yes" if flag else "no" for flag in (rule.certain, rule.retryable)]
    example = f"`` {rule.example} ``" if "`" in rule.example else f"`{rule.example}`"
    cells = [f"`{rule.name}`", rule.vendor, rule.memory or "none", *flags, patterns, example, source]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    print(INTRODUCTION, *map(row, RULES), sep="\n")
    print("\n## Shared wordings\n")
    print("A message that holds one of DEVICE_DEAD or PROCESS_ENDED is never retryable.")
    print("A line that holds LOCKED_MEMORY or RECOVERED matches no rule.\n")
    print("| Name | Patterns |\n| --- | --- |")
    for name, value in SHARED.items():
        print(f"| {name} | {', '.join(map(code, value if isinstance(value, tuple) else (value,)))} |")


if __name__ == "__main__":
    main()
