"""Keeps the best weights in the form that `from_pretrained` loads, in `best_pretrained/`.

It follows the checkpoint that `best` exports. `rehearse` finds out at a run's start whether the
model can be written that way.
"""

from __future__ import annotations

import tempfile
from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch
from torch import nn

from milepost.checkpoint import Checkpoint
from milepost.errors import MilepostError, UsageError
from milepost.experiment import builders
from milepost.experiment.builders import cpu_context
from milepost.experiment.experiment import Experiment
from milepost.export.best import best_export
from milepost.export.draft import Draft
from milepost.export.formats.pretrained import holds_pretrained, write_pretrained
from milepost.export.verification import summarize_error
from milepost.log import Logger
from milepost.run import publishing
from milepost.run.directory import RunDirectory
from milepost.run.withdrawing import retry_while_locked
from milepost.tensors import wrappers

logger = Logger(__name__)


class BestPretrained:
    """Converts the checkpoint in `exported_ckpts/best/`, through a plain model on the CPU.

    So the result is the same whether a sidecar or a sharded trainer calls it, and neither's model
    is changed.
    """

    def __init__(self, run: RunDirectory, experiment: Experiment) -> None:
        self._run, self._folder = run, run.exported / "best_pretrained"
        self._experiment, self._wanted = experiment, experiment.export.pretrained

    def update(self, like: nn.Module | None = None) -> None:
        """Writes the folder if it doesn't hold the best export. Call it after each score.

        It goes by what is on disk, and so finishes its work after a kill. `like` is the live model,
        which shows whether the format applies. Without one, only a folder that is asked for or
        exists already is written. A failure is raised if `export.pretrained` asked for the folder,
        and is otherwise a warning.
        """
        is_apt = self._folder.exists() if like is None else holds_pretrained(like)
        if self._wanted is False or not (self._wanted or is_apt):
            return
        best = best_export(self._run, self._experiment.retention)
        if best is None or best.save_id is None:
            return
        if best.save_id == publishing.last_record(self._folder).get("save_id"):
            if like is not None or publishing.is_whole(self._folder):
                return
            logger.trouble("%s has a damaged or missing file, and is written again.", self._folder)
        try:
            self._write(best)
        except (MilepostError, OSError) as error:
            if self._wanted:
                raise
            self._wanted = False
            if publishing.exported_step(self._folder) is not None:  # It would pass for the best.
                retry_while_locked(self._run, partial(publishing.withdraw, self._folder))
            logger.notice(
                "%s is left out: %s With export.pretrained=False it isn't tried.",
                *(self._folder, error),
            )

    def _write(self, best: Checkpoint) -> None:
        job, stage = cpu_context(self._experiment), builders.stage_of(best, self._experiment)
        build = partial(builders.build_model, self._experiment, stage, job)
        with tempfile.TemporaryDirectory() as scratch, builders.building(job, "export"):
            draft = Draft(Path(scratch), {"pretrained"}, ())
            draft.add_pretrained(builders.load_model(self._experiment, best), build)
            record: publishing.ExportRecord = {
                "step": best.step,
                "save_id": best.save_id,
                "stage": stage,
                "torch": str(torch.__version__),
                "left_out": draft.left_out,
            }
            retry_while_locked(
                self._run, partial(publishing.publish, Path(scratch), self._folder, record)
            )


def rehearse(
    experiment: Experiment, start: Checkpoint | None, optimized: Collection[str] | None = None
) -> None:
    """Raises UsageError if `export.pretrained` would fail later, in any stage from `start` on.

    It changes each weight that will be trained, so that a format which drops one is found out.
    `optimized` names those of the checkpoint's stage. Elsewhere `requires_grad` says which.
    """
    job, first = cpu_context(experiment), builders.stage_of(start, experiment) if start else 0
    for stage in range(first, len(experiment.stages)):
        build = partial(builders.build_model, experiment, stage, job)
        with tempfile.TemporaryDirectory() as scratch, builders.building(job, "export"):
            if start and stage == first:
                model = builders.load_model(experiment, start)
            else:
                model = build()
                builders.init_lazy_modules(experiment, stage, model, job)
            _disturb(model, optimized if stage == first else None)
            try:
                write_pretrained(model, Path(scratch), build)
            except Exception as error:
                which = f"the model of stage {stage}" if experiment.stages[1:] else "this model"
                raise UsageError(
                    f"export.pretrained can't be done for {which}: {summarize_error(error)}. "
                    "Otherwise leave that option out: exported_ckpts/best/ still gets the best "
                    "weights."
                ) from error


@torch.no_grad()
def _disturb(model: nn.Module, optimized: Collection[str] | None) -> None:
    for name, parameter in wrappers.named_parameters(model).items():
        if parameter.requires_grad if optimized is None else name in optimized:
            parameter.add_(1)
