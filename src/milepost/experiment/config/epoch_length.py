"""Tells an experiment that counts in epochs how long one is, from its data or from its run.

Until then its `epoch` is None, and if it is given `epochs`, its `steps` is 0. The trainer measures
the data and records the length in `run.json`, where the other jobs read it.
"""

from __future__ import annotations

import dataclasses

from milepost.errors import UsageError
from milepost.experiment.config import changes, params, provenance, secrets
from milepost.experiment.config.provenance import Origin
from milepost.experiment.experiment import Experiment
from milepost.experiment.stages import CountedSteps, Epoch
from milepost.run.directory import RunDirectory, RunRecord
from milepost.run.records import number


def with_epoch(experiment: Experiment, batches: int) -> Experiment:
    """Returns a copy whose epoch has this many batches, and whose `steps` follows from that.

    Any later override makes it forget both.
    """
    measured, epoch = dataclasses.replace(experiment), Epoch(batches, experiment.accumulate)
    found = provenance.origin_of(experiment)
    # An experiment may be importable only as a module's attribute, which the copy isn't.
    is_named = isinstance(found, Origin) and "code" in found.source
    object.__setattr__(measured, "origin", found if is_named else experiment.origin)
    object.__setattr__(measured, "epoch", epoch)
    if experiment.epochs:
        object.__setattr__(measured, "steps", CountedSteps(epoch.end_of(experiment.epochs)))
    return measured


def recorded_epoch(record: RunRecord) -> Epoch | None:
    """Returns the epoch's length that `run.json` holds, or None."""
    sizes = [int(number(record.get("epoch"), name)) for name in ("batches", "accumulate")]
    return Epoch(*sizes) if all(sizes) else None


def with_recorded_epoch(experiment: Experiment, run: RunDirectory) -> Experiment:
    """Returns the experiment with its run's epoch, if it counts in epochs and one is recorded.

    This serves jobs that follow the run, which may have no training data.
    """
    epoch = recorded_epoch(run.read_record() or {}) if experiment.in_epochs else None
    return with_epoch(experiment, epoch.batches) if epoch else experiment


def with_measured_epoch(experiment: Experiment, run: RunDirectory | None = None) -> Experiment:
    """Returns the experiment with its epoch, if it counts in epochs. For use in a single process.

    It builds the training data, unless the length that `run` has recorded will do.
    """
    if not experiment.in_epochs:
        return experiment
    record = (run.read_record() if run else None) or {}
    now = params.recorded(experiment)
    keys = changes.changed_keys(secrets.recorded_params(record, now), now)
    is_same = set(filter(changes.affects_learning, keys)) <= {*changes.LENGTH}
    # One process can't build a rank's data. The trainer will, and refuses another length.
    if (is_same or number(record, "world_size") > 1) and (epoch := recorded_epoch(record)):
        return with_epoch(experiment, epoch.batches)
    # Imported late, since a command loads its experiment before it needs torch.
    from milepost.device.accelerator import CPU
    from milepost.experiment.builders import batches_in_epoch
    from milepost.experiment.context import Context

    job = Context(0, 1, CPU, experiment.seed)
    return with_epoch(experiment, batches_in_epoch(experiment, job))


def require_same_epoch(where: object, then: Epoch | None, experiment: Experiment) -> None:
    """Raises UsageError if an epoch has another number of steps than it had `then`, in `where`.

    Epochs are counted from step 0, so with another length they would end at the wrong steps.
    """
    if then and (now := experiment.epoch) and now.steps != then.steps:
        raise UsageError(
            f"An epoch of {where} was {float(then.steps):.10g} steps and is now "
            f"{float(now.steps):.10g}, so its epochs can't be counted on. The data, the batch "
            "size, accumulate or the number of ranks has changed. Undo that, use a new run "
            f"directory, or {experiment.advice_on_steps}."
        )
