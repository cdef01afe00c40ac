"""Every structure of a file that ASE parses, or an error.

Left to themselves, some of its readers wait for ever at the end of a file that is cut short, others take
half a structure for the whole, and others return the first of several or merge them. So what they return is
held against what the file's own marks say.
"""

import io
import mmap
import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from rank0util.atoms.readers.text import CutError


class _Marks(NamedTuple):
    """Patterns for the start of a line, in any letter case. An empty one is not looked for."""

    opens: bytes = b""
    """Once for each structure."""
    closes: bytes = b""
    """After the last of those."""
    atoms: bytes = b""
    """Captures the number of atoms."""


_STRUCTURES = {
    "abinit-in": _Marks(rb" *natom\b"),
    "castep-cell": _Marks(rb" *%block +positions_(frac|abs)$", rb" *%endblock"),
    "castep-geom": _Marks(rb".*<-- E$", rb".*<-- F\s*\Z"),
    "castep-md": _Marks(rb".*<-- E$", rb".*<-- F\s*\Z"),
    "cif": _Marks(rb" *_cell[._]length_a\b"),
    "crystal": _Marks(rb" *[0-3] +\d +\d\b(?!\.)"),
    "dlp4": _Marks(atoms=rb"\A.*\n *\d+ +\d+ +(\d+)"),
    "dmol-arc": _Marks(rb"!DATE", rb"end\s*\Z"),
    "dmol-car": _Marks(rb"!DATE", rb"end"),
    "dmol-incoor": _Marks(rb"\$coordinates", rb"\$end"),
    "eon": _Marks(rb"Coordinates of Component +1$", rb" *(\S+ +){4}\d+\s*\Z"),
    "gen": _Marks(rb" *\d+ +[CSFH]$"),
    "gromacs": _Marks(atoms=rb"\A.*\n *(\d+)$"),
    "gromos": _Marks(rb"POSITION", rb"END\s*\Z"),
    "jsv": _Marks(rb"asymmetric_unit_cell"),
    "lammps-data": _Marks(rb"[ \t]*\d+[ \t]+atoms\b", atoms=rb"[ \t]*(\d+)[ \t]+atoms\b"),
    "magres": _Marks(rb"[\[<]atoms[\]>]"),
    "mol": _Marks(rb".{33} V[23]000", rb"M +END"),
    "nwchem-in": _Marks(rb" *geometry\b"),
    "onetep-in": _Marks(rb" *%block +positions_(frac|abs)$"),
    "proteindatabank": _Marks(rb"MODEL\b", rb"END.*\n(?!CRYST1)"),
    "res": _Marks(rb"CELL\b", rb"END|HKLF"),
    "rmc6f": _Marks(rb"Atoms:", atoms=rb"Number of atoms: *(\d+)"),
    "runnerdata": _Marks(rb"[ \t]*begin\b", rb"[ \t]*end\b"),
    "sdf": _Marks(rb".{33} V[23]000", rb"M +END|\$\$\$\$"),
    "struct": _Marks(rb".*MODE OF CALC"),
    "turbomole": _Marks(rb" *\$coord\b", rb" *\$"),
    "vasp": _Marks(rb"[ \t]*\d[\d \t]*(?:!.*)?\n[ \t]*[sdck][a-z ]*$"),
    "xsf": _Marks(rb" *(?:PRIMCOORD|ATOMS)\b"),
}
_RUNS = {
    "abinit-out": _Marks(rb"\.Version .* of ABINIT", rb" *Calculation completed"),
    "aims-output": _Marks(rb" *Invoking FHI-aims", rb" *Have a nice day"),
    "castep-castep": _Marks(rb" \| +CCC +AA +SSS", rb"Total time|Finalisation time"),
    "espresso-out": _Marks(rb" *Program PWSCF", rb" *JOB DONE"),
    "gamess-us-out": _Marks(rb" *EXECUTION OF GAMESS BEGUN", rb" *EXECUTION OF GAMESS TERMINATED"),
    "gaussian-out": _Marks(rb" Entering Gaussian System", rb" (Normal|Error) termination"),
    "gpaw-out": _Marks(rb"  ___ ___ ___ _ _ _", rb"Timing:"),
    "nwchem-out": _Marks(rb" *Northwest Computational Chemistry", rb" *Total times"),
    "orca-output": _Marks(rb" *\* O   R   C   A \*", rb".*ORCA TERMINATED NORMALLY"),
    "vasp-xml": _Marks(rb".*<modeling>", rb" *</modeling>"),
}
"""For a program's log, the marks of a whole run."""
_OF_ONE_SYSTEM = ("castep-geom", "castep-md", "dlp-history")
_READS_EVERY_RUN = ("espresso-out", "gaussian-out", "gpaw-out", "nwchem-out")
_ENDS_WITH_A_BLANK_LINE = ("castep-geom", "castep-md", "nwchem-in")
_LEFT_AS_THEY_END = ("gaussian-in", "gpw", "netcdftrajectory", "abinit-gsr")
_LOOSE_GEOMETRY = re.compile(rb"(?m)^[ \t]*geometry.*\n(?:[ \t]*\S.*\n)*(?![ \t]*\S.*\n)(?!(?<=end\n)\n)")
"""In such an NWChem input, ASE's own pattern backtracks for ever."""
_LAST_GAUSSIAN_ATOM = re.compile(rb"\n *[A-Za-z]\S*( +[-.\d]+){3}\n\Z")
_MOST_READS_AT_THE_END = 1000


def structures_in(ase_io: Any, path: str, form: str, **arguments: Any) -> Iterator[Any]:
    """As `ase.Atoms`. A text file at `path` is our own copy. Raises `CutError`, or whatever ASE does."""
    if form in _RUNS:
        yield from _of_runs(ase_io, path, form)
        return
    if form not in _LEFT_AS_THEY_END and not os.path.islink(path):
        _end_plainly(path, blank_line=form in _ENDS_WITH_A_BLANK_LINE)
    structures, atoms = _declared(path, form)
    if structures > 1 and ase_io.formats.ioformats[form].single and form != "sdf":
        raise ValueError(f"it holds {structures:,} structures, and ASE reads only files of one. Split it")
    found, kinds = 0, set()
    for each in _parsed(ase_io, path, form, **arguments):
        if atoms not in (None, len(each)):
            raise ValueError(f"it has {len(each):,} of the {atoms:,} atoms that it should have")
        if form == "cif":
            _check_formula(each)
        if form in _OF_ONE_SYSTEM:
            kinds.add((len(each), *sorted(getattr(each.calc, "results", ()))))
            if len(kinds) > 1:
                raise ValueError(f"frame {found} lacks atoms or results that the first has. Is it cut?")
        found += 1
        yield each
    if found < structures:
        raise ValueError(
            f"it holds {structures:,} structures, of which ASE finds {found:,}. Is it cut, or several files?"
        )


def program_of(head: bytes) -> str | None:
    """The format of a program's log. ASE takes most files called .out for Quantum ESPRESSO's."""
    return next((form for form, marks in _RUNS.items() if _lines(marks.opens).search(head)), None)


def _of_runs(ase_io: Any, path: str, form: str) -> Iterator[Any]:
    with _mapped(path) as text:
        starts = [match.start() for match in _lines(_RUNS[form].opens).finditer(text)]
        finished = _lines(_RUNS[form].closes).search(text, max(starts, default=0)) is not None
        last_step = text.rfind(b"</calculation>\n")
    if len(starts) > 1 and form not in _READS_EVERY_RUN:
        raise ValueError(f"it holds {len(starts):,} runs, and ASE reads only files of one. Split it")
    if finished:
        yield from _parsed(ase_io, path, form)
        return
    if not starts and next(_parsed(ase_io, path, form), None) is None:
        raise ValueError("it holds no structure in that format, and no other is recognised")
    cut = CutError("it ends before its run did")
    try:
        if form == "vasp-xml" and last_step > 0:
            os.truncate(path, last_step + len(b"</calculation>\n"))
            yield from _parsed(ase_io, path, form)
        else:  # The last step may lack some of its results.
            yield from (step for step, _ in pairwise(_parsed(ase_io, path, form)))
    except Exception as error:
        raise cut from error
    raise cut


def _parsed(ase_io: Any, path: str, form: str, **arguments: Any) -> Iterator[Any]:
    traits = ase_io.formats.ioformats[form]
    with io.BufferedReader(_EndingFile(path)) as binary:
        file = binary if traits.isbinary else io.TextIOWrapper(binary, encoding="utf-8")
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


def _mapped(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _lines(pattern: bytes) -> re.Pattern[bytes]:
    return re.compile(b"^(?:%b)" % pattern, re.IGNORECASE | re.MULTILINE)


def _end_plainly(path: str, *, blank_line: bool) -> None:
    """Some of ASE's readers choke on blank lines at the end, and some drop what no blank line follows."""
    with _mapped(path) as text:
        end = len(text)
        while text[end - 2 : end] == b"\n\n":
            end -= 1
    with open(path, "r+b") as file:
        file.truncate(file.seek(end))
        file.write(b"\n" * blank_line)


def _declared(path: str, form: str) -> tuple[int, int | None]:
    """How many structures the file marks, and how many atoms."""
    opens, closes, atoms = _STRUCTURES.get(form, _Marks())
    with _mapped(path) as text:
        if form == "nwchem-in" and _LOOSE_GEOMETRY.search(text):
            raise ValueError("ASE needs a line `end`, and then an empty line, after the geometry")
        if form == "gaussian-in" and _LAST_GAUSSIAN_ATOM.search(text):
            raise ValueError("no empty line follows its last atom, so it may be cut")
        ends = [match.end() for match in _lines(opens).finditer(text)] if opens else []
        if ends and closes and not _lines(closes).search(text, ends[-1]):
            raise ValueError("it ends within its last structure")
        counts = _lines(atoms).findall(text) if atoms else []
    return len(ends), int(counts[0]) if counts else None


def _check_formula(atoms: Any) -> None:
    """A CIF marks no end, but its formula says what it should hold. X-rays often find no hydrogen."""
    words = str(atoms.info.get("_chemical_formula_sum", "")).split()
    matches = [match for word in words if (match := re.fullmatch(r"([A-Z][a-z]?)(\d*)", word))]
    if len(matches) < len(words):
        return
    found = Counter(atoms.get_chemical_symbols())
    units = {
        found[match[1]] / int(match[2] or 1)
        for match in matches
        if match[1] not in ("H", "D") and match[2] != "0"
    }
    if len(units) > 1 or min(units, default=1) < 1:
        raise ValueError(f"its formula is {' '.join(words)}, but its sites make {dict(found)}. Is it cut?")


def _sdf_records(file: Any) -> Iterator[io.StringIO]:
    lines: list[str] = []
    for line in file:
        lines.append(line)
        if line.startswith("$$$$"):
            yield io.StringIO("".join(lines))
            lines = []
    if any(map(str.strip, lines)):
        yield io.StringIO("".join(lines))
