"""Under Lightning, no best model is lost and no secret is saved."""

from argparse import Namespace

import pytest
import schedulefree
import torch
from omegaconf import OmegaConf

import milepost as mp
from tests.integrations.lightning_trainer.support import (
    Net,
    assert_resumes_exactly,
    assert_same,
    crash,
    fit,
    steps,
    weights,
)


class Connected(Net):
    def __init__(self, api_key, options=None, config=None, source=None, lr=0.05):
        super().__init__(lr)


def connected(secret, source="postgres://me:{}@localhost/rows"):
    options = Namespace(wandb={"password": secret}, max_tokens=5)
    config = OmegaConf.create({"hf_token": secret, "tokenizer": "gpt2"})
    return lambda: Connected(secret, options, config, source.format(secret))


def assert_no_secret(folder):
    assert not [f for f in folder.rglob("*") if f.is_file() and b"made-up" in f.read_bytes()]


@pytest.mark.parametrize("is_folder", [False, True])
def test_credentials_are_in_no_file_may_be_rotated_and_come_back_unset(is_folder, tmp_path):
    crash(tmp_path, 2, module=connected("made-up-1"))
    assert_no_secret(tmp_path)
    resumed = fit(tmp_path, module=connected("made-up-2"), max_steps=3)
    assert resumed.ckpt_path and resumed.model.hparams.api_key == "made-up-2"
    path = tmp_path if is_folder else resumed.checkpoint_callback.best_model_path
    loaded = Connected.load_from_checkpoint(path, weights_only=False)
    assert_same(loaded.state_dict(), weights(resumed))
    assert dict(loaded.hparams) == {
        "api_key": None,
        "options": Namespace(wandb={"password": None}, max_tokens=5),
        "config": OmegaConf.create({"hf_token": None, "tokenizer": "gpt2"}),
        "source": "postgres://localhost/rows",
        "lr": 0.05,
    }
    assert Connected.load_from_checkpoint(tmp_path, api_key="new").hparams.api_key == "new"


def test_a_file_that_the_script_saves_by_itself_has_no_credentials(tmp_path):
    trainer = fit(tmp_path, module=connected("made-up"), max_steps=1)
    trainer.save_checkpoint(tmp_path / "published.ckpt")
    assert_no_secret(tmp_path)
    assert_same(
        torch.load(tmp_path / "published.ckpt", weights_only=False)["state_dict"], weights(trainer)
    )
    assert trainer.model.hparams.api_key == "made-up"


def test_what_may_be_a_secret_or_a_setting_is_compared_and_only_in_the_hosts_file(tmp_path):
    source = "s3://rows/all?part={}"
    crash(tmp_path, 2, module=connected("made-up-1", source))
    saved = torch.load(next(tmp_path.glob("*.ckpt")), weights_only=False)["hyper_parameters"]
    assert (saved["api_key"], saved["source"]) == (None, source.format("made-up-1"))
    with pytest.raises(mp.UsageError, match="another run: source was"):
        fit(tmp_path, module=connected("made-up-2", source))
    with pytest.raises(mp.UsageError, match="leaves out Connected's source"):
        Connected.load_from_checkpoint(tmp_path)
    assert Connected.load_from_checkpoint(tmp_path, source="here").hparams.source == "here"


@pytest.mark.parametrize(
    "settings, said, step",
    [
        ({"keep": mp.Keep(1, best=1, metric="accuracy")}, "Keep ranks by 'accuracy'", 4),
        ({"keep": mp.Keep(1, best=1, metric="val_los"), "val_check_interval": 2}, "val_loss", 1),
        ({"saving": {"monitor": "los", "save_last": True}, "val": None}, "monitors 'los'", 4),
    ],
)
def test_a_name_to_rank_by_that_isnt_logged_is_refused(tmp_path, settings, said, step):
    with pytest.raises(mp.UsageError, match=said):
        fit(tmp_path, **settings)
    assert steps(tmp_path)[-1] == step


@pytest.mark.parametrize("metric", ["val_loss", "loss_epoch"])
def test_a_metric_that_only_later_saves_have_is_not_refused(tmp_path, metric):
    fit(tmp_path, keep=mp.Keep(1, best=1, metric=metric), check_val_every_n_epoch=2)
    assert any(metric in checkpoint.scores for checkpoint in mp.checkpoints(tmp_path))


class WithAHook(Net):
    def on_load_checkpoint(self, checkpoint):
        """Lightning itself then loads the optimizers' states, and misses none that isn't there."""


def test_keep_says_that_it_cannot_slim_a_file_and_leaves_it_whole(tmp_path, caplog):
    fit(tmp_path, keep=mp.Keep(None, resumable=1), max_steps=3)
    assert "save_weights_only" in caplog.text
    assert [checkpoint.is_resumable for checkpoint in mp.checkpoints(tmp_path)] == [True] * 3


class ScheduleFree(WithAHook):
    def configure_optimizers(self):
        optimizer = schedulefree.AdamWScheduleFree(self.parameters(), self.hparams.lr)
        optimizer.train()
        return optimizer


def test_a_schedule_free_run_resumes_exactly_and_loads_at_its_evaluation_point(tmp_path):
    trainer = assert_resumes_exactly(tmp_path, [2], module=ScheduleFree, max_epochs=1)
    trainer.optimizers[0].eval()
    loaded = ScheduleFree.load_from_checkpoint(tmp_path / "broken")
    assert_same(loaded.state_dict(), weights(trainer))


def test_a_monitor_need_be_logged_only_in_the_epochs_that_are_saved(tmp_path):
    class Seldom(Net):
        def on_train_epoch_end(self):
            if self.current_epoch == 1:
                self.log("fid", 1.0)

    trainer = fit(tmp_path, module=Seldom, val=None, saving={"monitor": "fid", "every_n_epochs": 2})
    assert trainer.checkpoint_callback.best_model_score == 1
