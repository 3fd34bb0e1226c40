"""Keeps the best weights in the form that `from_pretrained` loads, too."""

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
from milepost.experiment.context import Context
from milepost.experiment.experiment import Experiment
from milepost.export import publishing
from milepost.export.best import best_export
from milepost.export.checking import reason
from milepost.export.drafting import Staging
from milepost.export.formats.pretrained import holds_pretrained, write_pretrained
from milepost.export.withdrawing import once_unlocked
from milepost.log import Logger
from milepost.run.directory import RunDirectory
from milepost.tensors import wrappers

logger = Logger(__name__)


class BestPretrained:
    """Copies the checkpoint in `exported_ckpts/best/`, through a plain model on the CPU.

    So it is the same whether a sidecar or a sharded trainer calls it, and it changes neither.
    """

    def __init__(self, run: RunDirectory, experiment: Experiment) -> None:
        self._run, self._folder = run, run.exported / "best_pretrained"
        self._experiment, self._wanted = experiment, experiment.export.pretrained

    def update(self, like: nn.Module | None = None) -> None:
        """Call it after each score. It goes by what is on disk, and so finishes after a kill.

        Without a model to go by, it mends only a folder that is asked for or is there already.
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
            if publishing.standing_step(self._folder) is not None:  # It would pass for the best.
                once_unlocked(self._run, partial(publishing.withdraw, self._folder))
            logger.notice(
                "%s is left out: %s With export.pretrained=False it isn't tried.",
                *(self._folder, error),
            )

    def _write(self, best: Checkpoint) -> None:
        job, stage = _on_cpu(self._experiment), builders.stage_of(best, self._experiment)
        build = partial(builders.build_model, self._experiment, stage, job)
        with tempfile.TemporaryDirectory() as scratch, builders.building(job, "export"):
            model, staging = build(), Staging(Path(scratch), {"pretrained"}, ())
            best.restore({builders.MODEL: model})
            staging.add_pretrained(model, build)
            record: publishing.ExportRecord = {
                "step": best.step,
                "save_id": best.save_id,
                "stage": stage,
                "torch": str(torch.__version__),
                "left_out": staging.left_out,
            }
            once_unlocked(
                self._run, partial(publishing.publish, Path(scratch), self._folder, record)
            )


def rehearse(
    experiment: Experiment, start: Checkpoint | None, optimized: Collection[str] | None = None
) -> None:
    """Refuses a model that `export.pretrained` would fail on later, in any stage from `start` on.

    It changes each weight that will be trained, so that a format which drops one is found out.
    `optimized` names those of the checkpoint's stage. Elsewhere `requires_grad` says which.
    """
    job, first = _on_cpu(experiment), builders.stage_of(start, experiment) if start else 0
    for stage in range(first, len(experiment.stages)):
        build = partial(builders.build_model, experiment, stage, job)
        with tempfile.TemporaryDirectory() as scratch, builders.building(job, "export"):
            model = build()
            if start and stage == first:
                start.restore({builders.weights_part(start): model})
            else:
                builders.init_lazy_modules(experiment, stage, model, job)
            _disturb(model, optimized if stage == first else None)
            try:
                write_pretrained(model, Path(scratch), build)
            except Exception as error:
                which = f"the model of stage {stage}" if experiment.stages[1:] else "this model"
                raise UsageError(
                    f"export.pretrained can't be done for {which}: {reason(error)}. Otherwise "
                    "leave that option out: exported_ckpts/best/ still gets the best weights."
                ) from error


@torch.no_grad()
def _disturb(model: nn.Module, optimized: Collection[str] | None) -> None:
    for name, parameter in wrappers.named_parameters(model).items():
        if parameter.requires_grad if optimized is None else name in optimized:
            parameter.add_(1)


def _on_cpu(experiment: Experiment) -> Context:
    return Context(0, 1, torch.device("cpu"), experiment.seed)
