"""One small training, written for each way in: 12 steps, a save every 4, and a row every 2.

Each way's `train` calls `acts[step]`, if there is one, after that step's update and before the step
has ended. It returns the last weights. `net`, `rate` and `points` stand for edits of the script.
"""

import functools
import logging
import multiprocessing
import os
import sys
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader

import milepost as mp
from milepost.run.directory import RunDirectory
from milepost.run.metrics_log import log_folders, read_metrics
from milepost.run.reading.plain_status import describe_plain
from milepost.run.reading.run_status import describe_run
from milepost.storage import locate
from tests.support import Crash, exit_code
from tests.tasks import Points

STEPS, BATCH = 12, 4


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, x, y, index=None):
        return {"loss": nn.functional.mse_loss(self.layers(x), y)}


class Resized(Net):
    """Resizes a parameter in its first step, so that a new model could not load it."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(2))

    def forward(self, x, y, index=None):
        self.table.data = torch.zeros(3)
        return super().forward(x, y)


class Counting(Net):
    """Warms its loss up by a count that no state dict has."""

    calls = 0

    def forward(self, x, y, index=None):
        self.calls += 1
        return {"loss": super().forward(x, y)["loss"] * min(1, self.calls / 10)}


def crash():
    raise Crash


def in_a_child(function):
    """Returns the exit code of a fork of this process, which has any host imported already."""
    return exit_code(start_child(function))


def start_child(function):
    def run():
        os.setsid()
        sys.exit(function() and 0)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


class Way:
    def __init__(self, folder):
        self.folder = self.checkpoints = folder

    def saved_steps(self):
        return [found.step for found in mp.checkpoints(self.checkpoints) if found.step]

    def losses(self):
        folders = log_folders(RunDirectory(self.checkpoints, is_plain=True))
        rows = [row for folder in folders for row in read_metrics(folder)]
        return [(row["step"], row["loss"]) for row in rows if "loss" in row]

    def logged_steps(self):
        return [step for step, _ in self.losses() if step % 2 == 0]

    def facts(self):
        return describe_plain(locate(self.folder))

    def go_back_and_crash(self, **options):
        """Gets past step 8, goes back to step 4, and fails in step 7."""
        self.train(**options)
        self.train({7: crash}, back_to=4, **options)

    @property
    def trackers(self):
        return self.folder / ".milepost"


class OwnLoop(Way):
    def train(
        self,
        acts=(),
        *,
        net=Net,
        rate=0.01,
        points=Points,
        workers=0,
        back_to=None,
        to=(),
        **options,
    ):
        model = net()
        optimizer = torch.optim.AdamW(model.parameters(), rate)
        loader = DataLoader(points(BATCH * STEPS), BATCH, shuffle=True, num_workers=workers)
        state = {"model": model, "optimizer": optimizer, "data": loader}
        options |= {"every": mp.Every(steps=4), "log": mp.Logging(2, to=to)}
        with mp.Checkpointer(self.folder, **options) as saver:
            done = saver.resume(state, step=back_to)
            for step, batch in enumerate(loader if done < STEPS else (), done + 1):
                optimizer.zero_grad()
                (loss := model(**batch)["loss"]).backward()
                optimizer.step()
                dict(acts).get(step, int)()
                saver.maybe_save(step, state, {"loss": loss})
        return model.state_dict()


class Task(mp.Task):
    def loss(self, model, batch):
        return model(**batch)["loss"]


class Experiment(Way):
    def __init__(self, folder):
        self.folder, self.checkpoints = folder, folder / "train"

    def train(
        self,
        acts=(),
        *,
        net=Net,
        rate=0.01,
        points=Points,
        workers=0,
        to=(),
        mirror=None,
        allow_change=(),
        **options,
    ):
        class Edited(Task):
            def build_model(self):
                return net()

            def build_optimizer(self, model):
                return torch.optim.AdamW(model.parameters(), rate)

            def build_data(self, split):
                return DataLoader(points(BATCH * STEPS), BATCH, num_workers=workers)

        experiment = mp.Experiment(
            Edited(),
            STEPS,
            save=mp.Every(steps=4),
            log=mp.Logging(2, to=to),
            mirror=mirror and str(mirror),
            divergence=mp.Divergence(1, skip_steps=6),
            **options,
        )

        def act(result):
            dict(acts).get(result.step, int)()

        with mp.Trainer(experiment, self.folder, hooks=[act], allow_change=allow_change) as trainer:
            trainer.train()
            return trainer.model.state_dict()

    def facts(self):
        return describe_run(RunDirectory(self.folder))

    def go_back_and_crash(self, **options):
        """A Trainer goes back by itself, when the batch of step 10 makes it diverge."""
        visits = iter([int, crash])
        points = functools.partial(Points, poison=(9 * BATCH,))
        self.train = functools.partial(self.train, points=points)
        self.train({7: lambda: next(visits)()}, **options)

    @property
    def trackers(self):
        return self.folder


class Transformers(Way):
    def __init__(self, folder):
        import milepost.integrations.transformers  # noqa: F401

        super().__init__(folder)

    def train(
        self,
        acts=(),
        *,
        net=Net,
        rate=0.01,
        points=Points,
        workers=0,
        back_to=None,
        to=(),
        **options,
    ):
        import transformers

        from milepost.integrations.transformers import Trainer

        class Acting(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                dict(acts).get(state.global_step, int)()

        arguments = transformers.TrainingArguments(
            self.folder,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            learning_rate=rate,
            lr_scheduler_type="constant",
            save_steps=4,
            logging_steps=2,
            dataloader_num_workers=workers,
            disable_tqdm=True,
            report_to="none",
            use_cpu=True,
        )
        options |= {"callbacks": [Acting()], "log": mp.Logging(to=to)}
        trainer = Trainer(net(), arguments, train_dataset=points(BATCH * STEPS), **options)
        trainer.train(back_to and str(self.folder / f"checkpoint-{back_to}"))
        return trainer.model.state_dict()


class Lightning(Way):
    def __init__(self, folder):
        import milepost.integrations.lightning  # noqa: F401

        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        super().__init__(folder)

    def train(
        self,
        acts=(),
        *,
        net=Net,
        rate=0.01,
        points=Points,
        workers=0,
        back_to=None,
        to=(),
        **options,
    ):
        import lightning.pytorch as pl

        from milepost.integrations.lightning import Trainer

        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = net()

            def training_step(self, batch):
                self.log("loss", loss := self.net(**batch)["loss"])
                return loss

            def on_train_batch_end(self, *_):
                dict(acts).get(self.global_step, int)()

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters(), rate)

        saving = pl.callbacks.ModelCheckpoint(self.folder, every_n_train_steps=4, save_top_k=-1)
        trainer = Trainer(
            max_epochs=1,
            callbacks=[saving],
            log_every_n_steps=2,
            log=mp.Logging(to=to),
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        loader = DataLoader(points(BATCH * STEPS), BATCH, shuffle=True, num_workers=workers)
        with mock.patch.dict(os.environ):
            path = back_to and self.folder / f"epoch=0-step={back_to}.ckpt"
            trainer.fit(Module(), loader, ckpt_path=path)
        return trainer.lightning_module.state_dict()
