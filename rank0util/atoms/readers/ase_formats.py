"""The formats that ASE parses for us, with what its readers would invent taken out again."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rank0util.atoms.readers.ase_structures import program_of, structures_in
from rank0util.atoms.readers.cells import ASK_FOR_CELL, NO_CELL
from rank0util.atoms.readers.lammps_dump import units_of_style
from rank0util.atoms.readers.names import describe_start
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.runs import RunReader, named
from rank0util.atoms.readers.sources import Source, library_errors
from rank0util.atoms.readers.structures import Structure, from_atoms
from rank0util.atoms.readers.units import FIXED
from rank0util.base.errors import DatasetError
from rank0util.base.extras import require
from rank0util.scan import netcdf3

_NEVER = ("bundletrajectory", "db", "mysql", "postgresql", "traj")
"""ASE formats that may unpickle, write or connect. Real databases and trajectories were told by magic."""
_FULL = 0.99
"""The occupancy of a site that a refinement found to be full."""
_CONVERT = "Convert it to extended xyz"
_REFUSED = {
    "cp2k-dcd": rb"",
    "lammps-dump-binary": rb"",
    "lammps-dump-text": rb"",
    "cp2k-restart": rb"(?im)^\s*(UNIT\s+(?!angstrom)|SCALED\s*($|T|\.T|Y)|PERIODIC\s+(?!XYZ))",
    "gaussian-in": rb"(?i)\bunits?\s*[=(]\s*\(?[^)\s]*\b(au|bohr)",
    "nwchem-in": rb"(?im)^\s*(system\s+(surface|polymer)|"
    rb"geometry\b.*\b(au|a\.u\.|bohr|atomic|nm|nanometers?|pm|picometers?))(\s|$)",
    "turbomole": rb"(?m)^\s*\$periodic\s+[123]",
}
"""For each format, a pattern for the files whose types, units or periodic axes ASE would ignore or guess."""
_AS_STORED = ("runnerdata", "lammps-data", "netcdftrajectory")
"""Formats without fixed units. ASE converts all others to Å and eV."""
_BY_CONTENT = {
    "lammps-data": re.compile(rb"(?m)^\s*\d+\s+atom types\b"),
    "runnerdata": re.compile(rb"\A\s*begin\b.*\n(?:.*\n){0,10}atom\s"),
}
"""ASE tells these by their names alone."""
_PDB_WITHOUT_ELEMENT = re.compile(rb"(?m)^(ATOM  |HETATM)(?!.{70} ?[A-Za-z]).*\n")


def ase_format(source: Source, head: bytes) -> str:
    formats = require("ase.io.formats", extra="formats", purpose=f"Reading {source.name}")
    try:
        found = (name for name, pattern in _BY_CONTENT.items() if pattern.search(head[:4096]))
        form = next(found, None) or program_of(head[:65536]) or formats.filetype(source.files[0])
    except formats.UnknownFileTypeError:
        form = None
    if form not in formats.ioformats:  # Some of ASE's patterns end in a space, which our copy has lost.
        spaced = head[:65536].replace(b"\n", b" \n")
        form = next((name for name, each in formats.ioformats.items() if each.match_magic(spaced)), None)
    if form in _NEVER or form not in formats.ioformats:
        raise DatasetError(f"{source.name} is in no format that is known{describe_start(head)}")
    if form in _REFUSED and re.search(_REFUSED[form], head):
        raise DatasetError(
            f"{source.name} is a {form} file whose types, units or cell ASE would misread. {_CONVERT}"
        )
    return str(form)


def ase_reader(form: str, head: bytes) -> RunReader:
    return RunReader(_AseFile(form, head).structures)


class _AseFile:
    def __init__(self, form: str, head: bytes) -> None:
        self._format, self._head = form, head

    def structures(self, source: Source, options: ReadOptions) -> Iterator[Structure]:
        form, path = self._format, source.files[0]
        ase_io = require("ase.io", extra="formats", purpose=f"Reading {source.name}")
        with library_errors(f"{source.name} (as ASE's format {form})"):
            arguments: dict[str, Any] = {"store_tags": True} if form == "cif" else {}
            if form == "runnerdata":
                units = require("ase.io.runner.runneratoms", extra="formats", purpose=source.name).Units
                arguments = {"input_units": units.ASE, "output_units": units.ASE}
            if self._head.startswith(netcdf3.MAGIC):
                netcdf3.check_length(path)
            numbered = self._numbers_types(path)
            for atoms in structures_in(ase_io, path, form, **arguments):
                if len(atoms) == 0:  # What several of ASE's readers make of a file in another format.
                    raise DatasetError(f"{source.name} has no atoms when it is read as ASE's format {form}")
                yield self._as_stored(atoms, path, numbered, options)

    def _numbers_types(self, path: str) -> bool:
        """Whether the file has type numbers, which ASE takes for atomic numbers. Raises ValueError."""
        if self._format == "netcdftrajectory":
            with require("netCDF4", extra="formats", purpose="Reading NetCDF").Dataset(path) as file:
                if not {"atom_types", "type", "Z"} & file.variables.keys():
                    raise ValueError(f"this Amber trajectory has no types; its topology does. {_CONVERT}")
                return "Z" not in file.variables and getattr(file, "program", "") != "ASE"
        return False

    def _units(self) -> dict[str, str]:
        if self._format == "lammps-data" and (style := re.match(rb".*\bunits = (\w+)", self._head)):
            return units_of_style(style[1].decode())
        return {} if self._format in _AS_STORED else dict(FIXED)

    def _as_stored(self, atoms: Any, path: str, numbered: bool, options: ReadOptions) -> Structure:
        form, structure = self._format, from_atoms(atoms)
        structure.values[1:] = [self._units()] if form == "cif" else [*structure.values[1:], self._units()]
        if form == "cube":
            if options.cell is None:
                raise ValueError(
                    f"a cube file does not say whether its box is a periodic cell. {ASK_FOR_CELL}"
                )
            structure = structure._replace(cell=options.cell, pbc=options.cell != NO_CELL)
        if form == "proteindatabank" and np.allclose(atoms.cell.lengths(), 1):  # the format's word for none
            structure = structure._replace(pbc=False)
        if form in ("eon", "sys") and atoms.cell.rank == 3:  # eOn and Qbox know only periodic cells.
            structure = structure._replace(pbc=True)
        if numbered or (form == "lammps-data" and not _masses_are_elements(atoms)):
            return structure._replace(numbers=named(atoms.arrays.get("type", atoms.numbers), options))
        if form == "gromacs" or (form == "proteindatabank" and _PDB_WITHOUT_ELEMENT.search(self._head)):
            return structure._replace(numbers=atoms.arrays["atomtypes"])
        if form == "gromos":  # ASE takes the first letters of each atom's name for an element.
            return structure._replace(numbers=_gromos_names(path))
        if "dlp4_labels" in atoms.arrays:
            return structure._replace(
                numbers=np.char.add(atoms.get_chemical_symbols(), atoms.arrays["dlp4_labels"])
            )
        if form == "gpumd":
            if not _masses_are_elements(atoms):
                raise ValueError(f"its types are numbers, and its masses are no element's. {_CONVERT}")
            flags = self._head.split(b"\n", 2)[1].split()[:3]  # ASE takes the text "0" for true.
            return structure._replace(pbc=[bool(int(flag)) for flag in flags])
        if form in ("cp2k-restart", "octopus-in") and not atoms.numbers.all():
            raise ValueError(f"some of its kinds are not named for elements. {_CONVERT}")
        if any(len(site) > 1 or min(site.values()) < _FULL for site in _occupancies(atoms)):
            raise ValueError(
                "a site is partly occupied, or shared by several elements. Order the structure first"
            )
        return structure


def _masses_are_elements(atoms: Any) -> bool:
    standard = type(atoms)(atoms.numbers).get_masses()
    return bool(atoms.has("masses") and np.allclose(atoms.get_masses(), standard, rtol=0.005))


def _occupancies(atoms: Any) -> list[dict[str, float]]:
    """One that is not known counts as full."""
    sites = [
        *atoms.info.get("occupancy", {}).values(),
        *({"": each} for each in atoms.arrays.get("occupancy", ()) if each),
    ]
    return [
        {name: share if isinstance(share, int | float) else 1 for name, share in site.items()}
        for site in sites
    ]


def _gromos_names(path: str) -> list[str]:
    block = Path(path).read_text().partition("POSITION\n")[2].partition("\nEND")[0]
    return [line.split()[2] for line in block.splitlines() if line and line[0] != "#"]
