#!/bin/bash
# One run on several GPUs, with a task for each. Submit it where `tformer` is on the PATH:
#
#   sbatch --nodes=2 examples/distributed.sbatch --experiment=wmt14_big --workdir=/shared/big
#
# Flags before the file's name are Slurm's, and replace those below. Flags after it are tformer's.
#SBATCH --job-name=tformer
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=4:00:00

# In some versions of Slurm, srun does not inherit --cpus-per-task.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" tformer train --distributed "$@"
