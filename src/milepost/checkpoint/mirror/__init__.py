"""Keeps a second directory, the *mirror*, up to date with the local one that is saved to.

A `CheckpointWriter` holds its directory and any mirror through `destinations`. `background` opens
the mirror and runs a thread, on which `sync` decides what to send, fetch and delete. For that,
`transfer` copies one checkpoint, `note_exchange` carries its scores, and `file_rules` carry the
files beside the checkpoints, as declared in the `target`. `history` tells which side is ahead, and
which checkpoints were abandoned. `readonly` is for jobs that aren't the writer, and `nodes` for
ranks that have disks of their own.
"""
