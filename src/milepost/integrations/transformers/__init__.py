"""The Transformers Trainer, with Milepost's checkpoints and an exact resume."""

from milepost.integrations.common import import_host

import_host("transformers")

from milepost.integrations.transformers.transformers_trainer import Resumable, Trainer  # noqa: E402

__all__ = ["Resumable", "Trainer"]
