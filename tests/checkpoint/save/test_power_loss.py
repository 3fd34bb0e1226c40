import random
import re
import shutil

import pytest

import milepost as mp
from tests.checkpoint import power_loss
from tests.checkpoint.disks import quick
from tests.checkpoint.support import litter_in, number_in, numbered_on_a_base

SAVES = [(1, 10), (2, 20), (2, 21), (3, 30)]
"""Steps and their numbers: a first save, a second, a step saved again, and one that deletes.

The second copies the first one's frozen part, and the last two link to one copy each.
"""
KEEP = mp.Keep(last=2)


def losses(tmp_path, omit=lambda path: False):
    """Cuts the power at every point of a run, and describes whatever is then wrong."""
    (tmp_path / "live").mkdir()
    disk = power_loss.RecordingDisk(tmp_path / "live", omit)
    disk.mkdir(str(tmp_path / "live/runs"))  # As a user's own mkdir is, this is never synced.
    acknowledged_at = []

    class Listener:
        def after_save(self, step, checkpoint):
            acknowledged_at.append(len(disk.changes))

    root = disk.at(tmp_path / "live/runs/a/ckpts")
    with mp.Checkpointer(root, keep=KEEP, listeners=[Listener()]) as saver:
        for step, number in SAVES:
            saver.save(step, numbered_on_a_base(number))
    assert sum(checkpoint.new_bytes < 20_000 for checkpoint in mp.checkpoints(root)) == 2
    seen, chance = set(), random.Random(0)
    changes = disk.changes
    for point in range(len(changes) + 1):
        acknowledged = SAVES[: sum(at <= point for at in acknowledged_at)]
        for contents in power_loss.images(changes[:point], chance):
            # The store's own folder is a heartbeat, and unfinished small files are all alike.
            contents = tuple(
                (path, b"" if path.endswith(".partial") else data)
                for path, data in contents
                if "/.milepost/" not in path
            )
            if (len(acknowledged), contents) not in seen:
                seen.add((len(acknowledged), contents))
                power_loss.unpack(contents, tmp_path / "after")
                if problem := problem_in(tmp_path / "after/runs/a/ckpts", acknowledged):
                    yield f"After change {point}, {changes[point - 1][:2]}: {problem}"
                shutil.rmtree(tmp_path / "after")
    assert len(seen) > 100


def problem_in(directory, acknowledged):
    try:
        found = {checkpoint.step: number_in(checkpoint) for checkpoint in mp.checkpoints(directory)}
    except mp.DamagedError as error:
        return str(error)
    for step, number in acknowledged:
        displaced = sum(other > step for other in found) >= KEEP.last
        if not displaced and found.get(step, -1) < number:
            return f"step {step} is lost"
    mp.Checkpointer(quick(directory)).close()
    if [checkpoint.step for checkpoint in mp.checkpoints(directory)] != list(found):
        return "the next writer deleted a checkpoint"
    return "; ".join(litter_in(directory))


def test_a_power_loss_at_any_point_loses_no_acknowledged_save_and_damages_none(tmp_path):
    assert list(losses(tmp_path)) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("omitted", "report"),
    [
        (r"\.safetensors$", r"safetensors is damaged"),
        (r"02/base\..*\.safetensors$", r"base\..*safetensors is damaged"),
        (r"ckpt-\d+/.*\.partial$", r"manifest.json is damaged"),
        (r"ckpt-\d+$", r"is damaged: it is missing"),
        (r"/ckpts$", r"step 1 is lost"),
        (r"/live$", r"step 1 is lost"),
    ],
    ids=["tensors", "second copy", "manifest", "folder", "directory", "ancestor"],
)
def test_the_simulation_reports_a_loss_when_an_fsync_is_removed(tmp_path, omitted, report):
    assert re.search(report, next(losses(tmp_path, omit=re.compile(omitted).search)))
