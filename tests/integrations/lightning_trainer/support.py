"""A small project as Lightning's users write them, with dropout, batch norm and augmentation."""

import random
import re
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Accuracy, MetricCollection, Precision, Recall

import milepost as mp
from milepost.integrations.lightning import Trainer

QUIET = {
    "accelerator": "cpu",
    "enable_model_summary": False,
    "enable_progress_bar": False,
    "logger": False,
}


class Points(Dataset):
    def __init__(self, size=16, *, noise=0.1, seed=0):
        self.x = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
        self.noise, self.reads = noise, 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads += 1
        x = self.x[index]
        if self.noise:
            x = x + self.noise * (torch.randn(4) + np.random.rand() + random.random())
        return x, int(self.x[index].sum() > 0)


def loader(size=16, **settings):
    return DataLoader(Points(size), **{"batch_size": 4, "shuffle": True} | settings)


def validation(**settings):
    return DataLoader(Points(8, noise=0, seed=1), batch_size=4, **settings)


class Net(pl.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.ReLU(), nn.Linear(8, 2)
        )

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Measured(Net):
    """Its epochs' metrics steer its learning rate, so a lost one shows in the weights."""

    def __init__(self, lr=0.05):
        super().__init__(lr)
        self.accuracy = Accuracy("multiclass", num_classes=2)
        self.others = MetricCollection([Precision("binary"), Recall("binary")])

    def training_step(self, batch, index):
        guesses = self(batch[0]).argmax(1)
        self.accuracy(guesses, batch[1])
        self.others.update(guesses, batch[1])
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        self.log_dict(self.others, on_step=False, on_epoch=True)
        if index == 0:
            self.log(
                "first", batch[0].sum(), on_step=False, on_epoch=True, reduce_fx=max, sync_dist=True
            )
        return super().training_step(batch)

    def on_train_epoch_end(self):
        names = ("accuracy", "BinaryPrecision", "BinaryRecall", "first", "loss_epoch")
        self.net[0].bias.data += 0.01 * sum(self.trainer.callback_metrics[name] for name in names)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "loss"}}


class ByEpoch(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.5**n)]


class Crash(Exception):
    pass


class Act(pl.Callback):
    """Does something just before the batch of this number, counted over all epochs."""

    def __init__(self, batch, action=None):
        self.batch, self.action = batch, action

    def on_train_batch_start(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx == self.batch:
            if self.action is None:
                raise Crash
            self.action()


def fit(folder, *, kind=Trainer, module=Net, data=loader, val=validation, **settings):
    """One start of a script. Objects that have state are given as functions that make them."""
    pl.seed_everything(0, verbose=False)
    saving = settings.pop("saving", {"every_n_train_steps": 1})
    callbacks = [*settings.pop("callbacks", list)(), *settings.pop("also", [])]
    callbacks += [] if saving is None else [ModelCheckpoint(folder, **saving)]
    ckpt_path = settings.pop("ckpt_path", None)
    limit = {} if "max_steps" in settings else {"max_epochs": 3}
    trainer = kind(callbacks=callbacks, default_root_dir=folder, **QUIET | limit | settings)
    model, batches = module(), data()
    if isinstance(batches, pl.LightningDataModule):
        trainer.fit(model, batches, ckpt_path=ckpt_path)
    else:
        trainer.fit(model, batches, val and val(), ckpt_path=ckpt_path)
    return trainer


def crash(folder, batch, **settings):
    with pytest.raises(Crash):
        fit(folder, also=[Act(batch)], **settings)


def weights(trainer):
    return trainer.lightning_module.state_dict()


def assert_same(first, second):
    assert_close(first, second, rtol=0, atol=0)


def assert_ends_alike(first, second):
    assert (first.global_step, first.current_epoch) == (second.global_step, second.current_epoch)
    assert_same(weights(first), weights(second))
    assert_same(first.callback_metrics, second.callback_metrics)
    for ours, theirs in zip(first.optimizers, second.optimizers, strict=True):
        assert_same(ours.state_dict()["state"], theirs.state_dict()["state"])
        assert [g["lr"] for g in ours.param_groups] == [g["lr"] for g in theirs.param_groups]


def assert_resumes_exactly(folder, batches, **settings):
    """One run crashes before each of these batches in turn, and must end as an undisturbed one."""
    straight = fit(folder / "straight", **settings)
    for batch in batches:
        crash(folder / "broken", batch, **settings)
    resumed = fit(folder / "broken", **settings)
    assert resumed.ckpt_path
    assert_ends_alike(resumed, straight)
    return resumed


def steps(folder):
    return [checkpoint.step for checkpoint in mp.checkpoints(folder)]


def resumed_at(trainer):
    return int(re.findall(r"\d+", Path(trainer.ckpt_path).name)[-1])


def files_in(folder):
    found = (str(path.relative_to(folder)) for path in folder.rglob("*.ckpt"))
    return sorted(name for name in found if "attached." not in name)


def steady():
    """Without augmentation, whose random numbers differ from the stock trainer's."""
    return DataLoader(Points(noise=0), batch_size=4, shuffle=True)
