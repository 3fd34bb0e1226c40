"""Lightning's Trainer with Milepost's checkpoints. See docs/guides/lightning.md."""

from milepost.integrations.common import import_host

import_host("lightning.pytorch")

from milepost.integrations.lightning.lightning_trainer import Resumable, Trainer  # noqa: E402

__all__ = ["Resumable", "Trainer"]
