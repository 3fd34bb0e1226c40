"""`ReduceLROnPlateau`, on the scores from evaluation in place."""

import os
import signal
from dataclasses import dataclass, replace

import pytest
import torch
from torch.optim import lr_scheduler

import milepost as mp
from tests.ranks import run_ranks
from tests.support import (
    Crash,
    command,
    differences,
    exit_code,
    fork,
    saved,
    train,
    train_until_crash,
)
from tests.tasks import Regress


@dataclass(frozen=True)
class Plateau(Regress):
    lr: float = 0.04
    patience: int = 1
    mode: str = "min"
    beside: str = ""

    def schedules(self, optimizer):
        plateau = lr_scheduler.ReduceLROnPlateau(
            optimizer, self.mode, factor=0.5, patience=self.patience, threshold=0.2, cooldown=1
        )
        if self.beside == "warm-up":
            return [lr_scheduler.LinearLR(optimizer, 0.25, total_iters=7), plateau]
        if self.beside == "function":
            return [lr_scheduler.LambdaLR(optimizer, lambda _: 1.0), plateau]
        return [plateau]

    def build_schedule(self, optimizer, steps):
        return self.schedules(optimizer)

    def evaluate(self, model, batch):
        if failure := FAILURES.pop() if FAILURES else None:
            failure()
        loss = self.loss(model, batch).loss
        return {"loss": loss, "gain": 1 / loss, "fixed": 1.0}


FAILURES = []
"""What the next batches of evaluation do first, from the list's end."""

experiment = mp.Experiment(
    Plateau(beside="warm-up"),
    steps=24,
    save=mp.Every(steps=3),
    eval=mp.Evaluation(every_steps=2),
    keep=mp.Keep(last=None),
)
unscored = replace(experiment, eval=mp.Evaluation())


def rates(results):
    return [result.metrics["learning_rate"].value for result in results]


def last_rate(run):
    return saved(run)[-1].load("optimizer")["optimizer"]["param_groups"][0]["lr"]


def rates_by_hand(task, scores, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], task.lr)
    *others, plateau = task.schedules(optimizer)
    for step in range(1, steps + 1):
        yield optimizer.param_groups[0]["lr"]
        optimizer.step()
        for other in others:
            other.step()
        if step in scores:
            plateau.step(scores[step])


def scores_of(run, metric="eval_dev/loss"):
    return {found.step: found.scores[metric] for found in saved(run) if found.scores}


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    run = tmp_path_factory.mktemp("straight")
    train(experiment, run)
    assert last_rate(run) < experiment.task.lr / 3
    return run


@pytest.mark.parametrize(
    ("task", "options", "metric"),
    [
        (Plateau(), {}, "loss"),
        (Plateau(beside="warm-up"), {}, "loss"),
        (Plateau(mode="max"), {"early_stop": mp.EarlyStop("eval_dev/gain", mode="max")}, "gain"),
        (Plateau(), {"early_stop": mp.EarlyStop(), "plateau_metric": "eval_dev/fixed"}, "fixed"),
    ],
)
def test_the_rates_are_those_of_a_plain_loop(tmp_path, task, options, metric):
    found = rates(train(replace(experiment, task=task, save=mp.Every(2), **options), tmp_path))
    assert found == list(rates_by_hand(task, scores_of(tmp_path, f"eval_dev/{metric}"), 24))
    assert found[-1] < task.lr


@pytest.mark.slow
def test_a_crash_at_every_step_changes_nothing(tmp_path, straight):
    for step in range(2, 25):
        train_until_crash(experiment, tmp_path, step)
    train(experiment, tmp_path)
    assert differences(straight, tmp_path) == []


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def train_until_killed(run, moment):
    """Step 12 is scored and then saved."""

    def arm(result):
        if (result.step, moment) == (12, "while scoring"):
            FAILURES[:] = [kill, None]

    class Killer:
        def before_save(self, step):
            if (step, moment) == (12, "before the save"):
                kill()

        def after_save(self, step, checkpoint):
            if (step, moment) == (12, "after the save"):
                kill()

    with mp.Trainer(experiment, run, hooks=[arm], listeners=[Killer()]) as trainer:
        trainer.train()


def test_a_kill_in_or_after_an_evaluation_changes_nothing(tmp_path, straight):
    for moment in ("while scoring", "before the save", "after the save"):
        assert exit_code(fork(train_until_killed, tmp_path, moment)) == -signal.SIGKILL
    train(experiment, tmp_path)
    assert differences(straight, tmp_path) == []


def crash():
    raise Crash


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("failure", [crash, terminate])
@pytest.mark.parametrize("batch", [0, 2])
def test_an_evaluation_that_is_cut_short_counts_once(tmp_path, straight, failure, batch):
    for step in (5, 11, 17):
        with mp.Trainer(experiment, tmp_path) as trainer:
            trainer.train(step - trainer.step)
        FAILURES[:] = [failure, *[None] * batch]
        with pytest.raises((Crash, mp.Interrupted)):
            train(experiment, tmp_path)
        assert saved(tmp_path)[-1].step == step + 1
    train(experiment, tmp_path)
    assert differences(straight, tmp_path) == []


def test_a_checkpoint_that_a_hook_saves_before_the_evaluation_still_gets_it(tmp_path, straight):
    def save_and_crash(result):
        if result.step == 10:
            trainer.save()
            raise Crash

    with pytest.raises(Crash), mp.Trainer(experiment, tmp_path, hooks=[save_and_crash]) as trainer:
        trainer.evaluate()  # Which isn't one of the run's own evaluations.
        trainer.train()
    train(experiment, tmp_path)
    assert differences(straight, tmp_path) == []


def test_a_longer_run_keeps_its_reductions_and_passes_over_the_extra_evaluation(tmp_path, straight):
    for steps in (5, 15, 20, 24):
        train(replace(experiment, steps=steps), tmp_path)
    assert differences(straight, tmp_path) == []


def test_a_changed_schedule_is_run_forward_over_the_old_scores(tmp_path):
    first = replace(experiment, task=Plateau(), save=mp.Every(2))
    assert rates(train(first, tmp_path, 20))[-1] < first.task.lr
    patient = replace(first, task=Plateau(patience=50))
    assert rates(train(patient, tmp_path, 1, allow_change=["task"])) == [first.task.lr]


def test_a_roll_back_forgets_the_scores_that_it_undoes(tmp_path):
    diverging = replace(
        experiment,
        task=Plateau(count=120, shuffle=False, poison=(60,)),
        save=mp.Every(2),
        divergence=mp.Divergence(rollbacks=1, skip_steps=6),
    )
    results = train(diverging, tmp_path / "straight")
    assert len(results) > 24
    last = {result.step: result for result in results}.values()
    assert rates(last) == list(rates_by_hand(diverging.task, scores_of(tmp_path / "straight"), 24))
    train_until_crash(diverging, tmp_path / "crashed", 19)
    train(diverging, tmp_path / "crashed")
    assert differences(tmp_path / "straight", tmp_path / "crashed") == []


def test_each_stage_has_its_own_and_resumes(tmp_path):
    stages = mp.Progressive([mp.Stage(Plateau(), 12), mp.Stage(Plateau(lr=0.01), 12)])
    staged = replace(experiment, task=stages)
    found = rates(train(staged, tmp_path / "straight"))
    assert found[12] == 0.01 > found[-1]
    for step in (13, 20):
        train_until_crash(replace(staged, steps=21), tmp_path / "crashed", step)
    train(staged, tmp_path / "crashed")
    assert differences(tmp_path / "straight", tmp_path / "crashed") == []


def test_a_group_that_is_added_later_is_reduced_too_and_resumes(tmp_path):
    def thaw(result):
        if result.step == 2:
            trainer.model[0].requires_grad_(True)
            trainer.optimizer.add_param_group({"params": list(trainer.model[0].parameters())})

    for name, lengths in [("straight", [24]), ("extended", [9, 24])]:
        for steps in lengths:
            frozen = replace(experiment, task=Plateau(frozen=True), steps=steps)
            with mp.Trainer(frozen, tmp_path / name, hooks=[thaw]) as trainer:
                trainer.train()
    assert trainer.optimizer.param_groups[1]["lr"] < frozen.task.lr
    assert differences(tmp_path / "straight", tmp_path / "extended") == []


def test_scoring_otherwise_is_a_change_that_must_be_allowed(tmp_path):
    train(experiment, tmp_path, 20)
    sparse = replace(experiment, eval=mp.Evaluation(every_steps=4))
    with pytest.raises(mp.UsageError, match=r"--allow-change eval.every_steps"):
        train(sparse, tmp_path)
    assert rates(train(sparse, tmp_path, 1, allow_change=["eval"]))[0] < experiment.task.lr
    ranked = replace(sparse, early_stop=mp.EarlyStop("eval_dev/fixed"))
    with pytest.raises(mp.UsageError, match="--allow-change plateau_metric"):
        train(ranked, tmp_path)
    afresh = rates(train(ranked, tmp_path, 1, allow_change=["plateau_metric"]))
    assert afresh == [pytest.approx(experiment.task.lr)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eval": mp.Evaluation()}, "needs scores from evaluation in place"),
        ({"eval": mp.Evaluation(("dev", "test"), every_steps=2)}, "isn't clear which score"),
        ({"task": mp.MultiTask({"a": Plateau(), "b": Regress()})}, "isn't clear which score"),
        ({"task": Plateau(mode="max")}, "eval_dev/loss, whose best is its min"),
        ({"early_stop": mp.EarlyStop("eval_dev/gain", mode="max")}, "whose best is its max"),
        ({"plateau_metric": "eval_test/loss"}, "evaluation in place doesn't give"),
        ({"plateau_metric": "eval_dev/lose"}, "isn't scored. Did you mean eval_dev/loss"),
        ({"plateau_metric": "loss"}, "must be a score like"),
        ({"task": Plateau(beside="function")}, "LambdaLR, which would undo"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(tmp_path, change, message):
    with (
        pytest.raises(mp.UsageError, match=message),
        mp.Trainer(replace(experiment, **change), tmp_path, hooks=[pytest.fail]) as trainer,
    ):
        trainer.train()


class ByRank:
    """A whole-set metric that improves on the second rank alone."""

    calls = 0

    def update(self, _):
        pass

    def compute(self):
        ByRank.calls += int(os.environ["RANK"])
        return 0.5**ByRank.calls


@dataclass(frozen=True)
class Disputed(Plateau):
    def build_metrics(self):
        return {"fixed": ByRank()}


def train_on_ranks(folder):
    disputed = replace(experiment, task=Disputed(), steps=12, plateau_metric="eval_dev/fixed")
    found = rates(train(disputed, folder / "straight"))
    train(disputed, folder / "paused", 5)
    train(disputed, folder / "paused")
    return found


@pytest.mark.slow
def test_ranks_reduce_together_and_resume(tmp_path):
    first, second = run_ranks(2, train_on_ranks, tmp_path)
    assert first == second
    assert first[-1] < first[0]
    assert differences(tmp_path / "straight", tmp_path / "paused") == []


@pytest.mark.slow
def test_check_refuses_what_a_run_would(capsys):
    assert command("check", "tests.trainer.stage.test_plateaus:unscored") == 2
    assert "needs scores from evaluation in place" in capsys.readouterr().err
