"""What VASP, LAMMPS and CP2K write: their dialects, and runs that were cut off or joined."""

import ase.io
import numpy as np
import pytest

from rank0util.atoms import dataset_stats
from rank0util.base.errors import DatasetError
from tests.atoms.readers.samples import one_chunk, read, structures

BOX = "ITEM: BOX BOUNDS pp pp ff\n-1 8\n0 9\n0 9\n"
HEADER = "LiH\n{}\n4 0 0\n0 4 0\n0 0 4\nLi_sv/5a3c H\n1 1\n"
RULE = " " + "-" * 60 + "\n"
POTENTIALS = " POTCAR:    PAW_PBE Li_sv 10Sep2004\n POTCAR:    PAW_PBE H1.25 07Sep2000\n" * 2
OUTCAR = (
    POTENTIALS
    + "   ions per type =   1   1\n      direct lattice vectors\n 9 0 0 1 0 0\n 0 9 0 0 1 0\n 0 0 9 0 0 1\n"
)


@pytest.fixture
def save(tmp_path):
    def saved(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return saved


def dump(columns="id type x y z", rows=("1 1 0 0 0", "2 2 0 0 1"), box=BOX):
    return (
        f"ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n2\n{box}ITEM: ATOMS {columns}\n" + "\n".join(rows) + "\n"
    )


def step(energy, ml=""):
    iteration = "" if ml else "--- Iteration 1(  1) ---\n  energy without entropy = 5  energy(sigma->0) = 5\n"
    atoms = f" POSITION  TOTAL-FORCE{ml and ' (ML)'}\n{RULE} 0 0 0 10.5-10.5 0\n 1 0 0 -1 0 0\n{RULE}"
    end = f"  {ml}energy  without entropy= 0  {ml}energy(sigma->0) = {energy}\n"
    return f"{iteration}  in kB  1 2 3 4 5 6\n{atoms}{end}"


def test_a_dump_with_other_columns_in_any_order(save):
    rows = "0.5 two 2 1 1 0 0.5 7", "0 one 1 1 0 0 0 7"
    (row,) = read(save("a.txt", "ITEM: TIME\n0.5\n" + dump("xs c_name id type ys f_1[2] zs proc", rows)))
    assert row["positions"] == [[-1, 0, 0], [3.5, 9, 4.5]] and row["pbc"] == [True, True, False]


@pytest.mark.parametrize(
    "box",
    [
        "ITEM: BOX BOUNDS xy xz yz pp pp pp\n-2 9 1\n0 8.5 -2\n0 8 0.5\n",
        "ITEM: BOX BOUNDS abc origin pp pp pp\n8 0 0 0\n1 8 0 0\n-2 0.5 8 0\n",
    ],
)
def test_a_tilted_box(save, box):
    assert read(save("a.dump", dump(box=box)))[0]["cell"] == [[8, 0, 0], [1, 8, 0], [-2, 0.5, 8]]


def test_a_dumps_units_hold_for_every_frame(save):
    frame = dump("type x y z fx fy fz", ["1 0 0 0 23.0605 0 0", "1 0 0 1 0 0 0"])
    rows = read(save("a.dump", "ITEM: UNITS\nreal\n" + frame * 2))
    assert [row["forces"][0][0] for row in rows] == pytest.approx([1, 1], abs=1e-5)


def test_lammps_calls_every_type_carbon_until_it_is_told(save):
    path = save("a.dump", dump("type element x y z", ["1 C 0 0 0", "2 C 0 0 1"]))
    with pytest.raises(DatasetError, match="--type-map"):
        read(path)
    assert read(path, type_map=["O", "H"])[0]["symbols"] == ["O", "H"]


@pytest.mark.parametrize(
    "between",
    [
        "Direct configuration=     2\n",
        " \n",
        "Konfig= 2\n",
        HEADER.format(1) + "Direct\n",
        HEADER.format(-64)[3:] + "\n",
    ],
)
def test_xdatcar_dialects(save, between):
    text = (
        HEADER.format(1)
        + "Direct configuration= 1\n"
        + between.join(f"0 0 0\n{x}-0.25 0 H\n" for x in (0.5, 0.25))
    )
    rows = read(save("XDATCAR", text))
    np.testing.assert_allclose([row["positions"][1] for row in rows], [[2, -1, 0], [1, -1, 0]], atol=1e-12)
    assert rows[1]["symbols"] == ["Li", "H"]


def test_an_xdatcar_that_ase_wrote(tmp_path):
    images = structures(3, "OHH")
    ase.io.write(tmp_path / "run.txt", images, "vasp-xdatcar")
    for row, atoms in zip(
        read(tmp_path / "run.txt"), ase.io.read(tmp_path / "run.txt", ":", "vasp-xdatcar"), strict=True
    ):
        np.testing.assert_allclose(row["positions"], atoms.positions, atol=1e-12)


def test_an_outcar_gives_the_steps_of_dft_alone(save):
    text = OUTCAR + step(0, "ML ") + step(-6) + step(-6.9, "ML ") + step(-7)
    save("POSCAR", "Selective dynamics\nDirect\n0 0 0 F F F\n0.1 0 0 T F F\n")
    frames = one_chunk(save("OUTCAR", text + text.replace("1   1", "2   0"))).frames
    assert frames.energies.tolist() == [-6, -7] * 2 and frames.forces[0].tolist() == [10.5, -10.5, 0]
    assert [frames.type_names[each] for each in frames.types] == ["Li", "H"] * 2 + ["Li"] * 4
    assert frames.fixed.tolist() == [True, False] * 4
    np.testing.assert_allclose(frames.stress[0] * -1602.1766208, [[1, 4, 6], [4, 2, 5], [6, 5, 3]])
    with pytest.raises(DatasetError, match="machine-learned"):
        read(save("OUTCAR", OUTCAR + step(-6, "ML ")))


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("a.dump", dump(), dump()),
        (
            "XDATCAR",
            HEADER.format(1) + "Direct\n0 0 0\n0.5 0 0\n",
            HEADER.format(1) + "Direct\n0 0 0\n0.5 0 0\n",
        ),
        ("OUTCAR", OUTCAR + step(-6), step(-7)),
    ],
)
def test_a_run_that_ends_within_a_step(save, name, first, second):
    whole = read(save(name, first + second))
    lines = second.splitlines(keepends=True)
    for end in range(1, len(lines)):
        path = save(name, first + "".join(lines[:end]))
        with pytest.raises(DatasetError, match="--unfinished"):
            read(path)
        assert read(path, unfinished=True) == whole[:1]
    with pytest.raises(DatasetError, match="zero bytes"):
        read(save(name, first + "\0" * len(second)), unfinished=True)


def cp2k(*steps):
    return "".join(f"2\n i = {step}, time = 0.000, E = -1.1\nH 0.3 0 0\nH 9.56 0 0\n" for step in steps)


def test_cp2k_has_its_cell_in_the_files_beside(save, tmp_path):
    path = save("md-pos-1.xyz", cp2k(0, 10))
    with pytest.raises(DatasetError, match=r"CP2K wrote it.*--cell"):
        dataset_stats(path, 3.0)
    assert [dataset_stats(path, 3.0, cell=cell).neighbors[0].mean for cell in ("none", [10, 10, 10])] == [
        0,
        1,
    ]
    restart = "ENSEMBLE {}\n&SUBSYS\n &CELL\n A 10 0 0\n B 0 10 0\n C 0 0 10\n PERIODIC XY\n &END\n"
    save("md-1.restart", restart.format("NVE"))
    assert read(tmp_path)[1]["pbc"] == [True, True, False] and dataset_stats(path, 3.0).neighbors[0].mean == 1
    save("md-1.restart", restart.format("NPT_I"))
    with pytest.raises(DatasetError, match="--cell"):
        dataset_stats(path, 3.0)
    save("md-1.cell", "# Step\n" + "".join(f"{i} 0 {10 + i} 0 0 0 10 0 0 0 10 1\n" for i in range(11)))
    assert [row["cell"][0][0] for row in read(tmp_path)] == [10, 20]
    with pytest.raises(DatasetError, match="none for step 20"):
        read(save("md-pos-1.xyz", cp2k(20)))


def test_vasprun_under_another_name_and_cut_off(save):
    def varray(name, *rows):
        return f'<varray name="{name}">' + "".join(f"<v>{row}</v>" for row in rows) + "</varray>\n"

    crystal = "<crystal>" + varray("basis", "9 0 0", "0 9 0", "0 0 9") + "</crystal>"
    structure = '<structure name="{}">' + crystal + varray("positions", "0 0 0") + "</structure>\n"
    energy = '<energy><i name="e_fr_energy">-1</i><i name="e_0_energy">-1</i></energy>\n'
    atoms = '<atominfo><array name="atoms"><set><rc><c>H</c></rc></set></array></atominfo>\n'
    kpoints = "<kpoints>" + varray("kpointlist", "0 0 0") + varray("weights", "1") + "</kpoints>\n"
    calculation = f"<calculation>\n<scstep>{energy}</scstep>{structure.format('')}{energy}</calculation>\n"
    text = f"<modeling>\n{kpoints}{atoms}{structure.format('initialpos')}{calculation * 2}</modeling>\n"
    assert [row["energy"] for row in read(save("run.xml", text))] == [-1, -1]
    with pytest.raises(DatasetError, match="--unfinished"):
        read(save("run.xml", text[:-40]))
    assert len(read(save("run.xml", text[:-40]), unfinished=True)) == 1
    with pytest.raises(DatasetError, match="holds 2 runs"):
        read(save("run.xml", text * 2))
