"""Many checkpoints over time: their one writer, what it keeps, and their readers."""
