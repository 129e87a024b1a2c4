"""Programs for rules to run, and ways to read what they left behind."""

import json

# hog.py MB [SECONDS]: really use that much memory, for long enough that the site notices.
HOG = """
    import sys, time
    block = b"a" * (int(sys.argv[1]) << 20)
    polled = "OverMemoryKill" in open("/etc/slurm/slurm.conf").read()
    time.sleep(max([3 * polled, *map(float, sys.argv[2:])]))
"""

# pool.py MB: a worker that needs that much, and a parent that waits for ever if it is killed.
POOL = """
    import multiprocessing, os, sys, threading, time

    def work(mb):
        return len(b"a" * (mb << 20))

    def note_death(pid):
        while os.path.exists(f"/proc/{pid}/exe"):
            time.sleep(0.01)
        with open("killed_at", "a") as file:
            print(time.time(), file=file)

    with multiprocessing.Pool(1) as pool:
        threading.Thread(target=note_death, args=[pool.apply(os.getpid)], daemon=True).start()
        pool.apply(work, [int(sys.argv[1])])
"""

# lookups.py FILE MB: make a file of that size, and read it all over through a mapping, four times.
LOOKUPS = """
    import mmap, sys, time
    with open(sys.argv[1], "w+") as file:
        file.truncate(int(sys.argv[2]) << 20)
        index = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    index.madvise(mmap.MADV_RANDOM)
    for _ in range(4):
        index[:: mmap.PAGESIZE]
    time.sleep(3)
"""


def install(project):
    project.write("hog.py", HOG)
    project.write("pool.py", POOL)


def lines(project, name="runs"):
    """What the rules appended to a file, one line for each time that they ran."""
    return project.read(name).splitlines() if project.exists(name) else []


def without_spares(jobs):
    """Each of the executor's arrays ends in a task that does nothing."""
    return [job for job in jobs if not job.id.endswith(f"_{job.raw.get('ArrayTaskThrottle')}")]


def sizes(project):
    """The memory of each SLURM job, oldest first."""
    return [job.mem_mb for job in without_spares(project.jobs())]


def attempts(project, *args):
    """The latest run's attempts, as `oomaware report` has them."""
    return json.loads(project.run("oomaware", "report", "--json", *args).stdout)["attempts"]


def outcomes(project):
    return [attempt["outcome"] for attempt in attempts(project)]
