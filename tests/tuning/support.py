"""A task whose scores are known in advance, and ways to run studies of it."""

import json
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend

import milepost as mp
from milepost.tuning.study_directory import StudyDirectory
from tests.support import command
from tests.tasks import Fated, meet_fate
from tests.waiting import wait_until


@dataclass(frozen=True)
class Known(Fated):
    height: float = 1.0
    trouble: str = "none"
    parts: int = 1
    shape: tuple[int, ...] = (1,)

    def __post_init__(self):
        if self.width % self.parts:
            raise ValueError("width must be a multiple of parts.")

    def on_step(self, result):
        if fate := os.environ.get("FATE"):
            trial = max(path.name for path in Path(fate).glob("study/trial-*"))
            meet_fate(f"{trial}-{result.step}")
        if (request := os.environ.get("AWAITED")) and result.step > 2:
            wait_until(Path(request).exists)
            time.sleep(0.2)  # Steps as slow as real ones, since a trainer looks twice a second.

    def loss(self, model, batch):
        if self.trouble == "memory":
            raise MemoryError
        if self.trouble == "bug":
            raise KeyError("a bug")
        return super().loss(model, batch).loss * (float("nan") if self.trouble == "nan" else 1)

    def evaluate(self, model, batch):
        return {"loss": super().loss(model, batch).loss, "height": self.height}


followed = mp.Experiment(Known(), steps=8, save=mp.Every(steps=2))
in_place = replace(followed, eval=mp.Evaluation(every_steps=2))

NAME = "tests.tuning.support:in_place"
HEIGHT = ["--metric", "height", "--mode", "min"]


def start_here(manager, jobs):
    """Stands in for `RunnerManager.start`, as a job's process takes seconds to import torch."""
    for job in jobs:
        try:
            manager.run(job, once=True, all_checkpoints=True)
        except KeyError as error:
            raise mp.MilepostError(f"{job} failed: {error!r}") from None


def tune(study, trials, *arguments, experiment=NAME):
    return command("tune", experiment, study, "--trials", trials, *arguments)


def tune_here(study, trials, *arguments):
    """For a forked worker."""
    mp.RunnerManager.start = start_here
    return tune(study, trials, *arguments)


def trials_of(study):
    return StudyDirectory(study).read_trials()


def optuna_study(study, storage=None):
    """As Optuna's own reader sees it."""
    storage = storage or optuna.storages.JournalStorage(JournalFileBackend(f"{study}/journal.log"))
    name = json.loads((study / "study.json").read_text())["name"]
    return optuna.load_study(study_name=name, storage=storage)
