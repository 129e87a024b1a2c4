"""On PYTHONPATH in the tests' clusters, where most CPU time goes to starting and ending Snakemake.

It spares the garbage collector from walking Snakemake's imports again and again. Benchmarks and
the demo run without it.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
