import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from rank0util import BalancedBatchSampler
from tests.launch import fork_ranks, values

EDGES = np.random.default_rng(0).lognormal(6.5, 0.8, 6000).astype(int).clip(1, 9000)


def epoch_of(samplers, number):
    for sampler in samplers:
        sampler.set_epoch(number)
    return [list(sampler) for sampler in samplers]


def on_ranks(costs, limit, ranks, **options):
    return [BalancedBatchSampler(costs, limit, num_replicas=ranks, rank=r, **options) for r in range(ranks)]


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.sampled_from([0, 0.1, 1, 2, 3, 5, 7, 10, 11, 90]), min_size=1, max_size=30),
    st.integers(1, 4),
    st.booleans(),
)
def test_the_contract_holds_in_every_epoch(costs, ranks, shuffle):
    try:
        samplers = on_ranks(costs, 10, ranks, shuffle=shuffle)
    except ValueError:
        # It takes this many of the smallest, put together, to bring the batches to a multiple of the ranks.
        together = len(costs) % ranks + 1
        assert len(costs) < ranks or sum(sorted(costs)[:together]) > 9.99
        return
    for number in range(3):
        found = epoch_of(samplers, number)
        batches = [batch for own in found for batch in own]
        assert {len(own) for own in found} == {len(sampler) for sampler in samplers} == {len(found[0])}
        assert sorted(index for batch in batches for index in batch) == list(range(len(costs)))
        assert all(len(batch) == 1 or (batch and sum(costs[i] for i in batch) <= 10) for batch in batches)


@pytest.mark.parametrize(
    ("costs", "limit"),
    [(EDGES, 16_000), (np.sort(EDGES), 9000), (np.where(EDGES > 2000, 3000, 100), 8000)],
    ids=["crystals", "sorted and tight", "two sizes"],
)
def test_batches_are_full_and_ranks_do_not_wait(costs, limit):
    loads = np.array(
        [[costs[batch].sum() for batch in own] for own in epoch_of(on_ranks(costs, limit, 8), 1)]
    )
    assert loads.max() <= limit and loads.mean() > 0.95 * limit
    assert 1 - loads.mean(0).sum() / loads.max(0).sum() < 0.01


def test_items_mix_as_in_a_shuffle():
    sampler = BalancedBatchSampler(EDGES, 16_000)
    (first,), (second,) = (epoch_of([sampler], number) for number in (0, 1))
    together = [
        {(a, b) for batch in epoch for a in batch for b in batch if a < b} for epoch in (first, second)
    ]
    assert len(together[0] & together[1]) < 0.01 * len(together[0])
    sizes = np.log(EDGES)
    assert np.mean([sizes[batch].std(ddof=1) for batch in first]) == pytest.approx(sizes.std(), rel=0.1)
    assert abs(np.corrcoef(sizes[np.concatenate(first)], np.arange(len(EDGES)))[0, 1]) < 0.05
    assert (
        list(BalancedBatchSampler(EDGES, 16_000))
        == first
        != list(BalancedBatchSampler(EDGES, 16_000, seed=1))
    )


def test_without_shuffling_every_epoch_is_the_same():
    sampler = BalancedBatchSampler(torch.ones(6), 2, shuffle=False)
    assert epoch_of([sampler], 0) == epoch_of([sampler], 5) == [[[0, 1], [2, 3], [4, 5]]]


@pytest.mark.parametrize("done", [0, 3, 10])
def test_it_resumes_within_an_epoch_from_any_ranks_state(done):
    saver, other = on_ranks(np.ones(40), 2, 2)
    (expected,), (later,) = epoch_of([other], 4), epoch_of([other], 5)
    saver.set_epoch(4)
    for _ in zip(range(done), saver, strict=False):
        pass
    resumed = pickle.loads(pickle.dumps(on_ranks(np.ones(40), 2, 2)[1]))
    resumed.load_state_dict(json.loads(json.dumps(saver.state_dict())))
    assert (epoch_of([resumed], 4), epoch_of([resumed], 5)) == ([expected[done:]], [later])


def test_it_resumes_through_a_loader_whose_worker_draws_ahead():
    def loader():
        return DataLoader(range(40), batch_sampler=BalancedBatchSampler(np.ones(40), 4), num_workers=1)

    first, second = loader(), loader()
    seen = next(iter(first)).tolist()
    second.batch_sampler.load_state_dict(first.batch_sampler.state_dict(consumed=1))
    assert sorted(seen + torch.cat(list(second)).tolist()) == list(range(40))


def test_a_state_from_other_settings_is_refused_within_an_epoch():
    state = BalancedBatchSampler(np.ones(40), 4).state_dict(consumed=1)
    with pytest.raises(ValueError, match="other num_replicas"):
        BalancedBatchSampler(np.ones(40), 4, num_replicas=2, rank=0).load_state_dict(state)


@pytest.mark.parametrize(
    ("costs", "options", "words"),
    [
        ([1, float("nan")], {}, "item 1 is nan"),
        ([1, 2, -3], {}, "item 2 is -3"),
        (np.ma.array([1, 2], mask=[0, 1]), {}, "item 1 is nan"),
        ([], {}, "empty"),
        ([[1, 2]], {}, "one number for each item"),
        (["1"], {}, "one number for each item"),
        (iter([1]), {}, "not a list_iterator"),
        ([1], {"max_cost": 0}, "positive"),
        ([1], {"max_cost": "9"}, "must be a number"),
        ([1], {"num_replicas": 2, "rank": 0}, "2 ranks need 2 items"),
        ([1, 1], {"num_replicas": 2, "rank": 2}, "less than num_replicas"),
        ([1, 1], {"num_replicas": 2}, "rank must be given"),
        ([9, 9, 9], {"num_replicas": 2, "rank": 0}, "leave out 1"),
    ],
)
def test_bad_input_is_named(costs, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        BalancedBatchSampler(costs, **{"max_cost": 10, **options})


def before_the_group_exists(rank):
    return [index for batch in BalancedBatchSampler(np.ones(40), 5) for index in batch]


def test_it_finds_its_rank_from_the_launcher():
    first, second = values(fork_ranks(before_the_group_exists, 2))
    assert (len(first), sorted(first + second)) == (20, list(range(40)))
