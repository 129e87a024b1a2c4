"""Every touch of Snakemake beyond its plugin interface."""
