"""A run's length, saves, evaluations and patience, given in epochs."""

import json
from collections import Counter
from dataclasses import dataclass, replace

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import milepost as mp
from milepost.experiment.early_stopping import find_stop
from milepost.experiment.stages import Epoch
from tests.ranks import run_ranks
from tests.support import command, differences, saved, saved_steps, train, train_until_crash
from tests.tasks import Points, Regress

ALL = mp.Keep(last=None)
NAME = "tests.trainer.test_epochs"

by_epochs = mp.Experiment(
    Regress(),  # 14 samples, in 4 batches.
    epochs=2,
    save=mp.Every(epochs=1),
    eval=mp.Evaluation(every_epochs=1),
    keep=ALL,
)
by_steps = mp.Experiment(Regress(), steps=5, keep=ALL)


class Stream(IterableDataset):
    def __len__(self):
        return 14

    def __iter__(self):
        return iter(Points(14))


class Shrinking(list):
    """A sampler that leaves some out after the first epoch."""

    def set_epoch(self, epoch):
        self[:] = range(6 if epoch else 14)


@dataclass(frozen=True)
class Sourced(Regress):
    def build_data(self, split):
        points = Points(self.count)
        if split != "train":
            return super().build_data(split)
        if self.data == "dropping":
            return mp.Loader(points, self.batch, drop_last=True)
        if self.data == "shrinking":
            return mp.Loader(points, self.batch, sampler=Shrinking(range(14)))
        if self.data == "divided":
            return DataLoader(points, self.batch, sampler=DistributedSampler(points))
        if self.data == "uneven":
            return DataLoader(Points(8 + 4 * dist.get_rank()), self.batch)
        return DataLoader(Stream(), self.batch)


@dataclass(frozen=True)
class Flat(Regress):
    def evaluate(self, model, batch):
        return {"loss": 1.0}


@dataclass(frozen=True)
class Coded(Regress):
    function: object = None


unnamed = mp.Experiment(Coded(function=lambda: None), epochs=1)


def seen(results):
    return Counter(int(index) for result in results for index in result.per_example["index"])


def scored_steps(run):
    return [checkpoint.step for checkpoint in saved(run) if checkpoint.scores]


@pytest.mark.parametrize("data", ["loader", "torch"])
def test_each_epoch_takes_each_sample_once_and_is_saved_and_scored(tmp_path, caplog, data):
    results = train(replace(by_epochs, task=Regress(data=data), epochs=3), tmp_path)
    assert seen(results) == dict.fromkeys(range(14), 3)
    assert saved_steps(tmp_path) == [0, 4, 8, 12]
    assert scored_steps(tmp_path) == [4, 8, 12]
    assert "don't all have" not in caplog.text


def test_epochs_of_varying_length_are_pointed_out_once(tmp_path, caplog):
    train(replace(by_epochs, task=Sourced(data="shrinking"), epochs=3), tmp_path)
    assert caplog.text.count("epochs don't all have 4 batches") == 1


def test_a_run_in_epochs_is_the_run_of_as_many_steps_with_its_schedule(tmp_path):
    train(by_epochs, tmp_path / "epochs")
    train(replace(by_steps, steps=8), tmp_path / "steps")
    assert differences(tmp_path / "epochs", tmp_path / "steps", ignore=["progress"]) == []


def test_a_dropped_batch_is_not_counted(tmp_path):
    assert len(train(replace(by_epochs, task=Sourced(data="dropping")), tmp_path)) == 6


def test_with_accumulate_an_epoch_ends_at_the_step_that_takes_its_last_batch(tmp_path):
    results = train(replace(by_epochs, epochs=6, accumulate=3, save=mp.Every(epochs=2)), tmp_path)
    assert seen(results) == dict.fromkeys(range(14), 6)
    assert saved_steps(tmp_path) == [0, 3, 6, 8]
    scores = sorted(path.name for path in (tmp_path / "eval_dev").glob("score-*"))
    assert scores == [f"score-{step:08d}.txt" for step in (2, 3, 4, 6, 7, 8)]


def test_a_resume_is_exact_and_a_roll_back_goes_to_an_epochs_end(tmp_path):
    experiment = replace(
        by_epochs,
        task=Regress(count=16, poison=(9,), shuffle=False),
        keep=mp.Keep(last=1),
        divergence=mp.Divergence(rollbacks=3),
    )
    train(experiment, tmp_path / "straight")
    train(experiment, tmp_path / "paused", 1)
    train(experiment, tmp_path / "paused", 1)
    train(experiment, tmp_path / "paused")
    assert differences(tmp_path / "straight", tmp_path / "paused") == []
    first = json.loads(next((tmp_path / "paused").rglob("rollbacks.json")).read_text())
    assert {entry["to_step"] for entry in first["rollbacks"]} == {0, 4}


def test_patience_is_counted_in_epochs(tmp_path):
    stop = mp.EarlyStop(window_epochs=2)
    assert len(train(replace(by_epochs, task=Flat(), epochs=9, early_stop=stop), tmp_path)) == 12


@pytest.mark.parametrize(("batches", "accumulate"), [(5, 4), (7, 2), (4, 1), (10, 3)])
@pytest.mark.parametrize("best", [1, 2, 3, 4])
def test_patience_is_the_same_from_any_epoch_of_uneven_steps(batches, accumulate, best):
    epoch, rule = Epoch(batches, accumulate), mp.EarlyStop(window_epochs=2)
    scores = {epoch.end_of(count): -min(count, best) for count in range(1, 12)}
    ends = f"from step {epoch.end_of(best)} to step {epoch.end_of(best + 2)}"
    assert find_stop(rule, scores, epoch).reason.endswith(ends)


def test_a_finished_run_takes_more_epochs_and_refuses_fewer(tmp_path):
    experiment = replace(by_epochs, task=Regress(schedule="drop"))
    train(replace(experiment, epochs=3), tmp_path / "straight")
    train(experiment, tmp_path / "extended")
    train_until_crash(replace(experiment, epochs=3), tmp_path / "extended", 10)
    train(replace(experiment, epochs=3), tmp_path / "extended")
    assert differences(tmp_path / "straight", tmp_path / "extended") == []
    with pytest.raises(mp.UsageError, match="epochs was 3 and is now 2"):
        train(experiment, tmp_path / "extended")
    with pytest.raises(mp.UsageError, match="epochs can't be 2, which end at step 8"):
        train(experiment, tmp_path / "extended", allow_change=["epochs"])


def test_more_epochs_stretch_a_schedule_as_more_steps_do(tmp_path):
    for epochs in (1, 3):
        train(replace(by_epochs, epochs=epochs), tmp_path / "epochs")
        train(replace(by_steps, steps=4 * epochs), tmp_path / "steps")
    assert differences(tmp_path / "epochs", tmp_path / "steps", ignore=["progress"]) == []


def test_epochs_of_another_length_are_refused_until_steps_stand_in(tmp_path):
    train(by_epochs, tmp_path, 4)
    smaller, allowed = Regress(batch=2), {"allow_change": ["task.batch"]}
    with pytest.raises(mp.UsageError, match=r"was 4 steps and is now 7.*in place of epochs"):
        train(replace(by_epochs, task=smaller), tmp_path, **allowed)
    train(replace(by_steps, task=smaller, steps=9), tmp_path, **allowed)
    with pytest.raises(mp.UsageError, match="was 4 steps and is now 7"):
        train(replace(by_epochs, task=smaller), tmp_path)


@pytest.mark.parametrize(
    "task", [Regress(data="stateful"), Regress(data="generator"), Sourced(data="stream")]
)
def test_a_stream_is_refused_before_anything_is_written(tmp_path, task):
    with pytest.raises(mp.UsageError, match=r"no epochs to count: give save.steps in place of"):
        train(mp.Experiment(task, 4, save=mp.Every(epochs=1)), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: mp.Experiment(Regress(), 4, epochs=1), "not both"),
        (lambda: mp.Experiment(Regress(), epochs=0), "epochs must be a whole number"),
        (lambda: mp.Experiment(Regress(), epochs=1.5), "epochs must be a whole number"),
        (lambda: mp.Every(steps=1, epochs=1), "exactly one"),
        (lambda: mp.Evaluation(every_steps=1, every_epochs=1), "not both"),
        (lambda: mp.EarlyStop(window=5, window_epochs=1), "not both"),
        (lambda: mp.Experiment(mp.MultiTask({"a": Regress()}), epochs=1), "MultiTask has several"),
        (
            lambda: mp.Experiment(
                mp.Progressive([mp.Stage(Regress(), 2)]), save=mp.Every(epochs=1)
            ),
            "Progressive has several",
        ),
    ],
)
def test_what_cannot_be_counted_is_refused(declare, message):
    with pytest.raises(mp.UsageError, match=message):
        declare()


@pytest.mark.parametrize("name", ["by_epochs", "by_steps"])
def test_either_flag_replaces_the_other_and_is_remembered(tmp_path, name):
    for flags, step in [(["--epochs", 1], 4), (["--steps", 6], 6), (["--epochs", 3], 12), ([], 12)]:
        assert command("train", f"{NAME}:{name}", tmp_path, *flags) == 0
        assert saved_steps(tmp_path)[-1] == step
    assert command("train", f"{NAME}:{name}", tmp_path, "--steps", 11) == 2
    assert command("train", f"{NAME}:{name}", tmp_path, "--steps", 20, "--epochs", 5) == 2


def test_flags_in_steps_replace_intervals_in_epochs(tmp_path):
    flags = ["--save.steps", 3, "--eval.every_steps", 6, "--early_stop.window_epochs", 9]
    assert command("train", f"{NAME}:by_epochs", tmp_path, *flags) == 0
    assert (saved_steps(tmp_path), scored_steps(tmp_path)) == ([0, 3, 6, 8], [6, 8])


def test_a_recorded_flag_lapses_once_the_code_has_another_length(tmp_path):
    assert command("train", f"{NAME}:by_epochs", tmp_path, "--steps", 3) == 0
    assert train(by_epochs, tmp_path) == []
    assert train(replace(by_epochs, epochs=3), tmp_path)[-1].step == 12


@pytest.mark.parametrize("name", ["by_epochs", "by_steps"])
def test_a_runs_listed_parameters_give_the_same_run(tmp_path, name):
    train(by_epochs, tmp_path / "first")
    listed = tmp_path / "first/train/trainer_params.txt"
    assert command("train", f"{NAME}:{name}", tmp_path / "second", "--params", listed) == 0
    assert differences(tmp_path / "first", tmp_path / "second") == []


def test_other_jobs_know_the_length_without_the_training_data(tmp_path, monkeypatch, capsys):
    run, fork = tmp_path / "run", tmp_path / "fork"
    train(by_epochs, run)
    build = Regress.build_data
    with monkeypatch.context() as patch:
        patch.setattr(
            Regress, "build_data", lambda task, split: split != "train" and build(task, split)
        )
        assert mp.RunnerManager(by_epochs, run).experiment.steps == 8
        assert command("eval", run, "--split", "test", "--once") == 0
        assert command("fork", run, fork, "--checkpoint", 4, "--epochs", 3) == 0
        capsys.readouterr()
        assert command("status", fork, "--json") == 0
        assert json.loads(capsys.readouterr().out)["steps"] == 12
    assert command("fork", run, tmp_path / "other", "--task.batch", 2) == 2
    assert not (tmp_path / "other").exists()
    assert command("train", f"{NAME}:by_epochs", fork) == 0
    assert saved_steps(fork) == [4, 8, 12]


def count_on_ranks(folder):
    counts = [
        len(train(replace(by_epochs, task=task), folder / task.data))
        for task in (Regress(), Sourced(data="divided"))
    ]
    with pytest.raises(mp.UsageError, match="from 2 to 3 batches"):
        train(replace(by_epochs, task=Sourced(data="uneven")), folder / "uneven")
    return counts


def test_ranks_agree_on_the_length(tmp_path):
    assert run_ranks(2, count_on_ranks, tmp_path) == [[8, 4], [8, 4]]
    assert command("fork", tmp_path / "divided", tmp_path / "fork", "--task.lr", 0.1) == 0


def test_an_experiment_that_only_its_name_can_import_keeps_that_name(tmp_path):
    train(unnamed, tmp_path)
    assert command("eval", tmp_path, "--once", "--strict") == 0
