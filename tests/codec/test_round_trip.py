import collections
import dataclasses
import datetime
import decimal
import gc
import io
import sys
import threading
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from rank0util import ComputeError, codec
from rank0util.codec import DecodeError, decode, encode
from tests.codec.values import TORCH_DTYPES, Pair, Slotted, plain, values


def to_bytes(value, **options):
    encoded = encode(value, **options)
    raw = bytearray().join(encoded.pieces())
    assert len(raw) == encoded.nbytes
    return raw


def as_data(value):
    return decode(to_bytes(value), allow_pickle=False).value


def as_pickle(value):
    raw = to_bytes([value, datetime.date(2026, 1, 1)])
    with pytest.raises(DecodeError, match="pickle"):
        decode(raw, allow_pickle=False)
    return decode(raw, allow_pickle=True).value[0]


both_ways = pytest.mark.parametrize("round_trip", [as_data, as_pickle])


@settings(max_examples=200)
@given(values)
def test_data_keeps_its_types_and_bits(value):
    assert plain(as_data(value)) == plain(value)


@pytest.mark.parametrize("code", sorted(set(np.typecodes["All"]) - {"O"}))
def test_every_numpy_dtype(code):
    dtype = np.dtype({"S": "S3", "U": "U3", "V": "V8", "M": "M8[s]", "m": "m8[s]"}.get(code, code))
    array = np.arange(6).astype(dtype).reshape(2, 3)
    for value in (array, array.T, array[:, ::2], array[:0], array[0, 1, ...], array[0, 1], dtype):
        assert plain(as_data(value)) == plain(value)


@both_ways
@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_every_torch_dtype(round_trip, dtype):
    bits = torch.arange(6 * dtype.itemsize, dtype=torch.uint8) % (2 if dtype is torch.bool else 100)
    tensor = bits.view(dtype).reshape(2, 3)
    for value in (tensor, tensor.t(), tensor[:, ::2], tensor[:0], tensor[1, 1], tensor[:1, 1], dtype):
        assert plain(round_trip(value)) == plain(value)


@both_ways
@pytest.mark.filterwarnings("ignore:Sparse")
def test_tensors_of_every_layout(round_trip):
    dense = torch.arange(16.0).reshape(4, 4).tril()
    repeated = torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 3.0], (10**3,), check_invariants=True)
    for tensor in (
        dense.to_sparse(),
        dense.to_sparse(1),
        dense.to_sparse().requires_grad_(),
        dense.to_sparse_csr(),
        dense.to_sparse_csc(),
        dense.to_sparse_bsr((2, 2)),
        dense.to_sparse_bsc((2, 2)),
        torch.zeros(3, 3).to_sparse(),
        repeated,
        torch.nn.Parameter(dense),
        torch.nn.Parameter(dense, requires_grad=False),
        dense.clone().requires_grad_() * 2,
        torch.tensor([1 + 2j]).conj(),
        torch.ones(1).expand(3, 2),
    ):
        assert plain(round_trip(tensor)) == plain(tensor)
    assert not round_trip(repeated).is_coalesced()
    assert round_trip(dense.to_sparse()).is_coalesced()


def test_quantized_tensors():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for dtype in (torch.qint8, torch.quint8, torch.qint32):
            tensor = torch.quantize_per_tensor(torch.arange(4.0), 0.5, 1, dtype)
            assert torch.equal(as_pickle(tensor), tensor)


def test_a_small_view_does_not_store_the_tensor_behind_it():
    view = torch.zeros(1 << 20)[:2]
    assert encode(view).nbytes < 1000
    assert encode([view, decimal.Decimal(1)]).nbytes < 1000


def test_a_module_keeps_its_weights_its_ties_and_its_optimizer():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)).eval()
    model[2].weight = model[0].weight
    model[0].bias.note = "kept"
    copy, optimizer = as_pickle((model, torch.optim.SGD(model.parameters(), lr=0.1)))
    assert torch.equal(copy(torch.ones(2, 3)), model(torch.ones(2, 3)))
    assert copy[2].weight is copy[0].weight is optimizer.param_groups[0]["params"][0]
    assert copy[0].bias.note == "kept"


def test_a_state_dict_is_data():
    state = torch.nn.BatchNorm1d(3).state_dict()
    assert plain(as_data(state)) == plain(state)
    assert as_data(state)._metadata == state._metadata


def test_tensors_come_back_on_the_cpu_whatever_the_default_device():
    value = [torch.ones(2), torch.ones(0), torch.eye(2).to_sparse()]
    with torch.device("meta"):
        copies = as_data(value) + as_pickle(value)
    assert {copy.device.type for copy in copies} == {"cpu"}


@pytest.mark.parametrize(
    "value",
    [
        collections.Counter("abb"),
        collections.defaultdict(list, a=[1]),
        slice(1, None, 2),
        Path("/a b/é"),
        10**5000,
        "\ud83d\ude00",
        ["same", 0],
        np.str_("O\0"),
        np.bytes_(b"O\0"),
        torch.Size([2, 3]),
        torch.device("cuda", 1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_kinds_of_data(value):
    copy = as_data(value)
    assert type(copy) is type(value)
    assert copy == value


def test_arrays_that_are_not_data_are_pickled():
    for array in (
        np.array([{}, None]),
        np.ma.masked_array([1, 2], [0, 1]),
        np.zeros(2, np.dtype("u1,f8", align=True)),
        np.rec.array([(1, 2.0)]),
        np.rec.array([(1, 2.0)])[0],
    ):
        copy = decode(to_bytes(array), allow_pickle=True).value
        assert (type(copy), copy.dtype, copy.tolist()) == (type(array), array.dtype, array.tolist())


@both_ways
def test_arrays_are_aligned_writable_views_of_the_buffer(round_trip):
    value = [np.arange(3, dtype=np.uint8), np.asfortranarray(np.eye(3)), torch.ones(5)]
    first, second, third = round_trip(value)
    assert (second.ctypes.data - first.ctypes.data, third.data_ptr() - second.ctypes.data) == (64, 128)
    assert second.flags.f_contiguous
    second += 1
    assert value[1][0, 1] == 0


def test_large_buffers_are_not_copied_and_not_kept():
    array = np.zeros(1 << 16)
    gc.disable()
    try:
        encoded, reference = encode({"array": array}), weakref.ref(array)
        assert any(np.shares_memory(np.asarray(piece), array) for piece in encoded.pieces())
        del encoded, array
        assert reference() is None
    finally:
        gc.enable()


def test_one_object_stays_one_object():
    value = [np.ones(2)]
    for _ in range(60):
        value = [value, value]
    copy = as_data(value)
    assert copy[0] is copy[1]

    loop = []
    loop.append(loop)
    copy = decode(to_bytes(loop), allow_pickle=True).value
    assert copy[0] is copy


def test_a_dataclass_is_restored_without_running_its_code():
    @dataclasses.dataclass
    class Doubling:
        size: int

        def __post_init__(self):
            self.size *= 2
            self.extra = "set"

    def home():
        return Doubling(1)

    assert vars(decode(to_bytes(home(), home=home), allow_pickle=False, home=home).value) == vars(home())


def test_a_class_that_has_changed_or_gone_is_an_error(monkeypatch):
    raw, module = to_bytes(Pair(1)), sys.modules[Pair.__module__]
    monkeypatch.setattr(module, "Pair", dataclasses.make_dataclass("Pair", ["first", "third"]))
    with pytest.raises(DecodeError, match="no longer a dataclass with the fields"):
        decode(raw, allow_pickle=True)
    monkeypatch.delattr(module, "Pair")
    with pytest.raises(DecodeError, match="needs Pair"):
        decode(raw, allow_pickle=True)


def test_untrusted_bytes_import_nothing(tmp_path, monkeypatch):
    (tmp_path / "lazy_shapes.py").write_text("import collections\nBox = collections.namedtuple('Box', 'x')")
    monkeypatch.syspath_prepend(tmp_path)
    raw = to_bytes(__import__("lazy_shapes").Box(1))
    del sys.modules["lazy_shapes"]
    with pytest.raises(DecodeError, match="not imported"):
        decode(raw, allow_pickle=False)
    assert "lazy_shapes" not in sys.modules
    assert decode(raw, allow_pickle=True).value == sys.modules.pop("lazy_shapes").Box(1)


def test_what_cannot_be_pickled_raises():
    with pytest.raises(TypeError, match="lock"):
        encode({"lock": threading.Lock()})


def test_short_writes_are_continued():
    class Slow(io.BytesIO):
        def write(self, data):
            return super().write(data[:7])

    file, encoded = Slow(), encode(np.arange(9), {"name": "f"})
    encoded.write_to(file)
    decoded = decode(file.getvalue(), allow_pickle=False)
    assert (decoded.value.tolist(), decoded.header) == (list(range(9)), {"name": "f"})
    assert decoded.checksum == encoded.checksum


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_module():
    model = torch.jit.script(torch.nn.Linear(2, 2))
    assert torch.equal(as_pickle(model)(torch.ones(2)), model(torch.ones(2)))


def test_dataclasses_of_one_class_keep_their_sharing_and_their_own_attributes():
    first, odd = Pair(1, [2]), Pair(3, 4)
    odd.note = "extra"
    value = [first, Pair(first, first.second), odd, Pair(Pair(5), 6), Slotted(7), Slotted(first)]
    copy = codec.decode(codec.encode(value).joined(), allow_pickle=False).value
    assert copy == value and [hasattr(item, "note") for item in copy[:4]] == [False, False, True, False]
    assert copy[1].first is copy[0] and copy[1].second is copy[0].second


@pytest.mark.parametrize("depth", [90, 300, 600, 5000])
def test_a_deeply_nested_value_comes_back_or_is_refused_when_it_is_encoded(depth):
    value = []
    for _ in range(depth):
        value = [value]
    try:
        encoded = codec.encode(value)
    except ComputeError as error:
        assert depth > 300 and "nested too deeply" in str(error)
        return
    value = codec.decode(encoded.joined(), allow_pickle=True).value
    for _ in range(depth):
        (value,) = value
    assert value == []
