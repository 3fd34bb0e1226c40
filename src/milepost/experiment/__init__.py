"""What a user declares, and what every job of a run builds from it.

- `experiment`, `options`, `task`, `stages`, `multitask` and `trial` hold the public classes.
- `builders`, `context`, `meta_device` and `extra_state` call a task's methods, so that the trainer,
  the sidecars and an export all get the same model and data.
- `ranking` and `early_stopping` say what a run's scores mean for it.
- `config/` turns an experiment into parameters and `run.json`, and back.
"""
