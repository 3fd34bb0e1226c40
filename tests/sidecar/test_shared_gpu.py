"""When a sidecar shares the trainer's GPU. The device `cpu:0` plays the GPU."""

import logging
from dataclasses import dataclass, replace

import pytest
import torch

import milepost as mp
from milepost.run.directory import RunDirectory
from milepost.run.job_status import read_status
from milepost.sidecar import job, shared_gpu
from milepost.sidecar.shared_gpu import Memory, memory_in, share_of
from tests.support import saved, train
from tests.tasks import Regress
from tests.waiting import wait_until

GIB = 1 << 30
GPU = torch.device("cpu", 0)
PLACES = []
"""Where each evaluation has run to its end."""


class FakeCard:
    device = GPU

    def __init__(self):
        self.shown, self.limit, self.limits = Memory(40 * GIB, 80 * GIB), None, []

    def is_candidate(self):
        return True

    def memory(self):
        return self.shown

    def take(self, fraction):
        self.limit = fraction
        self.limits.append(fraction)

    def give_back(self):
        self.limit = None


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
        if method == self.fails_in and mp.context().device == GPU:
            raise torch.OutOfMemoryError("CUDA out of memory")


def experiment_of(task, steps=2):
    return mp.Experiment(task, steps, save=mp.Every(steps=1), keep=mp.Keep(last=None), device="cpu")


PLAIN = experiment_of(Placed())


@pytest.fixture(autouse=True)
def card(monkeypatch):
    card = FakeCard()
    monkeypatch.setattr(job, "Card", lambda: card)
    monkeypatch.setattr(job, "graph_text", lambda *_: "")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    return card


def places(experiment, run, **options):
    PLACES.clear()
    sidecar = job.Job("eval_dev", "eval", "dev")
    job.run_sidecar(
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
    assert (card.limits, card.limit) == ([31 / 80], None)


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
    assert card.limits and card.limit is None


@pytest.mark.parametrize("memory", [None, Memory(9 * GIB + 1000, 80 * GIB)])
def test_where_it_does_not_fit_it_says_so_once(tmp_path, card, caplog, memory):
    caplog.set_level(logging.INFO, shared_gpu.__name__)
    card.shown = memory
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


@pytest.mark.parametrize(
    ("free", "total", "sidecars", "share"), [(8, 16, 1, 5), (8, 16, 2, 2), (2, 16, 1, 0)]
)
def test_the_shares_leave_a_margin_and_room_for_each_context(free, total, sidecars, share):
    assert share_of(Memory(free * GIB, total * GIB), sidecars) == share * GIB


FIRST = "0, GPU-aa11, NVIDIA L4, 1024, 4096, Default\n"
SECOND = "1, GPU-bb22, NVIDIA L4, 2048, 4096, Default\n"


@pytest.mark.parametrize(
    ("table", "visible", "free"),
    [
        (FIRST, "", 1),
        (FIRST + SECOND, "1", 2),
        (FIRST + SECOND, "GPU-bb", 2),
        (FIRST + SECOND.replace("L4", "T4"), "1", None),
        (FIRST + SECOND, "", None),
        (FIRST, "MIG-cc33", None),
        (FIRST.replace("Default", "Exclusive_Process"), "", None),
    ],
)
def test_only_a_card_that_is_known_and_takes_several_processes_is_shared(table, visible, free):
    assert memory_in(table, visible) == (free and Memory(free * GIB, 4 * GIB))


@pytest.mark.parametrize(
    ("script", "memory"),
    [
        (f"echo '{FIRST.strip()}'", Memory(GIB, 4 * GIB)),
        (f"echo '{FIRST.strip().replace('1024', '[N/A]')}'", None),
        ("echo No devices were found", None),
        ("exit 9", None),
        (None, None),
    ],
)
def test_without_a_figure_from_nvidia_smi_the_memory_is_unknown(
    tmp_path, monkeypatch, script, memory
):
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert shared_gpu.Card().memory() == memory
