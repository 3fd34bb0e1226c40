"""Python runs this as each process of `milepost run -- COMMAND` starts, by way of `PYTHONPATH`."""

import importlib.machinery
import importlib.util
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]

try:
    from milepost.integrations import patch
except ImportError as error:
    print(f"milepost: {sys.executable} runs without Milepost: {error}.", file=sys.stderr)
else:
    patch()

# This file hides any other of its name, such as a distribution's.
if (_spec := importlib.machinery.PathFinder.find_spec("sitecustomize")) and _spec.loader:
    _spec.loader.exec_module(importlib.util.module_from_spec(_spec))
