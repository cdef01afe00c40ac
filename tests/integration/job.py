"""The script that the launchers start: `job.py FOLDER HOW`. Each rank writes a report into FOLDER.

It makes one call before any group exists, then starts a group as HOW says, and makes two more.
"""

import dataclasses
import json
import os
import sys
from pathlib import Path

import numpy as np

from rank0util import ComputeError, on_rank0, world


@on_rank0
def scan(label, size):
    with Path(sys.argv[1], f"computed {label}").open("a") as file:
        print(os.getpid(), file=file)  # The rank would count as an input.
    return np.arange(size)


@on_rank0
def broken():
    raise ValueError("bad frame")


@on_rank0(per_node=True, cache=False)
def head_of_node():
    return world().rank


def calls_in_a_group():
    try:
        broken()
    except (ValueError, ComputeError) as error:
        raised = type(error).__name__
    return {"late": int(scan("late", 1_000_000).sum()), "raised": raised, "head": head_of_node()}


def without_a_group(report):
    report({})


def with_torch(report):
    import torch.distributed as dist

    place = world()
    dist.init_process_group("gloo", rank=place.rank, world_size=place.size)
    facts = calls_in_a_group()
    dist.barrier()
    report(facts)
    dist.destroy_process_group()


def with_accelerate(report):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    facts = calls_in_a_group()
    accelerator.wait_for_everyone()
    report(facts)
    accelerator.end_training()


def with_lightning(report):
    from lightning.fabric import Fabric

    nodes = int(os.environ.get("NODES", 1))
    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2, num_nodes=nodes)
    fabric.launch()
    assert "RANK" not in os.environ
    report(calls_in_a_group())
    fabric.barrier()


def with_a_backend_that_refuses(report):
    """Any collective on this group, or any new group made from it, is an error."""
    import torch.distributed as dist

    used = []

    def refuse(name):
        def collective(self, *args, **kwargs):
            used.append(name)
            raise AssertionError(f"{name} was called on the user's group")

        return collective

    prefixes = (
        "all",
        "_all",
        "barrier",
        "broadcast",
        "gather",
        "monitored",
        "recv",
        "reduce",
        "scatter",
        "send",
    )
    members = {name: refuse(name) for name in dir(dist.ProcessGroup) if name.startswith(prefixes)}
    refusing = type("Refusing", (dist.ProcessGroup,), {**members, "getBackendName": lambda self: "refusing"})
    made = []

    def create(store, rank, size, timeout):
        made.append(refusing(rank, size))
        return made[-1]

    dist.Backend.register_backend("refusing", create, devices=["cpu"])
    dist.init_process_group("refusing")
    facts = calls_in_a_group()
    assert (used, len(made)) == ([], 1)
    try:
        dist.barrier()
    except AssertionError:
        report(facts)


def main(folder, how):
    before = world()
    early = int(scan("early", 1_000_000).sum())

    def report(facts):
        facts = {"before": dataclasses.asdict(before), "pid": str(os.getpid()), "early": early, **facts}
        Path(folder, f"report {world().rank}").write_text(json.dumps(facts))

    globals()[how](report)


if __name__ == "__main__":
    main(*sys.argv[1:3])
