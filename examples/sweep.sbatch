#!/bin/bash
# A sweep as a job array. Each job is a worker that takes trials from the shared folder until none
# is left, and the last to finish writes the report. Submitting it again finishes what is missing.
#
#   sbatch --array=0-7 examples/sweep.sbatch --sweep=learning_rate --workdir=/shared/rates
#
# That needs file locks that hold between nodes. Without them, as on gs://, make the array as long
# as the sweep, add --trial="$SLURM_ARRAY_TASK_ID" below, and run `tformer report` afterwards.
#SBATCH --job-name=tformer-sweep
#SBATCH --array=0-1
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=4:00:00

# In some versions of Slurm, srun does not inherit --cpus-per-task.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" tformer sweep "$@"
