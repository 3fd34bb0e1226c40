"""The run directory's files. Nothing here imports torch or the user's code."""
