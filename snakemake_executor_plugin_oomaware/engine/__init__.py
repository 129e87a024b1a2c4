"""One run of a workflow: it connects Snakemake, policy, tracking and the stored files."""
