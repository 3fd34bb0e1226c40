"""Turns a run's checkpoints into files for use elsewhere: inference programs and plain weights.

`export_job` is `milepost export`. It loads a checkpoint (`checkpoint_choice`), finds the model's
`signatures`, writes and verifies each of the `formats` in a local `draft`, and only then replaces
the last export (`run.publishing`). While a run trains, `best` and `best_pretrained` keep its best
weights. `averaging` is `milepost average`.
"""
