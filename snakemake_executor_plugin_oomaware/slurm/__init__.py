"""Building SLURM commands, running them and reading their answers."""
