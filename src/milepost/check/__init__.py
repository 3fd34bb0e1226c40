"""`milepost check`, which proves that a training resumes exactly.

`comparison` starts a training several times, and compares its steps. `command` has it start any
command. `experiment_check` has it start an experiment, and then checks the scoring too, and
`probe_runs` is what runs in those processes.
"""
