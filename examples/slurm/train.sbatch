#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=00:30:00
#
# Train on the statistics that precompute.sbatch left in the cache; that file shows how to submit both.
# Add your site's --partition and --gpus-per-node, and raise --nodes as needed.
set -euo pipefail

first_node=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 2 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:${MASTER_PORT:-29500}" \
    examples/train_ddp.py "$1"
