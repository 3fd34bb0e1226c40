import json
from dataclasses import dataclass, replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import milepost as mp
from tests.support import Crash, differences, saved, saved_steps, scalars, train
from tests.tasks import Regress


class Classify(mp.Task):
    def build_model(self):
        return nn.Linear(1000, 10)

    def build_optimizer(self, model):
        return torch.optim.RMSprop(model.parameters(), lr=0.01)

    def build_data(self, split):
        pairs = torch.utils.data.TensorDataset(torch.randn(64, 1000), torch.randint(10, (64,)))
        return mp.Loader(pairs, 32, seed_samples=False)

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])


class Saves(list):
    def after_save(self, step, checkpoint):
        self.append(step)


@pytest.fixture(scope="module")
def classified(tmp_path_factory):
    run, saves = tmp_path_factory.mktemp("run"), Saves()
    experiment = mp.Experiment(Classify(), 100, save=mp.Every(steps=5), keep=mp.Keep(last=10))
    with mp.Trainer(experiment, run, listeners=[saves]) as trainer:
        trainer.train()
    return run, trainer, saves


def test_it_saves_at_step_0_and_at_each_interval_and_keeps_the_last(classified):
    run, trainer, saves = classified
    assert saves == list(range(0, 101, 5))
    assert saved_steps(run) == list(range(55, 101, 5))
    metrics = trainer.checkpoint_metrics
    assert (metrics.blocked.count, metrics.written.count) == (21, 21)
    assert metrics.training_time_saved > 0


def test_the_stock_reader_opens_the_weights(classified):
    run, trainer, _ = classified
    (file,) = saved(run)[-1].path.glob("model.*.safetensors")
    torch.testing.assert_close(load_file(file), dict(trainer.model.state_dict()), rtol=0, atol=0)


def test_losses_and_checkpoint_metrics_reach_tensorboard_and_the_log(classified):
    folder = classified[0] / "train"
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    events = scalars(folder)
    assert [row["step"] for row in rows] == [20, 40, 60, 80, 100]
    assert events["loss"] == [(row["step"], pytest.approx(row["loss"])) for row in rows]
    assert events["checkpoint/saves"][-1] == (100, 21) and rows[-1]["checkpoint/saves"] == 21
    assert rows[-1]["checkpoint/training_time_saved"] > 0


def test_a_last_step_off_the_interval_is_saved_too(tmp_path):
    train(mp.Experiment(Regress(), 7, save=mp.Every(steps=5)), tmp_path)
    assert saved_steps(tmp_path) == [0, 5, 7]


def test_a_clean_exit_and_save_save_and_an_exception_does_not(tmp_path):
    experiment = mp.Experiment(Regress(), 10)
    with mp.Trainer(experiment, tmp_path) as trainer:
        trainer.train(2)
        assert trainer.save().step == 2
        trainer.train(1)
    with pytest.raises(Crash), mp.Trainer(experiment, tmp_path) as trainer:
        trainer.train(1)
        raise Crash
    assert saved_steps(tmp_path) == [0, 2, 3]


def test_a_step_that_fails_midway_is_never_saved_or_built_on(tmp_path):
    failures = [Crash()]

    class Flaky(Regress):
        def loss(self, model, batch):
            if trainer.step == 3 and failures:
                raise failures.pop()
            return super().loss(model, batch)

    experiment = mp.Experiment(Flaky(), 6, save=mp.Every(steps=2))
    for run in ("failed", "straight"):
        with mp.Trainer(experiment, tmp_path / run) as trainer:
            if failures:
                with pytest.raises(Crash):
                    trainer.train()
            trainer.train()
    assert differences(tmp_path / "failed", tmp_path / "straight") == []


def test_the_callers_randomness_and_the_trainings_leave_each_other_alone(tmp_path):
    experiment = mp.Experiment(Regress(), 4)
    train(experiment, tmp_path / "straight")
    expected = torch.rand(4, generator=torch.Generator().manual_seed(5)).tolist()
    torch.manual_seed(5)
    with mp.Trainer(experiment, tmp_path / "mixed") as trainer:
        for value in expected:
            trainer.train(1)
            assert torch.rand(1).item() == value
    assert differences(tmp_path / "mixed", tmp_path / "straight") == []


def test_a_second_trainer_is_refused_and_changes_nothing(tmp_path):
    with mp.Trainer(mp.Experiment(Regress(), 4), tmp_path):
        before = (tmp_path / "run.json").read_bytes()
        with pytest.raises(mp.LockedError, match="being written by process"):
            mp.Trainer(mp.Experiment(Regress(), 9), tmp_path)
        assert (tmp_path / "run.json").read_bytes() == before


def test_no_checkpoint_mixes_steps_where_the_forward_pass_writes_through_data(tmp_path):
    class Writing(Regress):
        def loss(self, model, batch):
            model[0].weight.data.add_(1)
            return super().loss(model, batch)

    seen = {}
    experiment = mp.Experiment(Writing(width=20000), 8, save=mp.Every(steps=1), keep=mp.Keep(None))
    hooks = [lambda result: seen.update({result.step: trainer.model[0].weight.detach().clone()})]
    with mp.Trainer(experiment, tmp_path, hooks=hooks) as trainer:
        trainer.train()
    for checkpoint in saved(tmp_path)[1:]:
        assert torch.equal(checkpoint.load("model")["model"]["0.weight"], seen[checkpoint.step])


class Line(nn.Module):
    def __init__(self):
        super().__init__()
        self.m, self.b = nn.Parameter(torch.tensor(0.8)), nn.Parameter(torch.tensor(0.8))
        self.results = []

    def on_step(self, result):
        self.results.append(result)


def test_the_task_the_model_and_each_hook_hear_of_every_step(tmp_path):
    heard = {"task": [], "first": [], "second": []}

    def batch(i):
        return torch.arange(4.0 * i, 4.0 * i + 4).view(2, 2)

    class Fit(mp.Task):
        def build_model(self):
            return Line()

        def build_optimizer(self, model):
            return torch.optim.Adam(model.parameters(), lr=0.025, eps=1e-6)

        def build_data(self, split):
            return map(batch, range(1000))

        def loss(self, model, batch):
            error = model.m * batch.sum(1) + model.b - batch.sum(0)
            return mp.Output(error.square().sum(), per_example={"input": batch})

        def on_step(self, result):
            heard["task"].append(result)

    hooks = [heard["first"].append, heard["second"].append]
    with mp.Trainer(mp.Experiment(Fit(), 100), tmp_path, hooks=hooks) as trainer:
        trainer.train()
    for results in (*heard.values(), trainer.model.results):
        assert [result.step for result in results] == list(range(1, 101))
        for index, result in enumerate(results):
            assert result.metrics["num_samples_in_batch"] == (2, 1.0)
            assert result.metrics["loss"][1] == 2
            assert torch.equal(result.per_example["input"], batch(index))
    assert abs(trainer.model.m.item() - 1) < 0.1 and abs(trainer.model.b.item()) <= 10


def test_builders_see_the_jobs_context_and_loaders_take_its_seed(tmp_path):
    contexts = []

    class Curious(Regress):
        def build_data(self, split):
            contexts.append(mp.context())
            return super().build_data(split)

    with mp.Trainer(mp.Experiment(Curious(), 1, seed=7, device="cpu"), tmp_path) as trainer:
        assert trainer.train_data.seed == 7
    assert vars(contexts[0]) == {
        "rank": 0,
        "world_size": 1,
        "device": torch.device("cpu"),
        "seed": 7,
    }


def test_the_thread_count_is_kept_for_a_resume_and_deterministic_kernels_are_turned_on(tmp_path):
    seen = []
    hooks = [
        lambda _: seen.append(
            (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled())
        )
    ]
    experiment = mp.Experiment(Regress(), 2, deterministic=True)
    for threads in (2, 1):
        torch.set_num_threads(threads)
        with mp.Trainer(experiment, tmp_path, hooks=hooks) as trainer:
            trainer.train(1)
    assert seen == [(2, True), (2, True)]
    assert (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()) == (1, False)


@dataclass(frozen=True)
class Gan(Regress):
    def build_model(self):
        return nn.ModuleDict({"maker": nn.Linear(2, 4), "judge": nn.Linear(4, 1)})

    def build_optimizer(self, model):
        return {name: torch.optim.Adam(part.parameters(), 0.01) for name, part in model.items()}

    def build_schedule(self, optimizer, steps):
        return None

    def train_step(self, model, optimizer, batch):
        fake = model["maker"](torch.randn(len(batch["x"]), 2))
        losses = {}
        for name in ("judge", "maker"):
            loss = F.softplus(-model["judge"](fake if name == "maker" else batch["x"])).mean()
            if name == "judge":
                loss = loss + F.softplus(model["judge"](fake.detach())).mean()
            optimizer[name].zero_grad()
            loss.backward()
            optimizer[name].step()
            losses[name] = loss
        return losses


def test_train_step_takes_over_and_extra_state_is_resumed(tmp_path):
    def run(name, *lengths):
        for length in lengths:
            counts = {"steps": 0}

            class Counted(Gan):
                def on_step(self, result, counts=counts):
                    counts["steps"] += 1

                def extra_state(self, counts=counts):
                    return {"counts": counts}

            results = train(mp.Experiment(Counted(), 6, overlap="all"), tmp_path / name, length)
        return counts, results

    counts, results = run("resumed", 2, 4)
    run("straight", 6)
    assert counts == {"steps": 6}
    assert {"judge", "maker"} < results[0].metrics.keys()
    assert differences(tmp_path / "resumed", tmp_path / "straight") == []
    first, last = (c.load("model")["model"] for c in saved(tmp_path / "straight"))
    assert not any(torch.equal(first[key], last[key]) for key in first)


def test_options_that_train_step_would_bypass_are_refused():
    with pytest.raises(mp.UsageError, match="takes over the whole step"):
        replace(mp.Experiment(Gan(), 1), accumulate=2)
