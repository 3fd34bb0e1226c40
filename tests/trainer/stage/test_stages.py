from dataclasses import replace

import pytest
import torch
from torch import nn

import milepost as mp
from tests.support import differences, saved, score_in, train, train_until_crash
from tests.tasks import Regress

FIRST = Regress(optimizer="SGD", batch=2, shuffle=False)
SECOND = Regress(optimizer="AdamW", batch=1, shuffle=False, width=16, lr=0.1)


def widen(old, new):
    new[0].weight[:8] = old[0].weight


def two_stages(keep_data=False, **options):
    stages = [mp.Stage(FIRST, 2), mp.Stage(SECOND, 4, grow=widen, keep_data=keep_data)]
    return mp.Experiment(mp.Progressive(stages), **options)


def test_the_switch_comes_exactly_at_its_step(tmp_path):
    results = []
    with mp.Trainer(two_stages(), tmp_path, hooks=[results.append]) as trainer:
        assert not trainer.is_last_stage
        assert isinstance(trainer.optimizer, torch.optim.SGD)
        trainer.train(4)
        assert trainer.is_last_stage
    assert [result.stage for result in results] == [0, 0, 1, 1]


def test_a_new_trainer_comes_up_in_the_checkpoints_stage(tmp_path):
    train(two_stages(), tmp_path, 4)
    with mp.Trainer(two_stages(), tmp_path) as trainer:
        assert (trainer.step, trainer.stage, trainer.model[0].out_features) == (4, 1, 16)
        assert isinstance(trainer.optimizer, torch.optim.AdamW)


def test_grow_carries_the_weights_over_and_by_default_those_that_fit(tmp_path):
    still = replace(SECOND, lr=0.0)
    stages = [mp.Stage(FIRST, 1), mp.Stage(still, 1, grow=widen), mp.Stage(still, 1)]
    train(mp.Experiment(mp.Progressive(stages), save=mp.Every(steps=1)), tmp_path)
    _, narrow, wide, same = (c.load("model")["model"] for c in saved(tmp_path))
    assert torch.equal(wide["0.weight"][:8], narrow["0.weight"])
    torch.testing.assert_close(same, wide, rtol=0, atol=0)


def test_a_sidecar_builds_each_checkpoints_own_stage(tmp_path):
    experiment, expected = two_stages(save=mp.Every(steps=2)), {}
    with mp.Trainer(experiment, tmp_path) as trainer:
        for _ in range(3):
            trainer.train(2)
            expected[trainer.step] = trainer.evaluate()["validation_loss"]
    mp.RunnerManager(experiment, tmp_path).run("eval_dev", all_checkpoints=True)
    assert {c.step: c.scores["eval_dev/loss"] for c in saved(tmp_path)[1:]} == expected


def test_train_data_follows_the_stage_and_can_be_looked_into_but_not_set(tmp_path):
    results = []
    with mp.Trainer(two_stages(), tmp_path, hooks=[results.append]) as trainer:
        assert len(next(iter(trainer.train_data))["x"]) == 2
        trainer.train(3)
        assert next(trainer.train_data)["index"].tolist() == [1]
        trainer.train(1)
        with pytest.raises(AttributeError):
            trainer.train_data = None
    assert [r.per_example["index"].tolist() for r in results] == [[0, 1], [2, 3], [0], [1]]


@pytest.mark.parametrize(("keep_data", "expected"), [(True, [4, 5, 6, 7]), (False, [0, 1, 2, 3])])
def test_the_data_goes_on_only_with_keep_data(tmp_path, keep_data, expected):
    results = train(two_stages(keep_data), tmp_path)
    assert [result.per_example["index"].item() for result in results[2:]] == expected


def test_each_stages_schedule_counts_from_its_own_start(tmp_path):
    results = []
    with mp.Trainer(two_stages(), tmp_path, hooks=[results.append]) as trainer:
        logs = trainer.train(5)
    rates = [result.metrics["learning_rate"][0] for result in results]
    assert rates == pytest.approx([0.01, 0.01 * 2 / 3, 0.1, 0.08, 0.06])
    assert logs["learning_rate"] == pytest.approx(0.06)
    losses = [result.metrics["loss"][0] for result in results[2:]]
    assert logs["training_loss"] == pytest.approx(sum(losses) / 3)


def test_evaluate_gives_the_validation_loss_and_sums(tmp_path):
    class Long(Regress):
        def build_data(self, split):
            return super().build_data("train")

    with mp.Trainer(mp.Experiment(Long(batch=2), 3), tmp_path) as trainer:
        scores = trainer.evaluate(5)
        assert (scores["counter"], scores["total_samples"]) == (5, 10)
        assert trainer.evaluate(5)["validation_loss"] == scores["validation_loss"] > 0


@pytest.mark.parametrize("ema_decay", [None, 0.5])
def test_evaluating_in_place_changes_no_later_training(tmp_path, ema_decay):
    class Restless(Regress):
        def build_model(self):
            model = super().build_model()
            model.register_buffer("calls", torch.zeros(()))
            model[3].table = nn.Embedding(3, 4, max_norm=0.1)
            return model

        def evaluate(self, model, batch):
            model.calls += torch.rand(())
            model[3].table(torch.arange(3))
            return self.loss(model, batch)

    experiment = mp.Experiment(Restless(norm=True), 6, ema_decay=ema_decay)
    train(experiment, tmp_path / "straight")
    with mp.Trainer(
        replace(experiment, eval=mp.Evaluation(every_steps=4)), tmp_path / "scored"
    ) as trainer:
        trainer.train(1)
        trainer.evaluate()
        trainer.train()
    assert differences(tmp_path / "straight", tmp_path / "scored") == []
    names = sorted(file.name for file in (tmp_path / "scored/eval_dev").glob("score-*"))
    assert names == ["score-00000004.txt", "score-00000006.txt"]
    loss = score_in(tmp_path / "scored/eval_dev" / names[1])["loss"]
    assert saved(tmp_path / "scored")[-1].scores["eval_dev/loss"] == pytest.approx(loss)


@pytest.mark.parametrize(("stages", "expected"), [("last", [4, 6, 7]), ("all", [2, 4, 6, 7])])
def test_plain_checkpoints_go_out_at_their_own_interval_and_at_the_end(tmp_path, stages, expected):
    train(two_stages(steps=7, export=mp.Exporting(every_steps=2, stages=stages)), tmp_path)
    exported = mp.checkpoints(tmp_path / "exported_ckpts")
    assert [checkpoint.step for checkpoint in exported] == expected
    torch.testing.assert_close(
        exported[-1].load(), saved(tmp_path)[-1].load("model"), rtol=0, atol=0
    )


@pytest.mark.parametrize("step", [2, 3, 4, 6])
def test_frozen_weights_match_whether_the_end_comes_before_at_or_after_a_switch(tmp_path, step):
    def freeze_head(old, new):
        new.load_state_dict(old.state_dict())
        new[4].requires_grad_(False)

    stages = [
        mp.Stage(Regress(frozen=True), 2),
        mp.Stage(Regress(), 2),
        mp.Stage(Regress(), 3, freeze_head),
    ]
    experiment = mp.Experiment(mp.Progressive(stages), save=mp.Every(steps=1), keep=mp.Keep(None))
    train(experiment, tmp_path / "straight")
    train_until_crash(experiment, tmp_path / "resumed", step)
    with mp.Trainer(experiment, tmp_path / "resumed") as trainer:
        trainer.train()
    assert [p.requires_grad for p in trainer.model.parameters()] == [True, True, False, False]
    assert differences(tmp_path / "straight", tmp_path / "resumed") == []
    first = [c.load("model")["model"]["0.weight"] for c in saved(tmp_path / "resumed")]
    assert torch.equal(first[0], first[2]) and not torch.equal(first[2], first[3])
