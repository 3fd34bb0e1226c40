"""Sends a run's numbers to trackers: Weights & Biases and MLflow.

In a job, `supervisor` starts one process for each tracker. There, `sending` reads the run
directory, has `outbox` fix the order of the new rows, and passes them to `wandb_run` or
`mlflow_run`. Nothing in this package imports torch.
"""
