"""Each everyday interface with its default settings, beside what one would use without Milepost.

`--sections` can also name one of the `PARTS` alone. They run the scripts in `programs`, which would
pay for any import here.
"""

PARTS = "loading", "small_steps", "commands", "runs", "scoring", "transfers", "restarts"
