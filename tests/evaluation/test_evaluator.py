import logging
import os
import signal
import threading
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import milepost as mp
from tests.checkpoint.support import flip
from tests.support import exit_code, fork, scalars
from tests.waiting import wait_until

GENERATOR = torch.Generator().manual_seed(0)
INPUTS = torch.randn(1000, 32, generator=GENERATOR)
LABELS = torch.randint(10, (1000,), generator=GENERATOR)
DATA = DataLoader(TensorDataset(INPUTS, LABELS), 32)


class Dense(nn.Module):
    def __init__(self, lazy=False):
        super().__init__()
        self.dense = nn.LazyLinear(10) if lazy else nn.Linear(32, 10)

    def forward(self, inputs):
        return self.dense(inputs)


def sequential(lazy=False):
    return nn.Sequential(nn.LazyLinear(10) if lazy else nn.Linear(32, 10))


def measure(model, batch):
    logits = model(batch[0])
    return {
        "loss": F.cross_entropy(logits, batch[1]),
        "right": {"share": logits.argmax(1) == batch[1]},
        "seen": mp.Sum(len(logits)),
    }


def train_one_epoch(directory, model, with_optimizer=True):
    optimizer = torch.optim.Adam(model.parameters())
    for batch in DATA:
        optimizer.zero_grad()
        measure(model, batch)["loss"].backward()
        optimizer.step()
    with mp.Checkpointer(directory) as saver:
        saver.save(
            len(DATA), {"model": model} | ({"optimizer": optimizer} if with_optimizer else {})
        )
    return model


def save_steps(directory, steps):
    with mp.Checkpointer(directory, keep=mp.Keep(last=None)) as saver:
        for step in steps:
            saver.save(step, {"model": Dense()})


def evaluated(directory, model=None, data=DATA, **options):
    evaluator = mp.SidecarEvaluator(
        model or Dense(), data, directory, **{"evaluate": measure} | options
    )
    evaluator.start()
    return evaluator


@pytest.mark.parametrize("with_optimizer", [True, False])
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("build", [Dense, sequential])
def test_it_takes_the_weights_and_the_step_and_never_the_optimizer(
    tmp_path, build, lazy, with_optimizer
):
    trained = train_one_epoch(tmp_path, build(), with_optimizer)
    for file in tmp_path.glob("*/optimizer.*"):
        file.write_bytes(b"unreadable")
    evaluator = evaluated(tmp_path, build(lazy), max_evaluations=1)
    assert evaluator.step == 32
    torch.testing.assert_close(evaluator.model.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_means_are_exact_and_reach_events_the_log_callbacks_and_the_checkpoint(tmp_path, caplog):
    caplog.set_level(logging.INFO, "milepost")
    logits, calls = train_one_epoch(tmp_path / "ckpts", Dense())(INPUTS), []
    expected = {
        "loss": F.cross_entropy(logits, LABELS).item(),
        "right/share": (logits.argmax(1) == LABELS).sum().item() / 1000,
        "seen": 1000,
    }
    evaluated(tmp_path / "ckpts", log_dir=tmp_path, callbacks=[lambda *call: calls.append(call)])
    assert calls == [(32, pytest.approx(expected))]
    assert scalars(tmp_path / "validation") == {
        f"evaluation_{name}_vs_iterations": [(32, pytest.approx(value))]
        for name, value in expected.items()
    }
    (line,) = [message for message in caplog.messages if "End of evaluation" in message]
    assert all(f"{name}={value:.6g}" in line for name, value in calls[0][1].items())
    assert mp.checkpoints(tmp_path / "ckpts")[0].scores["eval/seen"] == 1000


@pytest.mark.parametrize("followed", ["train", "mirror"])
def test_events_lose_the_steps_that_a_loop_has_gone_back_before(tmp_path, followed):
    def train(steps, back_to=None):
        with mp.Checkpointer(tmp_path / "train", mirror=tmp_path / "mirror") as saver:
            saver.resume({"model": Dense()}, step=back_to)
            for step in steps:
                saver.save(step, {"model": Dense()})
        evaluated(tmp_path / followed, log_dir=tmp_path, all_checkpoints=True)
        points = scalars(tmp_path / "validation")["evaluation_loss_vs_iterations"]
        return [step for step, _ in points]

    assert (train([10]), train([20])) == ([10], [10, 20])
    assert train([15], back_to=10) == [10, 15]


@pytest.mark.parametrize(
    "make", [lambda: iter(DATA), lambda: mp.Loader(DATA.dataset, 32, shuffle=True)]
)
def test_each_evaluation_takes_the_same_limited_batches_and_randomness(tmp_path, make):
    save_steps(tmp_path, [1, 2, 3])
    calls = []
    evaluated(
        tmp_path,
        data=make(),
        evaluate=lambda _, batch: {
            "sum": mp.Sum(batch[0] + torch.rand(())),
            "n": mp.Sum(len(batch[0])),
        },
        steps=3,
        all_checkpoints=True,
        max_evaluations=2,
        callbacks=[lambda *call: calls.append(call)],
    )
    assert calls == [(1, calls[0][1]), (2, calls[0][1])]
    assert calls[0][1]["n"] == 96


@pytest.mark.slow
def test_whole_set_metrics_start_afresh_for_each_checkpoint(tmp_path):
    # It takes seconds, which collecting this module would cost each process.
    from torchmetrics.classification import BinaryAUROC, MulticlassRecall

    class Median:
        def __init__(self):
            self.values = []

        def update(self, values):
            self.values += values.tolist()

        def compute(self):
            return {"value": sorted(self.values)[len(self.values) // 2], "count": len(self.values)}

    def evaluate(model, batch):
        logits = model(batch[0])
        return {
            "auc": (logits[:, 0].sigmoid(), batch[1] == 0),
            "median": batch[1],
            "recall": (logits, batch[1]),
        }

    save_steps(tmp_path, [1, 2])
    metrics = {
        "auc": BinaryAUROC(),
        "median": Median(),
        "recall": MulticlassRecall(10, average=None),
    }
    evaluator = evaluated(tmp_path, evaluate=evaluate, metrics=metrics, all_checkpoints=True)
    whole = BinaryAUROC()(evaluator.model(INPUTS)[:, 0].sigmoid(), LABELS == 0).item()
    assert evaluator.results["auc"] == pytest.approx(whole)
    assert evaluator.results["median/count"] == 1000
    assert "recall/9" in evaluator.results


def test_a_bare_file_is_scored_once_its_step_is_given(tmp_path):
    weights = Dense().state_dict()
    save_file(weights, tmp_path / "w.safetensors")
    with pytest.raises(mp.UsageError, match=r"step can't be loaded.*step=N"):
        evaluated(tmp_path / "w.safetensors")
    evaluator = evaluated(tmp_path / "w.safetensors", Dense(lazy=True), step=7)
    assert evaluator.step == 7
    torch.testing.assert_close(evaluator.model.state_dict(), weights)


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"other": torch.ones(1)}, "^Nothing to load"),
        ({"dense.bias": torch.ones(10)}, "dense.weight is here but not there"),
        (
            {"dense.bias": torch.ones(9), "dense.weight": torch.ones(10, 32)},
            r"dense.bias is \[9\] there",
        ),
    ],
)
def test_weights_that_do_not_fit_are_named_and_never_scored(tmp_path, weights, message, as_file):
    save_file(weights, tmp_path / "w.safetensors")
    with mp.Checkpointer(tmp_path) as saver:
        saver.save(1, {"model": weights})
    with pytest.raises(mp.MismatchError, match=message):
        source = tmp_path / "w.safetensors" if as_file else tmp_path
        evaluated(source, step=1, evaluate=lambda *_: pytest.fail("It was scored."))


@pytest.mark.parametrize("state", [{"optimizer": {"lr": 1}}, {"model": Dense(lazy=True)}])
def test_a_checkpoint_without_weights_has_nothing_to_load(tmp_path, state):
    with mp.Checkpointer(tmp_path) as saver:
        saver.save(1, state)
    with pytest.raises(mp.MismatchError, match=r"^Nothing to load"):
        evaluated(tmp_path, Dense(lazy=True))


@pytest.mark.parametrize("name", ["eval", "other"])
def test_a_damaged_checkpoint_is_an_error_only_for_the_scorer_that_ranks(tmp_path, name):
    with mp.Checkpointer(tmp_path, keep=mp.Keep(best=1, metric="eval/loss")) as saver:
        for step in (1, 2, 3):
            saver.save(step, {"model": Dense()})
    flip(next(tmp_path.glob("ckpt-00000002/*.safetensors")))
    with pytest.raises(mp.DamagedError, match="00000002") if name == "eval" else nullcontext():
        evaluated(tmp_path, name=name, all_checkpoints=True)
    assert [c.step for c in mp.checkpoints(tmp_path) if f"{name}/loss" in c.scores] == [1, 3]


def test_it_may_start_first_and_ends_with_the_run(tmp_path, caplog):
    caplog.set_level(logging.INFO, "milepost")
    steps = []
    options = {"all_checkpoints": True, "callbacks": [lambda step, _: steps.append(step)]}
    sidecar = threading.Thread(
        target=evaluated, args=[tmp_path / "new"], kwargs=options, daemon=True
    )
    sidecar.start()
    wait_until(lambda: "no trainer has started yet" in caplog.text)
    save_steps(tmp_path / "new", [1, 2, 3])
    wait_until(lambda: not sidecar.is_alive())
    assert steps == [1, 2, 3]


def save_and_die(directory):
    saver = mp.Checkpointer(directory)
    saver.save(1, {"model": Dense()}).result()
    os.kill(os.getpid(), signal.SIGKILL)


def test_it_notices_a_dead_trainer_and_can_time_out(tmp_path):
    assert exit_code(fork(save_and_die, tmp_path)) == -signal.SIGKILL
    with pytest.raises(mp.MilepostError, match=r"No new checkpoint.*has died"):
        evaluated(tmp_path, timeout=0.01)
    assert "eval/loss" in mp.checkpoints(tmp_path)[0].scores
