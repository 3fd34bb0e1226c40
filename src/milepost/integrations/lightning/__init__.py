"""Lightning's Trainer with Milepost's checkpoints. See docs/guides/lightning.md.

The host has two package names. This `Trainer` is built on `lightning.pytorch`, or on the other
where only that is installed, and all else here works with either. `overrides` is the way in,
`session` wraps one call of `fit`, `resume_plan` chooses what to resume, `fitting` follows the
loops, and `fit_saving` saves, with the host's own files from `host_files`.
"""

import importlib.util

from milepost.integrations.lightning.overrides import Resumable, trainer_on

_is_alone = importlib.util.find_spec("pytorch_lightning") and not importlib.util.find_spec(
    "lightning"
)
Trainer = trainer_on("pytorch_lightning" if _is_alone else "lightning.pytorch", __name__)

__all__ = ["Resumable", "Trainer"]
