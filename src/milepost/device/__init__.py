"""Every call to an accelerator: `accelerator` for any kind, and `cuda` for what only CUDA has."""
