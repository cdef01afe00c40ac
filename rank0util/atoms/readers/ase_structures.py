"""Every structure of a file that ASE parses, or an error.

Left to themselves, some of its readers wait for ever at the end of a file that is cut short, others take
half a structure for the whole, and others return the first of several or merge them.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_BRACKETS = {
    "dmol-car": (rb"!DATE", rb"end"),
    "gromos": (rb"POSITION", rb"END"),
    "mol": (rb".{33} V[23]000", rb"M +END"),
    "proteindatabank": (rb"MODEL\b", rb"END"),
    "res": (rb"CELL\b", rb""),
    "runnerdata": (rb"\s*begin\b", rb"\s*end\b"),
    "sdf": (rb".{33} V[23]000", rb"M +END|\$\$\$\$"),
    "turbomole": (rb"\s*\$coord\b", rb"\s*\$"),
}
"""For each format, how the line that opens a structure starts, and how one that closes it does."""
_LOOSE_GEOMETRY = re.compile(r"(?m)^[ \t]*geometry.*\n(?:[ \t]*\S.*\n)*(?![ \t]*\S.*\n)(?!(?<=end\n)\n)")
"""In such an NWChem input, ASE's own pattern backtracks for ever."""
_MOST_READS_AT_THE_END = 1000


def structures_in(ase_io: Any, path: str, form: str, **arguments: Any) -> Iterator[Any]:
    """As `ase.Atoms`. Raises ValueError, or whatever ASE does."""
    traits = ase_io.formats.ioformats[form]
    if (
        form in _BRACKETS
        and (count := _closed_structures(path, form)) > 1
        and traits.single
        and form != "sdf"
    ):
        raise ValueError(f"it holds {count:,} structures, and ASE reads only files of one. Split it")
    if form == "nwchem-in" and _LOOSE_GEOMETRY.search(Path(path).read_text()):
        raise ValueError("ASE needs a line `end`, and then an empty line, after the geometry")
    with io.BufferedReader(_EndingFile(path)) as binary:
        file = binary if traits.isbinary else io.TextIOWrapper(binary)
        for record in _sdf_records(file) if form == "sdf" else [file if traits.acceptsfd else path]:
            # Unless it is told not to, ASE broadcasts what it reads over MPI.
            yield from ase_io.iread(
                record, ":", form, parallel=False, do_not_split_by_at_sign=True, **arguments
            )


class _EndingFile(io.FileIO):
    _reads_at_the_end = 0

    def readinto(self, buffer: Any) -> int | None:
        size = super().readinto(buffer)
        self._reads_at_the_end = 0 if size else self._reads_at_the_end + 1
        if self._reads_at_the_end > _MOST_READS_AT_THE_END:
            raise ValueError("it ends before all that this format needs")
        return size


def _closed_structures(path: str, form: str) -> int:
    opens, closes = (re.compile(pattern, re.IGNORECASE) for pattern in _BRACKETS[form])
    count = open_since = 0
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if opens.match(line):
                count, open_since = count + 1, number
            elif open_since and closes.match(line):
                open_since = 0
    if open_since:
        raise ValueError(f"it ends within the structure of line {open_since}")
    return count


def _sdf_records(file: Any) -> Iterator[io.StringIO]:
    lines: list[str] = []
    for line in file:
        lines.append(line)
        if line.startswith("$$$$"):
            yield io.StringIO("".join(lines))
            lines = []
    if any(map(str.strip, lines)):
        yield io.StringIO("".join(lines))
