import ase
import pytest
from ase.constraints import FixAtoms

from rank0util.atoms import read_frames
from tests.atoms.samples import REFERENCE, labelled, structures, write_xyz
from tests.trainers.environments import DEADLINE


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "trainers":
            item.add_marker(pytest.mark.timeout(2 * DEADLINE))


@pytest.fixture
def varied_frames():
    """Frames that tell the trainers' conventions apart: an atom with no neighbor, and fixed atoms."""
    frames = structures(12, noise=0.1)
    frames[0].set_constraint(FixAtoms([0, 1]))
    apart = ase.Atoms("OHC", [[0, 0, 0], [1, 0, 0], [9, 9, 9]], cell=[20, 20, 20], pbc=True)
    forces = [[3, 0, 0], [-3, 0, 0], [0, 0, 0]]
    return [*frames, labelled(apart, energy=sum(REFERENCE.values()), forces=forces)]


@pytest.fixture
def generated(tmp_path, varied_frames):
    """An extxyz file."""
    return write_xyz(tmp_path / "train.xyz", varied_frames)


@pytest.fixture
def water(tmp_path, real_data):
    """Ten frames of DeePMD-kit's water example, as an extxyz file."""
    chunk = next(read_frames(real_data / "datasets" / "dp_water"))
    frames = []
    for frame in range(10):
        atoms = slice(*chunk.offsets[frame : frame + 2])
        symbols = [chunk.type_names[kind] for kind in chunk.types[atoms]]
        structure = ase.Atoms(symbols, chunk.positions[atoms], cell=chunk.cells[frame], pbc=True)
        frames.append(labelled(structure, energy=chunk.energies[frame], forces=chunk.forces[atoms]))
    return write_xyz(tmp_path / "train.xyz", frames)


@pytest.fixture(params=["generated", "water"])
def train_file(request):
    return request.getfixturevalue(request.param)
