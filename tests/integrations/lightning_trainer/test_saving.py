"""ModelCheckpoint's settings give the names and the weights that they give the stock trainer."""

import inspect
import json
import os
import shutil
import sys
import threading
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks, loggers, strategies
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import milepost as mp
from milepost.checkpoint.save.snapshot import Snapshot
from milepost.integrations.lightning import Resumable, Trainer
from tests.integrations.lightning_trainer.support import (
    QUIET,
    Act,
    Crash,
    Net,
    Points,
    assert_ends_alike,
    assert_same,
    crash,
    fit,
    loader,
    steady,
    steps,
    validation,
    weights,
)
from tests.support import command

pytestmark = pytest.mark.filterwarnings("ignore")

BEST = {"monitor": "val_loss", "save_top_k": 2}
SETTINGS = {
    "defaults": ([{}], {}),
    "all, by steps": ([{"every_n_train_steps": 5, "save_top_k": -1, "save_last": True}], {}),
    "the best, and a link": ([BEST | {"save_last": "link"}], {"val_check_interval": 2}),
    "one name for several": ([BEST | {"mode": "max", "filename": "best"}], {}),
    "names with folders": ([BEST | {"filename": "{epoch}/{val_loss:.2f}"}], {}),
    "every other epoch": ([{"every_n_epochs": 2, "save_weights_only": True}], {}),
    "only the last": ([{"save_top_k": 0, "save_last": True, "every_n_epochs": 9}], {}),
    "by the clock": ([{"train_time_interval": timedelta(0)}], {"accumulate_grad_batches": 2}),
    "three callbacks": (
        [BEST, {"monitor": "loss", "mode": "max", "filename": "worst"}, {"every_n_train_steps": 5}],
        {"val_check_interval": 1},
    ),
}


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*.ckpt"))


@pytest.mark.parametrize("case", SETTINGS)
def test_a_crashed_run_leaves_the_names_and_weights_of_an_undisturbed_stock_one(case, tmp_path):
    def settings(folder):
        savers, flags = SETTINGS[case]
        make = lambda: [ModelCheckpoint(folder, **fields) for fields in savers]  # noqa: E731
        return {"callbacks": make, "saving": None, "data": steady, **flags}

    ours, stock = tmp_path / "ours", tmp_path / "stock"
    crash(ours, 10, **settings(ours))
    first, second = fit(ours, **settings(ours)), fit(stock, kind=pl.Trainer, **settings(stock))
    assert files_in(ours) == files_in(stock) != []
    for name in files_in(stock):
        saved = torch.load(stock / name)
        assert_same(Net.load_from_checkpoint(ours / name).state_dict(), saved["state_dict"])
    for mine, theirs in zip(first.checkpoint_callbacks, second.checkpoint_callbacks, strict=True):
        assert mine.best_model_path == theirs.best_model_path.replace(str(stock), str(ours))
        assert mine.best_model_score == theirs.best_model_score
    named = {torch.load(stock / name)["global_step"] for name in files_in(stock)}
    assert named <= set(steps(ours)) and set(steps(ours)[:-2]) <= named


def test_every_and_keep_add_to_what_the_callbacks_ask_for(tmp_path):
    fit(
        tmp_path,
        saving={"every_n_train_steps": 7},
        every=mp.Every(steps=3),
        keep=mp.Keep(last=1, every_steps=6),
    )
    assert steps(tmp_path) == [6, 7, 12]


def test_a_mirror_brings_a_run_to_another_machine(tmp_path):
    settings = {"mirror": tmp_path / "mirror", "saving": BEST}
    crash(tmp_path / "first", 9, **settings)
    shutil.rmtree(tmp_path / "first")
    resumed = fit(tmp_path / "second", **settings)
    assert resumed.ckpt_path
    assert_ends_alike(resumed, fit(tmp_path / "straight", saving=BEST))
    assert files_in(tmp_path / "second") == files_in(tmp_path / "straight")
    for name in files_in(tmp_path / "second"):
        Net.load_from_checkpoint(tmp_path / "second" / name)


def test_a_moved_run_keeps_its_best(tmp_path):
    crash(tmp_path / "before", 9, saving=BEST)
    shutil.move(tmp_path / "before", tmp_path / "after")
    saver = fit(tmp_path / "after", saving=BEST).checkpoint_callback
    fit(tmp_path / "straight", saving=BEST)
    assert sorted(Path(path).name for path in saver.best_k_models) == files_in(
        tmp_path / "straight"
    )
    assert all(map(os.path.exists, saver.best_k_models))


@pytest.mark.parametrize(
    "settings",
    [
        {"enable_checkpointing": False, "saving": None},
        {"fast_dev_run": 2},
        {"saving": {"save_top_k": 0}},
    ],
)
def test_nothing_is_saved_where_the_stock_trainer_saves_nothing(settings, tmp_path):
    fit(tmp_path, **settings)
    assert list(tmp_path.rglob("ckpt-*")) == []


def test_frozen_weights_are_written_only_for_the_first_two_saves(tmp_path):
    def with_a_base():
        module = Net()
        module.base = torch.nn.Linear(500, 500).requires_grad_(False)
        return module

    fit(tmp_path, module=with_a_base, max_steps=5)
    newest = mp.checkpoints(tmp_path)[-1]
    assert newest.nbytes > 1_000_000 and newest.new_bytes < 50_000


def test_the_next_forward_pass_doesnt_wait_for_a_saves_copy(tmp_path, monkeypatch):
    events, settle = [], Snapshot.settle

    def noted(snapshot):
        if threading.current_thread() is threading.main_thread():
            events.append("wait")
        settle(snapshot)

    class Noting(Net):
        def training_step(self, batch):
            events.append("forward")
            return super().training_step(batch)

    monkeypatch.setattr(Snapshot, "settle", noted)
    saving = {"every_n_train_steps": 2}
    fit(tmp_path, module=Noting, val=None, max_steps=3, saving=saving, overlap="optimizer")
    assert events[:4] == ["forward", "forward", "forward", "wait"]


def test_status_verify_report_and_a_sidecar_work_on_its_folder(tmp_path, capsys):
    settings = {"saving": {"every_n_train_steps": 3, "save_top_k": -1}, "log_every_n_steps": 2}
    crash(tmp_path, 10, **settings)
    fit(tmp_path, every=mp.Every(steps=1), keep=mp.Keep(last=None), **settings)
    assert command("verify", tmp_path) == command("report", tmp_path) == 0
    capsys.readouterr()
    assert command("status", tmp_path, "--json") == 0
    assert "val_loss" in json.dumps(json.loads(capsys.readouterr().out))
    # A validation's score goes only to the weights that earned it.
    assert [c.step for c in mp.checkpoints(tmp_path) if "val_loss" in c.scores] == [12]
    score = lambda model, batch: {"loss": model.loss(batch)}  # noqa: E731
    mp.SidecarEvaluator(
        Net(), validation(), tmp_path, evaluate=score, name="dev", all_checkpoints=True
    ).start()
    assert all("dev/loss" in checkpoint.scores for checkpoint in mp.checkpoints(tmp_path))


def test_a_sidecar_deletes_no_named_step_after_a_fit_that_trained_nothing(tmp_path):
    saving = {"every_n_train_steps": 3, "save_top_k": -1}
    for limit in (None, 0):
        fit(tmp_path, saving=saving, limit_train_batches=limit)
    assert len(list(mp.watch(tmp_path, name="dev"))) == 4
    assert steps(tmp_path) == [3, 6, 9, 12]


def test_save_checkpoint_and_save_on_exception_still_write_stock_files(tmp_path):
    saving = {"save_on_exception": True, "save_last": True}
    crash(tmp_path, 6, saving=saving)
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 6
    trainer = fit(tmp_path, saving=saving)
    assert_ends_alike(trainer, fit(tmp_path / "straight", saving=saving))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert_same(torch.load(tmp_path / "last.ckpt")["state_dict"], weights(trainer))
    assert command("verify", tmp_path) == 0


def default_run(folder, *also, lr=0.05, **settings):
    pl.seed_everything(0, verbose=False)
    flags = QUIET | {"logger": True, "max_epochs": 2} | settings
    trainer = Trainer(default_root_dir=folder, callbacks=list(also), **flags)
    trainer.fit(Net(lr), loader())
    return trainer


def test_the_same_command_finds_its_checkpoints_in_an_earlier_version(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", str(tmp_path)])
    with pytest.raises(Crash):
        default_run(tmp_path, Act(6))
    assert default_run(tmp_path, lr=0.01).ckpt_path is None
    with monkeypatch.context() as patch:
        patch.setattr(sys, "argv", [*sys.argv, "--fold=2"])
        assert default_run(tmp_path).ckpt_path is None
    resumed, home = default_run(tmp_path), tmp_path / "lightning_logs/version_0/checkpoints"
    assert (resumed.logger.version, resumed.ckpt_path) == (3, f"{home}/ckpt-00000004")
    assert resumed.checkpoint_callback.best_model_path == f"{home}/epoch=1-step=8.ckpt"
    again = default_run(tmp_path)  # As a script's next fold is, with a Trainer of its own.
    assert again.ckpt_path is None
    assert_ends_alike(resumed, again)


def with_a_rate_of_its_own():
    module = Net()
    module.configure_optimizers = lambda: torch.optim.AdamW(module.parameters(), 0.2)
    return module


@pytest.mark.parametrize(
    ("change", "message", "name"),
    [
        ({"module": lambda: Net(0.01)}, "lr was 0.05 and is 0.01", "lr"),
        ({"data": lambda: DataLoader(Points(seed=3), 4)}, "samples are other ones", "data"),
        ({"saving": {"filename": "fold2"}}, "filename", "code"),
        ({"module": lambda: [pl.seed_everything(1), Net()][1]}, "seed was 0 and is 1", "data"),
        ({"module": with_a_rate_of_its_own}, "lr was 0.05 and is 0.2", "optimizer"),
    ],
)
def test_another_run_in_the_same_folder_is_refused_unless_allowed(change, message, name, tmp_path):
    fit(tmp_path, max_epochs=1)
    saves = mp.checkpoints(tmp_path)
    with pytest.raises(mp.MilepostError, match=rf'{message}.*allow_change=\["{name}"'):
        fit(tmp_path, ckpt_path="last", **change)
    assert mp.checkpoints(tmp_path) == saves
    assert fit(tmp_path, allow_change=[name], **change).ckpt_path == str(saves[-1].path)


def test_a_tuners_trials_leave_the_run_alone(tmp_path):
    def script(folder, *also, kind=Trainer):
        pl.seed_everything(0, verbose=False)
        saver = ModelCheckpoint(folder, every_n_train_steps=1)
        trainer = kind(callbacks=[saver], default_root_dir=folder, max_epochs=2, **QUIET)
        model = Net()
        Tuner(trainer).lr_find(model, steady(), num_training=15, update_attr=False)
        assert kind is not Trainer or also or steps(folder) in ([], [5, 6])
        trainer.callbacks += also
        trainer.fit(model, steady())
        return trainer

    with pytest.raises(Crash):
        script(tmp_path / "broken", Act(6))
    assert_ends_alike(script(tmp_path / "broken"), script(tmp_path / "straight"))


def test_a_finder_among_the_callbacks_doesnt_spoil_a_resume(tmp_path):
    settings = {"callbacks": lambda: [callbacks.LearningRateFinder(num_training_steps=15)]}
    crash(tmp_path / "broken", 6, **settings)
    assert_ends_alike(*(fit(tmp_path / name, **settings) for name in ("broken", "straight")))


def test_the_mixin_goes_before_another_subclass_and_keeps_lightnings_variables(tmp_path):
    class Theirs(pl.Trainer):
        def __init__(self, flavour, **settings):
            super().__init__(**settings)
            self.flavour = flavour

    class Both(Resumable, Theirs):
        pass

    assert fit(tmp_path, kind=Both, flavour="mint", max_steps=2).flavour == "mint"
    assert steps(tmp_path) == [1, 2]
    os.environ["PL_TRAINER_MAX_EPOCHS"] = "7"
    assert Trainer(**QUIET).max_epochs == 7
    assert {"max_epochs", "mirror"} <= set(inspect.signature(Trainer).parameters)


class Uploading(ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        super()._save_checkpoint(trainer, filepath)


class Encrypting(TorchCheckpointIO):
    pass


class Opaque(pl.Callback):
    def state_dict(self):
        return {"lock": threading.Lock()}


class Separate(pytorch_lightning.LightningModule):
    pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "deepspeed_stage_2"}, "DeepSpeed"),
        ({"strategy": "fsdp"}, "FSDP1"),
        ({"strategy": strategies.FSDPStrategy()}, "FSDP1"),
        ({"module": Separate}, "pytorch_lightning"),
        ({"kind": type("Old", (Resumable, pytorch_lightning.Trainer), {})}, "pytorch_lightning"),
        ({"plugins": [Encrypting()]}, "Encrypting"),
        ({"also": [Uploading()], "saving": None}, "Uploading overrides _save_checkpoint"),
        ({"also": [Opaque()], "saving": {}}, "Opaque.lock can't be saved"),
        ({"enable_checkpointing": False, "saving": None, "every": mp.Every(steps=1)}, "every="),
        ({"overlap": "some"}, "overlap must be"),
    ],
)
def test_what_isnt_supported_is_refused_by_name_at_the_start(settings, message, tmp_path):
    with pytest.raises(mp.UsageError, match=message):
        fit(tmp_path, **settings | {"also": [*settings.get("also", []), Act(1)]})


def test_a_logger_that_would_silently_upload_nothing_is_refused(tmp_path):
    logger = loggers.WandbLogger(save_dir=tmp_path, log_model=True, mode="disabled")
    with pytest.raises(mp.UsageError, match="WandbLogger's log_model"):
        fit(tmp_path, logger=logger)


def test_a_lightning_whose_private_methods_have_changed_is_refused(monkeypatch):
    monkeypatch.setattr(_FitLoop, "on_advance_end", lambda self, outputs: None)
    with pytest.raises(mp.UsageError, match=r"on_advance_end.*changed.*lightning 2\.6\.6"):
        Trainer(**QUIET)
