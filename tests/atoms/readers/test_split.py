"""The parts of a source, read one by one, are the source."""

import pickle
import threading

import ase.db
import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rank0util.atoms.readers import ReadOptions, count_frames, find_sources, read_chunks, split_source
from rank0util.atoms.readers.sources import stored_size
from rank0util.atoms.readers.xyz import cuts
from rank0util.base.errors import DatasetError
from tests.atoms.readers.samples import WRITERS, labelled_system, listed, md17_arrays, structures, write

UNSPLIT = ("raw", "data.npz", "data.xyz.gz", "data.xyz.bz2", "data.xyz.xz")


@pytest.fixture(autouse=True)
def short_xyz_files_are_cut(monkeypatch):
    monkeypatch.setattr(cuts, "_FEWEST_PARTS", 2)


def outcome(sources, select=None):
    """The frames with their numbers, or the first error."""
    try:
        found = [chunk for source in sources for chunk in read_chunks([source], ReadOptions(), [select])]
    except DatasetError as error:
        return str(error)
    return listed(chunk.frames for chunk in found), [frame for chunk in found for frame in chunk.index]


def check_parts(path, wanted):
    (source,) = find_sources([path])
    parts = pickle.loads(pickle.dumps(split_source(source, stored_size(source) // 3)))
    assert len(set(parts)) == wanted
    assert sum(map(count_frames, parts)) == count_frames(source)
    for select in (None, np.array([1, 7, 8])):
        whole = outcome([source], select)
        assert not isinstance(whole, str)
        assert outcome(parts, select) == whole


@pytest.mark.parametrize("name", WRITERS)
def test_parts_hold_the_frames_of_the_whole(tmp_path, name):
    parts = 1 if name in UNSPLIT else 5 if name.endswith("xyz") else 3  # Those of xyz end in short ones.
    check_parts(write(tmp_path, name, structures(11)), parts)


@pytest.mark.parametrize("order", "CF")
def test_an_uncompressed_npz_is_split(tmp_path, order):
    arrays = md17_arrays(structures(10, "H300"))
    np.savez(tmp_path / "a.npz", **{key: np.asarray(value, order=order) for key, value in arrays.items()})
    check_parts(tmp_path / "a.npz", 3)


def test_a_database_with_deleted_rows(tmp_path):
    path = write(tmp_path, "data.db", structures(14))
    ase.db.connect(path).delete([1, 5, 6])
    check_parts(path, 3)


def test_an_hdf5_file_of_many_groups(tmp_path):
    for number, frames in enumerate([1, 6, 2, 1, 3]):
        labelled_system(structures(frames, seed=number)).to("deepmd/hdf5", f"{tmp_path}/{number}.h5")
    with h5py.File(tmp_path / "all.hdf5", "w") as file:
        for number in range(5):
            with h5py.File(tmp_path / f"{number}.h5") as one:
                one.copy("/", file, f"systems/{number}")
    check_parts(tmp_path / "all.hdf5", 3)


FRAMES = [
    "2\nenergy=1\nH 0 0 0\nO 0 0 1\n",
    " 1\n7\nH 0 0 2\n",
    "0\n\n",
    "1\n\nC 0 0 3\n",
    "\n",
    "# remark\n",
]
IRREGULAR = [
    "2\n\nH 0 0 0\n\nH 0 0 1\n",
    "1\n\nenergy=2\nH 0 0 0\n",
    "1\n\nH 0 0 0\nVEC1 4 0 0\n",
    "1\n\nH 0 x 0\n",
    "3\n\nH 0 0 0\n",
    "1\nREF_energy=1 energy=2\nH 0 0 0\n",
    "a title\n",
]


@given(
    st.lists(st.sampled_from(FRAMES * 8 + IRREGULAR), min_size=3, max_size=25),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.integers(5, 60),
)
def test_xyz_parts_give_the_same_frames_or_the_same_error(
    tmp_path, monkeypatch, texts, ending, encoding, size
):
    monkeypatch.setattr(cuts, "_PIECE_BYTES", size)
    (tmp_path / "a.xyz").write_bytes("".join(texts).replace("\n", ending).encode(encoding))
    (source,) = find_sources([tmp_path / "a.xyz"])
    try:
        parts = split_source(source, size)
    except DatasetError as error:
        assert str(error) == outcome([source])
    else:
        assert outcome(parts) == outcome([source])
        assert split_source(source, size, threads=3) == parts


def test_threads_share_the_search_for_xyz_cuts_and_survive_wrong_guesses(tmp_path, monkeypatch):
    searched, stretch = [], cuts._stretch

    def noted(*args, **kwargs):
        searched.append(threading.current_thread() is threading.main_thread())
        return stretch(*args, **kwargs)

    monkeypatch.setattr(cuts, "_stretch", noted)
    for comment, most_alone in ("water", 1), ("3", 30), ("999999", 30):
        (tmp_path / "a.xyz").write_text(f"2\n{comment}\nH 0 0 0\nO 0 0 1\n" * 500)
        (source,) = find_sources([tmp_path / "a.xyz"])
        alone = split_source(source, 997)
        searched.clear()
        assert split_source(source, 997, threads=2) == alone
        assert len(alone) > 10
        assert 1 <= sum(searched) <= most_alone
