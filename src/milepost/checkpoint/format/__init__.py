"""The files that docs/format.md describes. Nothing here imports torch."""
