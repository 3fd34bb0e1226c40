import json
import signal
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import milepost as mp
from tests.support import (
    command,
    differences,
    saved,
    saved_steps,
    scalars,
    spawn,
    train,
    train_until_crash,
)
from tests.tasks import Regress


@pytest.mark.slow
def test_a_real_process_killed_several_times_ends_bit_for_bit_equal(tmp_path, monkeypatch):
    line = ["tests.tasks:regress", "--task.workers", 2, "--accumulate", 2, "--steps", 14]
    assert command("train", *line, tmp_path / "straight") == 0
    for step in (3, 5, 11):  # Before any save, just behind one, and late.
        (tmp_path / f"{step}.SIGKILL").touch()
    monkeypatch.setenv("FATE", str(tmp_path))
    codes = [spawn("train", *line, tmp_path / "killed").wait() for _ in range(4)]
    assert codes == [-signal.SIGKILL] * 3 + [0]
    assert differences(tmp_path / "straight", tmp_path / "killed") == []


@pytest.mark.parametrize(("workers", "later_workers"), [(0, 0), (2, 0), (0, 2)])
def test_an_end_at_each_step_in_turn_matches_whatever_the_workers(tmp_path, workers, later_workers):
    experiment = mp.Experiment(Regress(), 5, accumulate=3, save=mp.Every(steps=1))
    train(experiment, tmp_path / "straight")
    for step in range(1, 6):
        run = tmp_path / str(step)
        train_until_crash(replace(experiment, task=Regress(workers=workers)), run, step)
        results = train(
            replace(experiment, task=Regress(workers=later_workers)),
            run,
            allow_change=["task.workers"],
        )
        assert results[0].step == step
        assert differences(tmp_path / "straight", run, ignore=["progress"]) == []


@pytest.mark.parametrize("stop", range(2, 8))
def test_the_rates_match_around_a_warm_ups_end_and_a_drop(tmp_path, stop):
    experiment = mp.Experiment(Regress(lr=1.0, schedule="drop"), 8, clip_norm=0.01)
    results = train(experiment, tmp_path, stop) + train(experiment, tmp_path)
    rates = [result.metrics["learning_rate"][0] for result in results]
    assert rates == pytest.approx([0.25, 0.5, 0.75, 1, 1, 0.1, 0.1, 0.1])


def test_curves_show_each_step_once_after_a_crash(tmp_path):
    experiment = mp.Experiment(Regress(), 8, save=mp.Every(steps=4), log=mp.Logging(1))
    train_until_crash(experiment, tmp_path, 7)
    with open(tmp_path / "train/metrics.jsonl", "a") as log:
        log.write('{"step": 7, "lo')
    train(experiment, tmp_path)
    rows = map(json.loads, (tmp_path / "train/metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows] == list(range(1, 9))
    assert [step for step, _ in scalars(tmp_path / "train")["loss"]] == list(range(1, 9))


def test_a_damaged_newest_checkpoint_costs_only_its_steps(tmp_path):
    experiment = mp.Experiment(Regress(), 6, save=mp.Every(steps=2))
    train(experiment, tmp_path / "straight")
    train(experiment, tmp_path / "damaged", 4)
    next(saved(tmp_path / "damaged")[-1].path.glob("optimizer.*")).write_bytes(b"")
    assert train(experiment, tmp_path / "damaged")[0].step == 3
    assert differences(tmp_path / "straight", tmp_path / "damaged") == []


def test_a_moved_run_goes_on(tmp_path):
    train(mp.Experiment(Regress(), 4), tmp_path / "here", 2)
    (tmp_path / "here").rename(tmp_path / "thère [1]")
    train(mp.Experiment(Regress(), 4), tmp_path / "thère [1]")
    assert saved_steps(tmp_path / "thère [1]") == [0, 2, 4]


tasks = st.builds(
    Regress,
    norm=st.booleans(),
    frozen=st.booleans(),
    batch=st.sampled_from([4, 7]),
    optimizer=st.sampled_from(["AdamW", "SGD", "two"]),
    schedule=st.sampled_from(["ramp", "drop", "none"]),
    data=st.sampled_from(["loader", "stateful", "torch", "generator"]),
)
several = st.builds(
    mp.MultiTask,
    st.fixed_dictionaries({"a": tasks, "b": tasks}),
    st.sampled_from(["round_robin", {"a": 1, "b": 2}]),
    st.sampled_from([(), ("0",)]),
)
stages = st.builds(mp.Stage, tasks | several, st.integers(2, 4), keep_data=st.booleans())
experiments = st.builds(
    mp.Experiment,
    tasks | several | st.builds(mp.Progressive, st.lists(stages, min_size=2, max_size=3)),
    steps=st.just(9),
    seed=st.integers(0, 9),
    save=st.builds(mp.Every, steps=st.integers(1, 4)),
    overlap=st.sampled_from(["none", "optimizer", "all"]),
    accumulate=st.integers(1, 3),
    clip_norm=st.sampled_from([None, 0.5]),
    precision=st.sampled_from(["float32", "bfloat16", "float16"]),
    loss_scale=st.sampled_from([None, "dynamic", 128]),
    ema_decay=st.sampled_from([None, 0.9]),
    compile=st.sampled_from([False] * 9 + ["eager"]),
    eval=st.builds(mp.Evaluation, every_steps=st.sampled_from([None, 2])),
    divergence=st.sampled_from([mp.Divergence(), mp.Divergence(rollbacks=1, spike=1e6)]),
)


@pytest.mark.slow
@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(experiments, st.integers(1, 9), st.booleans())
def test_any_mix_of_options_resumes_bit_for_bit(experiment, step, crashes):
    if experiment.compile:
        torch.compiler.reset()
    with tempfile.TemporaryDirectory() as folder:
        straight, resumed = Path(folder, "straight"), Path(folder, "resumed")
        train(experiment, straight)
        if crashes:
            train_until_crash(experiment, resumed, step)
        else:
            train(experiment, resumed, step)
        train(experiment, resumed)
        assert differences(straight, resumed) == []
