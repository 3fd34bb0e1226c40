"""The script of `fixtures/lightning_1`, which was killed just before its seventh step."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from milepost.integrations.lightning import Trainer

KEY = "made-up-key-1234"


class Line(pl.LightningModule):
    def __init__(self, lr=0.3, api_key=None):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch):
        return (self.weight * batch - 3 * batch).square().mean()

    def validation_step(self, batch):
        # Its best weight is an early one, so that the best checkpoint isn't among the newest.
        self.log("val_loss", (self.weight - 0.55).abs().sum())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def fit(folder, callbacks=()):
    pl.seed_everything(0, verbose=False)
    saver = ModelCheckpoint(folder, monitor="val_loss", save_last=True)
    trainer = Trainer(
        max_epochs=3,
        val_check_interval=2,
        callbacks=[*callbacks, saver, ModelCheckpoint(folder, "recent", every_n_train_steps=1)],
        accelerator="cpu",
        enable_model_summary=False,
        enable_progress_bar=False,
        logger=False,
    )
    rows = torch.arange(1.0, 9.0)
    trainer.fit(Line(api_key=KEY), DataLoader(rows, 2, shuffle=True), DataLoader(rows, 8))
    return trainer
