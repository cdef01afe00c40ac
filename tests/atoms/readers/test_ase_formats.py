"""Files that ASE's readers would fill in with units, types or labels of their own."""

import ase.io
import netCDF4
import numpy as np
import pytest

from rank0util.base.errors import DatasetError
from tests.atoms.readers.samples import read, structures

DUMP = (
    "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n2\nITEM: BOX BOUNDS pp pp pp\n0 9\n0 9\n0 9\n"
    "ITEM: ATOMS id type {}x y z fx fy fz\n1 1 {}0 0 0 1 0 0\n2 2 {}0 0 1 -1 0 0\n"
)
DATA = (
    "title\n\n2 atoms\n2 atom types\n0 9 xlo xhi\n0 9 ylo yhi\n0 9 zlo zhi\n\n"
    "{}Atoms # atomic\n\n1 1 0 0 0\n2 2 0 0 1\n"
)
PDB_ATOM = "ATOM      1  CA  ALA A   1       0.000   0.000   0.000  1.00  0.00"
GRO = (
    "title\n2\n    1ION     NA    1   0.000   0.000   0.000\n"
    "    2SOL     OW    2   0.000   0.000   0.100\n1 1 1\n"
)
RESTART = "&SUBSYS\n&COORD\n{} 0 0 1\n&END COORD\n&END SUBSYS\n"
GPUMD = "1 10 3 0 0 0\n1 1 0 5 5 5\n0 0 0 0 {}\n"
CIF = (
    "data_a\n_cell_length_a 4\n_cell_length_b 4\n_cell_length_c 4\n_cell_angle_alpha 90\n"
    "_cell_angle_beta 90\n"
    "_cell_angle_gamma 90\n_symmetry_space_group_name_H-M 'P 1'\nloop_\n"
    "_atom_site_label\n_atom_site_type_symbol\n"
    "_atom_site_fract_x\n_atom_site_fract_y\n_atom_site_fract_z\n_atom_site_occupancy\n"
    "Fe1 Fe 0 0 0 0.6\nNi1 Ni 0 0 0 0.4\n"
)


def first_row(folder, name, text, **options):
    (folder / name).write_text(text)
    return read(folder / name, **options)[0]


@pytest.mark.parametrize(
    ("name", "text", "symbols"),
    [
        ("a.lammpstrj", DUMP.format("", "", ""), ["1", "2"]),
        ("a.lammpstrj", DUMP.format("mass ", "1.0 ", "1.0 "), ["1", "2"]),
        ("a.lammpstrj", DUMP.format("element ", "O ", "Si "), ["O", "Si"]),
        ("a.data", DATA.format(""), ["1", "2"]),
        ("a.lmp", DATA.format("Masses\n\n1 1.0\n2 72.0\n\n"), ["1", "2"]),
        ("data.a", DATA.format("Masses\n\n1 16.0\n2 28.085\n\n"), ["O", "Si"]),
        ("a.gro", GRO, ["NA", "OW"]),
        ("a.restart", RESTART.format("Fe2"), ["Fe"]),
        ("inp", "%Coordinates\n'He' | 0 | 0 | 0\n%\n", ["He"]),
        ("xyz.in", GPUMD.format(28.085), ["Si"]),
        ("a.pdb", PDB_ATOM + "\n", ["CA"]),
        ("a.pdb", PDB_ATOM + "           C\n", ["C"]),
        ("CONFIG", "title\n0 0\nOW 1\n0 0 0\nHO 2\n0 0 1\n", ["OW", "HO"]),
    ],
)
def test_types_are_as_stored(tmp_path, name, text, symbols):
    assert first_row(tmp_path, name, text)["symbols"] == symbols


def test_a_dump_has_no_energy_and_takes_a_type_map(tmp_path):
    row = first_row(tmp_path, "a.dump", DUMP.format("", "", ""), type_map=["O", "H"])
    assert (row["symbols"], row["energy"]) == (["O", "H"], None)
    np.testing.assert_allclose(row["forces"], [[1, 0, 0], [-1, 0, 0]])
    with pytest.raises(DatasetError, match="types 1 to 2, but --type-map names"):
        read(tmp_path / "a.dump", type_map=["O"])


def test_a_pdbs_placeholder_cell_is_no_cell(tmp_path):
    cell = "CRYST1    1.000    1.000    1.000  90.00  90.00  90.00 P 1\n"
    assert first_row(tmp_path, "a.pdb", cell + PDB_ATOM + "\n")["pbc"] == [False] * 3


@pytest.mark.skipif(
    "runnerdata" not in ase.io.formats.ioformats, reason="this ASE does not read n2p2's files"
)
def test_n2p2_is_not_rescaled(tmp_path):
    row = first_row(tmp_path, "input.data", "begin\natom 1 2 3 O 0 0 4 5 6\nenergy -7\nend\n")
    assert (row["positions"], row["forces"], row["energy"]) == ([[1, 2, 3]], [[4, 5, 6]], -7)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_netcdf_types_are_elements_only_where_ase_wrote_them(tmp_path):
    path = tmp_path / "a.nc"
    ase.io.write(path, structures(2, "HO"), format="netcdftrajectory")
    assert read(path)[1]["symbols"] == ["H", "O"]
    with netCDF4.Dataset(path, "a") as file:
        file.program = "LAMMPS"
    assert read(path)[1]["symbols"] == ["1", "8"]
    with netCDF4.Dataset(path, "a") as file:
        file.renameVariable("atom_types", "unrelated")
    with pytest.raises(DatasetError, match="Amber trajectory has no types"):
        read(path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.cif", CIF, "shared by several elements"),
        ("a.gjf", "# hf/sto-3g units=bohr\n\ntitle\n\n0 1\nHe 0 0 1\n\n", "gaussian-in file"),
        ("a.nwi", "geometry units au\n He 0 0 1\nend\n", "nwchem-in file"),
        ("a.restart", "&SUBSYS\n&COORD\nH 0 0 1\nUNIT bohr\n&END COORD\n&END SUBSYS\n", "cp2k-restart file"),
        ("a.restart", RESTART.format("Qa"), "kinds are not named for elements"),
        ("inp", "%Coordinates\n'my_well' | 0 | 0 | 0\n%\n", "kinds are not named for elements"),
        ("xyz.in", GPUMD.format(50.0), "masses are no element's"),
        ("a.nwi", "geometry\n system surface\n", "nwchem-in file"),
        ("coord", "$coord\n 0 0 0 he\n$periodic 3\n$cell\n 9 9 9 90 90 90\n$end\n", "turbomole file"),
        ("a.dcd", "T\0\0\0CORD", "a DCD trajectory"),
        ("a.cfg", "\nBEGIN_CFG\n", "an MTP"),
    ],
)
def test_what_ase_would_misread_is_refused(tmp_path, name, text, message):
    with pytest.raises(DatasetError, match=message):
        first_row(tmp_path, name, text)


def test_gpumd_keeps_its_open_axes(tmp_path):
    assert first_row(tmp_path, "xyz.in", GPUMD.format(28.085))["pbc"] == [True, True, False]


def written(folder, name, form, seed=0):
    atoms = structures(1, seed=seed)[0]
    atoms.calc, atoms.pbc = None, form not in ("mol", "sdf")
    if form not in ase.io.formats.ioformats or not ase.io.formats.ioformats[form].can_write:
        pytest.skip(f"this ASE does not write {form}")
    ase.io.write(folder / name, atoms, form)
    return (folder / name).read_text()


@pytest.mark.parametrize(("name", "form"), [("a.con", "eon"), ("a.sys", "sys")])
def test_cells_that_ase_leaves_open_are_periodic(tmp_path, name, form):
    written(tmp_path, name, form)
    assert read(tmp_path / name)[0]["pbc"] == [True] * 3


CLOSED = {
    "a.car": "dmol-car",
    "a.g96": "gromos",
    "a.gro": "gromacs",
    "a.mol": "mol",
    "a.nwi": "nwchem-in",
    "a.pdb": "proteindatabank",
    "a.sdf": "sdf",
    "coord": "turbomole",
    "input.data": "runnerdata",
}


@pytest.mark.parametrize("name", CLOSED)
def test_a_file_that_is_cut_short_gives_all_its_atoms_or_an_error(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    lines = written(tmp_path, name, CLOSED[name]).splitlines(keepends=True)
    whole, refused = read(tmp_path / name)[0]["symbols"], 0
    for end in range(1, len(lines)):
        try:
            assert first_row(tmp_path, name, "".join(lines[:end]))["symbols"] == whole
        except DatasetError:
            refused += 1
    assert refused > len(whole)


@pytest.mark.parametrize("text", ["LAMMPS names its own files so\n", "&SUBSYS\n&COORD\nH 0 0 1\n"])
def test_a_reader_that_would_wait_at_the_end_is_stopped(tmp_path, text):
    with pytest.raises(DatasetError, match="ends before all that this format needs"):
        first_row(tmp_path, "a.restart", text)


def test_an_nwchem_geometry_that_ase_would_search_for_ever(tmp_path):
    geometry = (
        "geometry\n" + "".join(f"  He 0.00000000 0.00000000 {z}.00000000\n" for z in range(30)) + "end\n"
    )
    assert len(first_row(tmp_path, "a.nwi", geometry + "\ntask scf\n")["symbols"]) == 30
    with pytest.raises(DatasetError, match="an empty line"):
        first_row(tmp_path, "a.nwi", geometry + "task scf\n")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_every_molecule_of_an_sdf_file_is_read(tmp_path, ending):
    texts = [written(tmp_path, f"{seed}.sdf", "sdf", seed) for seed in range(3)]
    (tmp_path / "all.sdf").write_text("".join(texts) + "\n", newline=ending)
    assert read(tmp_path / "all.sdf") == [read(tmp_path / f"{seed}.sdf")[0] for seed in range(3)]


@pytest.mark.parametrize(("name", "form"), [("a.g96", "gromos"), ("a.res", "res"), ("a.mol", "mol")])
def test_structures_that_ase_would_merge_or_drop_are_refused(tmp_path, name, form):
    with pytest.raises(DatasetError, match="holds 2 structures"):
        first_row(tmp_path, name, written(tmp_path, name, form) * 2)
