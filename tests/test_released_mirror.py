"""Directories and their mirrors as an earlier release left them, which later ones must take up."""

import shutil
from pathlib import Path

import pytest

import milepost as mp
from milepost.storage import locate
from tests.checkpoint.mirrors import numbers_in, resumed_number, send_steps
from tests.support import ROOT, command, saved, saved_steps

FIXTURE = ROOT / "tests/fixtures/mirrored_1"


@pytest.mark.parametrize(("is_disk_lost", "step"), [(False, 3), (True, 2)])
def test_a_checkpointer_resumes_and_goes_on(tmp_path, is_disk_lost, step):
    """Step 3 was never sent."""
    shutil.copytree(FIXTURE / "bare", tmp_path, dirs_exist_ok=True)
    near, far = locate(tmp_path / "near"), locate(tmp_path / "far")
    assert (numbers_in(near), numbers_in(far)) == ([2, 3], [1, 2])
    if is_disk_lost:
        shutil.rmtree(near.path)
    assert resumed_number(near, far) == step
    send_steps(near, far, [4])
    assert numbers_in(far) == [*range(1, step + 1), 4]
    assert resumed_number(tmp_path / "other", far) == 4


def test_a_copy_of_its_directory_is_refused_the_mirror(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE / "bare", tmp_path / "runs"))
    shutil.copytree("near", "copy")
    with pytest.raises(mp.LockedError, match="is a copy of"):
        resumed_number("copy", "far")


@pytest.mark.parametrize("is_disk_lost", [False, True])
def test_a_run_is_whole_and_goes_on_to_where_a_straight_one_ends(
    tmp_path, monkeypatch, is_disk_lost
):
    monkeypatch.chdir(shutil.copytree(FIXTURE / "run", tmp_path / "runs"))
    assert command("verify", "near") == command("verify", "far") == 0
    if is_disk_lost:
        shutil.rmtree("near")
    assert command("train", "tests.run_1:experiment", "near", "--mirror", "far", "--steps", 9) == 0
    for run in map(Path, ("near", "far")):
        assert saved_steps(run)[-1] == 9
        assert saved(run)[-1].load("model")["model"]["weight"].item() == pytest.approx(0.99469537)
        assert (run / "eval_dev/score-00000002.txt").exists()
