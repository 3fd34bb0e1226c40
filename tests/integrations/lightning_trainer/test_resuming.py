"""The same command ends bit for bit where an undisturbed run does."""

import os
import signal
from dataclasses import dataclass

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.trainer.connectors import signal_connector
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import milepost as mp
from milepost.integrations.lightning import Trainer
from tests.checkpoint.support import flip
from tests.integrations.lightning_trainer.support import (
    QUIET,
    Act,
    ByEpoch,
    Crash,
    Measured,
    Net,
    Points,
    assert_ends_alike,
    assert_resumes_exactly,
    assert_same,
    crash,
    fit,
    loader,
    resumed_at,
    steps,
    validation,
    weights,
)
from tests.support import command

pytestmark = pytest.mark.filterwarnings("ignore")
PLACES = (4, 7, 9)
"""Of 12 batches in 3 epochs: after an epoch's last batch, before one, and in mid-epoch."""


class Stream(IterableDataset):
    def __init__(self, size=16):
        self.points = Points(size)

    def __iter__(self):
        return (self.points[i] for i in torch.randperm(len(self.points)))


class Counter(IterableDataset):
    """Keeps its own position, and has no length."""

    given = 0

    def __iter__(self):
        while self.given < 16:
            self.given += 1
            yield Points(noise=0)[self.given - 1]
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class Pairs(Net):
    def training_step(self, batch):
        return sum(self.loss(each) for each in batch if each is not None)


class Manual(Net):
    """Has two optimizers, and the second accumulates over three batches."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        first, second = self.optimizers()
        first.zero_grad()
        self.manual_backward(self.loss(batch))
        first.step()
        if index % 3 == 2:
            second.step()
            second.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[n].parameters()) for n in (0, 4)]


class OneCycle(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), momentum=0.9)
        total = self.trainer.estimated_stepping_batches  # This makes the loaders early.
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Staged(Net):
    """Its epoch's hook changes what is saved, and what isn't."""

    scale = 1.0

    def on_train_epoch_start(self):
        self.scale = torch.rand(()).item()
        self.net[0].bias.data *= 0.5
        self.optimizers().param_groups[0]["lr"] *= 0.5
        if self.current_epoch == 1:
            self.net[4].requires_grad_(False)
            self.net[1].eval()

    def training_step(self, batch):
        return self.scale * super().training_step(batch)


class Hooked(Net):
    """Counts in a plain attribute, and leaves its frozen layer out of the checkpoint."""

    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)
        self.count = 0

    def training_step(self, batch):
        self.count += 1
        return super().training_step(batch) * self.count

    def on_save_checkpoint(self, checkpoint):
        checkpoint["count"] = self.count
        del checkpoint["state_dict"]["net.0.weight"]

    def on_load_checkpoint(self, checkpoint):
        self.count = checkpoint["count"]
        assert "net.0.weight" not in checkpoint["state_dict"]
        checkpoint["state_dict"]["net.0.weight"] = self.net[0].weight


class Compiled(Net):
    def __init__(self):
        super().__init__()
        self.net[0] = torch.compile(self.net[0], backend="eager")

    def on_load_checkpoint(self, checkpoint):
        assert "net.0._orig_mod.weight" in checkpoint["state_dict"]


class Growing(pl.LightningDataModule):
    """Draws new data for some epochs, and counts the batches that it has moved."""

    moved = 0

    def train_dataloader(self):
        seed = self.trainer.current_epoch + int(torch.randint(100, ()))
        return DataLoader(Points(seed=seed), batch_size=4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Points(8, noise=0, seed=self.trainer.current_epoch), batch_size=4)

    def on_after_batch_transfer(self, batch, _):
        self.moved += self.trainer.training
        return batch[0] + 0.01 * self.moved, batch[1]

    def state_dict(self):
        return {"moved": self.moved}

    def load_state_dict(self, state):
        self.moved = state["moved"]


class Curriculum(Growing):
    """Its samples depend on its state."""

    def train_dataloader(self):
        points = self.points = Points()
        points.x += 0.1 * self.moved
        return DataLoader(points, batch_size=4, shuffle=True)

    def val_dataloader(self):
        return validation()

    def on_after_batch_transfer(self, batch, _):
        self.moved += self.trainer.training
        if self.trainer.training:
            self.points.x = Points().x + 0.1 * self.moved
        return batch


@dataclass
class Tally:
    batches: int = 0


class Nudging(pl.Callback):
    def __init__(self):
        self.tally = Tally()

    def on_train_batch_end(self, trainer, module, *_):
        self.tally.batches += 1
        module.net[0].bias.data += 0.001 * self.tally.batches

    def state_dict(self):
        return {"tally": self.tally}

    def load_state_dict(self, state):
        self.tally = state["tally"]


def without_batch_norm():
    net = ByEpoch()
    del net.net[1]
    return net


class Finetuned(Net):
    def __init__(self):
        super().__init__()
        self.backbone = self.net[0]

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.05)


class Scaled(Trainer):
    def __init__(self, **settings):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**15, growth_interval=2)
        super().__init__(plugins=MixedPrecision("16-mixed", "cpu", scaler), **settings)


def averaging():
    if not hasattr(callbacks, "EMAWeightAveraging"):
        pytest.skip("Lightning has this callback from 2.6 on.")
    return callbacks.EMAWeightAveraging(decay=0.5)


def seeded():
    return loader(generator=torch.Generator().manual_seed(5))


def stateful(size=16):
    return StatefulDataLoader(Points(size), batch_size=4, shuffle=True)


CASES = {
    "no validation": {"val": None},
    "max_steps": {"max_steps": 14},
    "saves at epochs' ends": {"saving": {}},
    "saves for the best": {"saving": {"monitor": "val_loss"}, "val_check_interval": 2},
    "validation in mid-epoch": {"val_check_interval": 3, "check_val_every_n_epoch": None},
    "validation every other epoch": {"check_val_every_n_epoch": 2},
    "accumulation": {"accumulate_grad_batches": 3},
    "saves while accumulating": {
        "accumulate_grad_batches": 4,
        "val_check_interval": 3,
        "saving": {"monitor": "val_loss", "save_top_k": -1},
        "data": lambda: loader(24),
    },
    "changing accumulation": {
        "callbacks": lambda: [callbacks.GradientAccumulationScheduler({1: 2})]
    },
    "metrics and a plateau": {"module": Measured},
    "one cycle": {"module": OneCycle},
    "a schedule by epoch": {"module": ByEpoch},
    "manual optimization": {"module": Manual},
    "an epoch's hook": {"module": Staged},
    "the checkpoint's hooks": {"module": Hooked},
    "a compiled layer": {"module": Compiled},
    "a callback's state": {"callbacks": lambda: [Nudging()]},
    "averaged weights": {"callbacks": lambda: [averaging()]},
    "stochastic averaging": {
        "module": without_batch_norm,
        "callbacks": lambda: [callbacks.StochasticWeightAveraging(0.01, 2, device=None)],
    },
    "fine-tuning": {
        "module": Finetuned,
        "callbacks": lambda: [callbacks.BackboneFinetuning(1)],
    },
    "loss scaling": {"kind": Scaled},
    "bfloat16": {"precision": "bf16-mixed"},
    "float64": {"precision": "64-true", "module": Hooked},
    "overlap of all": {"overlap": "all"},
    "reloaded data": {"data": Growing, "reload_dataloaders_every_n_epochs": 2},
    "data that follows a datamodule's state": {"data": Curriculum},
    "a loader's generator": {"data": seeded},
    "limited batches": {"data": lambda: loader(40), "limit_train_batches": 4},
    "a stream": {"data": lambda: DataLoader(Stream(), batch_size=4)},
    "a stream for validation": {"val": lambda: DataLoader(Stream(8), batch_size=4)},
    "a stateful loader": {"data": stateful},
    "a stateful stream": {"data": lambda: StatefulDataLoader(Counter(), batch_size=4)},
    "our loader": {"data": lambda: mp.Loader(Points(), 4, shuffle=True)},
    "our loader, limited to half": {
        "data": lambda: mp.Loader(Points(32), 4, shuffle=True),
        "limit_train_batches": 4,
    },
    "our loader over a stream": {"data": lambda: mp.Loader(Stream(), 4, shuffle=True, buffer=5)},
    "our loader over a stream, limited to all": {
        "data": lambda: mp.Loader(Stream(), 4),
        "limit_train_batches": 4,
    },
    "our loader for part of the validation": {
        "val": lambda: mp.Loader(Points(20, noise=0), 4),
        "limit_val_batches": 2,
    },
    "a cycled loader": {"module": Pairs, "data": lambda: [loader(), loader(8)]},
    "a cycled stream": {
        "module": Pairs,
        "data": lambda: [loader(), DataLoader(Stream(12), batch_size=4)],
    },
    "a loader that ends first": {
        "module": Pairs,
        "data": lambda: CombinedLoader([loader(), loader(8), stateful(8)], "max_size"),
    },
}


@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_exact_with(case, tmp_path):
    assert_resumes_exactly(tmp_path, PLACES, **CASES[case])


def test_a_resume_is_exact_from_every_step(tmp_path):
    assert_resumes_exactly(tmp_path, range(1, 12))


def test_a_resume_is_exact_with_augmentation_in_workers_that_stay(tmp_path):
    workers = {"num_workers": 1, "persistent_workers": True}
    data = {"data": lambda: loader(**workers), "val": lambda: validation(**workers)}
    assert_resumes_exactly(tmp_path, (6, 8), **data)


def test_an_undisturbed_run_is_the_stock_trainers(tmp_path):
    settings = {"module": Measured, "data": lambda: DataLoader(Points(noise=0), 4, shuffle=True)}
    ours, stock = fit(tmp_path / "a", **settings), fit(tmp_path / "b", kind=pl.Trainer, **settings)
    assert_ends_alike(ours, stock)
    assert type(ours.train_dataloader) is DataLoader


def test_diff_finds_nothing_between_a_resumed_run_and_an_undisturbed_one(tmp_path):
    assert_resumes_exactly(tmp_path, (6,))
    assert (
        command("diff", *(tmp_path / n / "epoch=2-step=12.ckpt" for n in ("straight", "broken")))
        == 0
    )


def test_earlier_batches_arent_read_again(tmp_path):
    settings = {"data": lambda: loader(400), "max_epochs": 1, "saving": {"every_n_train_steps": 95}}
    crash(tmp_path, 95, **settings)
    assert fit(tmp_path, **settings).train_dataloader.dataset.reads == 400


def test_the_validation_that_was_due_at_the_saved_step_runs_once(tmp_path):
    ran = []
    note = callbacks.LambdaCallback(on_validation_end=lambda t, _: ran.append(t.global_step))
    settings = {"callbacks": lambda: [note], "val_check_interval": 2, "num_sanity_val_steps": 0}
    for batch in (2, 4):
        crash(tmp_path, batch, **settings)
    fit(tmp_path, **settings)
    assert ran == [2, 4, 6, 8, 10, 12]


def test_a_higher_limit_goes_on_as_if_it_had_been_set_from_the_start(tmp_path):
    fit(tmp_path / "longer", max_steps=6, saving={})
    assert_ends_alike(*(fit(tmp_path / n, max_steps=11, saving={}) for n in ("longer", "straight")))


@pytest.mark.parametrize("limit", [{}, {"max_steps": 6}])
def test_a_finished_run_trains_no_further_and_still_gets_its_last_hooks(limit, tmp_path, caplog):
    settings = {"callbacks": lambda: [averaging()], **limit}
    first = fit(tmp_path, **settings)
    saves = mp.checkpoints(tmp_path)
    assert_ends_alike(fit(tmp_path, **settings), first)
    assert mp.checkpoints(tmp_path) == saves
    assert "nothing was trained" in caplog.text


def test_early_stopping_keeps_its_patience_and_its_verdict(tmp_path):
    def stopper():
        return [callbacks.EarlyStopping("val_loss", min_delta=9, patience=2)]

    resumed = assert_resumes_exactly(tmp_path, (6, 9), callbacks=stopper, max_epochs=9)
    assert resumed.global_step == 12
    assert fit(tmp_path / "broken", callbacks=stopper, max_epochs=9).global_step == 12


def test_a_damaged_checkpoint_is_passed_over(tmp_path):
    settings = {"saving": {"every_n_train_steps": 2, "save_last": True}}
    crash(tmp_path / "broken", 7, **settings)
    for path in (tmp_path / "broken").glob("*.ckpt"):
        flip(path)
    resumed = fit(tmp_path / "broken", **settings)
    assert resumed_at(resumed) == 4
    assert_ends_alike(resumed, fit(tmp_path / "straight", **settings))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_saves_at_the_optimizers_next_step(number, tmp_path):
    settings, before = {"saving": {}, "accumulate_grad_batches": 2}, signal.getsignal(number)
    with pytest.raises(mp.Interrupted) as raised:
        fit(tmp_path / "broken", also=[Act(4, lambda: os.kill(os.getpid(), number))], **settings)
    assert (raised.value.code, steps(tmp_path / "broken")) == (128 + number, [2, 3])
    assert signal.getsignal(number) == before
    assert_ends_alike(*(fit(tmp_path / name, **settings) for name in ("broken", "straight")))


def test_under_slurm_a_warning_signal_saves_and_the_job_is_still_requeued(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(signal_connector, "call", commands.append)
    os.environ.update(SLURM_NTASKS="1", SLURM_JOB_ID="7", SLURM_JOB_NAME="job")
    os.environ.update(SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
    warn = Act(5, lambda: os.kill(os.getpid(), signal.SIGUSR1))
    with pytest.raises(mp.Interrupted):
        fit(tmp_path / "broken", also=[warn], saving={})
    assert commands == [["scontrol", "requeue", "7"]]
    resumed = fit(tmp_path / "broken", saving={})
    assert resumed_at(resumed) == 6
    assert_ends_alike(resumed, fit(tmp_path / "straight", saving={}))


@pytest.mark.parametrize("batch", [2, 4, 9])
def test_a_script_that_calls_fit_twice_resumes_within_either_call(batch, tmp_path):
    def script(folder, *also):
        pl.seed_everything(0, verbose=False)
        saver = callbacks.ModelCheckpoint(folder, every_n_train_steps=1)
        trainer, model = Trainer(callbacks=[*also, saver], max_epochs=1, **QUIET), Net()
        for epochs in (1, 3):
            trainer.fit_loop.max_epochs = epochs
            trainer.fit(model, DataLoader(Points(noise=0), 4, shuffle=True), validation())
        return trainer

    with pytest.raises(Crash):
        script(tmp_path / "broken", Act(batch))
    assert_ends_alike(script(tmp_path / "broken"), script(tmp_path / "straight"))


def test_a_test_between_two_fits_gets_the_first_ones_weights_after_a_crash_in_the_second(tmp_path):
    def script(folder, *also):
        pl.seed_everything(0, verbose=False)
        saver = callbacks.ModelCheckpoint(folder)
        trainer, model = Trainer(callbacks=[*also, saver], max_epochs=1, **QUIET), Net()
        trainer.fit(model, loader(), validation())
        scores = trainer.test(model, validation(), verbose=False)
        trainer.fit_loop.max_epochs = 5
        trainer.fit(model, loader(), validation())
        return scores

    with pytest.raises(Crash):
        script(tmp_path / "broken", Act(18))
    assert script(tmp_path / "broken") == script(tmp_path / "straight")


def test_a_rate_that_is_set_on_resuming_holds(tmp_path):
    class Slower(Staged):
        def on_train_start(self):
            if self.trainer.ckpt_path:
                self.trainer.optimizers[0].param_groups[0]["lr"] = 0.0

    crash(tmp_path, 2, module=Slower)
    saved = mp.checkpoints(tmp_path)[-1].load("model")["model"]
    assert_same(weights(fit(tmp_path, module=Slower))["net.0.weight"], saved["net.0.weight"])


def test_our_loader_validates_on_all_its_samples_after_the_sanity_check(tmp_path):
    points = Points(20, noise=0)
    fit(tmp_path, val=lambda: mp.Loader(points, 4), max_epochs=1, num_sanity_val_steps=2)
    assert points.reads == 2 * 4 + 20
