"""Entry point. Started by path with `python -I -S`, which skips the package's own imports."""

import os
import sys
from importlib import import_module

if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    role, *arguments = sys.argv[1:]
    # An orderly exit would drop the signal handlers, and a late SIGTERM would look like a kill.
    os._exit(import_module(f"jobstep.{role}").main(*arguments))
