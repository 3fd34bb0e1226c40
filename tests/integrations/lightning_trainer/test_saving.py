"""ModelCheckpoint's settings give the names and the weights that they give the stock trainer."""

import collections
import copy
import errno
import inspect
import io
import json
import os
import pickle
import shutil
import sys
import threading
from datetime import timedelta
from fractions import Fraction
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks, loggers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import milepost as mp
from milepost.checkpoint import Attachments
from milepost.integrations.lightning import Resumable, Trainer
from milepost.integrations.pytorch_lightning import Trainer as OtherTrainer
from tests.integrations.lightning_trainer.support import (
    QUIET,
    Act,
    Crash,
    Net,
    Points,
    assert_ends_alike,
    assert_resumes_exactly,
    assert_same,
    crash,
    files_in,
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
        saved, expected = torch.load(ours / name), torch.load(stock / name)
        assert saved.keys() == expected.keys()
        assert_same(saved["state_dict"], expected["state_dict"])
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


class Looking(ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        super()._save_checkpoint(trainer, filepath)
        assert torch.load(filepath)["global_step"] == trainer.global_step


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("second", [ModelCheckpoint, Looking])
@pytest.mark.parametrize("fields", [BEST | {"save_last": True}, BEST | {"save_last": "link"}])
def test_a_second_dirpath_has_stock_files_that_a_mirror_brings_back(
    fields, second, has_links, tmp_path, monkeypatch
):
    def run(folder, **settings):
        savers = [
            ModelCheckpoint(folder / "steps", every_n_train_steps=2),
            second(folder / "best", **fields),
        ]
        return fit(folder, callbacks=lambda: savers, saving=None, data=steady, **settings)

    def refuse(*_, **__):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    ours, stock, mirror = tmp_path / "ours", tmp_path / "stock", tmp_path / "mirror"
    with pytest.raises(Crash):
        run(ours, mirror=mirror, also=[Act(10)])
    assert (ours / "best/last.ckpt").stat().st_nlink == 1
    run(stock, kind=pl.Trainer)
    for _ in range(2):
        shutil.rmtree(ours)
        run(ours, mirror=mirror)
        assert files_in(ours) == files_in(stock)
        for name in files_in(stock):
            assert (ours / name).is_symlink() == (stock / name).is_symlink()
            assert_same(*(torch.load(folder / name)["state_dict"] for folder in (ours, stock)))
        assert command("verify", ours / "steps") == 0


def with_a_best_elsewhere(folder, **settings):
    best = ModelCheckpoint(folder / "b", filename="best", monitor="step", mode="max")
    savers = [ModelCheckpoint(folder / "a", every_n_train_steps=2, save_top_k=-1), best]
    return fit(folder, callbacks=lambda: savers, saving=None, **settings)


def test_a_file_that_a_user_edits_in_a_second_dirpath_is_theirs_and_no_damage(tmp_path):
    with_a_best_elsewhere(tmp_path)
    file = tmp_path / "b/best.ckpt"
    torch.save(torch.load(file) | {"optimizer_states": None}, file)
    assert command("verify", tmp_path / "a") == 0
    with_a_best_elsewhere(tmp_path, also=[Act(11)])
    assert torch.load(file)["optimizer_states"] is None


def test_a_resume_clears_half_a_copy_from_a_second_dirpath(tmp_path):
    with_a_best_elsewhere(tmp_path, max_epochs=1)
    (tmp_path / "b" / f".milepost-{'0' * 16}.partial").touch()
    with_a_best_elsewhere(tmp_path)
    assert os.listdir(tmp_path / "b") == ["best.ckpt"]


def test_going_back_gives_a_second_dirpath_the_best_of_that_time(tmp_path):
    with_a_best_elsewhere(tmp_path)
    with pytest.raises(Crash):
        with_a_best_elsewhere(tmp_path, ckpt_path=tmp_path / "a/epoch=0-step=4.ckpt", also=[Act(5)])
    assert torch.load(tmp_path / "b/best.ckpt")["global_step"] == 4


def test_a_moved_run_writes_nothing_where_its_second_dirpath_was(tmp_path):
    with_a_best_elsewhere(tmp_path / "before", max_epochs=1)
    shutil.move(tmp_path / "before", tmp_path / "after")
    assert with_a_best_elsewhere(tmp_path / "after").ckpt_path
    assert not (tmp_path / "before").exists()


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


def test_a_file_is_the_only_copy_of_its_tensors(tmp_path):
    def with_a_base():
        module = Net()
        module.base = torch.nn.Linear(500, 500)
        return module

    fit(tmp_path, module=with_a_base, max_steps=1)
    sizes = sorted(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert sizes[-1] == (tmp_path / "epoch=0-step=1.ckpt").stat().st_size > 1_000_000
    assert sum(sizes[:-1]) < 60_000


def test_a_file_has_no_name_until_it_is_whole_and_the_training_goes_on(tmp_path, monkeypatch):
    may_write, seen = threading.Event(), []

    def look():
        seen.extend([True, *files_in(tmp_path)])
        may_write.set()

    monkeypatch.setattr(Attachments, "seal", waiting_for(may_write, Attachments.seal))
    fit(tmp_path, also=[Act(3, look)], max_steps=4, saving={"every_n_train_steps": 2})
    assert (seen, files_in(tmp_path)) == ([True], ["epoch=0-step=4.ckpt"])


def waiting_for(event, function):
    return lambda *arguments: event.wait(20) and function(*arguments)


def test_the_stock_trainer_resumes_from_our_file_as_from_its_own(tmp_path):
    ends = []
    for name, kind in {"ours": Trainer, "stock": pl.Trainer}.items():
        settings = {"saving": {"save_last": True}, "data": steady}
        crash(tmp_path / name, 6, kind=kind, **settings)
        ends.append(fit(tmp_path / name, kind=pl.Trainer, ckpt_path="last", **settings))
    assert_ends_alike(*ends)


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
    assert (resumed.logger.version, resumed.ckpt_path) == (3, f"{home}/epoch=0-step=4.ckpt")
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
    uploaded = ()

    def _save_checkpoint(self, trainer, filepath):
        super()._save_checkpoint(trainer, filepath)
        self.uploaded += (torch.load(filepath)["global_step"],)


class UploadingLogger(loggers.CSVLogger):
    uploaded = ()

    def after_save_checkpoint(self, saver):
        self.uploaded += (torch.load(saver.best_model_path)["global_step"],)


def test_a_subclass_and_a_logger_find_each_file_as_soon_as_it_is_saved(tmp_path):
    saver, logger = Uploading(tmp_path / "a"), UploadingLogger(tmp_path)
    fit(tmp_path / "a", also=[saver], saving=None)
    fit(tmp_path / "b", logger=logger, saving={})
    assert saver.uploaded == logger.uploaded == (4, 8, 12)
    assert command("verify", tmp_path / "a") == command("verify", tmp_path / "b") == 0


class Reversing(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        torch.save(checkpoint, buffer := io.BytesIO())
        Path(path).write_bytes(buffer.getvalue()[::-1])

    def load_checkpoint(self, path, *_, **__):
        return torch.load(io.BytesIO(Path(path).read_bytes()[::-1]))


def test_a_users_own_format_is_written_by_its_plug_in_and_still_resumes_exactly(tmp_path):
    trainer = assert_resumes_exactly(tmp_path, [6], plugins=[Reversing()])
    saved = Reversing().load_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert_same(saved["state_dict"], weights(trainer))


class Counting(pl.Callback):
    def __init__(self):
        self.counts = collections.Counter()

    def on_train_batch_end(self, trainer, module, *_):
        self.counts["batches"] += 1
        module.net[0].bias.data += 0.001 * self.counts["batches"]

    def state_dict(self):
        return {"counts": self.counts, "share": Fraction(1, 3)}

    def load_state_dict(self, state):
        self.counts = state["counts"]


def test_a_state_that_only_a_pickle_can_hold_resumes_from_the_hosts_file(tmp_path):
    with torch.serialization.safe_globals([Fraction]):
        assert_resumes_exactly(tmp_path, [6], callbacks=lambda: [Counting()])


class UnderTheOtherName(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net().net

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_the_other_package_name_resumes_exactly_too(tmp_path):
    def start(folder, batch=-1):
        pl.seed_everything(0, verbose=False)
        saver = pytorch_lightning.callbacks.ModelCheckpoint(folder, every_n_train_steps=3)
        act = pytorch_lightning.callbacks.LambdaCallback(
            on_train_batch_start=Act(batch).on_train_batch_start
        )
        trainer = OtherTrainer(callbacks=[act, saver], max_epochs=3, **QUIET)
        trainer.fit(UnderTheOtherName(), loader())
        return trainer

    with pytest.raises(Crash):
        start(tmp_path / "broken", 7)
    resumed = start(tmp_path / "broken")
    assert resumed.ckpt_path.endswith("step=6.ckpt")
    assert_ends_alike(resumed, start(tmp_path / "straight"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"enable_checkpointing": False, "saving": None, "every": mp.Every(steps=1)}, "every="),
        ({"overlap": "some"}, "overlap must be"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name_at_the_start(settings, message, tmp_path):
    with pytest.raises(mp.UsageError, match=message):
        fit(tmp_path, also=[Act(1)], **settings)


def test_a_lightning_that_lacks_one_of_the_private_methods_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr(_FitLoop, "_load_combined_loader_states")
    with pytest.raises(mp.UsageError, match="_load_combined_loader_states"):
        fit(tmp_path)


def test_a_file_that_the_user_has_renamed_is_left_alone(tmp_path):
    saver = fit(tmp_path, max_epochs=1, saving={"save_last": True}).checkpoint_callback
    os.rename(saver.best_model_path, kept := tmp_path / "for the paper.ckpt")
    fit(tmp_path, max_epochs=4, saving={"save_last": True}, ckpt_path="last")
    assert torch.load(kept)["global_step"] == 4


def test_the_best_file_has_the_weights_that_were_scored(tmp_path):
    class Swapping(Net):
        def on_validation_start(self):
            self.net[0].weight.data *= 2

        def on_train_epoch_end(self):
            self.net[0].weight.data /= 2

    saving = {"monitor": "val_loss", "save_on_train_epoch_end": False}
    trainer = assert_resumes_exactly(tmp_path, [6], module=Swapping, saving=saving)
    saver = trainer.checkpoint_callback
    best = Net.load_from_checkpoint(saver.best_model_path)
    assert pl.Trainer(**QUIET).validate(best, validation())[0]["val_loss"] == saver.best_model_score


def test_a_fitted_module_is_copied_and_pickled_with_its_trainer(tmp_path):
    trainer = fit(tmp_path, max_steps=1)
    for twin in (copy.deepcopy(trainer), pickle.loads(pickle.dumps(trainer))):
        assert_same(weights(twin), weights(trainer))


def test_a_quick_trial_runs_with_the_default_logger(tmp_path):
    assert fit(tmp_path, fast_dev_run=True, logger=True, saving=None).global_step == 1
