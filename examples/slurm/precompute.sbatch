#!/bin/bash
#SBATCH --job-name=precompute
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --time=00:30:00
#
# Run the training script up to its first step on a CPU node, then train once that has succeeded.
# From the project's folder:
#
#   export RANK0UTIL_CACHE_DIR=/a/folder/that/all/nodes/see
#   job=$(sbatch --parsable examples/slurm/precompute.sbatch DATA)
#   sbatch --dependency=afterok:$job examples/slurm/train.sbatch DATA
#
# Add your site's --partition and --account.
set -euo pipefail

rank0util precompute -- examples/train_ddp.py "$1"
