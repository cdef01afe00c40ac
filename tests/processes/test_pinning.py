"""The meta device stands in for an accelerator: it is a real default device that every build has."""

import concurrent.futures

import pytest
import torch
from torch.utils.data import DataLoader, random_split

from rank0util import Rank0Error, on_rank0, pinned_device
from rank0util.processes import DeviceError, parse_device, require_device
from tests.call.scene import attempt
from tests.launch import fork_ranks, values


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("cpu", "cpu"),
        ("cpu:0", "cpu"),
        (torch.device("cuda", 1), "cuda:1"),
        ("xpu:02", "xpu:2"),
        ("mps", "mps"),
    ],
)
def test_names_are_normalised(given, name):
    assert parse_device(given) == name


@pytest.mark.parametrize(
    "given", ["cuda", torch.device("cuda"), "cuda:-1", "cuda:0,1", "CUDA:0", "", None, 0]
)
def test_vague_names_are_refused(given):
    with pytest.raises(DeviceError, match="cuda:0"):
        parse_device(given)


@pytest.mark.parametrize("name", ["cuda:99", "gpu:0", "cpu:1", "nn:0"])
def test_absent_devices_are_refused(name):
    with pytest.raises(DeviceError, match=f"'{name}' does not exist"):
        require_device(name)


def ask_for_an_absent_device(rank, isolate):
    return attempt(on_rank0(device="cuda:99", isolate=isolate)(lambda: 1 / 0))


@pytest.mark.parametrize("isolate", [False, True])
def test_an_absent_device_is_an_error_on_every_rank_before_any_work(isolate):
    for raised in values(fork_ranks(ask_for_an_absent_device, 2, isolate)):
        assert "Rank0Error" in raised.kinds
        assert "device 'cuda:99' does not exist" in raised.message.splitlines()[0]


def devices_in_force():
    return str(pinned_device()), str(torch.empty(1).device)


def test_the_device_is_the_default_during_the_work_only():
    @on_rank0(device="meta", cache=False)
    def outer():
        with concurrent.futures.ThreadPoolExecutor(1) as threads:
            in_thread = str(threads.submit(pinned_device).result())
        return devices_in_force(), on_rank0(devices_in_force)(), devices_in_force(), in_thread

    assert outer() == (("meta", "meta"), ("cpu", "cpu"), ("meta", "meta"), "meta")
    assert torch.empty(1).device.type == "cpu"
    with pytest.raises(Rank0Error, match="only inside"):
        pinned_device()


def test_the_users_default_device_is_overruled_and_restored():
    torch.set_default_device("meta")
    try:
        assert on_rank0(lambda: torch.ones(2))().tolist() == [1, 1]
        assert torch.empty(1).device.type == "meta"
    finally:
        torch.set_default_device(None)


def test_a_default_device_set_by_the_work_is_undone():
    on_rank0(lambda: torch.set_default_device("meta"))()
    assert torch.empty(1).device.type == "cpu"


def test_work_on_the_cpu_leaves_a_default_gpu_unopened():
    torch.set_default_device("cuda")
    try:
        assert on_rank0(devices_in_force)() == ("cpu", "cpu")
        on_rank0(lambda: torch.set_default_device("meta"))()
        assert [mode.device.type for mode in torch.overrides._get_current_function_mode_stack()] == ["cuda"]
    finally:
        torch.set_default_device(None)
    assert torch.empty(1).device.type == "cpu"


class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor(index), index


def load_under_a_device(rank, workers):
    @on_rank0(device="meta", cache=False)
    def load():
        (data,) = random_split(Numbers(), [6])
        loader = DataLoader(
            data, 2, shuffle=True, num_workers=workers, multiprocessing_context="fork" if workers else None
        )
        batches = [(torch.cat(batch).tolist(), torch.empty(1).device.type) for batch in loader]
        return sorted(number for numbers, _ in batches for number in numbers), {kind for _, kind in batches}

    return load()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_loads_on_the_cpu_and_the_loop_runs_on_the_device(workers):
    assert values(fork_ranks(load_under_a_device, 1, workers)) == [(sorted(2 * [*range(6)]), {"meta"})]


def test_a_cpu_generator_and_an_inner_default_device_still_work():
    @on_rank0(device="meta", cache=False)
    def work():
        with torch.device("cpu"):
            inner = torch.empty(1).device.type
        generator = torch.Generator()
        before = generator.get_state()
        drawn = torch.randperm(4, generator=generator)
        return (
            inner,
            drawn.device.type,
            torch.equal(before, generator.get_state()),
            torch.empty(1).device.type,
        )

    assert work() == ("cpu", "meta", False, "meta")


def test_another_device_hits_the_same_entry():
    assert on_rank0(devices_in_force)() == on_rank0(device="meta")(devices_in_force)() == ("cpu", "cpu")
