"""Made-up workflows, interrupted on SLURM and compared with undisturbed local runs.

story.py makes up a story from a seed, workflow.py writes its files, player.py plays it in both
ways, and comparison.py says how the two ends differ. `python -m tests.stories` plays many.
"""
