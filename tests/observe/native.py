"""Building small C programs and libraries."""

import subprocess
from pathlib import Path

from rank0util.observe import journal

SOURCES = sorted(Path(journal.__file__).with_name("native").glob("*.c"))


def build(source, target, *flags):
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(
        ["cc", "-w", "-xc", "-", "-o", target, *flags], input=source.encode(), check=True, timeout=60
    )
    return Path(target).absolute()


def build_library(source, target, *flags):
    return build(source, target, "-shared", "-fPIC", *flags)
