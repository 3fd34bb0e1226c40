"""The Trainer on a GPU."""

from dataclasses import replace

import pytest
import torch

import milepost as mp
from tests.checkpoint.support import assert_same
from tests.support import differences, saved, train, train_until_crash
from tests.tasks import Regress
from tests.training.stage.test_modes import Adapted, Moving
from tests.training.stage.test_optimizers import Thawing


@pytest.mark.parametrize("overlap", ["none", "auto", "all"])
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_resumed_run_ends_bit_for_bit_where_an_undisturbed_one_does(tmp_path, overlap, precision):
    experiment = mp.Experiment(
        Regress(norm=True, count=16),
        steps=12,
        save=mp.Every(steps=3),
        overlap=overlap,
        precision=precision,
        ema_decay=0.9,
        deterministic=True,
        device="cuda",
    )
    for name, stretches in {"undisturbed": [12], "resumed": [5, 7]}.items():
        for steps in stretches:
            with mp.Trainer(experiment, tmp_path / name) as trainer:
                trainer.train(steps)
                assert next(trainer.model.parameters()).is_cuda
    ends = [mp.checkpoints(tmp_path / name / "train")[-1] for name in ("resumed", "undisturbed")]
    assert [end.step for end in ends] == [12, 12]
    assert_same(*(end.load("model", "optimizer", "rng") for end in ends))


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate": 2}, {"clip_norm": 1.0, "ema_decay": 0.9}, {"precision": "bfloat16"}],
    ids=str,
)
def test_the_host_never_waits_for_the_gpu_between_two_logs(tmp_path, options):
    watched = []

    def forbid_waiting_from_step_11_to_19(result):
        if torch.cuda.get_sync_debug_mode():
            watched.append(result.step)
        torch.cuda.set_sync_debug_mode("error" if 11 <= result.step < 19 else "default")

    experiment = mp.Experiment(Regress(), steps=20, log=mp.Logging(10), device="cuda", **options)
    try:
        with mp.Trainer(experiment, tmp_path, hooks=[forbid_waiting_from_step_11_to_19]) as trainer:
            trainer.train()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert watched == [*range(12, 20)]


@pytest.mark.parametrize(
    "task", [Adapted(), Moving(), Thawing(schedule="lambda")], ids=["merging", "modes", "thawing"]
)
def test_evaluating_and_resuming_change_nothing_on_a_gpu(tmp_path, task):
    plain = mp.Experiment(task, 7, save=mp.Every(steps=2), deterministic=True, device="cuda")
    scored = replace(plain, eval=mp.Evaluation(every_steps=1, device="cuda"))
    train(plain, tmp_path / "plain")
    train_until_crash(scored, tmp_path / "scored", 5)
    train(scored, tmp_path / "scored")
    assert differences(tmp_path / "plain", tmp_path / "scored") == []
    mp.RunnerManager(plain, tmp_path / "plain").run("eval_dev")
    losses = [saved(tmp_path / run)[-1].scores["eval_dev/loss"] for run in ("plain", "scored")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
