"""Milepost: a PyTorch training runtime built around its checkpoints.

To save and resume your own loop, start at `Checkpointer`. To let Milepost run the loop, describe a
`Task` and an `Experiment`, and give them to a `Trainer`. The plug-ins for other libraries' trainers
are in `milepost.integrations`.

The names here and the plug-ins are the whole public API. Each name is imported on first use, since
torch is slow to load.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from milepost.checkpoint import Checkpoint as Checkpoint
    from milepost.checkpoint import Every as Every
    from milepost.checkpoint import Keep as Keep
    from milepost.checkpoint import checkpoints as checkpoints
    from milepost.checkpoint import watch as watch
    from milepost.data.loader import Loader as Loader
    from milepost.data.rng import RNG as RNG
    from milepost.data.text_files import read_text as read_text
    from milepost.errors import DamagedError as DamagedError
    from milepost.errors import DivergedError as DivergedError
    from milepost.errors import Interrupted as Interrupted
    from milepost.errors import LockedError as LockedError
    from milepost.errors import MilepostError as MilepostError
    from milepost.errors import MismatchError as MismatchError
    from milepost.errors import SaveError as SaveError
    from milepost.errors import UsageError as UsageError
    from milepost.errors import VanishedError as VanishedError
    from milepost.evaluation.sidecar_evaluator import SidecarEvaluator as SidecarEvaluator
    from milepost.experiment.context import context as context
    from milepost.experiment.experiment import Experiment as Experiment
    from milepost.experiment.multitask import MultiTask as MultiTask
    from milepost.experiment.options import Decoding as Decoding
    from milepost.experiment.options import Divergence as Divergence
    from milepost.experiment.options import EarlyStop as EarlyStop
    from milepost.experiment.options import Evaluation as Evaluation
    from milepost.experiment.options import Exporting as Exporting
    from milepost.experiment.options import Logging as Logging
    from milepost.experiment.options import WarmStart as WarmStart
    from milepost.experiment.stages import Progressive as Progressive
    from milepost.experiment.stages import Stage as Stage
    from milepost.experiment.task import Output as Output
    from milepost.experiment.task import Signature as Signature
    from milepost.experiment.task import StepResult as StepResult
    from milepost.experiment.task import Sum as Sum
    from milepost.experiment.task import Task as Task
    from milepost.experiment.trial import Trial as Trial
    from milepost.launch.manager import RunnerManager as RunnerManager
    from milepost.lifecycle.checkpointer import Checkpointer as Checkpointer
    from milepost.trainer.trainer import Trainer as Trainer

_MODULES = {
    "checkpoint": ["Checkpoint", "Every", "Keep", "checkpoints", "watch"],
    "data.loader": ["Loader"],
    "data.rng": ["RNG"],
    "data.text_files": ["read_text"],
    "errors": [
        "DamagedError",
        "DivergedError",
        "Interrupted",
        "LockedError",
        "MilepostError",
        "MismatchError",
        "SaveError",
        "UsageError",
        "VanishedError",
    ],
    "experiment.context": ["context"],
    "experiment.experiment": ["Experiment"],
    "experiment.multitask": ["MultiTask"],
    "experiment.options": [
        "Decoding",
        "Divergence",
        "EarlyStop",
        "Evaluation",
        "Exporting",
        "Logging",
        "WarmStart",
    ],
    "experiment.stages": ["Progressive", "Stage"],
    "experiment.task": ["Output", "Signature", "StepResult", "Sum", "Task"],
    "experiment.trial": ["Trial"],
    "lifecycle.checkpointer": ["Checkpointer"],
    "launch.manager": ["RunnerManager"],
    "evaluation.sidecar_evaluator": ["SidecarEvaluator"],
    "trainer.trainer": ["Trainer"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

if not TYPE_CHECKING:  # Or type checkers would accept any name.
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'milepost' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"milepost.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
