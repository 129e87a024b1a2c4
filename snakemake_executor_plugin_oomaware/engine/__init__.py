"""One run of a workflow: connects Snakemake, policy, tracking and history, and decides nothing."""
