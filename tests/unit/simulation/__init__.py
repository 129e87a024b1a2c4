"""Random runs of the real engine against a SLURM that misbehaves.

    python -m tests.unit.simulation 10000

Time and SLURM are simulated. The spool and the journal are real files.
"""

import os
import random
import tempfile
from collections import Counter
from pathlib import Path

from tests.unit.simulation.controller import Controller
from tests.unit.simulation.world import FAULTS_END_S, Killed, World

_DEADLINE_S = FAULTS_END_S + 3000
_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def play(seed):
    """Run one schedule and return what happened in it. A broken promise is an AssertionError."""
    with tempfile.TemporaryDirectory(dir=_IN_MEMORY) as state:
        world = World(random.Random(seed))
        try:
            _run_to_the_end(world, Path(state))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}\n" + "\n".join(world.story)) from None
    return world.seen


def play_many(seeds):
    return sum((play(seed) for seed in seeds), Counter())


def _run_to_the_end(world, state):
    jobs = world.random.randint(1, 10 if world.settings["pack"] else 6)
    wanted = {f"out{number}": "first" for number in range(jobs)}
    controller = Controller(world, state, wanted)
    while wanted:
        assert world.now < _DEADLINE_S, "it does not end"
        try:
            controller.step()
            world.pass_time(world.random.choice((0.2, 1, 3, 6, 6)))
            if world.fault("kill -9", 0.005):
                raise Killed
            if not world.fault("Ctrl-C", 0.004):
                continue
            controller.interrupt()
        except Killed:
            pass
        world.pass_time(world.random.choice((0, 2, 100)))
        for output in wanted:
            if world.fault("rule changed", 0.2):
                wanted[output] = f"as of {world.now}"
        controller = Controller(world, state, wanted)
    world.faults_end = world.now
    controller.finish()
    world.drain()
