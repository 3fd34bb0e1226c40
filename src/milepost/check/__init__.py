"""`milepost check`, which proves that a training resumes exactly.

`verdict` starts several short runs of an experiment and compares them, with their scores, and
`probe_runs` is what runs in their processes. `command` does the same for a script's own loop.
"""
