import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from rank0util import DatasetError, codec
from rank0util.arrays import Moments, blocks

NAMES = ("count", "nan_count", "inf_count", "mean", "std", "rms", "min", "max")


def by_definition(values, weights):
    """One channel."""
    values, weights = values[weights > 0], weights[weights > 0]
    counts = [np.isfinite(values).sum(), np.isnan(values).sum(), np.isinf(values).sum()]
    values, weights = values[np.isfinite(values)], weights[np.isfinite(values)]
    if not len(values):
        return counts + [np.nan] * 5
    mean = np.average(values, weights=weights)
    spreads = [np.average((values - centre) ** 2, weights=weights) ** 0.5 for centre in (mean, 0)]
    return [*counts, mean, *spreads, values.min(), values.max()]


@given(st.data())
def test_batches_blocks_and_merging_do_not_change_the_answer(data):
    shape = data.draw(npst.array_shapes(min_dims=2, max_dims=4, max_side=5))
    elements = st.floats(-1e3, 1e3) | st.sampled_from([np.nan, np.inf])
    array = data.draw(npst.arrays("f8", shape, elements=elements))
    weights = data.draw(st.none() | npst.arrays("f8", shape[-1], elements=st.sampled_from([0, 0.5, 3])))
    axis = data.draw(st.integers(1, len(shape) - 1))
    batches = np.split(array, sorted(data.draw(st.lists(st.integers(0, shape[0]), max_size=3))))

    updated, merged = Moments(axis), Moments(axis)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_BYTES", 8 * data.draw(st.integers(4, 100)))
        for batch in data.draw(st.permutations(batches)):
            updated.update(batch, weights)
            merged.merge(Moments(axis).update(batch, weights))

    spread = np.broadcast_to(1.0 if weights is None else weights, shape)
    expected = [by_definition(array.take(c, axis), spread.take(c, axis)) for c in range(shape[axis])]
    for moments in (updated, merged):
        np.testing.assert_allclose(
            np.transpose([getattr(moments, name) for name in NAMES]), expected, atol=1e-9
        )


@pytest.mark.parametrize(("dtype", "mean", "std"), [("f4", 101325, 10), ("f8", 1e12, 1), ("f2", 60000, 32)])
def test_a_large_mean_does_not_swamp_a_small_spread(dtype, mean, std):
    moments = Moments()
    for _ in range(5):
        moments.update(np.tile(np.array([mean - std, mean + std], dtype), 200_000))
    assert (moments.mean, moments.std) == (pytest.approx([mean], rel=1e-14), pytest.approx([std], rel=1e-12))


def test_a_constant_channel_is_exactly_constant():
    moments = Moments().update(np.full((7, 1), 0.1)).update(np.full((3, 1), 0.1), weights=0.3)
    assert (moments.mean[0], moments.std[0]) == (0.1, 0.0)


@pytest.mark.parametrize(
    "array",
    [
        [[200, 0], [100, 1]],
        np.array([[200, 0], [100, 1]], np.uint8),
        np.ma.masked_array([[200, 0], [100, 1], [9, 9]], [[0, 0], [0, 0], [1, 1]]),
        torch.tensor([[200, 0], [100, 1]], dtype=torch.bfloat16, requires_grad=True),
        torch.tensor([[200, 100], [0, 1]]).t(),
    ],
)
def test_kinds_of_array(array):
    moments = Moments().update(array)
    assert (moments.mean.tolist(), moments.std.tolist()) == ([150, 0.5], [50, 0.5])


@pytest.mark.parametrize(("axis", "reduced"), [(-1, (0, 1)), (0, (1, 2)), ((1, 2), 0), (None, None)])
def test_axes(axis, reduced):
    array = np.random.default_rng(0).normal(size=(4, 3, 2))
    found, expected = Moments(axis).update(array).std, np.atleast_1d(array.std(reduced))
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected)


def test_merging_leaves_the_other_alone():
    other = Moments().update([1.0, 3.0])
    assert Moments().merge(other).merge(other).merge(Moments()).count == [4]
    assert (other.count, other.merge(other).std) == ([2], [1])


@pytest.mark.parametrize(
    ("array", "weights", "message"),
    [
        (np.ones((2, 4)), None, "4 channels on axis 1, after 3"),
        (np.ones((2, 3), complex), None, "real numbers"),
        ([["1"] * 3], None, "real numbers"),
        ([[1], [1, 2]], None, "not an array"),
        (np.ones((2, 3)), np.ones(2), "do not broadcast"),
        (np.ones((2, 3)), -1, "not negative"),
        (np.ones((2, 3)), np.nan, "finite"),
    ],
)
def test_a_bad_batch_is_refused_and_changes_nothing(array, weights, message):
    moments = Moments().update(np.eye(3))
    before = moments.to_dict()
    with pytest.raises(DatasetError, match=message):
        moments.update(array, weights)
    assert moments.to_dict() == before


def test_the_result_is_strict_json_and_plain_data():
    moments = Moments().update([[1.0, np.nan, 1e300], [3.0, np.nan, -1e300]])
    assert json.loads(json.dumps(moments.to_dict(), allow_nan=False))["std"] == [1.0, None, None]
    stored = codec.decode(bytearray().join(codec.encode(moments).pieces()), allow_pickle=False).value
    assert stored.merge(moments).count.tolist() == [4, 0, 4]


@given(
    st.integers(0, 10**6),
    st.sampled_from(["f4", ">f4", "f8", "i2"]),
    st.sampled_from([-1e4, 0, 1e4]),
    st.sampled_from([None, np.nan, np.inf, -np.inf]),
)
def test_long_runs_equal_extended_precision(seed, dtype, centre, gap):
    rng = np.random.default_rng(seed)
    values = rng.normal(centre, 3, (2, rng.integers(8192, 20_000))).astype(dtype)
    if gap is not None and dtype != "i2":
        values[1, rng.integers(8192)] = gap
    found = Moments(axis=0).update(values)
    for channel, row in enumerate(values):
        exact = row[np.isfinite(row)].astype(np.longdouble)
        assert (found.count[channel], found.min[channel], found.max[channel]) == (
            len(exact),
            exact.min(),
            exact.max(),
        )
        assert found.mean[channel] == pytest.approx(float(exact.mean()), rel=1e-14, abs=1e-14)
        assert found.std[channel] == pytest.approx(float(exact.std()), rel=1e-12)
