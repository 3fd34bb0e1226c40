"""Makes a new run that goes on from one of another run's checkpoints."""

from contextlib import closing

from milepost import checkpoint as store
from milepost.building.builders import PROGRESS
from milepost.checkpoint import Checkpoint
from milepost.config import lengths, origin, params, recording
from milepost.errors import require
from milepost.experiment.experiment import Experiment
from milepost.export.choosing import WhichCheckpoint, holding
from milepost.mirroring.logs import copy_logs
from milepost.mirroring.scores import ScoreExchange
from milepost.run.directory import RunDirectory


def fork(
    experiment: Experiment, old: RunDirectory, new: RunDirectory, which: WhichCheckpoint
) -> Checkpoint:
    """`experiment` has the new run's parameters. It gets the log and the scores so far."""
    record = old.read_record()
    require(record, f"{old} isn't a run directory.")
    assert record
    require(not new.root.names(), f"{new} isn't empty. Fork into a new directory.")
    mirror = params.recorded(experiment)["mirror"]
    if mirror and mirror == record["params"].get("mirror"):  # It stays the old run's.
        experiment = origin.with_overrides(experiment, {"mirror": None})
    experiment = lengths.measured(experiment, old)
    with holding(old, experiment.retention, which) as source:
        require(
            source and source.location.parent.path == old.train.path,
            f"A fork needs a checkpoint in {old.train}, which has the optimizer's and the data's "
            "state. To start from weights alone, use init_from.",
        )
        assert source
        step, progress = source.step, source.load(*{PROGRESS} & {*source.parts}).get(PROGRESS, {})
        if step:
            lengths.require_same_epoch(old, lengths.recorded_epoch(record), experiment)
        require(experiment.steps >= step, f"A fork at step {step} needs at least that many steps.")
        new.train.make_folder()
        store.copy_checkpoints([source], new.train, experiment.retention, outcome="stopped")
    copied = store.checkpoint_at(new.train, step)
    assert copied
    copy_logs(old.train, new.train, step, experiment)
    with closing(ScoreExchange(new, old, None)) as scores:
        scores.receive(step, lambda: None)
    if decisions := progress.get("rollbacks"):
        entries = [
            one | {"reason": "before the fork", "retire": [], "done": True} for one in decisions
        ]
        new.rollbacks.write_record({"count": len(entries), "rollbacks": entries})
    new.write_record(record)
    everything = list(params.flatten(experiment))
    planned = recording.plan_record(
        new, experiment, threads=record["threads"], allow_change=[*everything, *record["params"]]
    )
    new.write_record(planned)
    return copied
