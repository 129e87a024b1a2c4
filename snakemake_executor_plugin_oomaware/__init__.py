"""A Snakemake executor for SLURM that ends a job at its first OOM kill and retries it larger."""

from .executor import Executor
from .settings import ExecutorSettings, common_settings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]
