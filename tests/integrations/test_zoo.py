"""Takes each workload through a run's whole life. To cover a library, add it to the zoo."""

import logging
import os
import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import milepost as mp
from milepost.checkpoint.comparison import compare
from tests.checkpoint.support import assert_same, save
from tests.integrations import zoo
from tests.support import differences, exit_code, fork, saved, train, train_until_crash

pytestmark = pytest.mark.filterwarnings("ignore")

EXPECTED_WARNINGS = {zoo.ShuffledStream: "earlier batches are drawn again"}


def experiment_of(task, steps=8, **options):
    plan = {"save": mp.Every(steps=2), "keep": mp.Keep(last=None), "threads": 1}
    kind = type(task.stages[0].task if isinstance(task, mp.Progressive) else task)
    return mp.Experiment(task, steps, **plan | kind.options | options)


def train_until_killed(kind, pretrained, run):
    def kill(result):
        if result.step == 7:  # The save of step 4 is durable, and that of step 6 may be.
            os.kill(os.getpid(), signal.SIGKILL)

    with mp.Trainer(experiment_of(kind(pretrained)), run, hooks=[kill]) as trainer:
        trainer.train()


def losses(run):
    return {c.step: c.scores["eval_dev/loss"] for c in saved(run) if c.step}


def plain_loss(task, model):
    """Without Milepost's scoring. The batches are of one size."""
    with torch.no_grad():
        each = [task.loss(model.eval(), batch).item() for batch in task.build_data("dev")]
    return sum(each) / len(each)


@pytest.mark.parametrize("kind", zoo.ZOO, ids=lambda kind: kind.__name__)
def test_a_workloads_whole_life(kind, pretrained, tmp_path, caplog):
    task, straight = kind(pretrained), tmp_path / "straight"
    experiment = experiment_of(task)
    train(experiment, straight)
    first, last = saved(straight)[0], saved(straight)[-1]
    assert "model" in {difference.part for difference in compare(first, last)}

    killed = tmp_path / "killed"
    assert exit_code(fork(train_until_killed, kind, pretrained, killed)) == -signal.SIGKILL
    train(experiment, killed)
    assert differences(straight, killed) == []

    in_place = tmp_path / "in place"
    train(replace(experiment, eval=mp.Evaluation(every_steps=1)), in_place)
    assert differences(straight, in_place) == []

    manager = mp.RunnerManager(experiment, straight)
    manager.run("eval_dev", all_checkpoints=True)
    assert losses(straight) == losses(in_place)
    assert len(set(losses(straight).values())) == 4

    train(experiment_of(task, 1, seed=1, init_from=straight), tmp_path / "warm")
    part = "averaged" if kind is zoo.ScheduleFree else "model"
    assert_same(saved(tmp_path / "warm")[0].load("model")["model"], last.load(part)[part])

    class Next(kind):
        def build_optimizer(self, model):
            handed_on.append(save(tmp_path / "handed on", {"model": model}).load("model"))
            return super().build_optimizer(model)

    handed_on = []
    staged = experiment_of(mp.Progressive([mp.Stage(task, 4), mp.Stage(Next(pretrained), 4)]))
    train(staged, tmp_path / "staged")
    assert_same(handed_on[0], saved(tmp_path / "staged")[2].load("model"))
    train_until_crash(staged, tmp_path / "staged again", 7)
    train(staged, tmp_path / "staged again")
    assert differences(tmp_path / "staged", tmp_path / "staged again") == []

    manager.export(formats="weights")
    model = task.build_model()
    task.load_export(model, load_file(straight / "inference_graphs/model.safetensors"))
    assert plain_loss(task, model) == pytest.approx(losses(straight)[8], rel=1e-6)

    ours = [r for r in caplog.records if r.name.startswith("milepost")]
    warnings = [record.getMessage() for record in ours if record.levelno >= logging.WARNING]
    assert [text for text in warnings if EXPECTED_WARNINGS.get(kind, "\0") not in text] == []
