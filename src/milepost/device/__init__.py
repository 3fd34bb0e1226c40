"""Every call to an accelerator: `accelerator` for any kind, and `cuda` for what only CUDA has.

Keeping them here lets the layers above run alike on a CPU, on CUDA and on other devices.
"""
