import io
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rank0util.atoms.readers.npy import open_npy, read_header
from rank0util.base.errors import DatasetError
from tests.atoms.readers.samples import Bomb


@given(
    st.sampled_from([(5,), (3, 4), (0, 3), (40_000,), (300, 90), (9000, 3, 2), (2, 7000, 3), (8176,)]),
    st.sampled_from(["<f8", ">f4", "<i2"]),
    st.sampled_from("CF"),
    st.sampled_from([(1, 0), (2, 0), (3, 0)]),
    st.lists(st.floats(0, 1), min_size=2, max_size=2),
)
def test_slices_equal_numpys(tmp_path, shape, dtype, order, version, ends):
    array = np.arange(np.prod(shape)).reshape(shape).astype(dtype, order)
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, array, version)
    rows = slice(*sorted(int(end * len(array)) for end in ends))
    np.testing.assert_array_equal(open_npy(str(tmp_path / "a.npy"))[rows], array[rows])


def test_objects_are_never_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([Bomb(tmp_path / "loaded")]))
    with pytest.raises(DatasetError, match="pickled"):
        open_npy(str(tmp_path / "a.npy"))
    assert not (tmp_path / "loaded").exists()


def header(shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f8", "fortran_order": False, "shape": shape})
    return stream.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (header((10**12, 9)), "truncated"),
        (header((-1, 9)), "damaged"),
        (header((0, 2**47, 2**47)), "damaged"),
        (header((1,)) + bytes(16), "data after its array"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "damaged"),
    ],
)
def test_false_claims_are_refused(tmp_path, data, message):
    (tmp_path / "a.npy").write_bytes(data)
    with pytest.raises(DatasetError, match=message):
        open_npy(str(tmp_path / "a.npy"))


@given(
    st.integers(0, 80), st.binary(min_size=1, max_size=3) | st.sampled_from([b"(", b"'", b"9", b"\\", b"-"])
)
def test_a_damaged_header_is_refused_or_agrees_with_numpy(place, junk):
    data = bytearray(header((2, 3)) + np.arange(6.0).tobytes())
    data[place : place + len(junk)] = junk
    with suppress(DatasetError):
        found = read_header(bytes(data), "a")
        found.check_size(len(data), "a")
        np.testing.assert_array_equal(found.whole(bytes(data)), np.load(io.BytesIO(data)))
