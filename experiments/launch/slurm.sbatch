#!/usr/bin/env bash
# Trains on a Slurm cluster, with one process for each GPU. An example: it has not been run on
# that hardware.
#
#   sbatch experiments/launch/slurm.sbatch --workdir=runs/cifar --dataset=cifar_fs --meta_batch=32
#
# SIGTERM comes two minutes before the time limit, and the run saves. A preempted job is queued
# again and continues; after the time limit, submit the same command again.
#SBATCH --job-name=tsa-jax
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail
srun --kill-on-bad-exit --wait=120 python3 -m tsa_jax train --detect_cluster "$@"
