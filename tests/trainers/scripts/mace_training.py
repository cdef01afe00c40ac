"""ANSWER STEPS: what a run of mace_run_train trains on, and its gradients and errors.

The first argument of a step limits the memory: "none", "frames:N" (simulated), "address:MIB" or
"cgroup:PATH". `ANSWER SIDE LIMIT ARG...` runs one step without forking. Under torchrun, rank 0 has no limit.
"""

import json
import os
import resource
import sys
from pathlib import Path

import torch
from forked import answer_each
from mace import tools
from mace.cli import run_train
from mace.modules import ScaleShiftMACE

import rank0util.integrations.mace
from rank0util.base.limits import process_memory


def limit_memory(kind, _, amount):
    if kind == "address":
        resource.setrlimit(resource.RLIMIT_AS, (process_memory()["VmSize"] + int(amount) * 2**20, -1))
    elif kind == "cgroup":
        Path("/proc/self/oom_score_adj").write_text("1000")
        Path(amount, "cgroup.procs").write_text(str(os.getpid()))
    elif kind == "frames":
        stock = ScaleShiftMACE.forward

        def forward(self, data, **options):
            if len(data["ptr"]) - 1 > int(amount):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return stock(self, data, **options)

        ScaleShiftMACE.forward = forward


def outcome(side, arguments):
    limit, *sys.argv[1:] = arguments
    found = {"gradients": [], "batches": [], "logged": []}
    training = sys.modules["mace.tools.train"]
    stock_train, stock_step, stock_clip = tools.train, training.take_step, torch.nn.utils.clip_grad_norm_

    def train(**options):
        limit_memory(*limit.partition(":"))
        options["logger"].log = lambda row: found["logged"].append(
            {k: v for k, v in row.items() if k not in ("time", "mode", "head", "epoch")}
        )
        return stock_train(**options)

    def take_step(model, loss_fn, batch, optimizer, ema, output_args, max_grad_norm, device):
        found["batches"].append([batch.edge_index.shape[1], batch.energy.tolist()])
        return stock_step(model, loss_fn, batch, optimizer, ema, output_args, max_grad_norm, device)

    def clip(parameters, max_norm):
        parameters = list(parameters)
        gradient = torch.cat([each.grad.ravel() for each in parameters if each.grad is not None])
        found["gradients"].append(gradient[:: len(gradient) // 500 + 1].tolist())
        return stock_clip(parameters, max_norm)

    tools.train, training.take_step, torch.nn.utils.clip_grad_norm_ = train, take_step, clip
    run_train.main() if side == "stock" else rank0util.integrations.mace.main()
    return found


if len(sys.argv) == 3:
    answer_each(outcome)
else:
    answer, side, limit, *words = sys.argv[1:]
    rank = os.environ.get("RANK", "")
    result = outcome(side, ["none" if rank == "0" else limit, *words])
    Path(answer + rank).write_text(json.dumps(result, default=lambda array: array.tolist()))
