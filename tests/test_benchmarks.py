import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.contender import require_full
from benchmarks.measuring import Samples
from benchmarks.pacing import Step, share_lost, share_seen_between_saves
from benchmarks.registry import OURS, PEERS, is_installed
from benchmarks.targets import TARGETS, judge
from tests.checkpoint.support import numbered_on_a_base, save

ROOT = Path(__file__).parents[1]


def test_a_quick_run_measures_every_target_and_leaves_only_its_results(tmp_path):
    results = tmp_path / "results.json"
    contenders = [*OURS, "floor", "torch.save", "torch-checkpointing"]
    earlier = {"state, MB": {"stale": [1]}, "not measured, ms": {"kept": [7]}}
    results.write_text(json.dumps({"samples": earlier}))
    options = ["--folder", tmp_path, "--json", results, "--update", "--contenders", *contenders]
    command = [sys.executable, "-m", "benchmarks", "--quick", *options]
    run = subprocess.run(command, cwd=ROOT, text=True, capture_output=True)
    assert run.returncode == 0, run.stderr
    judged = json.loads(results.read_text())["targets"]
    samples = json.loads(results.read_text())["samples"]
    assert (list(samples["state, MB"]), samples["not measured, ms"]) == (["saved"], {"kept": [7]})
    expected = [target[:2] for target in TARGETS if any(map(is_installed, target.rivals))]
    assert [(v["figure"], v["subject"]) for v in judged] == expected
    assert run.stdout.count("| holds |") + run.stdout.count("| **missed** |") == len(expected)
    is_named = "aren't installed: torch-checkpointing" in run.stderr
    assert is_named != is_installed("torch-checkpointing")
    assert list(tmp_path.iterdir()) == [results]


def test_a_target_is_judged_by_medians_against_the_best_peer():
    figures = {
        "milepost": [1, 9, 11],
        PEERS[0]: [2, 20, 21],
        PEERS[1]: [10],
        "floor": [1],
    }
    (verdict,) = judge(Samples({"GPU: cold restore, ms": figures}))
    assert (verdict.rival, verdict.ratio, verdict.holds) == (PEERS[1], 0.9, False)


@pytest.mark.parametrize(("lost", "holds"), [(0.4, False), (1.2, True), (1.6, False)])
def test_a_band_is_missed_on_either_side(lost, holds):
    figures = {"Every(overhead=)": [lost], "asked for": [1]}
    (verdict,) = judge(Samples({"wall time lost, %": figures}))
    assert verdict.holds == holds


def test_a_save_that_shares_files_is_refused_as_a_full_one(tmp_path):
    first, _, third = (save(tmp_path, numbered_on_a_base(step), step) for step in range(3))
    require_full(first)
    with pytest.raises(RuntimeError, match="wrote only"):
        require_full(third)


def test_the_pairing_finds_a_known_loss_on_a_machine_that_slows_to_half_its_speed():
    """Of every 200 steps' time, a save takes one in its call, and one from the steps beside it."""
    noise, steps = random.Random(0), []
    for number in range(10_000):
        usual, place = 1 + number / 10_000, number % 198
        training = usual * (noise.gauss(1, 0.05) + (0.25 if place < 4 else 0))
        steps.append(Step(training, usual if place == 0 else 0, place == 0, place < 3))
    lost, control = share_lost(steps), share_seen_between_saves(steps)
    assert 0.005 < lost.standard_error < 0.02
    assert lost.percent == pytest.approx(1, abs=0.04)
    assert control.percent == pytest.approx(0, abs=0.04)


def test_the_gpus_command_fails_where_there_is_no_gpu():
    command = ["make", "test-gpu", f"GPU_PYTHON={sys.executable}"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, cwd=ROOT, env=hidden, text=True, capture_output=True)
    assert run.returncode != 0
    assert "needs a CUDA GPU" in run.stderr
