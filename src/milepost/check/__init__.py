"""`milepost check`, which proves that an experiment resumes and scores exactly.

`verdict` starts several short runs and compares them. `probe_runs` is what runs in their processes.
"""
