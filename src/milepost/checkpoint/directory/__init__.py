"""A directory of checkpoints over time: its one writer, what that keeps, and its readers.

The writer is an `owner`, which holds the lock and publishes a `writer_status`. After each save,
`retention` deletes what the rules in `keep_rules` don't keep, through `removal`. A reader holds a
checkpoint against that with `leases`. A resume starts in `recovery`, with help from `repair` and
`missing_checkpoints`. `view` and `pruning` serve the command line. Nothing here needs torch.
"""
