"""Parquet tables with a frame a row, as ColabFit and LeMaterial publish them."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from rank0util.atoms.readers import json_values
from rank0util.atoms.readers.bounds import MAX_ATOMS
from rank0util.atoms.readers.chunks import BLOCK_ATOMS, Block
from rank0util.atoms.readers.elements import padded_types_of
from rank0util.atoms.readers.fields import Fields, atomic_numbers, find_fields, has_positions
from rank0util.atoms.readers.keys import KeyChooser, LabelKeys, is_gradient
from rank0util.atoms.readers.labels import VOIGT
from rank0util.atoms.readers.options import ReadOptions
from rank0util.atoms.readers.selection import Indices, Selection, as_array, is_past, within
from rank0util.atoms.readers.sources import Part, Source, library_errors, stored_size
from rank0util.atoms.readers.units import declared_units, is_unit_key
from rank0util.base.errors import DatasetError
from rank0util.base.extras import require

pq = require("pyarrow.parquet", extra="formats", purpose="Reading Parquet")
pa = require("pyarrow", extra="formats", purpose="Reading Parquet")


def count(source: Source) -> int:
    with _open(source) as file:
        return int(file.metadata.num_rows)


def split(source: Source, part_bytes: int, threads: int) -> list[Part]:
    """Between row groups, since one can only be read from its start."""
    with _open(source) as file:
        starts = _group_starts(file)
    step = starts[-1] * part_bytes / stored_size(source)
    cuts = [0]
    for start in starts[1:-1]:
        if start - cuts[-1] >= step and start < starts[-1]:
            cuts.append(start)
    return [Part(first, stop) for first, stop in pairwise([*cuts, starts[-1]])]


def read(source: Source, options: ReadOptions, select: Selection) -> Iterator[Block]:
    with _open(source) as file:
        names = tuple(file.schema_arrow.names)
        fields = find_fields(names)
        labels = KeyChooser(options, ("energies",), ("atomic_forces",)).choose(names, names, source.name)
        columns = list({*filter(None, (*fields, *labels[:4])), *filter(is_unit_key, names)})
        for group, (first, stop) in enumerate(pairwise(_group_starts(file))):
            if not len(within(select, first, stop)):
                continue
            rows = _rows_per_block(file.metadata.row_group(group), fields)
            for batch in file.iter_batches(rows, [group], columns, use_threads=False):
                index = within(select, first, first + len(batch))
                if len(index):
                    chosen = batch if len(index) == len(batch) else batch.take(as_array(index) - first)
                    yield _Rows(source.name, chosen, index).block(fields, labels, options)
                first += len(batch)
                if is_past(select, first):
                    return


@contextmanager
def _open(source: Source) -> Iterator[Any]:
    # A file object, so that no name is taken for an address. With a buffer, row groups are streamed.
    with open(source.files[0], "rb") as stream, library_errors(source.name):
        file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        _check_length(stream, file.metadata, stored_size(source))
        yield file


def holds_structures(path: str) -> bool:
    with open(path, "rb") as stream, library_errors(path):
        return has_positions(tuple(pq.read_schema(stream).names))


def _check_length(stream: IO[bytes], metadata: Any, size: int) -> None:
    """The footer of the last of several files would be applied to the first. They meet in the spare bytes."""
    end = 0
    if metadata.num_row_groups:
        last = metadata.row_group(metadata.num_row_groups - 1).column(metadata.num_columns - 1)
        end = (last.dictionary_page_offset or last.data_page_offset) + last.total_compressed_size
    with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data.find(b"PAR1PAR1", 4, max(size - end - metadata.serialized_size + 8, 0)) > 0:
            raise ValueError("it is several Parquet files end to end. Give them as separate files")


def _any(flags: NDArray[np.bool_] | None) -> bool:
    return flags is not None and bool(flags.any())


def _group_starts(file: Any) -> list[int]:
    return [0, *accumulate(file.metadata.row_group(n).num_rows for n in range(file.num_row_groups))]


def _rows_per_block(group: Any, fields: Fields) -> int:
    chunks = map(group.column, range(group.num_columns))
    numbers = sum(each.num_values for each in chunks if each.path_in_schema.split(".")[0] == fields.positions)
    return int(min(max(3 * BLOCK_ATOMS * group.num_rows // (numbers + 3 * group.num_rows), 1), 4096))


class _Rows:
    def __init__(self, name: str, batch: Any, index: Indices) -> None:
        self._name, self._batch, self._index = name, batch, index

    def block(self, fields: Fields, labels: LabelKeys, options: ReadOptions) -> Block:
        numbers, sizes = self._flat(fields.numbers)
        self._require(sizes <= MAX_ATOMS, f"there are more atoms than the limit of {MAX_ATOMS:,}")
        if pa.types.is_string(numbers.type) or pa.types.is_large_string(numbers.type):
            symbols = numbers.dictionary_encode(null_encoding="encode")
            known = atomic_numbers(fields.numbers, np.array(symbols.dictionary.to_pylist(), object))
            types, names = padded_types_of(known[symbols.indices.to_numpy()])
        else:
            types, names = padded_types_of(atomic_numbers(fields.numbers, numbers.to_numpy(False)))
        positions, has_positions = self._numbers(fields.positions, 3 * sizes)
        self._require(has_positions, f"{fields.positions} is missing")
        one, units = np.ones(len(sizes), np.int64), declared_units(tuple(self._units()), options.units)
        cells, _ = self._numbers(fields.cell, 9 * one)
        pbc, has_pbc = self._numbers(fields.pbc, 3 * one)
        has_cell = cells.reshape(-1, 9).any(axis=1, keepdims=True)
        block = Block(
            self._index,
            sizes.tolist(),
            positions * units.length,
            types,
            names,
            cells * units.length,
            np.where(has_pbc[:, None], pbc.reshape(-1, 3) != 0, has_cell),
            notes=units.notes,
            keys=[labels],
        )
        if labels.energy:
            energies, block.has_energy = self._numbers(labels.energy, one)
            block.energies = energies * units.energy
        if labels.forces:
            forces, block.has_forces = self._numbers(labels.forces, 3 * sizes)
            block.forces = forces * (-units.force if is_gradient(labels.forces) else units.force)
        if labels.stress:
            block.stress, block.has_stress = self._tensors(labels.stress)
        if labels.virial:
            block.virial, block.has_virial = self._tensors(labels.virial)
        self._require_units_on_every_row(block)
        block.units = units.of_labels(energy=_any(block.has_energy), forces=_any(block.has_forces))
        return block

    def _flat(self, key: str) -> tuple[Any, NDArray[np.int64]]:
        """A column's innermost values, and how many each row has."""
        values = self._batch.column(key)
        if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
            # ColabFit's earlier tables hold the text of each list.
            values = pa.array([text and json_values.parse(text.lower()) for text in values.to_pylist()])
        if not hasattr(values, "value_lengths"):
            return values.drop_null(), values.is_valid().to_numpy(False).astype(np.int64)
        ends = np.arange(len(values) + 1)
        while hasattr(values, "value_lengths"):
            ends = np.append(0, np.cumsum(values.value_lengths().fill_null(0).to_numpy()))[ends]
            values = values.flatten()
        return values, np.diff(ends)

    def _numbers(self, key: str | None, wanted: NDArray[np.int64]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """`wanted` numbers for each row, zeros for a row that has none, and which rows have them."""
        if key is None:
            return np.zeros(wanted.sum()), np.zeros(len(wanted), np.bool_)
        values, found = self._flat(key)
        present = found == wanted
        self._require(present | (found == 0), f"{key} has the wrong length for the frame's atoms")
        numbers = np.zeros(wanted.sum())
        numbers[slice(None) if present.all() else present.repeat(wanted)] = values.to_numpy(False)
        return numbers, present

    def _tensors(self, key: str) -> tuple[NDArray[Any] | None, NDArray[np.bool_] | None]:
        width = self._flat(key)[1].max()
        if width not in (6, 9):
            return None, None
        numbers, present = self._numbers(key, np.full(len(self._index), width))
        return numbers.reshape(-1, 6)[:, VOIGT] if width == 6 else numbers, present

    def _units(self) -> Iterator[tuple[str, str]]:
        for key in sorted(filter(is_unit_key, self._batch.schema.names)):
            for unit in self._batch.column(key).drop_null().unique().to_pylist():
                yield key.removeprefix("atomic_"), str(unit)

    def _require_units_on_every_row(self, block: Block) -> None:
        """A row that declares no unit must not be converted along with the others."""
        for key in filter(is_unit_key, self._batch.schema.names):
            declared = (column := self._batch.column(key)).is_valid().to_numpy(False)
            if declared.any() and not declared.all():
                unit = str(column[int(declared.argmax())].as_py())
                units = declared_units(((key.removeprefix("atomic_"), unit),), None)
                rows = {"length": True, "energy": block.has_energy, "force": block.has_forces}
                for quantity, present in rows.items():
                    if getattr(units, quantity) != 1.0 and present is not None:
                        self._require(declared | np.logical_not(present), f"{key} is null, and {unit} nearby")

    def _require(self, sound: NDArray[np.bool_], fault: str) -> None:
        if not sound.all():
            raise DatasetError(f"{self._name}, frame {self._index[int(sound.argmin())]}: {fault}")
