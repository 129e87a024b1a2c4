"""Entry point. Started by path with `python -I -S`, which skips the package's own imports."""

import os
import sys
from importlib import import_module

if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    role, *arguments = sys.argv[1:]
    sys.exit(import_module(f"jobstep.{role}").main(*arguments))
