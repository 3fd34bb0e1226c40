"""An ordinary Lightning script, in which only the Trainer's import has been changed.

    python examples/lightning_trainer.py TEXT_FILE runs/bytes [STEPS]

It learns to predict a text's next byte. Kill it anywhere, and the same command resumes. It ends by
writing a little with the best model.
"""

import sys

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader

from milepost import read_text
from milepost.integrations.lightning import Trainer  # Was: from lightning import Trainer

CONTEXT = 64


class NextByte(pl.LightningModule):
    def __init__(self, width: int = 128, lr: float = 3e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.embedding = nn.Sequential(nn.Embedding(256, width), nn.Dropout(0.1))
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.gru(self.embedding(tokens))[0])

    def loss(self, rows: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self(rows[:, :-1]).transpose(1, 2), rows[:, 1:])

    def training_step(self, rows: Tensor) -> Tensor:
        self.log("loss", loss := self.loss(rows), prog_bar=True)
        return loss

    def validation_step(self, rows: Tensor) -> None:
        self.log("val_loss", self.loss(rows), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


def main(text: str, folder: str, steps: str = "1000") -> None:
    pl.seed_everything(0)
    data = read_text(text).encode()
    if len(data) < 10 * CONTEXT:
        sys.exit(f"{text} is too short: it has {len(data)} bytes, and needs {10 * CONTEXT}.")
    rows = torch.tensor(list(data)).unfold(0, CONTEXT, CONTEXT)
    held_out = min(256, len(rows) // 10)
    saver = ModelCheckpoint(folder, monitor="val_loss", save_last=True)
    trainer = Trainer(
        max_steps=int(steps),
        val_check_interval=max(1, int(steps) // 10),
        check_val_every_n_epoch=None,
        callbacks=[saver, EarlyStopping("val_loss")],
        default_root_dir=folder,
    )
    training = DataLoader(rows[:-held_out], batch_size=16, shuffle=True)
    trainer.fit(NextByte(), training, DataLoader(rows[-held_out:], batch_size=64))

    if trainer.is_global_zero:
        best = NextByte.load_from_checkpoint(saver.best_model_path, map_location="cpu").eval()
        tokens = rows[-1:, :16]
        for _ in range(100):
            tokens = torch.cat([tokens, best(tokens)[:, -1].softmax(1).multinomial(1)], 1)
        print(bytes(tokens[0].tolist()).decode(errors="replace"))


if __name__ == "__main__":
    main(*sys.argv[1:])
