"""Milepost inside other libraries' trainers: the plug-ins for Transformers and Lightning.

Each finds the ends of steps in its host's loop, and the host's state. `milepost.lifecycle` does the
rest, as for every way in, and `common` has what only the plug-ins share.
"""
