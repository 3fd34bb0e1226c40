"""Writes `run.json` from an experiment, and loads the experiment that it describes.

A start calls `plan_record`, which makes every check before anything is written, and then
`write_record`. Other jobs call `load_experiment`. A run remembers its overrides, and
`experiment_to_run` applies them to an experiment that comes from Python.
"""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from milepost.checkpoint import DirectoryView, newest_first
from milepost.errors import DamagedError, UsageError, require
from milepost.experiment.config import changes, epoch_length, importing, params, provenance, secrets
from milepost.experiment.config.provenance import Origin
from milepost.experiment.experiment import STEP_COUNTERPARTS, Experiment
from milepost.experiment.options import WarmStart
from milepost.experiment.trial import Trial
from milepost.log import Logger
from milepost.run.directory import RUN_FORMAT, ParameterChange, RunDirectory, RunRecord, steps_of
from milepost.runtime import distributed
from milepost.scrubbing import censor, without_secrets
from milepost.storage import locate

logger = Logger(__name__)

_PLACES = ("mirror", "init_from.path")
_LINKED = (("save",), *STEP_COUNTERPARTS.items())
"""The recorded overrides of fields that stand in for each other apply or expire together."""


def plan_record(
    run: RunDirectory,
    experiment: Experiment,
    *,
    threads: int,
    world_size: int | None = None,
    allow_change: Collection[str] = (),
    forked_from: RunRecord | None = None,
) -> RunRecord:
    """Returns the record for starting or resuming a run, and writes nothing.

    `threads` applies to a new run. A resume keeps its count, since results depend on it.
    `forked_from` stands in for the run's own record, which a fork doesn't have yet.

    Raises UsageError for a change that isn't allowed, or a warm start that doesn't exist.
    """
    now = params.recorded(experiment)
    old = forked_from or run.read_record() or {}
    then, step = secrets.recorded_params(old, now), _newest_step(run)
    changes.check_allowances(allow_change, [*now, *then])
    if step and not old:
        _refuse_other_than_checkpoint(run, experiment, allow_change)
    if step:
        may_differ = experiment.steps >= steps_of(old) or {*changes.LENGTH} & {*allow_change}
        allowed = [*allow_change, *(changes.LENGTH if may_differ else ())]
        epoch_length.require_same_epoch(run, epoch_length.recorded_epoch(old), experiment)
        changes.refuse_unallowed(run, then, now, allowed)
        length = f"epochs can't be {experiment.epochs}, which end at step {experiment.steps}"
        require(
            experiment.steps >= min(step, steps_of(old)),
            f"{run} is at step {step} already, so "
            + (f"{length}." if experiment.epochs else f"steps can't be {experiment.steps}."),
        )
    elif step is None or starts_over(run, now):
        require_warm_start(experiment)
    changed = changes.changed_keys(then, now) if step else []
    found = provenance.origin_of(experiment)
    known = found if isinstance(found, Origin) else _inherited_origin(old, now, changed)
    new_changes = [
        ParameterChange(key=key, old=then.get(key), new=now.get(key), time=time.time())
        for key in changed
    ]
    record: RunRecord = {
        "format_version": RUN_FORMAT.version,
        "source": secrets.masked_source(known.source) or None,
        "not_importable": None if known.source else censor(str(found)),
        "overrides": secrets.masked(known.overrides),
        "overridden": without_secrets(known.overridden),
        "source_hash": provenance.source_hash(experiment),
        "working_directory": os.getcwd(),
        "threads": experiment.threads or old.get("threads") or threads,
        "world_size": world_size or old.get("world_size") or 1,
        "params": now,
        "keeps_urls": True,
        "changes": [*map(_scrubbed, old.get("changes", [])), *new_changes],
    }
    # It stays on record while the run counts in steps, in case that goes back to epochs.
    if epoch := experiment.epoch or (epoch_length.recorded_epoch(old) if step else None):
        record |= {"epoch": dataclasses.asdict(epoch), "steps": int(experiment.steps)}
    return record


def _scrubbed(change: ParameterChange) -> ParameterChange:
    """Returns a recorded change without its secrets, which an older record may hold."""
    key = change["key"]
    old, new = without_secrets(change["old"], key), without_secrets(change["new"], key)
    return ParameterChange(key=key, old=old, new=new, time=change["time"])


def require_warm_start(experiment: Experiment) -> None:
    """Raises UsageError if the experiment's `init_from` names something that doesn't exist."""
    if isinstance(start := experiment.init_from, WarmStart):
        require(locate(start.path).exists(), f"init_from: {locate(start.path)} doesn't exist.")


def starts_over(run: RunDirectory, now: Mapping[str, Any]) -> bool:
    """Whether the run has saved only step 0, and these parameters would make that step differ."""
    then = secrets.recorded_params(run.read_record() or {}, now)
    keys = [key for key in changes.changed_keys(then, now) if key not in changes.LENGTH]
    differs = any(changes.affects_learning(k) or changes.is_under(k, ["init_from"]) for k in keys)
    return _newest_step(run) == 0 and differs


def write_record(run: RunDirectory, record: RunRecord) -> None:
    """Writes `run.json`, and logs each new change. The caller must hold the trainer's lock."""
    old = run.read_record() or {}
    for change in record["changes"][len(old.get("changes", ())) :]:
        text = changes.describe(change["key"], change["old"], change["new"])
        logger.info("Resuming with a change: %s.", text)
    run.write_record(record)


def experiment_to_run(
    experiment: Experiment, run: RunDirectory, trial: Trial | None, allow_change: Collection[str]
) -> Experiment:
    """Returns the experiment with its trial's or its run's overrides, and its epoch's length.

    With several ranks, that length is known here only if the run has recorded it.
    """
    experiment = with_recorded_overrides(experiment, run, trial, allow_change)
    # A rank's data may need the process group, so there the trainer alone measures it.
    if distributed.launched_by_torchrun() or distributed.world_size() > 1:
        return epoch_length.with_recorded_epoch(experiment, run)
    return epoch_length.with_measured_epoch(experiment, run)


def with_recorded_overrides(
    experiment: Experiment, run: RunDirectory, trial: Trial | None, allow_change: Collection[str]
) -> Experiment:
    """Returns an experiment from Python with its trial's overrides, or else with its run's.

    A recorded override applies as long as the experiment still has the value that it replaced, and
    `allow_change` doesn't name it. An experiment that was loaded by name has them already.
    """
    importing.refuse_while_importing()
    require(isinstance(experiment, Experiment), f"{experiment!r:.80} isn't an Experiment.")
    run.refuse_unfinished_fork()
    if trial:
        return provenance.derived(experiment, trial.override(experiment))
    record = None if experiment.origin else run.read_record()
    if not record:
        return experiment
    now = params.recorded(experiment)
    replaced = without_secrets(record.get("overridden", {}))
    expired = [key for key in replaced if not params.same(now.get(key), replaced[key])]
    expired += allow_change
    for linked in _LINKED:
        expired += linked if any(changes.is_under(key, linked) for key in expired) else ()
    expired += record["overrides"].keys() - replaced.keys()
    applicable = {
        key: value
        for key, value in recorded_overrides(record).items()
        if not changes.is_under(key, expired)
    }
    log_overrides(applicable)
    overridden = provenance.with_overrides(experiment, applicable, "The run's recorded overrides")
    if (mirror := _mirror_left_behind(overridden, record)) and "mirror" not in allow_change:
        overridden = provenance.with_overrides(overridden, {"mirror": mirror})
    return secrets.require_secrets(overridden, record, expired)


def recorded_overrides(record: RunRecord) -> dict[str, Any]:
    """Returns the recorded overrides that can be applied, with paths that lead where they did."""
    return {
        key: from_recorded_cwd(value, record) if key in _PLACES else value
        for key, value in secrets.usable(record["overrides"]).items()
    }


def from_recorded_cwd(place: Any, record: RunRecord) -> Any:
    """Resolves a relative path from the run's last working directory, if that is another one.

    Any other value stays as it is. So does a path whose working directory is gone, since it has
    most likely moved with the run.
    """
    folder = record.get("working_directory", "")
    is_relative = isinstance(place, str) and place[:1] not in "/~" and "://" not in place
    if is_relative and os.path.isdir(folder) and not os.path.samefile(folder, os.curdir):
        return os.path.normpath(os.path.join(folder, place))
    return place


def exists_only_from_recorded_cwd(place: Any, record: RunRecord) -> bool:
    """Whether a relative path leads somewhere from the run's last working directory alone."""
    there = from_recorded_cwd(place, record)
    return there != place and os.path.exists(there) and not os.path.exists(place)


def _mirror_left_behind(experiment: Experiment, record: RunRecord) -> str | None:
    """Returns the mirror's full path, if its relative one holds only where the run last was."""
    mirror = params.plain(experiment.mirror)
    is_same = mirror == record["params"].get("mirror")
    return (
        from_recorded_cwd(mirror, record)
        if is_same and exists_only_from_recorded_cwd(mirror, record)
        else None
    )


def log_overrides(overrides: Mapping[str, Any]) -> None:
    """Tells the user which recorded overrides apply, without their secrets."""
    if shown := without_secrets(dict(overrides), marked=True):
        listed = ", ".join(f"{key}={params.show(value):.200}" for key, value in shown.items())
        logger.info("The run's recorded overrides hold: %s.", listed)


def load_experiment(run: RunDirectory, name: str | None = None) -> Experiment:
    """Imports the named experiment, or else the run's own, and applies the run's overrides.

    Raises UsageError if it can't be imported, or if there is neither a name nor a run.
    """
    run.refuse_unfinished_fork()
    record = run.read_record()
    if name is not None:
        source = provenance.parse_name(name)
        if record and "call" in (record["source"] or {}):
            # Built in Python, the run may differ from the named experiment in any parameter.
            return _with_recorded_params(provenance.load(source), record["params"])
        return provenance.load(source, recorded_overrides(record) if record else None)
    require(record, f"{run} isn't a run directory. To use it as a new one, pass --experiment.")
    assert record is not None
    require(record["source"], not_importable_advice(record.get("not_importable")))
    assert record["source"]
    try:
        experiment = provenance.load(record["source"], recorded_overrides(record))
    except UsageError as error:
        raise UsageError(f"{error} If the run's code has moved, pass --experiment.") from None
    if provenance.source_hash(experiment) != record["source_hash"]:
        logger.notice("The experiment's code has changed since %s was last trained.", run)
    return experiment


def not_importable_advice(reason: object) -> str:
    """Returns the message for an experiment that exists in one process alone."""
    return (
        f"Other processes can't import this experiment: {reason}. Move it into a file, or run its "
        "jobs in this process with RunnerManager.run(job)."
    )


def _refuse_other_than_checkpoint(
    run: RunDirectory, experiment: Experiment, allow_change: Collection[str]
) -> None:
    """Compares the parameters with the newest checkpoint's, for a run that has lost `run.json`."""
    for checkpoint in newest_first(run.train):
        with suppress(DamagedError):
            if "progress" in checkpoint.parts and not checkpoint.origin:
                logger.trouble(
                    "%s is missing. It is written anew, if %s was trained with these parameters.",
                    *(run.record_file, checkpoint.location),
                )
                then = checkpoint.load("progress")["progress"]["params"]
                now = changes.learning_params(params.flatten(experiment))
                changes.refuse_unallowed(run, then, now, allow_change)
            return


def _newest_step(run: RunDirectory) -> int | None:
    return DirectoryView(run.train).newest_step()


def _inherited_origin(old: RunRecord, now: Mapping[str, Any], changed: list[str]) -> Origin:
    """Returns what still holds of the recorded origin, for an experiment that can't be imported."""
    given = secrets.fill_from_environment(old.get("overrides", {})).items()
    overrides = {k: v for k, v in given if not changes.differ(k, now.get(k), v)}
    source = {} if changed else old.get("source") or {}
    return Origin(source, overrides, old.get("overridden", {}))


def _with_recorded_params(experiment: Experiment, recorded: Mapping[str, Any]) -> Experiment:
    keys = changes.changed_keys(recorded, params.recorded(experiment))
    # A value such as `<AdamW>` only describes an object, and can't be turned back into it.
    usable = {
        k: recorded[k] for k in keys if k in recorded and not str(recorded[k]).startswith("<")
    }
    return provenance.with_overrides(experiment, usable, "The run's recorded parameters")
