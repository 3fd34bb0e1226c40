import random

import numpy as np
import pytest
import torch

import milepost as mp
from tests.support import command, train, train_until_crash
from tests.tasks import Regress


def run(folder, parts_at=99, steps=12):
    state = {"model": {"w": torch.zeros(2), "b": torch.zeros(1)}, "counts": {"seen": 0}}
    options = {"every": mp.Every(steps=4), "log": mp.Logging(1)}
    with mp.Checkpointer(folder, **options) as saver:
        for step in range(1, steps + 1):
            state["model"]["w"] += 1 + (step >= parts_at)
            saver.maybe_save(step, state, {"loss": state["model"]["w"][0], "time": random.random()})
    return folder


def said(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_two_directories_show_their_first_other_step_by_part(tmp_path, capsys):
    assert command("diff", run(tmp_path / "a"), run(tmp_path / "b", parts_at=6)) == 1
    assert {
        "The logs first differ at step 6: loss is 6.0 against 7.0.",
        "The checkpoints first differ at step 8, and are equal at 4.",
        "model.w: 2 of 2 elements differ, by up to 3",
        "model 1 value",
        "counts none",
    } <= set(said(capsys))


def test_a_run_that_is_only_shorter_is_equal_as_far_as_it_goes(tmp_path, capsys):
    assert command("diff", run(tmp_path / "a"), run(tmp_path / "b", steps=8)) == 1
    (line,) = said(capsys)
    assert line.startswith("The checkpoints are equal through step 8")


def test_means_over_other_steps_are_no_difference_between_logs(tmp_path, capsys):
    experiment = mp.Experiment(Regress(), 12, save=mp.Every(steps=4), log=mp.Logging(4))
    train(experiment, tmp_path / "a")
    train(experiment, tmp_path / "b", 2)
    train_until_crash(experiment, tmp_path / "b", 9)
    assert command("diff", tmp_path / "a", tmp_path / "b") == 1
    (line,) = said(capsys)
    assert line.startswith("The checkpoints are equal through step 8")


@pytest.mark.parametrize(
    ("use", "code"),
    [
        (lambda _: None, 0),
        (lambda _: random.random(), 1),
        (lambda _: random.getrandbits(32 * 624), 1),
        (lambda _: np.random.randint(9), 1),
        (lambda _: np.random.bytes(4 * 624), 1),
        (random.seed, 1),
        (lambda n: random.seed(f"run {n}"), 1),
        (lambda n: n and random.seed(0), 1),
        (np.random.seed, 1),
        (lambda n: np.random.seed([n, n]), 1),
    ],
)
def test_a_generator_counts_only_once_it_is_seeded_or_drawn_from(tmp_path, use, code):
    for number in (0, 1):
        random.seed()  # These two leave the generators as a new process has them.
        np.random.set_state(np.random.RandomState().get_state())
        torch.manual_seed(0)
        use(number)
        with mp.Checkpointer(tmp_path / str(number)) as saver:
            saver.save(1, {"rng": mp.RNG()})
    assert command("diff", tmp_path / "0", tmp_path / "1") == code
