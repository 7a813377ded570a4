#!/bin/bash
# A run that outlasts the time limit. Two minutes before it, Slurm sends SIGTERM: tformer saves the
# step in hand, and the job goes back in the queue to resume from there.
#
#   sbatch examples/requeue.sbatch --experiment=wmt14_base --workdir=/shared/base
#
# For several tasks, give sbatch their number and their GPUs, and tformer --distributed.
#SBATCH --job-name=tformer
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=4:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

# That signal reaches only what srun starts. scancel ends this script too, so it does not requeue.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" tformer train "$@"
status=$?
if [ $status = 143 ]; then  # Stopped by SIGTERM.
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
