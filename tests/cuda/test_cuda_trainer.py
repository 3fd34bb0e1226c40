"""The Trainer on a GPU."""

import math
import threading
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

import milepost as mp
from milepost.checkpoint.save.snapshot import Snapshot
from milepost.data.batches import to_device
from tests import simulated_gpu
from tests.checkpoint.support import assert_same
from tests.cuda.support import Average
from tests.support import differences, saved, saved_steps, train, train_until_crash
from tests.tasks import Points, Regress
from tests.trainer.stage.test_modes import Adapted, Moving
from tests.trainer.stage.test_optimizers import Thawing
from tests.waiting import PATIENCE


@pytest.mark.parametrize("overlap", ["none", "auto", "all"])
@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.usefixtures("_on_a_full_card_too")
def test_a_resumed_run_ends_bit_for_bit_where_an_undisturbed_one_does(tmp_path, overlap, precision):
    experiment = mp.Experiment(
        Regress(norm=True, count=16),
        steps=12,
        save=mp.Every(steps=3),
        overlap=overlap,
        precision=precision,
        ema_decay=0.9,
        deterministic=True,
        device="cuda",
    )
    for name, stretches in {"undisturbed": [12], "resumed": [5, 7]}.items():
        for steps in stretches:
            with mp.Trainer(experiment, tmp_path / name) as trainer:
                trainer.train(steps)
                assert next(trainer.model.parameters()).is_cuda
    ends = [mp.checkpoints(tmp_path / name / "train")[-1] for name in ("resumed", "undisturbed")]
    assert [end.step for end in ends] == [12, 12]
    assert_same(*(end.load("model", "optimizer", "rng") for end in ends))


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate": 2}, {"clip_norm": 1.0, "ema_decay": 0.9}, {"precision": "bfloat16"}],
    ids=str,
)
def test_the_host_never_waits_for_the_gpu_between_two_logs(tmp_path, options):
    watched = []

    def forbid_waiting_from_step_11_to_19(result):
        if torch.cuda.get_sync_debug_mode():
            watched.append(result.step)
        torch.cuda.set_sync_debug_mode("error" if 11 <= result.step < 19 else "default")

    experiment = mp.Experiment(Regress(), steps=20, log=mp.Logging(10), device="cuda", **options)
    try:
        with mp.Trainer(experiment, tmp_path, hooks=[forbid_waiting_from_step_11_to_19]) as trainer:
            trainer.train()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert watched == [*range(12, 20)]


@pytest.mark.parametrize(
    "task", [Adapted(), Moving(), Thawing(schedule="lambda")], ids=["merging", "modes", "thawing"]
)
def test_evaluating_and_resuming_change_nothing_on_a_gpu(tmp_path, task):
    plain = mp.Experiment(task, 7, save=mp.Every(steps=2), deterministic=True, device="cuda")
    scored = replace(plain, eval=mp.Evaluation(every_steps=1, device="cuda"))
    train(plain, tmp_path / "plain")
    train_until_crash(scored, tmp_path / "scored", 5)
    train(scored, tmp_path / "scored")
    assert differences(tmp_path / "plain", tmp_path / "scored") == []
    mp.RunnerManager(plain, tmp_path / "plain").run("eval_dev")
    losses = [saved(tmp_path / run)[-1].scores["eval_dev/loss"] for run in ("plain", "scored")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


class Averaging(Regress):
    average = Average()

    def build_model(self):
        self.average.shadow = torch.zeros(self.width, 4, device=mp.context().device)
        return super().build_model()

    def extra_state(self):
        return {"average": self.average}

    def loss(self, model, batch):
        if model.training:
            self.average.shadow.lerp_(model[0].weight.detach(), 0.1)
        return super().loss(model, batch).loss + (self.average.shadow - model[0].weight).mean()


def test_a_users_object_gets_its_tensors_on_the_device_of_each_job(tmp_path):
    experiment = mp.Experiment(Averaging(), 6, eval=mp.Evaluation(device="cpu"))
    train(experiment, tmp_path / "straight")
    for _ in range(2):
        train(experiment, tmp_path / "resumed", 3)
    assert Averaging.average.shadow.is_cuda
    assert differences(tmp_path / "straight", tmp_path / "resumed") == []
    mp.RunnerManager(experiment, tmp_path / "resumed").run("eval_dev")
    assert Averaging.average.shadow.is_cpu and Averaging.average.shadow.any()


def test_a_reused_loss_tensor_is_read_as_it_was_at_each_step(tmp_path):
    static, values = torch.zeros((), device="cuda"), iter([1, 3, 1, math.nan, 1, 1])

    class Replaying(Regress):
        def train_step(self, model, optimizer, batch):
            return static.fill_(next(values))

    experiment = mp.Experiment(Replaying(schedule=""), steps=6, log=mp.Logging(5))
    results = train(experiment, tmp_path, 2)
    assert [result.metrics["loss"].value.item() for result in results] == [1, 3]
    with pytest.raises(mp.DivergedError, match="nan"):
        train(experiment, tmp_path)


def test_a_reused_column_is_read_as_it_was_at_each_micro_batch(tmp_path):
    static = torch.zeros(1, device="cuda")

    class Replaying(Regress):
        def loss(self, model, batch):
            return mp.Output(super().loss(model, batch).loss, per_example={"n": static.add_(1)})

    [result] = train(mp.Experiment(Replaying(), steps=1, accumulate=2), tmp_path)
    assert result.per_example["n"].tolist() == [1, 2]


def with_positions(samples):
    return default_collate(samples), torch.arange(4).expand(len(samples), 4)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_may_hold_an_expanded_tensor_and_stays_a_tuple(tmp_path, workers):
    class Positioned(Regress):
        def build_data(self, split):
            return mp.Loader(Points(8), 4, collate=with_positions, workers=workers)

        def loss(self, model, batch):
            assert type(batch) is tuple and batch[1].tolist() == [[0, 1, 2, 3]] * 4
            return super().loss(model, batch[0])

    assert len(train(mp.Experiment(Positioned(), steps=2), tmp_path)) == 2
    assert next(iter(Positioned().build_data("train")))[1].is_pinned() == bool(workers)


def test_large_batches_arrive_whole_on_another_stream(monkeypatch):
    used, enter = [], torch.cuda.stream
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: used.append(stream) or enter(stream))
    batches = (torch.full((1 << 19,), float(number)) for number in range(4))
    means = [to_device(batch, torch.device("cuda")).mean() for batch in batches]
    assert len(used) == 4 and torch.cuda.current_stream() not in used
    assert torch.stack(means).tolist() == [0, 1, 2, 3]


class WithCudnnsDropout(nn.LSTM):
    """Draws as cuDNN does: from a generator of its own, seeded after torch's has been set."""

    own = None

    def forward(self, inputs):
        if WithCudnnsDropout.own is None:
            seed = torch.empty((), dtype=torch.int64, device=inputs.device).random_().item()
            WithCudnnsDropout.own = torch.Generator().manual_seed(seed)
        mask = torch.rand(inputs.shape, generator=self.own).to(inputs.device)
        return (inputs * mask) @ self.weight_ih_l0[:4], None


@pytest.mark.parametrize("kind", [WithCudnnsDropout] if simulated_gpu.KIND else [nn.LSTM])
def test_an_rnns_dropout_resumes_exactly(tmp_path, monkeypatch, kind):
    class Recurrent(Regress):
        def build_model(self):
            return kind(4, 4, num_layers=2, dropout=0.5)

        def loss(self, model, batch):
            return model(batch["x"])[0].square().mean()

    def set_and_forget(*arguments, set_state=torch.cuda.set_rng_state):
        WithCudnnsDropout.own = None
        set_state(*arguments)

    monkeypatch.setattr(torch.cuda, "set_rng_state", set_and_forget)
    experiment = mp.Experiment(Recurrent(), 6, save=mp.Every(steps=2), deterministic=True)
    train(experiment, tmp_path / "straight")
    train_until_crash(experiment, tmp_path / "crashed", 4)
    with mp.Trainer(experiment, tmp_path / "crashed") as trainer:
        trainer.train()
    assert differences(tmp_path / "straight", tmp_path / "crashed") == []
    assert not trainer.model._forward_pre_hooks  # With one, it couldn't be scripted.


@pytest.mark.usefixtures("_racing_on_purpose")
def test_a_task_that_writes_moments_in_its_loss_trains_on_and_saves_whole_steps(
    tmp_path, monkeypatch
):
    optimizers, moments, has_written = [], {}, threading.Event()

    class Resetting(Regress):
        def build_optimizer(self, model):
            optimizers.append(torch.optim.Adam(model.parameters()))
            return optimizers[-1]

        def loss(self, model, batch):
            for slots in optimizers[-1].state.values():
                slots["exp_avg"].data.zero_()
            has_written.set()
            return super().loss(model, batch)

        def on_step(self, result):
            moments[result.step] = [s["exp_avg"].clone() for s in optimizers[-1].state.values()]
            if result.step == 4:
                has_written.clear()
            if result.step == 5:
                trainer._cycle.writer._join()

    complete = Snapshot.complete
    monkeypatch.setattr(Snapshot, "complete", lambda s: has_written.wait(PATIENCE) and complete(s))
    experiment = mp.Experiment(Resetting(), 10, save=mp.Every(steps=4), keep=mp.Keep(last=None))
    with mp.Trainer(experiment, tmp_path) as trainer:
        trainer.train()
    assert saved_steps(tmp_path) in ([0, 5, 8, 10], [0, 6, 8, 10])
    for checkpoint in saved(tmp_path)[1:]:
        slots = checkpoint.load("optimizer")["optimizer"]["state"].values()
        assert_same([slot["exp_avg"] for slot in slots], moments[checkpoint.step])


def test_a_micro_batch_with_nothing_to_learn_from_is_left_out(tmp_path):
    class Masked(Regress):
        def loss(self, model, batch):
            mask = batch["index"] > 3
            return (model(batch["x"])[:, 0] * mask).sum() / mask.sum(), mask.sum()

    [result] = train(mp.Experiment(Masked(shuffle=False), 1, accumulate=2), tmp_path)
    assert result.metrics["grad_norm"].value.isfinite()


def test_a_packed_sequence_keeps_its_sizes_on_the_host():
    batch = {"words": nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])}
    moved = to_device(batch, torch.device("cuda"))["words"]
    assert moved.data.is_cuda and moved.batch_sizes.is_cpu
