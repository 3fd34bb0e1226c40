"""Runs the command line, for `python -m milepost`."""

import sys

from milepost.cli import main

if __name__ == "__main__":
    sys.exit(main())
