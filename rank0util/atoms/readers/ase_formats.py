"""The formats that ASE parses for us, with what its readers would invent taken out again."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from rank0util.atoms.readers.ase_structures import structures_in
from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.keys import KeyChooser
from rank0util.atoms.readers.names import describe_start
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection, pick
from rank0util.atoms.readers.sources import Part, Source, library_errors
from rank0util.atoms.readers.structures import Structure, StructureReader, from_atoms
from rank0util.base.errors import DatasetError
from rank0util.base.extras import require

_NEVER = ("bundletrajectory", "db", "mysql", "postgresql", "traj")
"""ASE formats that may unpickle, write or connect. Real databases and trajectories were told by magic."""
_CONVERT = "Convert it to extended xyz"
_REFUSED = {
    "cp2k-dcd": rb"",
    "lammps-dump-binary": rb"",
    "cp2k-restart": rb"(?im)^\s*(UNIT\s+(?!angstrom)|SCALED\s*($|T|\.T|Y)|PERIODIC\s+(?!XYZ))",
    "gaussian-in": rb"(?i)\bunits?\s*[=(]\s*\(?[^)\s]*\b(au|bohr)",
    "nwchem-in": rb"(?im)^\s*(system\s+(surface|polymer)|"
    rb"geometry\b.*\b(au|a\.u\.|bohr|atomic|nm|nanometers?|pm|picometers?))(\s|$)",
    "turbomole": rb"(?m)^\s*\$periodic\s+[123]",
}
"""For each format, a pattern for the files whose types, units or periodic axes ASE would ignore or guess."""
_NOTES = {
    "runnerdata": "n2p2 and RuNNer files declare no units, so the numbers are taken as stored",
    "lammps-dump-text": "LAMMPS files are taken as stored, whatever their units style",
    "lammps-data": "LAMMPS files are taken as stored, whatever their units style, and data files as periodic",
    "cube": "a cube file does not say whether its box is periodic, and is taken to be",
    "gromos": "the elements are guessed from the atoms' names",
}
_LAMMPS_DATA = re.compile(rb"(?m)^\s*\d+\s+atom types\b")
_PDB_WITHOUT_ELEMENT = re.compile(rb"(?m)^(ATOM  |HETATM)(?!.{70} ?[A-Za-z]).*\n")


def ase_format(source: Source, head: bytes) -> str:
    formats = require("ase.io.formats", extra="formats", purpose=f"Reading {source.name}")
    try:
        form = "lammps-data" if _LAMMPS_DATA.search(head[:4096]) else formats.filetype(source.files[0])
    except formats.UnknownFileTypeError:
        form = None
    if form in _NEVER or form not in formats.ioformats:
        raise DatasetError(f"{source.name} is in no format that is known{describe_start(head)}")
    if form in _REFUSED and re.search(_REFUSED[form], head):
        raise DatasetError(
            f"{source.name} is a {form} file whose types, units or cell ASE would misread. {_CONVERT}"
        )
    return str(form)


class AseReader:
    def __init__(self, form: str, head: bytes) -> None:
        self._format, self._head = form, head

    def count(self, source: Source) -> int:
        return sum(1 for _ in self._structures(source, ReadOptions()))

    def split(self, source: Source, part_bytes: int, threads: int) -> list[Part]:
        return []

    def read(self, source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
        reader = StructureReader(source.name, KeyChooser(options))
        for block in reader.blocks(pick(self._structures(source, options), select)):
            if self._format in _NOTES:
                block.notes = [*block.notes, _NOTES[self._format]]
            yield block

    def _structures(self, source: Source, options: ReadOptions) -> Iterator[Structure]:
        form, path = self._format, source.files[0]
        ase_io = require("ase.io", extra="formats", purpose=f"Reading {source.name}")
        with library_errors(f"{source.name} (as ASE's format {form})"):
            arguments = {}
            if form == "runnerdata":
                units = require("ase.io.runner.runneratoms", extra="formats", purpose=source.name).Units
                arguments = {"input_units": units.ASE, "output_units": units.ASE}
            numbered = self._numbers_types(path)
            for atoms in structures_in(ase_io, path, form, **arguments):
                if len(atoms) == 0:  # What several of ASE's readers make of a file in another format.
                    raise DatasetError(f"{source.name} has no atoms when it is read as ASE's format {form}")
                yield self._as_stored(atoms, numbered, options)

    def _numbers_types(self, path: str) -> bool:
        """Whether the file has type numbers, which ASE takes for atomic numbers. Raises ValueError."""
        if self._format == "lammps-dump-text":
            header = re.search(rb"ITEM: ATOMS(.*)", self._head)
            columns = header[1].split() if header else []
            if b"element" not in columns and b"type" not in columns:
                raise ValueError("the dump has neither a column `type` nor a column `element`")
            return b"element" not in columns
        if self._format == "netcdftrajectory":
            with require("netCDF4", extra="formats", purpose="Reading NetCDF").Dataset(path) as file:
                if not {"atom_types", "type", "Z"} & file.variables.keys():
                    raise ValueError(f"this Amber trajectory has no types; its topology does. {_CONVERT}")
                return "Z" not in file.variables and getattr(file, "program", "") != "ASE"
        return False

    def _as_stored(self, atoms: Any, numbered: bool, options: ReadOptions) -> Structure:
        form, structure = self._format, from_atoms(atoms)
        if form == "lammps-dump-text":  # ASE adds an energy of 0 to a dump's forces.
            structure.values[0] = {"forces": structure.values[0].get("forces")}
        if form == "proteindatabank" and np.allclose(atoms.cell.lengths(), 1):  # the format's word for none
            structure = structure._replace(pbc=False)
        if form in ("eon", "sys") and atoms.cell.rank == 3:  # eOn and Qbox know only periodic cells.
            structure = structure._replace(pbc=True)
        if numbered or (form == "lammps-data" and not _masses_are_elements(atoms)):
            return structure._replace(numbers=_named(atoms.arrays.get("type", atoms.numbers), options))
        if form == "gromacs" and len(atoms) != (declared := int(self._head.split(b"\n", 2)[1])):
            raise ValueError(f"it has {len(atoms):,} of the {declared:,} atoms that line 2 announces")
        if form == "gromacs" or (form == "proteindatabank" and _PDB_WITHOUT_ELEMENT.search(self._head)):
            return structure._replace(numbers=atoms.arrays["atomtypes"])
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
        if any(len(site) > 1 for site in atoms.info.get("occupancy", {}).values()):
            raise ValueError("a site is shared by several elements, so its type is not known")
        return structure


def _masses_are_elements(atoms: Any) -> bool:
    standard = type(atoms)(atoms.numbers).get_masses()
    return bool(atoms.has("masses") and np.allclose(atoms.get_masses(), standard, rtol=0.005))


def _named(types: Any, options: ReadOptions) -> Any:
    """Names for types that are numbered from 1: the user's, or else the numbers."""
    if not options.type_map:
        return types.astype(str)
    if not 1 <= types.min() <= types.max() <= len(options.type_map):
        raise ValueError(
            f"it has types {types.min()} to {types.max()}, but --type-map names {list(options.type_map)}"
        )
    return np.array(options.type_map)[types - 1]
