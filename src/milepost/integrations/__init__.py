"""Milepost inside other libraries' trainers: the plug-ins for Transformers and Lightning.

The host decides what is written, and Milepost makes the writing fast and safe. Each plug-in finds
the ends of steps in its host's loop, and attaches the host's own files to a save of what else an
exact resume needs. `milepost.lifecycle` does the rest, as for every way in. `common` has what the
plug-ins share, and `patching` puts them into the stock trainers.
"""

from milepost.integrations.patching import patch

__all__ = ["patch"]
