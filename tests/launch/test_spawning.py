import subprocess
import sys

import pytest

from milepost.launch import spawning
from tests.support import ROOT

TELLING = """
import sys
import milepost as mp
from tests.tasks import Regress

class Telling(Regress):
    def on_step(self, result):
        print("Started with", sys.orig_argv[-1])

experiment = mp.Experiment(Telling(), 1)
"""


def test_the_command_starts_its_trainer_before_it_imports_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    (tmp_path / "telling.py").write_text(TELLING)
    command = [sys.executable, "-m", "milepost", "run", "telling.py", "run", "--jobs", "trainer"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert f"Started with {spawning.EARLY}" in output


@pytest.mark.parametrize("change", [None, "threads", "environment", "directory", "a sidecar"])
def test_the_early_process_serves_only_a_trainer_that_would_start_alike(
    tmp_path, monkeypatch, change
):
    job = "eval_dev" if change == "a sidecar" else "trainer"
    with spawning.head_start(1):
        (early,) = spawning._early
        if change == "environment":  # As an experiment's module may set one.
            monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
        if change == "directory":
            monkeypatch.chdir(tmp_path)
        spawned = spawning.spawn(job, 1 + (change == "threads"))
    assert (spawned is early, early.process.poll() is None) == (change is None, change is None)
    with spawned.process, spawned.board:
        spawned.process.stdin.close()
        assert (spawned.process.wait(), spawned.process.stderr.read()) == (1, b"")
