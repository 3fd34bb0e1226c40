import os
import sys
from pathlib import Path

from tests.simulated_gpu import KIND_VARIABLE, native

kind, *command = sys.argv[1:]
if reason := native.objection():
    sys.exit(f"The simulated GPU can't be used, since {reason}.")
here = Path(__file__).parent
paths = [str(here / "site"), str(here.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
os.execvpe(command[0], command, os.environ | {KIND_VARIABLE: kind, "PYTHONPATH": ":".join(paths)})
