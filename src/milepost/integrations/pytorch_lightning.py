"""The Lightning plug-in's Trainer, for a script that imports the package `pytorch_lightning`."""

from milepost.integrations.lightning.overrides import Resumable, trainer_on

Trainer = trainer_on("pytorch_lightning", __name__)

__all__ = ["Resumable", "Trainer"]
