"""A Snakemake executor for SLURM that ends a job at its first OOM kill and retries it larger."""
