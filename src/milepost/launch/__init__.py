"""Runs an experiment's jobs: the trainer, the sidecars that score it, and the controller.

Start at `manager`. It runs one job in the caller's process through `jobs`, or all of them side by
side through `job_processes`, where each process runs `job_main`. `spawning` starts those quickly,
and `cores` shares the CPU between them. `forking` makes a new run from another run's checkpoint.
"""
