"""`ckpt_path`, `load_from_checkpoint`, and runs that the stock trainer began."""

import functools
import os
import pickle
from argparse import Namespace
from pathlib import Path

import hydra
import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import DictConfig, OmegaConf
from torch import nn
from torch.utils.data import DataLoader

import milepost as mp
from milepost.integrations.lightning import Trainer
from tests.integrations.lightning_trainer.support import (
    QUIET,
    Net,
    Points,
    assert_ends_alike,
    assert_same,
    crash,
    files_in,
    fit,
    resumed_at,
    steady,
    steps,
    validation,
    weights,
)
from tests.support import command

pytestmark = pytest.mark.filterwarnings("ignore")
WORST = {"monitor": "val_loss", "mode": "max", "save_last": True}
"""So that the best isn't the last."""


def judge(trainer, model, ckpt_path):
    methods = (trainer.validate, trainer.test, trainer.predict)
    return [method(model and model(), validation(), ckpt_path=ckpt_path) for method in methods]


@pytest.fixture
def both(tmp_path):
    kinds = {"ours": Trainer, "stock": pl.Trainer}
    saving = WORST | {"save_top_k": 3}
    return [fit(tmp_path / n, kind=kind, data=steady, saving=saving) for n, kind in kinds.items()]


@pytest.mark.parametrize("ckpt_path", ["best", "last", None])
def test_validate_test_and_predict_load_what_the_stock_trainer_loads(ckpt_path, both):
    assert_same(*(judge(trainer, None, ckpt_path) for trainer in both))


def test_best_last_a_name_and_a_folder_work_in_a_new_process(both):
    saver = both[0].checkpoint_callback
    best = judge(pl.Trainer(**QUIET), Net, both[1].checkpoint_callback.best_model_path)
    last = judge(pl.Trainer(**QUIET), lambda: both[1].lightning_module, None)
    assert best[0] != last[0]
    for ckpt_path, expected in [
        ("best", best),
        (saver.best_model_path, best),
        (os.path.realpath(saver.best_model_path), best),
        (both[1].checkpoint_callback.best_model_path, best),
        ("last", last),
        (saver.dirpath, last),
    ]:
        trainer = Trainer(callbacks=[ModelCheckpoint(saver.dirpath, **WORST)], **QUIET)
        assert_same(judge(trainer, Net, ckpt_path), expected)


def test_names_work_where_no_link_can_be_made(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("no links here")

    monkeypatch.setattr(os, "symlink", refuse)
    saver = fit(tmp_path, saving=WORST).checkpoint_callback
    listed = {str(path) for path in Path(saver.dirpath).glob("*.ckpt")}
    assert listed == {*saver.best_k_models, saver.last_model_path} - {""}
    score = pl.Trainer(**QUIET).validate(
        Net.load_from_checkpoint(saver.best_model_path), validation()
    )
    assert score[0]["val_loss"] == saver.best_model_score


def test_a_run_in_a_bucket_resumes_and_has_a_best(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    settings = {"callbacks": lambda: [ModelCheckpoint(url, **WORST)], "saving": None}
    crash(tmp_path, 9, **settings)
    resumed, straight = fit(tmp_path, **settings), fit(tmp_path, saving=WORST)
    assert resumed.ckpt_path.startswith(url)
    assert_ends_alike(resumed, straight)
    assert_same(judge(resumed, None, "best"), judge(straight, None, "best"))


@pytest.mark.parametrize("ckpt_path", ["last", "last.ckpt"])
def test_a_script_that_resumes_from_last_by_itself_goes_on_exactly(ckpt_path, tmp_path):
    settings = {"saving": {"every_n_train_steps": 3, "save_last": True}}
    crash(tmp_path / "broken", 7, ckpt_path="last", **settings)
    path = ckpt_path if ckpt_path == "last" else tmp_path / "broken" / ckpt_path
    resumed = fit(tmp_path / "broken", ckpt_path=path, **settings)
    assert resumed.ckpt_path == path or resumed_at(resumed) == 6
    assert_ends_alike(resumed, fit(tmp_path / "straight", **settings))


@pytest.mark.parametrize("ckpt_path", ["best", "epoch=0-step=4.ckpt"])
def test_going_back_sets_later_checkpoints_aside_and_then_resumes_by_itself(ckpt_path, tmp_path):
    saving = WORST | {"save_top_k": -1}
    first = fit(tmp_path, saving=saving)
    assert first.checkpoint_callback.best_model_path.endswith("step=4.ckpt")
    path = ckpt_path if ckpt_path == "best" else tmp_path / ckpt_path
    crash(tmp_path, 9, saving=saving, ckpt_path=path)
    aside = sorted(mp.Checkpoint(folder).step for folder in tmp_path.glob(".milepost/abandoned-*"))
    assert (steps(tmp_path), aside) == ([4, 8], [8, 12])
    assert {"epoch=1-step=8-v1.ckpt", "epoch=2-step=12.ckpt"} < set(files_in(tmp_path))
    resumed = fit(tmp_path, saving=saving, ckpt_path=path)
    assert resumed.ckpt_path.endswith("step=8-v1.ckpt")
    assert_ends_alike(resumed, first)


def test_a_run_goes_on_from_another_directorys_checkpoint_which_it_leaves_alone(tmp_path):
    crash(tmp_path / "a", 6)
    saves = mp.checkpoints(tmp_path / "a")
    forked = fit(tmp_path / "b", ckpt_path=saves[-1].path)
    unsaved = fit(tmp_path, ckpt_path=saves[-1].path, saving=None, enable_checkpointing=False)
    assert mp.checkpoints(tmp_path / "a") == saves
    straight = fit(tmp_path / "a")
    assert_ends_alike(forked, straight)
    assert_ends_alike(unsaved, straight)


def test_a_start_from_elsewhere_sets_the_whole_run_aside_in_its_mirror_too(tmp_path, caplog):
    crash(tmp_path / "a", 6)
    start, far = mp.checkpoints(tmp_path / "a")[-1].path, tmp_path / "far"
    fit(tmp_path / "b", mirror=far)
    crash(tmp_path / "b", 6, ckpt_path=start, mirror=far)
    assert "are set aside" in caplog.text and steps(tmp_path / "b") == steps(far) == []
    assert_ends_alike(fit(tmp_path / "b", ckpt_path=start, mirror=far), fit(tmp_path / "a"))


def test_a_path_that_leads_nowhere_or_doesnt_fit_moves_no_checkpoint(tmp_path):
    fit(tmp_path, max_steps=2)
    fit(tmp_path / "other", module=lambda: Configured(Namespace(lr=0.1, width=1)), max_steps=1)
    with pytest.raises(mp.MismatchError):
        fit(tmp_path, ckpt_path=tmp_path / "other")
    with pytest.raises(FileNotFoundError, match="typo"):
        fit(tmp_path, ckpt_path=tmp_path / "typo.ckpt")
    assert steps(tmp_path) == [1, 2]


class Plain(Net):
    """Draws no random numbers, so the stock trainer can resume it exactly at an epoch's end."""

    def __init__(self, lr=0.05):
        super().__init__(lr)
        self.net[2].p = 0.0


IN_ORDER = {"module": Plain, "data": lambda: DataLoader(Points(noise=0), 4)}


@pytest.mark.parametrize(
    "flags",
    [
        {"saving": {"save_last": True}},
        {"saving": {}, "max_steps": 12, "val": None},
        {"saving": {"every_n_train_steps": 3}},
    ],
)
def test_it_takes_over_a_run_that_the_stock_trainer_began(flags, tmp_path):
    run, settings = tmp_path / "run", IN_ORDER | flags
    crash(run, 7, kind=pl.Trainer, **settings)
    (run / "epoch=9-step=99.ckpt").write_bytes(next(run.iterdir()).read_bytes()[:999])
    crash(run, 10, **settings)
    assert steps(run)[0] > 7
    assert_same(weights(fit(run, **settings)), weights(fit(tmp_path / "straight", **settings)))
    assert files_in(tmp_path / "straight")[0] in files_in(run)


def test_a_stock_file_in_the_command_is_read_only_at_the_first_start(tmp_path):
    settings = IN_ORDER | {"saving": {}}
    path = fit(
        tmp_path / "stock", kind=pl.Trainer, max_epochs=1, **settings
    ).checkpoint_callback.best_model_path
    crash(tmp_path / "ours", 9, ckpt_path=path, **settings)
    resumed = fit(tmp_path / "ours", ckpt_path=path, **settings)
    assert resumed_at(resumed) == 8 and os.path.isfile(path)
    assert_ends_alike(resumed, fit(tmp_path / "straight", **settings))


def test_a_stock_file_of_other_hyperparameters_isnt_taken_over(tmp_path):
    fit(tmp_path, kind=pl.Trainer, max_steps=1)
    with pytest.raises(mp.UsageError, match=r"lr was 0\.05 and is 0\.01"):
        fit(tmp_path, module=lambda: Net(0.01))


def test_it_goes_on_from_a_converted_file(tmp_path):
    settings = IN_ORDER | {"saving": {}}
    stock = fit(tmp_path / "stock", kind=pl.Trainer, max_epochs=1, **settings)
    assert command("convert", stock.checkpoint_callback.best_model_path, tmp_path / "ours") == 0
    resumed = fit(tmp_path / "ours", **settings)
    assert resumed_at(resumed) == 4
    assert_ends_alike(resumed, fit(tmp_path / "straight", **settings))


class Configured(Net):
    def __init__(self, config):
        super(Net, self).__init__()
        self.save_hyperparameters(config)
        self.net = nn.Linear(4, 2)
        self.width = config.width


class Assembled(Net):
    def __init__(self, lr=0.05, sizes=None, options=None, activation=nn.ReLU, optimizer=None):
        super().__init__(lr)
        self.net[3] = activation()


def reloaded(folder, module, **given):
    crash(folder, 2, module=module)
    trainer = fit(folder, module=module, max_steps=3)
    path = trainer.checkpoint_callback.best_model_path
    loaded = type(trainer.lightning_module).load_from_checkpoint(path, **given)
    assert_same(loaded.state_dict(), weights(trainer))
    return loaded


def test_a_part_of_a_hydra_config_comes_back_with_its_references_resolved(tmp_path):
    config = OmegaConf.create({"size": 8, "model": {"lr": 0.05, "width": "${size}"}})
    loaded = reloaded(tmp_path, lambda: Configured(config.model))
    assert isinstance(loaded.hparams, DictConfig) and loaded.width == 8


def test_hyperparameters_keep_their_types_and_code_must_be_passed_again(tmp_path):
    config = {
        "_target_": f"{__name__}.Assembled",
        "sizes": {"depth": 2, "rate": "${lr}"},
        "lr": 0.02,
        "optimizer": {"_target_": "torch.optim.Adam", "_partial_": True},
    }
    module = functools.partial(hydra.utils.instantiate, config, activation=nn.GELU, _partial_=True)
    build = lambda: module()(options=Namespace(depth=(1, 2)))  # noqa: E731
    loaded = reloaded(tmp_path, build, activation=nn.GELU, optimizer=None)
    assert (loaded.hparams.sizes.rate, loaded.hparams.options) == (0.02, Namespace(depth=(1, 2)))
    with pytest.raises(mp.UsageError, match="leaves out Assembled's activation, optimizer"):
        Assembled.load_from_checkpoint(tmp_path)


def test_a_file_whose_pickles_the_host_declines_is_read_without_them(tmp_path):
    config = Namespace(lr=0.1, width=OmegaConf.create({"size": 1}))
    trainer = fit(tmp_path, module=lambda: Configured(config), max_steps=2)
    path = trainer.checkpoint_callback.best_model_path
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path)
    fresh = Configured(config)
    Trainer(**QUIET).test(fresh, validation(), ckpt_path=path, verbose=False)
    assert_same(fresh.state_dict(), weights(trainer))


def test_a_datamodule_loads_from_a_checkpoint(tmp_path):
    class Data(pl.LightningDataModule):
        def __init__(self, size=16):
            super().__init__()
            self.save_hyperparameters()

        def train_dataloader(self):
            return DataLoader(Points(self.hparams.size), 4)

        val_dataloader = train_dataloader

    fit(tmp_path, data=lambda: Data(8), max_steps=1)
    assert Data.load_from_checkpoint(tmp_path, map_location=torch.device("cpu")).hparams.size == 8
