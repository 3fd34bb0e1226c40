"""What one step computes: accumulation, clipping, precision, compiling and averaging."""

from dataclasses import dataclass

import pytest
import torch

import milepost as mp
from tests.support import differences, saved, train, train_until_crash
from tests.tasks import Points, Regress

PLAIN = {"dropout": 0.0, "augment": False, "shuffle": False, "optimizer": "SGD", "schedule": "none"}


def weights(run, index=-1, part="model"):
    return saved(run)[index].load(part)[part]


@dataclass(frozen=True)
class Masked(Regress):
    """Its loss is a mean over some of the examples, as one over tokens is."""

    def loss(self, model, batch):
        errors = (model(batch["x"]) - batch["y"]).square()[batch["index"] % 3 == 0]
        return errors.mean(), torch.tensor(len(errors))


@pytest.mark.parametrize("kind", [Regress, Masked])
def test_unequal_batches_accumulate_to_one_large_batch(tmp_path, kind):
    parts = train(mp.Experiment(kind(count=10, batch=4, **PLAIN), 2, accumulate=3), tmp_path / "a")
    whole = train(mp.Experiment(kind(count=10, batch=10, **PLAIN), 2), tmp_path / "b")
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=1e-7)
    assert parts[1].metrics["loss"] == pytest.approx(whole[1].metrics["loss"])
    assert parts[1].metrics["num_samples_in_batch"] == (10, 1.0)
    torch.testing.assert_close(parts[0].per_example, whole[0].per_example)


@pytest.mark.parametrize("loss_scale", [None, 128])
def test_clipping_limits_the_true_gradients_norm(tmp_path, loss_scale):
    experiment = mp.Experiment(Regress(lr=1.0, **PLAIN), 1, clip_norm=0.01, loss_scale=loss_scale)
    (result,) = train(experiment, tmp_path)
    before, after = weights(tmp_path, 0), weights(tmp_path)
    moved = torch.cat([(after[key] - before[key]).flatten() for key in before]).norm()
    assert result.metrics["grad_norm"][0] > 0.1
    assert moved.item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("loss_scale", [None, "dynamic", 128, 256])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_each_precision_and_loss_scale_is_really_applied(tmp_path, precision, loss_scale):
    dtypes, scales, built = set(), [], []

    class Watched(Regress):
        def build_optimizer(self, model):
            built.append(super().build_optimizer(model))
            return built[-1]

        def loss(self, model, batch):
            output = model(batch["x"])
            dtypes.add(output.dtype)
            loss = 0.01 * (output.float() - batch["y"]).square().mean()
            loss.register_hook(lambda gradient: scales.append(gradient.item()))
            return loss

    experiment = mp.Experiment(Watched(), 5, precision=precision, loss_scale=loss_scale)
    with mp.Trainer(experiment, tmp_path) as trainer:
        assert trainer.train(5)["training_loss"] < 1
    is_dynamic = loss_scale == "dynamic" or (loss_scale is None and precision == "float16")
    assert dtypes == {getattr(torch, precision)}
    assert scales == [65536 if is_dynamic else loss_scale or 1] * 5
    assert trainer.optimizer is built[0]
    assert not torch.equal(weights(tmp_path, 0)["0.weight"], weights(tmp_path)["0.weight"])


@pytest.mark.parametrize("optimizer", ["AdamW", "two"])
def test_an_overflow_skips_the_step_and_the_lower_scale_survives_a_restart(tmp_path, optimizer):
    experiment = mp.Experiment(
        Regress(optimizer=optimizer), 8, precision="float16", clip_norm=1.0, save=mp.Every(steps=2)
    )
    train(experiment, tmp_path / "straight")
    train_until_crash(experiment, tmp_path / "resumed", 5)
    train(experiment, tmp_path / "resumed")
    assert saved(tmp_path / "resumed")[2].load("loss_scale")["loss_scale"]["scale"] < 65536
    assert all(value.isfinite().all() for value in weights(tmp_path / "resumed").values())
    assert differences(tmp_path / "straight", tmp_path / "resumed") == []


def test_a_compiled_model_resumes_exactly_under_its_plain_keys(tmp_path):
    kinds = set()

    class Watched(Regress):
        def loss(self, model, batch):
            kinds.add(type(model).__name__)
            return super().loss(model, batch)

    experiment = mp.Experiment(Watched(count=16), 4, compile="aot_eager", save=mp.Every(steps=2))
    train(experiment, tmp_path / "straight")
    train_until_crash(experiment, tmp_path / "resumed", 3)
    train(experiment, tmp_path / "resumed")
    assert kinds == {"OptimizedModule"}
    assert "0.weight" in weights(tmp_path / "resumed")
    assert differences(tmp_path / "straight", tmp_path / "resumed") == []


def test_the_average_ramps_up_to_its_decay_and_carries_the_buffers(tmp_path):
    every = {"save": mp.Every(steps=1), "keep": mp.Keep(last=None)}
    train(mp.Experiment(Regress(norm=True), 6, ema_decay=0.3, **every), tmp_path)
    expected = weights(tmp_path, 0)["0.weight"]
    for step, decay in enumerate([2 / 11, 3 / 12, 0.3, 0.3, 0.3, 0.3], 1):
        expected = decay * expected + (1 - decay) * weights(tmp_path, step)["0.weight"]
    averaged, model = weights(tmp_path, part="averaged"), weights(tmp_path)
    torch.testing.assert_close(averaged["0.weight"], expected, rtol=0, atol=1e-6)
    assert torch.equal(averaged["1.running_mean"], model["1.running_mean"])


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("loss", 1.0, "must give a tensor that has a gradient"),
        ("build_model", None, "must return an nn.Module"),
        ("build_optimizer", None, "must return optimizers"),
        ("build_data", 3, "Loader or an iterable"),
        ("build_data", torch.utils.data.Subset(Points(3), [0]), "wrap the dataset"),
        ("build_data", {"train": mp.Loader([1], 1)}, "must be one loader"),
        ("build_schedule", {"interval": "step"}, "must return schedulers"),
        ("build_optimizer", torch.optim.SGD([torch.ones(1)]), "trains none of the parameters"),
        ("loss", (torch.ones(1), {"a": 1}), r"mp\.Output\(loss, metrics\)"),
        ("extra_state", None, "must return a dict"),
        ("extra_state", {"model": {}}, "can't use the trainer's name"),
    ],
)
def test_a_method_that_returns_the_wrong_thing_is_named(tmp_path, method, result, message):
    task = type("Wrong", (Regress,), {method: lambda *_: result})()
    with pytest.raises(mp.UsageError, match=message):
        train(mp.Experiment(task, 1), tmp_path)
