"""When a sidecar shares the trainer's GPU."""

import logging
import os
from dataclasses import dataclass, replace

import pytest
import torch

import milepost as mp
from milepost.device.cuda import SoleGpu
from milepost.evaluation import shared_gpu, sidecar_job
from milepost.run.directory import RunDirectory
from milepost.run.job_status import read_status
from tests.checkpoint.support import python
from tests.support import saved, train
from tests.tasks import Regress, lenet
from tests.waiting import wait_until

GPU = torch.device("cuda", 0)
PLACES = []
"""Where each evaluation has run to its end."""


class OnlyCard:
    """Has nvidia-smi show one card, and notes the limits that are put on it."""

    def __init__(self, folder, monkeypatch):
        self._program, self.limits = folder / "nvidia-smi", []
        self.show(40 << 10)
        limit = torch.cuda.set_per_process_memory_fraction

        def noting_limit(fraction, device):
            self.limits += [fraction] if fraction < 1 else []
            limit(fraction, device)

        monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", noting_limit)
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        # This process has counted its GPUs already, and trains on one as well.
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(SoleGpu, "is_candidate", lambda _: True)

    def show(self, free_mebibytes):
        row = f"0, GPU-aa11, NVIDIA H100, {free_mebibytes}, {80 << 10}, Default"
        self._program.write_text(f"#!/bin/sh\necho '{row}'\n")
        self._program.chmod(0o755)

    @property
    def is_limited(self):
        return torch.cuda.get_per_process_memory_fraction(0) < 1


@dataclass(frozen=True)
class Placed(Regress):
    fails_in: str = ""

    def build_model(self):
        self._fail("build_model")
        return super().build_model()

    def build_data(self, split):
        data = super().build_data(split)
        return data if split == "train" else [next(iter(data))]

    def evaluate(self, model, batch):
        self._fail("evaluate")
        if self.fails_in == "any":
            raise ZeroDivisionError
        PLACES.append("gpu" if mp.context().device == GPU else "cpu")
        return self.loss(model, batch)

    def _fail(self, method):
        is_limited = torch.cuda.get_per_process_memory_fraction(0) < 1  # The trainer's isn't.
        if method == self.fails_in and mp.context().device == GPU and is_limited:
            torch.empty(1 << 50, dtype=torch.uint8, device=GPU)


def experiment_of(task, steps=2):
    return mp.Experiment(task, steps, save=mp.Every(steps=1), keep=mp.Keep(last=None))


PLAIN = experiment_of(Placed())


@pytest.fixture(autouse=True)
def card(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(sidecar_job, "graph_text", lambda *_: "")
    return OnlyCard(tmp_path_factory.mktemp("programs"), monkeypatch)


def places(experiment, run, **options):
    PLACES.clear()
    sidecar = sidecar_job.Job("eval_dev", "eval", "dev")
    sidecar_job.run_sidecar(
        experiment, RunDirectory(run), sidecar, all_checkpoints=True, once=True, **options
    )
    return PLACES


def train_on(trainer, run, step):
    trainer.train(step - trainer.step)
    wait_until(lambda: saved(run)[-1].step == step)
    wait_until(lambda: read_status(RunDirectory(run), "trainer").get("step") == step)


def test_it_waits_for_a_save_after_a_step_and_takes_a_limited_share(tmp_path, card):
    experiment = replace(PLAIN, steps=9)
    with mp.Trainer(experiment, tmp_path) as trainer:
        train_on(trainer, tmp_path, 2)
        assert places(experiment, tmp_path) == ["cpu", "gpu", "gpu"]
    assert (card.limits, card.is_limited) == ([31 / 80], False)


def test_a_stopped_or_restarted_trainer_has_not_shown_its_peak(tmp_path):
    experiment = replace(PLAIN, steps=9)
    train(experiment, tmp_path, 1)
    assert places(experiment, tmp_path) == ["cpu", "cpu"]
    train(experiment, tmp_path, 1)
    with mp.Trainer(experiment, tmp_path) as trainer:
        train_on(trainer, tmp_path, 3)
        assert places(experiment, tmp_path) == ["cpu", "gpu"]


def staged(*tasks):
    return experiment_of(mp.Progressive([mp.Stage(task, 2) for task in tasks]), None)


def test_a_stage_that_another_follows_is_scored_on_the_cpu_while_the_trainer_runs(tmp_path):
    experiment = staged(Placed(), Placed())
    with mp.Trainer(experiment, tmp_path) as trainer:
        train_on(trainer, tmp_path, 3)
        assert places(experiment, tmp_path) == ["cpu", "cpu", "cpu", "gpu"]


@pytest.mark.parametrize("method", ["build_model", "evaluate"])
def test_out_of_memory_it_scores_on_the_cpu_until_the_next_stage(tmp_path, card, caplog, method):
    experiment = staged(Placed(fails_in=method), Placed())
    with mp.Trainer(experiment, tmp_path) as trainer:
        trainer.train()
        expected = trainer.evaluate()["validation_loss"]
    assert places(experiment, tmp_path) == ["cpu", "cpu", "cpu", "gpu", "gpu"]
    assert len(card.limits) == 2
    assert caplog.text.count("goes back to the CPU after OutOfMemoryError") == 1
    scores = [checkpoint.scores["eval_dev/loss"] for checkpoint in saved(tmp_path)]
    assert scores[-1] == pytest.approx(expected)
    model, task = Placed().build_model().eval(), Placed()
    saved(tmp_path)[0].restore({"model": model})
    assert scores[0] == pytest.approx(task.loss(model, *task.build_data("dev")).loss.item())


def test_a_mistake_that_is_not_the_gpus_is_still_raised(tmp_path, card):
    experiment = experiment_of(Placed(fails_in="any"))
    train(experiment, tmp_path)
    with pytest.raises(ZeroDivisionError):
        places(experiment, tmp_path)
    assert card.limits and not card.is_limited


@pytest.mark.parametrize("free", ["[N/A]", 9 << 10])
def test_where_it_does_not_fit_it_says_so_once(tmp_path, card, caplog, free):
    caplog.set_level(logging.INFO, shared_gpu.__name__)
    card.show(free)
    train(PLAIN, tmp_path)
    assert places(PLAIN, tmp_path) == ["cpu"] * 3
    assert (card.limits, caplog.text.count("scores on the CPU")) == ([], 1)


def test_sidecars_that_have_not_started_yet_keep_their_shares(tmp_path, card):
    experiment = replace(PLAIN, eval=mp.Evaluation(splits=("dev", "test")))
    train(experiment, tmp_path)
    assert places(experiment, tmp_path) == ["gpu"] * 3
    assert card.limits == [15 / 80]


def test_a_chosen_device_is_kept(tmp_path):
    experiment = replace(PLAIN, eval=mp.Evaluation(device="cpu"))
    train(experiment, tmp_path)
    assert places(experiment, tmp_path) == ["cpu"] * 3


def test_a_trial_leaves_the_gpu_to_the_trainers_of_its_study(tmp_path):
    train(PLAIN, tmp_path)
    assert places(PLAIN, tmp_path, trial=mp.Trial()) == ["cpu"] * 3


def test_the_limit_makes_the_sidecar_fail_and_is_lifted_afterwards():
    card = SoleGpu()
    torch.cuda.empty_cache()
    size = torch.cuda.memory_reserved() + (512 << 20)
    card.limit_memory((size - (256 << 20)) / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(size, dtype=torch.uint8, device="cuda")
    finally:
        card.lift_limit()
    assert torch.empty(size, dtype=torch.uint8, device="cuda").is_cuda


SIDECAR = """
import sys, torch, milepost as mp
from milepost.device.cuda import SoleGpu
from tests.tasks import lenet
card = SoleGpu()
assert card.is_candidate() and card.memory() and not torch.cuda.is_initialized()
mp.RunnerManager(lenet, sys.argv[1]).run("eval_dev")
assert torch.cuda.max_memory_allocated() and torch.cuda.get_per_process_memory_fraction() == 1
"""


def test_a_sidecar_decides_without_cuda_and_then_scores_on_the_only_gpu(tmp_path):
    with mp.Trainer(lenet, tmp_path) as trainer:
        trainer.train()
        expected = trainer.evaluate()["validation_loss"]
    with python(SIDECAR, tmp_path) as sidecar:
        assert sidecar.wait() == 0
    assert saved(tmp_path)[-1].scores["eval_dev/loss"] == pytest.approx(expected, rel=1e-3)
