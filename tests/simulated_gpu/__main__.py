"""Runs a command on the simulated GPU: `python -m tests.simulated_gpu cuda|sim COMMAND…`."""

import os
import sys
from pathlib import Path

from tests.simulated_gpu import KIND_VARIABLE, native

kind, *command = sys.argv[1:]
if reason := native.objection():
    print(f"Skipped: the simulated GPU isn't loaded, since {reason}.")
    sys.exit()
here = Path(__file__).parent
paths = [str(here / "site"), str(here.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
variables = {KIND_VARIABLE: kind, "MILEPOST_TEST_GPU": "1", "PYTHONPATH": ":".join(paths)}
os.execvpe(command[0], command, os.environ | variables)
