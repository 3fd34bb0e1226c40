"""Scores a model on a data set, in the trainer's process or in a sidecar that follows a run.

`scorer` makes one pass over the data, and `aggregation` averages what each batch returns.
`follower` takes a sidecar through a directory's checkpoints. Two kinds of sidecar stand on it:
`sidecar_job` for an experiment's evaluators and decoders, and `sidecar_evaluator` for the
checkpoints of any training loop.
"""
