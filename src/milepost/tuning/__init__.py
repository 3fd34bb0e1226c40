"""Hyperparameter studies on Optuna. `directory` and `status` import neither Optuna nor torch."""
