"""A collective or a per-rank sampler inside the work fails on every rank, and `unsharded` is the way out."""

import concurrent.futures
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed import all_reduce
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from rank0util import ComputeError, on_rank0, on_shards, unsharded
from tests.call.scene import attempt, group_works, mark, start_group, wait_for_marks
from tests.launch import fork_ranks, rank_environments, values

DATA = torch.arange(7.0)
once = on_rank0(cache=False)


def in_a_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        return threads.submit(function).result()


def run_collectives(rank):
    before = attempt(once(lambda: dist.init_process_group("gloo")))
    start_group("tcp")
    model = DistributedDataParallel(torch.nn.BatchNorm1d(2))
    mistakes = {
        "all_reduce": lambda: all_reduce(torch.ones(1)),
        "barrier": lambda: in_a_thread(dist.barrier),
        "all_gather (in all_gather_object)": lambda: dist.all_gather_object([0, 0], 1),
        "broadcast (in ": lambda: model(torch.ones(3, 2)),
        "new_group": lambda: dist.new_group(),
    }
    raised = {name: attempt(once(mistake)) for name, mistake in mistakes.items()}
    raised["init_process_group"] = before
    raised["send"] = attempt(on_shards(cache=False)(lambda _: dist.send(torch.ones(1), 1 - rank)), range(4))
    model(torch.ones(3, 2)).sum().backward()
    dist.barrier(dist.new_group())
    return raised, group_works()


def test_a_collective_fails_on_every_rank_with_its_name_and_the_group_lives_on():
    for raised, works in values(fork_ranks(run_collectives, 2)):
        assert works
        for name, error in raised.items():
            assert "ComputeError" in error.kinds
            assert all(words in error.message for words in (f"collective {name}", "unsharded", "on_shards"))


def work_alone(rank):
    def save_a_checkpoint():
        wait_for_marks("working")
        dist.barrier(background)
        mark("saved")

    @once
    def work():
        total = torch.ones(1)
        dist.all_reduce(total, group=own)
        mark("working")
        wait_for_marks("saved", 2)
        with torch.no_grad():
            return total.item(), model(torch.ones(2)).shape, dist.get_world_size()

    start_group("tcp")
    (own, _), background = dist.new_subgroups(1), dist.new_group()
    model = DistributedDataParallel(torch.nn.Linear(2, 1))
    threading.Thread(target=save_a_checkpoint).start()
    return work()


def test_what_involves_no_other_rank_works_and_an_older_thread_is_left_alone():
    assert values(fork_ranks(work_alone, 2)) == [(1, (1,), 2)] * 2


class OwnSampler:
    num_replicas = 2

    def __iter__(self):
        return iter(range(0, len(DATA), 2))


def sampler(**options):
    return DistributedSampler(DATA, 2, 1, **options)


LOADERS = {
    "sampler": lambda: DataLoader(DATA, 3, sampler=sampler(), drop_last=True),
    "batch_sampler": lambda: DataLoader(DATA, batch_sampler=BatchSampler(sampler(), 3, True)),
    "whole batches": lambda: DataLoader(DATA, None, sampler=BatchSampler(sampler(), 3, True)),
    "not torch's": lambda: DataLoader(DATA, 3, sampler=OwnSampler()),
}


@once
def batches(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_one_ranks_part_is_refused_and_unsharded_gives_the_whole(make):
    loader = make()
    own_part = batches.local(loader)
    with pytest.raises(ComputeError, match=r"Sampler over 2 replicas.*unsharded.*on_shards"):
        batches(loader)
    assert batches(unsharded(loader)) == [[0, 1, 2], [3, 4, 5], [6]]
    assert [batch.tolist() for batch in loader] == own_part


def test_a_bare_sampler_is_refused_also_in_a_shard_and_one_replica_is_not():
    with pytest.raises(ComputeError, match="over 2 replicas"):
        on_shards()(lambda shard: list(sampler()))([0])
    assert once(lambda: len(list(DistributedSampler(DATA, 1, 0))))() == 7
    assert DistributedSampler.__iter__.__code__.co_name == "__iter__"


def unpack_a_nodes_part(rank):
    part = on_rank0(per_node=True, cache=False)(
        lambda n: list(DistributedSampler(range(4), n, rank // 2, False))
    )
    return part(2), attempt(part, 4).kind


def test_each_node_may_read_a_part_of_its_own():
    ranks = [
        {**own, "GROUP_RANK": n // 2, "LOCAL_WORLD_SIZE": 2} for n, own in enumerate(rank_environments(4))
    ]
    parts = [([0, 2], "ComputeError")] * 2 + [([1, 3], "ComputeError")] * 2
    assert values(fork_ranks(unpack_a_nodes_part, ranks)) == parts


def test_unsharded_keeps_a_subclass_and_its_collate_function():
    class Summing(DataLoader):
        def __init__(self, data):
            super().__init__(data, 4, sampler=sampler(), collate_fn=sum)

    whole = unsharded(Summing(DATA))
    assert (type(whole), len(whole), list(whole)) == (Summing, 2, [6, 15])


def test_unsharded_explains_what_it_cannot_do():
    for loader, words in [
        (DataLoader(DATA, batch_sampler=[[0], [1, 2]]), "no batch_size in list"),
        ([1, 2], "takes a DataLoader, not a list"),
    ]:
        with pytest.raises(TypeError, match=words):
            unsharded(loader)
