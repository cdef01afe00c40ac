import io
import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rank0util import DatasetError
from rank0util.arrays import array_stats, blocks

ARRAY = np.random.default_rng(0).normal([[1], [20], [300]], 2, (11, 3, 5))


def save_hdf5(path, array, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("group/x", data=array, **options)


WRITERS = {
    "c.npy": np.save,
    "fortran.npy": lambda path, array: np.save(path, np.asfortranarray(array)),
    "big-endian.npy": lambda path, array: np.save(path, array.astype(array.dtype.newbyteorder(">"))),
    "plain.npz": np.savez,
    "compressed é.npz": np.savez_compressed,
    "plain.h5": save_hdf5,
    "chunked.nc": lambda path, array: save_hdf5(path, array, chunks=True, compression="lzf"),
}


def assert_describes(moments, array):
    np.testing.assert_allclose([moments.mean, moments.std], [array.mean((0, 2)), array.std((0, 2))])


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("block", [4, 40])
def test_every_format_in_blocks_of_any_size(tmp_path, monkeypatch, name, block):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 8 * block)
    WRITERS[name](tmp_path / name, ARRAY)
    assert_describes(array_stats(tmp_path / name), ARRAY)
    assert_describes(array_stats([str(tmp_path / name), ARRAY + 1]), np.concatenate([ARRAY, ARRAY + 1]))
    weighted = array_stats(tmp_path / name, weights=[0, 1, 0, 1, 0])
    assert_describes(weighted, ARRAY[..., 1::2])


@pytest.mark.parametrize("name", ["c.npy", "compressed é.npz", "chunked.nc"])
def test_a_file_is_never_in_memory_whole(tmp_path, name):
    array = np.zeros((1, 2, 1 << 22))
    array[0, :, -1] = 1
    WRITERS[name](tmp_path / name, array)
    tracemalloc.start()
    try:
        assert array_stats(tmp_path / name).max.tolist() == [1, 1]
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("weights", [None, np.ones(1)])
def test_long_channels_with_a_large_offset_keep_their_accuracy(weights):
    array = np.random.default_rng(0).normal(1e5, 0.1, (1, 2, 200_001)).astype(np.float32)
    array[..., 150_000:] += 3
    exact, moments = array.astype(np.longdouble), array_stats(array, weights=weights)
    np.testing.assert_allclose([moments.mean, moments.std], [exact.mean((0, 2)), exact.std((0, 2))], 1e-11)


def test_batches_from_a_data_loader():
    images = torch.from_numpy(ARRAY)
    pairs = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, images * 2), batch_size=4)
    dicts = torch.utils.data.DataLoader(
        [{"x": image, "w": image > -np.inf} for image in images], batch_size=3
    )
    assert_describes(array_stats(pairs), ARRAY)
    assert_describes(array_stats(pairs, key=1), ARRAY * 2)
    assert_describes(array_stats(dicts, key="x", weights=lambda batch: batch["w"]), ARRAY)
    assert_describes(array_stats(iter(ARRAY), axis=0), ARRAY)
    assert_describes(array_stats(images), ARRAY)
    with pytest.raises(DatasetError, match="batch 0: it is a dict of 'x', 'w'; choose one with key="):
        array_stats(dicts)


def test_odd_channels_are_warned_of(caplog):
    array_stats(np.array([[1, 5, np.nan, np.inf], [2, 5, np.nan, 0], [3, 5, np.nan, 1]]))
    assert [message.split(",")[0] for message in caplog.messages] == [
        "array_stats: channel 1 is constant",
        "array_stats: channel 2 is without any finite value",
        "array_stats: channel 3 is partly infinite",
    ]


@pytest.mark.parametrize("data", [[], np.ones((0, 3))])
def test_no_data_is_an_error(data):
    with pytest.raises(DatasetError, match="no data"):
        array_stats(data)


def test_a_file_of_several_arrays_needs_a_key(tmp_path):
    np.savez(tmp_path / "two.npz", x=ARRAY, y=ARRAY * 2)
    assert_describes(array_stats(tmp_path / "two.npz", key="y"), ARRAY * 2)
    for key in (None, "z"):
        with pytest.raises(DatasetError, match=r"two\.npz: .*'x', 'y'"):
            array_stats(tmp_path / "two.npz", key=key)


def test_packing_and_gaps_are_applied_in_plain_hdf5_too(tmp_path):
    with h5py.File(tmp_path / "era5.nc", "w") as file:
        file["t2m"] = np.array([-10, 10, -32767], np.int16)
        file["t2m"].attrs.update(scale_factor=[0.5], add_offset=280.0, _FillValue=np.int16([-32767]))
    moments = array_stats(tmp_path / "era5.nc")
    assert (moments.mean, moments.std, moments.nan_count) == ([280], [5], [1])


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a data file was unpickled",)


@pytest.mark.parametrize("name", ["c.npy", "plain.npz"])
def test_objects_are_never_unpickled(tmp_path, name):
    WRITERS[name](tmp_path / name, np.array([Trap()]))
    with pytest.raises(DatasetError, match="never unpickled"):
        array_stats(tmp_path / name)


@pytest.mark.parametrize("shape", [(10**15, 3), (0, 10**15)])
def test_an_absurd_header_is_refused_at_once(tmp_path, shape):
    with open(tmp_path / "x.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})
    with pytest.raises(DatasetError, match=r"truncated|limit"):
        array_stats(tmp_path / "x.npy")


@given(
    st.sampled_from([np.save, np.savez, np.savez_compressed]),
    st.integers(0, 400),
    st.none() | st.integers(1, 255),
)
def test_a_damaged_file_gives_a_result_or_our_error(tmp_path, save, index, flip):
    stream = io.BytesIO()
    save(stream, np.eye(3))
    raw, index = bytearray(stream.getvalue()), index % stream.tell()
    raw[index:] = b"" if flip is None else bytes([raw[index] ^ flip]) + raw[index + 1 :]
    (tmp_path / "x").write_bytes(raw)
    try:
        moments = array_stats(tmp_path / "x")
    except DatasetError as error:
        assert str(tmp_path / "x") in str(error)
    else:
        assert flip is not None
        assert save is np.save or moments.to_dict() == array_stats(np.eye(3)).to_dict()
