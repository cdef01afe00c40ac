import math
import re
from contextlib import suppress

import ase.io
import numpy as np
import pytest
from ase.geometry import cellpar_to_cell
from ase.units import Bohr, Hartree
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rank0util.atoms.readers import count_frames, find_sources, text
from rank0util.atoms.readers.xyz import atom_lines, comments
from rank0util.base.errors import DatasetError
from tests.atoms.readers.samples import expected, listed, notes, one_chunk, read, structures

LATTICE = 'Lattice="5.0 0.0 0.0 1.0 6.0 0.0 0.0 2.0 7.0"'
FRAME = f"""2
{LATTICE} Properties=species:S:1:pos:R:3:forces:R:3 energy=-1.5e+00 pbc="T T F"
Si 0.0 0.5 1.0 0.1 0.2 0.3
O 1.5e+00 2.0 2.5 -0.1 -0.2 -0.3
"""
CLEAN = FRAME * 2
ROW = {
    "symbols": ["Si", "O"],
    "positions": [[0, 0.5, 1], [1.5, 2, 2.5]],
    "cell": [[5, 0, 0], [1, 6, 0], [0, 2, 7]],
    "pbc": [True, True, False],
    "energy": -1.5,
    "forces": [[0.1, 0.2, 0.3], [-0.1, -0.2, -0.3]],
}


@pytest.fixture
def save(tmp_path):
    def save(content):
        (tmp_path / "a.xyz").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "a.xyz"

    return save


def with_pair(pair):
    return CLEAN.replace("Lattice", f"{pair} Lattice")


def with_column(declaration, word):
    return re.sub(r"0\.3\n", f"0.3 {word}\n", CLEAN.replace("forces:R:3", f"forces:R:3:{declaration}"))


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "crlf twice": CLEAN.replace("\n", "\r\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom in each part": ("\ufeff" + FRAME) * 2,
    "utf-16": CLEAN.encode("utf-16"),
    "latin-1": with_pair("name=Zoë").encode("latin-1"),
    "tabs": CLEAN.replace(" ", "\t"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "indented": re.sub(r"(?m)^(.+)$", r"  \1 ", CLEAN),
    "blank lines between": f"\n{FRAME}\n \n{FRAME}\n\n",
    "double spaced": CLEAN.replace("\n", "\n\n"),
    "comments": f"# one\n{FRAME}  # two\n{FRAME}".replace("0.3\n", "0.3 # three\n"),
    "title": f"My training set\n\n{CLEAN}",
    "no final newline": CLEAN.strip(),
    "fortran": CLEAN.replace("e+00", "D+00"),
    "lower case": CLEAN.replace("Lattice", "lattice").replace("Properties", "properties"),
    "upper case": CLEAN.upper(),
    "mace keys": CLEAN.replace("energy", "REF_energy").replace("forces", "REF_forces"),
    "spaces round equals": CLEAN.replace("=", " = "),
    "single quotes": CLEAN.replace('"', "'"),
    "quoted everything": re.sub(r"(\w+)=([^\s\"]+)", r'"\1"=" \2 "', CLEAN).replace("Si", '"Si"'),
    "braces": re.sub(r'"(.*?)"', r"{\1}", CLEAN),
    "brackets": re.sub(r'"(.*?)"', lambda match: f"[{match[1].replace(' ', ', ')}]", CLEAN),
    "commas between pairs": re.sub(r" (Properties|energy|pbc)", r", \1", CLEAN),
    "no space after quote": CLEAN.replace('" P', '"P'),
    "pbc as words": CLEAN.replace("T T F", "True true 0"),
    "pair inside a value": with_pair(r'note="energy=9 and \"pbc=F\""'),
    "empty value": CLEAN.replace("energy", "tag= energy"),
    "flag and apostrophe": with_pair("relaxed Zoë's"),
    "same key twice": with_pair('pbc="T T F" energy=-1.5e+00'),
    "eV declared": with_pair("energy_unit=eV force-unit=eV/Angstrom"),
    "column order": re.sub(r"(?m)^(Si|O) (\S+ \S+ \S+) (.*)", r"\3 \2 \1", CLEAN).replace(
        "species:S:1:pos:R:3:forces:R:3", "force:R:3:pos:R:3:species:S:1"
    ),
    "Z for species": CLEAN.replace("species:S", "Z:I").replace("Si", "14").replace("O ", "8 "),
    "numbers for species": CLEAN.replace("Si", "14").replace("O ", "8 "),
    "nan in another column": with_column("charge:R:1", "nan"),
    "quoted column": with_column("site:S:1", '"top layer"'),
    "very long word": with_column("site:S:1", "x" * 5000),
    "wide lines": with_column("soap:R:900", "0.123456 " * 900),
}


@pytest.mark.parametrize("variant", SAME_AS_CLEAN)
def test_files_as_people_save_them(save, variant):
    path = save(SAME_AS_CLEAN[variant])
    assert read(path) == [ROW, ROW]
    assert count_frames(find_sources([path])[0]) == 2


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("2\nL", "L", 5, "expected a frame's atom count after the 2 atoms that line 1"),
        ("2\nL", "1\nL", 8, "atom count"),
        ("2\nL", "3\nL", 8, "ends after 2 of the 3 atoms"),
        ("2\nL", "-2\nL", 5, "atom count"),
        ("2\nL", "999999999999\nL", 5, "past the limit"),
        ("2\nL", "99999999\nL", 8, "ends after 2 of"),
        (" 7.0", "", 6, "9 numbers"),
        ('7.0"', "7.0", 6, "Is a quote"),
        (LATTICE, LATTICE.replace('"', ""), 6, "9 numbers in quotes"),
        (LATTICE, LATTICE.replace(".", ","), 6, "decimal mark"),
        (LATTICE, LATTICE.replace("=", " "), 6, "not as a key=value pair"),
        (LATTICE, "Lattice=[[5,0,0],[1,6,0],[0,2,7]]", 6, "rows or the columns"),
        ("Lattice", "weight=1.0Lattice", 6, "Lattice is there, but not as a key=value pair"),
        ("pbc=", "pbc ", 6, "pbc is there"),
        ("pbc=", "step=1;pbc=", 6, "pbc is there"),
        ("energy", 'note="unclosed energy', 6, "pbc is there"),
        (LATTICE, "", 6, "no Lattice"),
        ("energy", 'lattice="1 1 1" energy', 6, "given twice"),
        ("energy", "energy=2 energy", 6, "given twice"),
        ("energy", "Energy=2 energy", 6, "both .*--energy-key"),
        ("energy", "REF_energy", 6, "both 'energy' and 'REF_energy'.*--energy-key"),
        ("forces:R:3", "force:R:3", 6, "both 'force' and 'forces'.*--forces-key"),
        ("-1.5e+00", "-1,5", 6, "one number"),
        ("-1.5e+00", "None", 6, "not a number"),
        ("energy", "length_unit=furlong energy", 6, "furlong"),
        ('"T T F"', "T T F", 6, "needs quotes"),
        ("T T F", "T T", 6, "pbc should be"),
        ("pos:R:3", "pos:R:2", 6, "pos:R:3 is needed"),
        ("pos:R:3", "pos:R", 6, "name:type:count"),
        ("pos:R:3", "xyz:R:3", 6, "no column `pos`"),
        ("pos:R:3", "pos:R:3:x:R:999999999999", 6, "past the limit"),
        (" -0.3", "", 8, "7 columns"),
        (" -0.3", " -0.3 4", 8, "there are more"),
        ("2.5", "2,5", 8, "'2,5' is not a number"),
        ("2.5", "0x10", 8, "not a number"),
        ("2.5", "2\x005", 8, "not a number"),
        pytest.param("2.5", "x" * 5000, 8, "not a number", id="overflows the C parser"),
        ("O ", "0.5 ", 8, "expected a species"),
        ("O ", "Tv ", 8, "cell vector"),
    ],
)
def test_a_fault_in_the_second_frame_is_located(save, old, new, line, message):
    with pytest.raises(DatasetError, match=rf"a.xyz, line {line}: .*{message}"):
        read(save(FRAME + FRAME.replace(old, new)))


def test_a_count_that_is_too_high_is_located_where_the_next_frame_starts(save):
    with pytest.raises(DatasetError, match="line 5: expected an atom line"):
        read(save("3" + CLEAN[1:]))


def test_atomic_numbers_before_the_coordinates_are_not_taken_for_x(save):
    content = "2\n{}\nO 8.0 0.1 0.2 0.3\nH 1.0 1.1 0.2 0.3\n"
    with pytest.raises(DatasetError, match=r"line 3: .* may be x or the atomic number") as caught:
        read(save(content.format("water")))
    advice = str(caught.value).split()[-1]
    assert read(save(content.format(advice)))[0]["positions"] == [[0.1, 0.2, 0.3], [1.1, 0.2, 0.3]]


def test_a_selection_still_sees_a_rival_key_in_the_first_frame(save):
    with pytest.raises(DatasetError, match="both"):
        read(save(FRAME + FRAME.replace("energy", "REF_energy")), select=[range(1, 2)])


def test_a_given_key_is_matched_exactly(save):
    chunk = one_chunk(save(FRAME + FRAME.replace("energy", "Energy")), energy_key="Energy")
    assert chunk.frames.has_energy.tolist() == [False, True]
    assert chunk.label_keys == ((0, "energy", "energy"),)


def test_labels_that_are_not_finite_pass_through(save):
    (row,) = read(save(FRAME.replace("-1.5e+00", "nan").replace("0.1 0.2", "-inf 0.2")))
    assert math.isnan(row["energy"]) and row["forces"][0][0] == -math.inf


def test_frames_with_different_columns_keep_their_order(tmp_path):
    images = structures(2) + structures(2, "C", periodic=False) + structures(2, "NaCl")
    images[1].calc = images[4].calc = None
    images[2].set_tags([1])
    images.insert(3, ase.Atoms())
    ase.io.write(tmp_path / "a.xyz", images)
    assert read(tmp_path) == expected(images)


def test_only_one_atom_frames_are_isolated(save):
    frames = "1\nconfig_type=IsolatedAtom\nH 0 0 0\n1\nconfig_type=bulk\nH 0 0 0\n"
    chunk = one_chunk(save(frames + with_pair("config_type=IsolatedAtom")))
    assert chunk.frames.isolated.tolist() == [True, False, False, False]


def test_declared_units_are_converted_frame_by_frame(save):
    units = "energy-unit=hartree force_units=Hartree/Bohr length_unit=bohr energy"
    chunk = one_chunk(save(FRAME + FRAME.replace("energy", units)))
    plain, converted = listed([chunk.frames])
    assert plain == ROW
    for key, factor in {"energy": Hartree, "forces": Hartree / Bohr, "positions": Bohr, "cell": Bohr}.items():
        np.testing.assert_allclose(converted[key], np.multiply(ROW[key], factor), rtol=1e-7)
    assert notes(chunk).count("converted") == 3


@pytest.mark.parametrize(
    ("content", "symbol", "note"),
    [
        ("1\nenergy=1 energy_unit=erg\nH 0 0 0", "H", "in erg, as stored"),
        ("1\nenergy=1 Ha\nH 0 0 0", "H", "in hartree, as stored"),
        ("1\n i = 0, time = 0.000, E = -8.07\nH 0 0 0", "H", "not periodic"),
        ("1\n\nH 0 0 0 0.4", "H", "columns after the coordinates"),
        ("1\n\nCL 0 0 0", "Cl", "read as the element Cl"),
        ("1\n\n8 0 0 0", "O", "atomic numbers"),
        ("1\nAtoms. Timestep: 0\n8 0 0 0", "8", "not periodic"),
        ("1\n\nOW 0 0 0", "OW", "not periodic"),
        ("1\nProperties=species:S:1:pos:R:3:Z:I:1\nC 0 0 0 5", "C", "disagree"),
    ],
)
def test_assumptions_are_noted(save, content, symbol, note):
    chunk = one_chunk(save(content))
    assert chunk.frames.type_names == (symbol,)
    assert note in notes(chunk)


@pytest.mark.parametrize(
    ("cell", "vectors"),
    [
        ("CELL(abcABC): 5 6 7 80 95 110", cellpar_to_cell([5, 6, 7, 80, 95, 110])),
        ("CELL{H}: 5 1 0 0 6 2 0 0 7", ROW["cell"]),
        ("CELL(GENH): 5 0 0 1 6 0 0 2 7", ROW["cell"]),
    ],
)
def test_ipi_cells_and_their_units(save, cell, vectors):
    (row,) = read(save(f"1\n# {cell} Step: 5 Bead: 0 x_centroid{{nanometer}} cell{{atomic_unit}}\nH 1 2 3\n"))
    np.testing.assert_allclose(row["cell"], np.multiply(vectors, Bohr), atol=1e-7)
    assert (row["positions"], row["pbc"]) == ([[10, 20, 30]], [True] * 3)


@pytest.mark.parametrize(
    ("comment", "message"),
    [
        ("5 5 5 90 90 90 forces{atomic_unit} cell{angstrom}", "holds forces"),
        ("5 5 5 90 90 90 positions{angstrom}", "no unit for the cell"),
        ("5 5 5 90 90 Step: 3", "6 numbers"),
        ("5 5 5 10 10 170", "no cell has"),
    ],
)
def test_ipi_faults(save, comment, message):
    with pytest.raises(DatasetError, match=f"line 2: .*{message}"):
        read(save(f"1\n# CELL(abcABC): {comment}\nH 1 2 3\n"))


def test_cell_vectors_after_the_atoms(save):
    rows = read(save("1\n\nH 0 0 0\nVEC1 5 0 0\nVEC2 1 6 0\n1\n\nH 0 0 0\n"))
    assert rows[0]["cell"] == [[5, 0, 0], [1, 6, 0], [0, 0, 0]]
    assert [row["pbc"] for row in rows] == [[True, True, False], [False] * 3]


@pytest.mark.parametrize("piece", ['a=" ', "a=[ ", "a={", "[", " ", "a=", '\\"', "lattice  ", "x{"])
def test_a_hostile_comment_takes_linear_time(save, piece):
    with suppress(DatasetError):
        assert len(read(save(f"1\n{piece * 500_000}.\nH 0 0 0\n"))) == 1


def outcome(path):
    try:
        return repr(read(path))
    except DatasetError as error:
        assert re.search(r"a\.xyz(, line \d+: | holds no frames| is )", str(error))
        return None


JUNK = st.sampled_from([*"0159.-+eEdDx \t\n\r\"'#=:,[]{}\\\0\vTé", "nan", "1e999", "H" * 40, "9" * 1500, ""])
EDITS = st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 4), JUNK), min_size=1, max_size=4)


@settings(max_examples=500)
@given(EDITS, st.integers(16, 300))
def test_any_edit_gives_one_outcome_whatever_the_parser_and_piece_size(save, edits, piece):
    content = CLEAN
    for place, length, junk in edits:
        content = content[:place] + junk + content[place + length :]
    path = save(content)
    quick = outcome(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(atom_lines, "_parse_quickly", lambda *_: None)
        patch.setattr(text, "PIECE_BYTES", piece)
        assert outcome(path) == quick


@settings(max_examples=200)
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False) | st.floats(-99, 99), min_size=3, max_size=3),
    st.sampled_from(["{!r}", "{:.8f}", "{:+.15f}", "{:.18e}", "{:.6E}"]),
)
def test_numbers_are_rounded_as_python_rounds_them(save, numbers, form):
    words = [form.format(number) for number in numbers]
    assert read(save(f"1\n\nH {' '.join(words)}\n"))[0]["positions"] == [list(map(float, words))]


QM9 = (
    "2\ngdb 7\t" + "\t".join(map(str, range(15))) + "\t\nC\t0.0\t1.5*^-1\t0\t-0.4\nO\t0\t0\t1.1\t0.4\n"
    "394.1\t931.3\nCO\tCO\t\nInChI=1S/CO/c1-2\tInChI=1S/CO/c1-2\n"
)


def test_qm9_molecules_alone_or_joined(tmp_path):
    (tmp_path / "a.xyz").write_text(QM9 * 2)
    rows = read(tmp_path / "a.xyz", energy_key="U0")
    assert [(row["positions"], row["energy"]) for row in rows] == [([[0, 0.15, 0], [0, 0, 1.1]], 10)] * 2
    assert read(tmp_path / "a.xyz")[0]["energy"] is None
    (tmp_path / "a.xyz").write_text(QM9[: QM9.index("CO")] + QM9)
    with pytest.raises(DatasetError, match="of a QM9 molecule"):
        read(tmp_path / "a.xyz")


@given(
    st.lists(st.floats(-1e3, 1e3), min_size=9, max_size=9), st.sampled_from(["%r", "%.25f", "%+.17E", "%12d"])
)
@example([0.1] * 8 + [-0.0], "%.17g")
@settings(max_examples=50)
def test_long_numbers_in_a_comment_are_read_as_python_reads_them(numbers, form):
    words = [form % number for number in numbers]
    found = comments._numbers("Lattice", f'"{"  ".join(words)}"')
    assert np.array(found, float).tobytes() == np.array(list(map(float, words))).tobytes()
