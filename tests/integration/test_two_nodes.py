"""Two nodes as two network namespaces joined by a veth pair, each with a cache folder of its own."""

import os
import subprocess
import sys

import pytest

from tests.integration.reports import JOB, check_job, program, require_root
from tests.launch import run_commands

ADDRESSES = ("10.99.0.1", "10.99.0.2")


def ip(*words):
    subprocess.run([program("ip"), *words], check=True, capture_output=True, timeout=60)


@pytest.fixture
def nodes():
    """The namespaces' names. They have no route to anything but each other."""
    require_root()
    names = [f"rank0util-{os.getpid()}-{node}" for node in range(2)]
    made = []
    try:
        for name in names:
            try:
                ip("netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"cannot make a network namespace: {error.stderr.decode()}")
            made.append(name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in made:
            ip("netns", "delete", name)


def on_node(name, *command):
    return [program("ip"), "netns", "exec", name, sys.executable, *command]


def test_torchrun_on_two_nodes_with_no_disk_in_common(nodes, tmp_path):
    options = ["--nnodes=2", "--nproc-per-node=2", f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
    agents = [
        (
            on_node(
                name, "-m", "torch.distributed.run", *options, f"--node-rank={n}", JOB, tmp_path, "with_torch"
            ),
            {"RANK0UTIL_CACHE_DIR": tmp_path / f"cache {n}", "GLOO_SOCKET_IFNAME": "wire"},
        )
        for n, name in enumerate(nodes)
    ]
    run_commands(agents, deadline=280)
    check_job(tmp_path, 4, source="environment", heads=[0, 0, 2, 2])
    assert [len(list(tmp_path.glob(f"cache {n}/*.r0"))) for n in range(2)] == [2, 0]


def plain_ranks(nodes, folder, *arguments):
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": None}
    return [
        (on_node(name, *arguments), {**shared, "RANK": n, "RANK0UTIL_CACHE_DIR": folder / f"cache {n}"})
        for n, name in enumerate(nodes)
    ]


def test_the_network_is_found_without_gloo_socket_ifname(nodes, tmp_path):
    run_commands(plain_ranks(nodes, tmp_path, JOB, tmp_path, "without_a_group"))
    check_job(tmp_path, 2, source="environment")


POWER_CUT = """
import subprocess, sys, time
from rank0util import CoordinationError, on_rank0
from rank0util.ranks import sockets

sockets._KEEPALIVE.update(TCP_KEEPIDLE=1, TCP_KEEPINTVL=1, TCP_KEEPCNT=2)

@on_rank0(cache=False)
def work():
    time.sleep(1)
    subprocess.run([sys.argv[1], "address", "flush", "dev", "wire"], check=True)
    time.sleep(3600)

try:
    work()
except CoordinationError as error:
    print(error)
"""


def test_a_node_that_falls_silent_without_closing_its_sockets_is_noticed(nodes, tmp_path):
    first, second = run_commands(plain_ranks(nodes, tmp_path, "-c", POWER_CUT, program("ip")))
    assert "rank 1 died, or the connection to it broke" in first.output
    assert "rank 0 died, or the connection to it broke" in second.output
