"""The companion: runs inside each job, watches its memory and writes its Verdict.

Its memory counts against the job's limit, so it uses the standard library only, and of that the
light modules. It imports nothing from the rest of the package.
"""
