"""Scripts that know nothing of Milepost: `python FILE HOST FOLDER [STEP TO BE KILLED AT]`."""

import os
import signal
import sys
import time
from pathlib import Path

import torch

host, folder, *last = sys.argv[1:]
torch.manual_seed(0)
rows = [{"x": x} for x in torch.randn(20, 4)]
net = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
steps = []


def loss_at(step, x):
    if [str(step)] == last:
        while not any(Path(folder).glob("[ce]*3*")):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    steps.append(step)
    return (net(x) - 1).square().mean()


if host == "transformers":
    import transformers

    class Framework(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss_at(self.state.global_step, inputs["x"])

    settings = {"max_steps": 8, "save_steps": 3, "per_device_train_batch_size": 4}
    quiet = {"use_cpu": True, "report_to": "none", "remove_unused_columns": False}
    args = transformers.TrainingArguments(folder, **settings, **quiet)
    Framework(net, args, train_dataset=rows).train()
else:
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            return loss_at(self.global_step, batch["x"])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    saver = pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=3)
    trainer = pl.Trainer(max_steps=8, callbacks=[saver], logger=False, accelerator="cpu")
    trainer.fit(Module(), torch.utils.data.DataLoader(rows, 4, shuffle=True))
torch.save((steps[0], net.state_dict()), f"{folder}/end.pt")
