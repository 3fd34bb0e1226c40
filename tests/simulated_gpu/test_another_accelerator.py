"""The simulator as an accelerator that isn't CUDA and has no float64, as Apple's MPS."""

from dataclasses import dataclass, replace

import pytest
import torch

import milepost as mp
from tests.checkpoint.support import assert_same, copy_of, fine_tuning, resume, save
from tests.cuda.support import Average
from tests.simulated_gpu import KIND
from tests.support import differences, saved, train, train_until_crash
from tests.tasks import Regress

pytestmark = pytest.mark.skipif(KIND != "sim", reason="needs the simulator as another accelerator")


@dataclass(frozen=True)
class Counting(Regress):
    def loss(self, model, batch):
        loss = super().loss(model, batch).loss
        tokens = torch.full((), (1 << 24) + 1, device=loss.device)  # float32 would round it.
        each, weight = model(batch["x"]).flatten(), torch.ones((), device=loss.device)
        return mp.Output(loss, {"tokens": mp.Sum(tokens), "each": each, "pair": (loss, weight)})


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "clip_norm": 1.0}], ids=str)
def test_an_experiment_trains_resumes_exactly_and_is_scored(tmp_path, options):
    plan = {"save": mp.Every(steps=2), "ema_decay": 0.9, "log": mp.Logging(2)}
    experiment = mp.Experiment(Counting(norm=True, count=16), 6, **plan | options)
    with mp.Trainer(experiment, tmp_path / "straight") as trainer:
        tokens = trainer.train()["total/tokens"]
        assert next(trainer.model.parameters()).device == torch.device("sim", 0)
    assert tokens == 6 * experiment.accumulate * ((1 << 24) + 1)
    train_until_crash(experiment, tmp_path / "crashed", 4)
    torch.manual_seed(99)
    train(replace(experiment, eval=mp.Evaluation(every_steps=1)), tmp_path / "crashed")
    assert differences(tmp_path / "straight", tmp_path / "crashed") == []
    mp.RunnerManager(experiment, tmp_path / "straight").run("eval_dev")
    scores = [saved(tmp_path / run)[-1].scores["eval_dev/loss"] for run in ("straight", "crashed")]
    assert scores[0] == scores[1]


def test_each_rank_takes_a_device_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    with (
        torch.accelerator.device_index(0),
        mp.Trainer(mp.Experiment(Regress(), 1), tmp_path) as run,
    ):
        run.train()
        assert next(run.model.parameters()).device == torch.device("sim", 1)
        assert torch.accelerator.current_device_index() == 1


@pytest.mark.parametrize("overlap", ["auto", "all"])
def test_ones_own_loop_saves_with_plain_copies_and_gets_its_generator_back(tmp_path, overlap):
    def step():
        state["optimizer"].zero_grad()
        state["model"](torch.randn(4, 3, device="sim")).square().sum().backward()
        state["optimizer"].step()

    state = fine_tuning() | {"rng": mp.RNG(), "totals": {"loss": None}}
    state["model"].to("sim")
    with mp.Checkpointer(tmp_path, overlap=overlap) as saver:
        for number in range(4):
            step()
            state["totals"]["loss"] = torch.ones(1, device="sim")
            future = saver.save(number, state)
        step()
    expected, state["totals"]["loss"] = copy_of(state["model"]), None
    assert future.result().new_bytes < future.result().nbytes / 2
    assert resume(tmp_path, state) == 3 and state["totals"]["loss"].device.type == "sim"
    step()
    assert_same(copy_of(state["model"]), expected)


def test_float64_from_another_machine_comes_on_the_cpu_and_is_not_taken_for_damage(tmp_path):
    save(tmp_path, {"ema": Average(torch.ones(2, dtype=torch.float64))})
    average = Average(torch.zeros(2, device="sim"))
    assert resume(tmp_path, {"ema": average}) == 1
    assert_same(average.shadow, torch.ones(2, dtype=torch.float64))


@pytest.mark.filterwarnings("ignore")
def test_the_transformers_plug_in_resumes_exactly(tmp_path, monkeypatch):
    from tests.integrations.transformers_trainer.scripts import build, crash, finish, same_weights

    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "sim:0")
    settings = {"use_cpu": False, "num_train_epochs": 1, "optim": "adamw_torch"}
    straight = finish(build(tmp_path / "straight", **settings))
    assert straight.model.device.type == "sim"
    crash(build(tmp_path / "crashed", **settings), 3)
    assert same_weights(finish(build(tmp_path / "crashed", **settings)), straight)
