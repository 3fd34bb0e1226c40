"""How much room checkpoints save by sharing files."""

import os
from contextlib import suppress

from milepost.checkpoint import CheckpointFacts


def bytes_counted_again(saved: list[CheckpointFacts]) -> int:
    """By how much the sum of their sizes overstates the room that they take.

    This asks the disk and not the manifests, since a copy of the directory has lost its hard links,
    and an object store never has any.
    """
    seen, repeated = set[tuple[int, int]](), 0
    for checkpoint in saved:
        if checkpoint["bytes"] is None:
            continue
        # The path may be a URL, and a trainer may have deleted the checkpoint since.
        with suppress(OSError), os.scandir(checkpoint["path"]) as files:
            for status in (file.stat() for file in files):
                if status.st_nlink > 1:
                    identity = status.st_dev, status.st_ino
                    repeated += status.st_size if identity in seen else 0
                    seen.add(identity)
    return repeated
