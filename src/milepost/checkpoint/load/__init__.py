"""A restore: matching saved values to a live state, and reading tensors into it."""
