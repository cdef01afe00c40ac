"""Making a job for many GPUs run as one process on the CPU, whatever it asks torch or Lightning for."""

import functools
import importlib
import inspect
import os
import sys
import types
from typing import Any

from rank0util.base.context import PRECOMPUTING
from rank0util.cli.imports import after_import
from rank0util.integrations import keep_ranks_on_the_cpu

_ENVIRONMENT = {
    PRECOMPUTING: "1",
    **dict.fromkeys(["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"], ""),
    **dict.fromkeys(["RANK", "LOCAL_RANK", "GROUP_RANK"], "0"),
    **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "1"),
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29500",  # for scripts that read it; nothing listens there
}
# The classes that turn the arguments of a Trainer or a Fabric into devices, each with its package of plugins.
_LIGHTNING_CONNECTORS = [
    (
        "lightning.pytorch.trainer.connectors.accelerator_connector",
        "_AcceleratorConnector",
        "lightning.fabric",
    ),
    (
        "pytorch_lightning.trainer.connectors.accelerator_connector",
        "_AcceleratorConnector",
        "lightning_fabric",
    ),
    ("lightning.fabric.connector", "_Connector", "lightning.fabric"),
    ("lightning_fabric.connector", "_Connector", "lightning_fabric"),
]


def make_a_world_of_one() -> None:
    os.environ.update(_ENVIRONMENT)
    import torch

    keep_ranks_on_the_cpu()
    distributed: Any = torch.distributed
    multiprocessing: Any = torch.multiprocessing
    stock_init = distributed.init_process_group
    if sys.platform == "linux":  # The job's network interface may not exist on this node.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group = lambda *args, **options: stock_init(
        store=distributed.HashStore(), rank=0, world_size=1
    )
    multiprocessing.spawn = multiprocessing.start_processes = lambda fn, args=(), *rest, **options: fn(
        0, *args
    )
    for module, name, fabric in _LIGHTNING_CONNECTORS:
        after_import(module, functools.partial(_keep_lightning_on_one_cpu, name, fabric))


def _keep_lightning_on_one_cpu(name: str, fabric: str, module: types.ModuleType) -> None:
    connector = getattr(module, name)
    stock = connector.__init__

    @functools.wraps(stock)
    def init(*args: Any, **options: Any) -> None:
        bound = inspect.signature(stock).bind(*args, **options)
        bound.apply_defaults()
        bound.arguments.update(_on_one_cpu(bound.arguments, fabric))
        stock(*bound.args, **bound.kwargs)

    connector.__init__ = init


def _on_one_cpu(given: dict[str, Any], fabric: str) -> dict[str, Any]:
    """A job of several ranks keeps a process group, which its hooks may use."""
    environments = importlib.import_module(f"{fabric}.plugins.environments")
    plugins = given["plugins"] if isinstance(given["plugins"], list | tuple) else [given["plugins"]]
    kept = [each for each in plugins if each and not isinstance(each, environments.ClusterEnvironment)]
    alone = given["strategy"] == "auto" and given["devices"] in (1, "1", "auto") and given["num_nodes"] == 1
    return {
        "accelerator": "cpu",
        "devices": 1,
        "num_nodes": 1,
        "strategy": "auto" if alone else "ddp",
        "plugins": [*kept, environments.LightningEnvironment()],
    } | dict.fromkeys(given.keys() & {"sync_batchnorm"}, False)
