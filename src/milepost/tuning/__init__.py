"""Hyperparameter studies on Optuna, for `milepost tune`.

`space` parses what to search, and `study_plan` checks the request. Each process then runs a
`worker`, which gets trials from the shared `study`, and runs each as an ordinary run.
`study_directory`, `study_status` and `study_report` only need the files, and import neither Optuna
nor torch.
"""
