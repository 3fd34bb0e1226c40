"""The way in for one's own training loop."""

from milepost.checkpoint import CheckpointWriter


class Checkpointer(CheckpointWriter):
    """Saves a state in the background, and resumes it."""
