#!/usr/bin/env bash
# The whole run in one job, on the cores that it is given. If time runs out, submit it again.
#   sbatch one-node.sbatch slides/ --out results --model nuclei.model
#SBATCH --job-name=cellflow
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=08:00:00
exec cellflow run "$@"
