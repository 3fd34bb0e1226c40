"""Common ways of writing a task, each of which could go wrong without a sound."""

from dataclasses import dataclass, field

import pytest
import torch
from torch import nn
from torch.utils.data import random_split

import milepost as mp
from tests.ranks import run_ranks
from tests.support import Crash, differences, saved, saved_steps, train, train_until_crash
from tests.tasks import Points, Regress


def indices(results):
    return [index for result in results for index in result.per_example["index"].tolist()]


def test_a_loader_inside_an_iterator_shuffles_each_epoch_anew_and_resumes(tmp_path):
    class Wrapped(Regress):
        def build_data(self, split):
            return map(dict, mp.Loader(Points(8), 4, shuffle=True))

    experiment = mp.Experiment(Wrapped(), 6)
    order = indices(train(experiment, tmp_path / "straight"))
    assert len({tuple(order[start : start + 8]) for start in (0, 8, 16)}) == 3
    assert (
        indices(train(experiment, tmp_path / "a", 3) + train(experiment, tmp_path / "a")) == order
    )


def test_an_iterator_that_repeats_its_order_is_warned_of(tmp_path, caplog):
    class Shuffled(Regress):
        def build_data(self, split):
            return iter(list(torch.utils.data.DataLoader(Points(8), 4, shuffle=True)))

    train(mp.Experiment(Shuffled(), 6), tmp_path)
    assert caplog.text.count("second epoch starts as its first did") == 1


def test_a_random_split_is_the_same_division_for_each_split(tmp_path):
    chosen = {}

    class Divided(Regress):
        def build_data(self, split):
            part = random_split(Points(20), [15, 5])[split == "dev"]
            chosen[split] = part.indices
            return mp.Loader(part, 5)

    with mp.Trainer(mp.Experiment(Divided(), 1), tmp_path) as trainer:
        trainer.evaluate()
    assert sorted(chosen["train"] + chosen["dev"]) == list(range(20))


def test_a_model_trains_in_training_mode_however_it_came_or_was_left(tmp_path):
    modes = []

    class Pretrained(Regress):
        def build_model(self):
            return super().build_model().eval()

    hooks = [lambda _: modes.append(trainer.model[3].training)]
    with mp.Trainer(mp.Experiment(Pretrained(), 2), tmp_path, hooks=hooks) as trainer:
        trainer.train(1)
        trainer.model.eval()
        trainer.train(1)
    assert modes == [True, True]


class Thawing(nn.Sequential):
    def on_step(self, result):
        if result.step == 2:
            self[0].requires_grad_(True)
            self[1].eval()


def test_what_a_hook_thaws_or_puts_into_evaluation_mode_stays_so_after_a_resume(tmp_path):
    class Thawed(Regress):
        def build_model(self):
            return Thawing(*super().build_model())

        def build_optimizer(self, model):
            return torch.optim.Adam(model.parameters())

    experiment = mp.Experiment(Thawed(frozen=True, norm=True), 6, save=mp.Every(steps=3))
    train(experiment, tmp_path / "straight")
    train_until_crash(experiment, tmp_path / "resumed", 5)
    train(experiment, tmp_path / "resumed")
    assert differences(tmp_path / "straight", tmp_path / "resumed") == []


@dataclass(frozen=True)
class Offset(Regress):
    """Learns a parameter that is outside its model."""

    offset: nn.Parameter = field(default_factory=lambda: nn.Parameter(torch.zeros(1)), init=False)

    def build_optimizer(self, model):
        return torch.optim.SGD([*model.parameters(), self.offset], 0.1)

    def extra_state(self):
        return {"offset": self.offset}

    def loss(self, model, batch):
        return super().loss(model, batch | {"y": batch["y"] + 5 + self.offset})


def test_a_sidecar_scores_with_the_extra_state(tmp_path):
    with mp.Trainer(mp.Experiment(Offset(), 9), tmp_path) as trainer:
        trainer.train()
        expected = trainer.evaluate()["validation_loss"]
    mp.RunnerManager(mp.Experiment(Offset(), 9), tmp_path).run("eval_dev")
    assert saved(tmp_path)[-1].scores["eval_dev/loss"] == expected


@dataclass(frozen=True)
class Searching(Regress):
    def build_optimizer(self, model):
        return torch.optim.LBFGS(model.parameters(), max_iter=2, line_search_fn="strong_wolfe")

    def train_step(self, model, optimizer, batch):
        def closure():
            optimizer.zero_grad()
            loss = self.loss(model, batch).loss
            loss.backward()
            return loss

        return optimizer.step(closure)


def train_and_score(kind, options, run):
    task = kind(dropout=0.0, batch=5, count=15, **options)
    with mp.Trainer(mp.Experiment(task, 3), run) as trainer:
        trainer.train()
        return trainer.evaluate()["validation_loss"], trainer.optimizer.param_groups[0]["params"][
            -1
        ].tolist()


@pytest.mark.parametrize("kind", [Offset, Searching])
def test_ranks_stay_equal_with_outside_parameters_and_with_closures(tmp_path, kind):
    first, second = run_ranks(2, train_and_score, kind, {}, tmp_path / "two")
    alone = train_and_score(kind, {}, tmp_path / "one")
    assert first == second
    assert first[1] == pytest.approx(alone[1], abs=1e-4)


def test_ranks_score_with_the_buffers_that_the_checkpoint_has(tmp_path):
    (loss, _), _ = run_ranks(2, train_and_score, Regress, {"norm": True}, tmp_path)
    assert train_and_score(Regress, {"norm": True}, tmp_path)[0] == pytest.approx(loss)


@pytest.mark.parametrize("place", ["evaluate", "build_model"])
def test_a_fault_in_an_evaluation_or_a_later_stage_costs_no_step(tmp_path, place):
    def crash(*_):
        raise Crash

    broken = type("Regress", (Regress,), {place: crash})()
    stages = [mp.Stage(broken if place == "evaluate" else Regress(), 3), mp.Stage(broken, 1)]
    with pytest.raises(Crash):
        train(mp.Experiment(mp.Progressive(stages), eval=mp.Evaluation(every_steps=3)), tmp_path)
    assert saved_steps(tmp_path) == [0, 3]


def test_the_average_of_bfloat16_weights_moves_and_resumes(tmp_path):
    class Narrow(Regress):
        def build_model(self):
            return nn.ParameterDict({"w": torch.ones((), dtype=torch.bfloat16)})

        def loss(self, model, batch):
            return model["w"] * 0

    experiment = mp.Experiment(Narrow(optimizer="SGD", augment=False), 400, ema_decay=0.99)
    with mp.Trainer(experiment, tmp_path) as trainer:
        trainer.train(200)
        trainer.model["w"].data.fill_(1.03125)
        trainer.train(3)
    train(experiment, tmp_path)
    assert saved(tmp_path)[-1].load("averaged")["averaged"]["w"].item() == 1.03125


def test_a_batch_with_nothing_to_learn_from_leaves_the_weights_finite(tmp_path):
    class Masked(Regress):
        def loss(self, model, batch):
            mask = batch["index"] > 3
            return (model(batch["x"])[:, 0] * mask).sum() / mask.sum(), mask.sum()

    train(mp.Experiment(Masked(shuffle=False), 1, accumulate=2), tmp_path / "a")
    assert all(
        w.isfinite().all() for w in saved(tmp_path / "a")[-1].load("model")["model"].values()
    )
    with pytest.raises(mp.DivergedError, match="gradients' norm is nan"):
        train(mp.Experiment(Masked(shuffle=False), 1), tmp_path / "b")


def test_a_finished_run_still_returns_its_last_means(tmp_path):
    logs = []
    for _ in range(2):
        with mp.Trainer(mp.Experiment(Regress(), 2), tmp_path) as trainer:
            logs.append(trainer.train())
    assert logs[0] == logs[1] and "training_loss" in logs[1]


class Throwaway(Regress):
    def extra_state(self):
        return {"counts": {"steps": 0}}


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Throwaway(), "makes a new dict for 'counts'"),
        (Regress(optimizer="LBFGS"), "needs a train_step"),
        (
            mp.Progressive([mp.Stage(Regress(), 1), mp.Stage(Regress(), 1, lambda old, _: old)]),
            "in place",
        ),
        (
            mp.Progressive([mp.Stage(Regress(), 1), mp.Stage(Regress(count=9), 1, keep_data=True)]),
            "keep_data",
        ),
    ],
)
def test_what_could_not_work_is_refused(tmp_path, task, message):
    with pytest.raises(mp.UsageError, match=message):
        train(mp.Experiment(task, 2), tmp_path)
