"""The classifier as an experiment, and the plain script that it was ported from."""

import os
import re
import subprocess
import sys

import pytest

import milepost as mp
from tests.support import ROOT, command, saved, score_in

PORTED, PLAIN = ROOT / "examples/classifier.py", ROOT / "examples/plain/classifier.py"


@pytest.mark.slow
def test_the_plain_script_learns_and_stops_early(tmp_path):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, PLAIN, tmp_path], text=True, env=environment)
    assert "epoch 6:" in output
    assert "epoch 40:" not in output
    assert float(re.search(r"test loss .*, accuracy (.*)", output)[1]) > 0.75


@pytest.mark.slow
def test_the_experiment_slows_down_stops_early_and_tests_its_best_checkpoint(tmp_path):
    assert command("run", PORTED, tmp_path, "--threads", 1) == 0
    last = saved(tmp_path)[-1]
    best = min(saved(tmp_path), key=lambda checkpoint: checkpoint.scores["eval_dev/loss"])
    batches = 16
    assert best.step + 5 * batches == last.step < 40 * batches
    assert last.load("optimizer")["optimizer"]["param_groups"][0]["lr"] < 1e-3
    assert command("eval", tmp_path, "--split", "test", "--checkpoint", "best") == 0
    assert score_in(tmp_path / f"eval_test/score-{best.step:08d}.txt")["accuracy"] > 0.75
    assert command("train", PORTED, tmp_path) == 0
    assert mp.checkpoints(tmp_path / "train")[-1].save_id == last.save_id


@pytest.mark.slow
def test_the_experiment_passes_check(capsys):
    assert command("check", PORTED, "--length", 4) == 0
    assert "part of every run, for ReduceLROnPlateau" in capsys.readouterr().out


def test_the_experiment_is_the_shorter():
    def size(path):
        return sum(bool(line.strip()) for line in path.read_text().splitlines())

    assert size(PORTED) < size(PLAIN)
