"""npz files like those of MD17: `R`, `z`, `E` and `F`, or the names that rMD17 and its kin use."""

from collections.abc import Iterator
from contextlib import contextmanager

from rank0util.atoms.readers.array_groups import ArrayGroup, frames_and_atoms
from rank0util.atoms.readers.chunks import Block
from rank0util.atoms.readers.fields import Fields, find_fields
from rank0util.atoms.readers.keys import KeyChooser
from rank0util.atoms.readers.npz import Archive, open_npz
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Selection
from rank0util.atoms.readers.sources import Part, Source, even_parts, library_errors
from rank0util.atoms.readers.units import Units, declared_units, is_unit_key
from rank0util.base.errors import DatasetError


def count(source: Source) -> int:
    with _open(source) as (_, _, frames):
        return frames


def split(source: Source, part_bytes: int, threads: int) -> list[Part]:
    with _open(source) as (archive, _, frames):
        return even_parts(source, frames, part_bytes) if archive.is_uncompressed else []


def read(source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
    with _open(source) as (archive, fields, _):
        chooser = KeyChooser(options, energy=("e", "energies"), forces=("f",))
        labels = chooser.choose(archive.keys, archive.keys, source.name)
        for block in ArrayGroup(source.name, fields, labels, archive.array).blocks(
            0, select, _units(archive, options)
        ):
            if block.cells is not None and str(fields.cell).lower() == "lattice":
                rows = block.cells.reshape(-1, 3, 3)
                block.cells = rows.transpose(0, 2, 1)
                if fields[:2] != ("R", "z") and (rows != block.cells).any():
                    raise DatasetError(
                        f"{source.name}: the rows of lattice may be the cell vectors, or as in sGDML its "
                        "columns. Store the vectors as the rows of `cell`"
                    )
                block.notes = [
                    *block.notes,
                    "the columns of lattice are read as the cell vectors, as sGDML has them",
                ]
            yield block


@contextmanager
def _open(source: Source) -> Iterator[tuple[Archive, Fields, int]]:
    """The archive, its fields and its number of frames."""
    with library_errors(source.name), open_npz(source) as archive:
        try:
            fields = find_fields(tuple(archive.keys))
        except ValueError as error:
            raise DatasetError(f"{source.name} is not an MD17 dataset: {error}") from None
        shape = archive.array(fields.positions).shape
        if len(shape) == 2:  # Such files hold the atoms of many molecules end to end.
            raise DatasetError(
                f"{source.name}: {fields.positions} has shape {shape}, but should have (frames, atoms, 3)"
            )
        yield archive, fields, frames_and_atoms(fields.positions, shape, source.name)[0]


def _units(archive: Archive, options: ReadOptions) -> Units:
    """Labels stay as they are: the trainers that read these files take them as stored, too."""
    values = {
        key: archive.array(key, "SU")[:1].ravel().tolist()[0] for key in filter(is_unit_key, archive.keys)
    }
    declared = tuple(
        (key, each.decode() if isinstance(each, bytes) else each) for key, each in values.items()
    )
    return declared_units(declared, options.units, convert_labels=False)
