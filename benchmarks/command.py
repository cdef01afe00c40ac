"""The whole `neighbor-stat` command against DeePMD-kit's, and the cost of the first run's compilation."""

import os
import re
import sys
from pathlib import Path

import workloads
from datasets import write_deepmd
from measure import report, require_equal, run_process

DP = Path(__file__).parents[1] / ".venv-deepmd" / "bin" / "dp"


def against_deepmd(folder: Path) -> None:
    data, what = (
        workloads.REAL_WATER,
        "DeePMD-kit's water example",
    )
    if not data.is_dir():
        data, what = write_deepmd(folder / "water", workloads.water(400), systems=4), "400 frames of water"
    print(f"The neighbor-stat command on {what}, against dp --pt neighbor-stat")
    flags = ["neighbor-stat", "-s", data, "-r", "6", "-t", "O", "H"]
    command = [sys.executable, "-m", "rank0util", *flags, "--no-cache"]
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(folder / "kernel"), "XDG_CACHE_HOME": str(folder)}
    first, *later = (run_process(*command, env=environment) for _ in range(6))
    ours = min(later, key=lambda run: run.seconds)
    print(f"  compiling the kernel adds {first.seconds - ours.seconds:.1f} s to the first run")
    if not DP.exists():
        print(f"  skipped: ours takes {ours.seconds:.2f} s, but there is no {DP}")
        return
    theirs = run_process(DP, "--pt", *flags)
    require_equal("neighbor-stat", [re.findall(r"m.._nbor_....: .*", run.output) for run in (ours, theirs)])
    detail = f"{ours.seconds:.2f} against {theirs.seconds:.1f} s"
    report("times as fast", theirs.seconds / ours.seconds, detail, least=30)
    detail = f"{ours.mebibytes:.0f} against {theirs.mebibytes:.0f} MiB"
    report("share of its peak memory", ours.mebibytes / theirs.mebibytes, detail, most=0.33)
