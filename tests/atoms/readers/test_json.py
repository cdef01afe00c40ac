"""pymatgen's structures in JSON."""

import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rank0util.atoms.readers import find_sources, split_source
from rank0util.atoms.readers.json_records import records
from rank0util.base.errors import DatasetError
from tests.atoms.readers.samples import expected, notes, one_chunk, pymatgen_record, read, structures
from tests.atoms.readers.test_split import outcome

IMAGES = structures(3)
RECORDS = list(map(pymatgen_record, IMAGES))
LAYOUTS = {
    "by material and step": {"mp-1": {"mp-1-0": RECORDS[0], "mp-1-1": RECORDS[1]}, "mp-2": {"0": RECORDS[2]}},
    "entries beside a header": {"about": {"note": 'a "{" and \\'}, "entries": RECORDS},
    "labels apart": [{"structure": r["structure"], "outputs": r | {"structure": 0}} for r in RECORDS],
    "another key": [{"final_structure": r["structure"], **r, "structure": None} for r in RECORDS],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("indent", [None, 2])
def test_layouts_whole_and_in_parts(tmp_path, layout, indent):
    (tmp_path / "a.json").write_text(json.dumps(LAYOUTS[layout], indent=indent), newline="\r\n")
    assert read(tmp_path / "a.json") == expected(IMAGES)
    parts = split_source(*find_sources([tmp_path / "a.json"]), 100)
    assert len(parts) == 3 and outcome(parts) == (expected(IMAGES), [0, 1, 2])


@pytest.mark.parametrize("name", ["a.json.gz", "a.jsonl.gz"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_compressed_and_in_any_encoding(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(gzip.compress("\n\n".join(map(json.dumps, RECORDS)).encode(encoding)))
    assert read(tmp_path / name) == expected(IMAGES)


def test_a_bare_structure_has_fractional_positions_and_forces_on_its_sites(tmp_path):
    site = {"species": [{"element": "Fe", "occu": 1.0}], "abc": [0.5, 0, 0.25], "xyz": [9, 9, 9]}
    site["properties"] = {"forces": [1, 2, float("nan")], "magmom": 2}
    lattice = {"matrix": [[2, 0, 0], [0, 2, 0], [4, 0, 4]], "pbc": [True, True, False]}
    (tmp_path / "a.json").write_text(json.dumps({"lattice": lattice, "sites": [site]}))
    (row,) = read(tmp_path / "a.json")
    assert (row["positions"], row["pbc"]) == ([[2, 0, 1]], [True, True, False])
    np.testing.assert_equal(row["forces"], [[1, 2, np.nan]])


def test_a_record_without_a_structure_is_noted(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"structure": None}, *RECORDS]))
    assert "without a structure" in notes(one_chunk(tmp_path / "a.json"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(RECORDS)[:-1], "truncated"),
        (json.dumps(RECORDS).replace('"occu": 1', '"occu": 0.5'), "frame 0.*partly occupied"),
        (json.dumps(RECORDS).replace('"Si"', '"Qq"'), "frame 0.*'Qq' is no chemical symbol"),
        (json.dumps(RECORDS).replace('"energy":', '"energy"'), "frame 0 cannot be read"),
        (json.dumps({"train": {"a": RECORDS}, "test": RECORDS[0]["structure"]}), "different depths"),
        (json.dumps([{f"structure_{n}": RECORDS[0]["structure"] for n in "ab"}]), "one structure"),
        ('{"loss": 1}', "holds no pymatgen structure"),
    ],
)
def test_what_is_damaged_or_ambiguous_is_refused(tmp_path, text, message):
    (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(DatasetError, match=message):
        read(tmp_path / "a.jsonl")


TEXT = st.text('{}[]"\\a~é', max_size=40)
VALUES = st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=4)


@given(st.lists(st.dictionaries(TEXT, VALUES, max_size=3), max_size=4), st.integers(1, 200))
def test_records_are_found_whatever_their_strings_hold_and_wherever_a_piece_ends(objects, size):
    text = json.dumps(objects, ensure_ascii=False).encode()
    found = list(records((text[start : start + size] for start in range(0, len(text), size)), 1))
    assert [json.loads(record) for _, record in found] == objects
    assert all(text.startswith(record, offset) for offset, record in found)


def test_a_record_that_became_zeros_is_not_passed_over(tmp_path):
    first, second, third = (json.dumps(pymatgen_record(atoms)) + "\n" for atoms in structures(3))
    (tmp_path / "a.jsonl").write_text(first + "\0" * len(second) + third)
    with pytest.raises(DatasetError, match="zero bytes"):
        read(tmp_path / "a.jsonl")
