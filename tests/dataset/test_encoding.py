import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rank0util.codec import DecodeError
from rank0util.dataset.encoding import ItemEncoder, decode_item
from tests.codec.values import TORCH_DTYPES, Pair, plain, values


def round_trip(*items):
    encoder = ItemEncoder()
    encoded = [encoder.encode(item) for item in items]
    return [decode_item(data, encoder.definitions) for data in encoded], encoder.definitions


@given(st.lists(values, max_size=3))
def test_items_come_back_with_their_types_and_bits(items):
    assert plain(round_trip(*items)[0]) == plain(items)


def test_tensors_of_every_kind_are_plain_data():
    items = [torch.arange(32, dtype=torch.uint8).view(dtype) for dtype in TORCH_DTYPES if dtype != torch.bool]
    items += [torch.eye(3).to_sparse(), torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2))]
    items += [torch.ones(3, 2).T, torch.ones(1).expand(4), torch.tensor([1j]).conj(), torch.ones(0, 3)]
    items += [
        torch.tensor([1j]).conj().imag,
        torch.eye(3).to_sparse_csr(),
        torch.tensor(3),
        torch.ones(5)[2:],
    ]
    items += [{"a": [np.float32(1), np.ones((2, 2)), "text", None]}]
    decoded, definitions = round_trip(*items)
    assert plain(decoded) == plain(items) and definitions == []


def test_a_view_is_stored_without_the_rest_of_its_tensor():
    assert len(ItemEncoder().encode(torch.zeros(100_000)[:3])) < 200


def test_the_generator_may_still_resize_what_it_has_yielded():
    round_trip(buffer := torch.ones(2))
    assert buffer.resize_(1000).shape == (1000,)


def test_arrays_are_writable_and_hold_only_their_own_memory():
    frozen, dates = np.arange(5.0), np.zeros(2, "M8[s]")
    frozen.flags.writeable = dates.flags.writeable = False
    (item,), _ = round_trip([frozen, dates, np.ones(100_000), torch.ones(2)])
    assert all(array.flags.writeable for array in item[:3])
    assert len(item[0].base) == 40 and item[3].untyped_storage().nbytes() == 8


def test_what_an_item_shares_stays_shared_and_attributes_stay():
    tensor = torch.ones(2)
    tensor.unit = "eV"
    (item,), _ = round_trip((loop := [tensor, tensor], loop.append(loop))[0])
    assert item[0] is item[1] and item[2] is item and item[0].unit == "eV"


def test_a_class_is_listed_once_and_a_closure_stays_in_its_item():
    decoded, definitions = round_trip(*(Pair(lambda number=number: number) for number in range(50)))
    assert [item.first() for item in decoded] == list(range(50))
    assert definitions.count(Pair) == 1 and len(definitions) < 12


def test_an_item_of_plain_data_can_call_nothing():
    with pytest.raises(DecodeError, match=r"names builtins\.print"):
        decode_item(pickle.dumps(print), [])


@given(st.dictionaries(st.text(max_size=2) | st.integers(0, 1), st.integers(0, 12), max_size=5))
def test_a_dict_of_tensors_and_scalars_comes_back_with_its_order_and_what_it_shares(choices):
    grid = torch.arange(6.0).reshape(2, 3)
    stock = [grid, grid.T, grid[1], grid[:0], grid.sum(), grid > 2, grid.long(), grid.bfloat16()]
    stock += [None, True, 2**70, -0.0, "text"]
    item = {name: stock[choice] for name, choice in choices.items()}
    (decoded,), definitions = round_trip(item)
    assert plain(decoded) == plain(item) and list(decoded) == list(item) and definitions == []
    tensors = [value for value in decoded.values() if torch.is_tensor(value)]
    assert len(set(map(id, tensors))) == len({choice for choice in choices.values() if choice < 8})
