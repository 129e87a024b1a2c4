"""Lets `python -m snakemake_executor_plugin_oomaware.commands` stand in for `oomaware`."""

import sys

from . import main

sys.exit(main())
