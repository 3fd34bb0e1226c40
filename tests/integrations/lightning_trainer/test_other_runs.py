"""A new run must never be taken for an old one, and get its weights."""

import shutil
import signal

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger

import milepost as mp
from milepost.integrations.lightning import dirpath
from tests.integrations.lightning_trainer.support import (
    Act,
    ByEpoch,
    Net,
    assert_ends_alike,
    assert_resumes_exactly,
    assert_same,
    crash,
    fit,
    loader,
    resumed_at,
    steady,
    steps,
    weights,
)
from tests.support import command


def with_dropout(rate):
    net = Net()
    net.net[2].p = rate
    return net


def from_seed(seed):
    torch.manual_seed(seed)
    return Net()


@pytest.mark.parametrize(
    "change, said",
    [
        ({"module": lambda: with_dropout(0.5)}, "digest of its layers"),
        ({"data": lambda: loader(batch_size=8)}, "batch size was 4 and is 8"),
        ({"limit_train_batches": 3}, "had 4 batches and has 3"),
        ({"accumulate_grad_batches": 2}, "accumulate_grad_batches was 1 and is 2"),
        ({"gradient_clip_val": 1.0}, "gradient_clip_val was None"),
    ],
)
def test_an_edited_script_is_refused(change, said, tmp_path):
    crash(tmp_path, 5)
    with pytest.raises((mp.UsageError, mp.MismatchError), match=said):
        fit(tmp_path, **change)
    assert steps(tmp_path)[-1] == 5


@pytest.mark.parametrize("has_logger", [False, True])
def test_without_a_dirpath_only_a_script_that_did_not_end_resumes(
    has_logger, tmp_path, monkeypatch
):
    def start(**settings):
        monkeypatch.setattr(dirpath, "marker_cleanup", dirpath.MarkerCleanup())
        monkeypatch.setattr(dirpath, "_finished", dirpath.Counter())
        monkeypatch.delattr("sys.last_value", raising=False)
        logger = has_logger and CSVLogger(tmp_path)
        try:
            return [
                fit(tmp_path, saving=None, logger=logger),
                fit(tmp_path, saving=None, logger=logger and CSVLogger(tmp_path), **settings),
            ]
        finally:
            dirpath.marker_cleanup.end()

    with pytest.raises(mp.Interrupted):
        start(also=[Act(5, lambda: signal.raise_signal(signal.SIGTERM))])
    assert [*map(resumed_at, start())] == [12, 6]
    assert [trainer.ckpt_path for trainer in start()] == [None, None]


def test_a_loop_over_seeds_into_one_directory_or_mirror_is_refused(tmp_path):
    fit(tmp_path / "a", module=lambda: from_seed(1), mirror=tmp_path / "far", max_epochs=1)
    for folder, mirror in [("a", None), ("b", tmp_path / "far")]:
        with pytest.raises(mp.UsageError, match="from other weights"):
            fit(tmp_path / folder, module=lambda: from_seed(2), mirror=mirror, max_epochs=1)


def test_stock_files_of_a_run_that_has_ended_or_of_several_are_not_taken_over(tmp_path):
    fit(tmp_path, kind=pl.Trainer, saving={})
    with pytest.raises(mp.UsageError, match="that run has ended"):
        fit(tmp_path, saving={})
    fit(tmp_path, kind=pl.Trainer, saving={})
    with pytest.raises(mp.UsageError, match="several runs"):
        fit(tmp_path, saving={}, max_epochs=4)


def test_the_same_ckpt_path_with_other_data_is_refused(tmp_path):
    base = fit(tmp_path / "base", max_epochs=1).checkpoint_callback.best_model_path
    fit(tmp_path / "tuned", ckpt_path=base)
    with pytest.raises(mp.MismatchError, match="samples are other ones"):
        fit(tmp_path / "tuned", ckpt_path=base, data=steady)


@pytest.mark.parametrize("name", ["epoch=0-step=4.ckpt", "last.ckpt"])
def test_a_named_file_of_a_run_that_has_ended_trains_further_on_other_data(name, tmp_path):
    settings = {"saving": {"save_last": True}, "data": steady, "ckpt_path": tmp_path / "a" / name}
    fit(tmp_path / "a", max_epochs=1, saving={"save_last": True})
    expected = fit(tmp_path / "b", **settings)
    assert_ends_alike(fit(tmp_path / "a", **settings), expected)


def test_what_on_train_start_does_to_the_weights_is_not_done_twice(tmp_path):
    class Resets(Net):
        def on_train_start(self):
            self.net[-1].reset_parameters()

    assert_resumes_exactly(tmp_path, [2, 4, 9], module=Resets)


def test_pruning_trains_and_only_its_resume_is_refused(tmp_path):
    settings = {"callbacks": lambda: [ModelPruning("l1_unstructured", amount=0.1)]}
    crash(tmp_path, 6, **settings)
    with pytest.raises(mp.MilepostError, match="ModelPruning"):
        fit(tmp_path, **settings)
    assert steps(tmp_path)[-1] == 6


def test_stochastic_averaging_resumes_exactly_even_in_its_epoch_for_batch_norm(tmp_path):
    callbacks = lambda: [StochasticWeightAveraging(0.01, 2, device=None)]  # noqa: E731
    settings = {"callbacks": callbacks, "module": ByEpoch}
    straight = fit(tmp_path / "straight", **settings)
    for batch in (6, 9, 14):
        crash(tmp_path / "broken", batch, **settings)
    for _ in range(2):
        assert_same(weights(fit(tmp_path / "broken", **settings)), weights(straight))


def test_last_ckpt_resumes_from_the_mirror_on_an_empty_machine(tmp_path):
    near = tmp_path / "near"
    settings = {"saving": {"save_last": True}, "mirror": tmp_path / "far"}
    with pytest.raises(mp.Interrupted):
        fit(near, also=[Act(5, lambda: signal.raise_signal(signal.SIGTERM))], **settings)
    shutil.rmtree(near)
    resumed = fit(near, ckpt_path=near / "last.ckpt", **settings)
    assert mp.checkpoints(tmp_path / "far")[-1].step == 12
    assert_ends_alike(resumed, fit(tmp_path / "straight", saving={"save_last": True}))


@pytest.mark.parametrize("saving", [{}, {"monitor": "val_loss"}, {"save_last": True}])
def test_a_user_who_deletes_every_file_gets_a_new_run(saving, tmp_path):
    crash(tmp_path / "run", 9, saving=saving)
    for path in (tmp_path / "run").glob("*"):
        if path.is_file():
            path.unlink()
    again = fit(tmp_path / "run", saving=saving, module=lambda: Net(0.01))
    assert again.ckpt_path is None
    assert_ends_alike(again, fit(tmp_path / "new", saving=saving, module=lambda: Net(0.01)))


@pytest.mark.parametrize("name", ["last.ckpt", "epoch=1-step=8.ckpt"])
def test_either_of_a_steps_two_files_is_enough_for_an_exact_resume(name, tmp_path):
    settings = {"saving": {"save_last": True}}
    crash(tmp_path / "run", 9, **settings)
    (tmp_path / "run" / name).unlink()
    assert command("fork", tmp_path / "run", tmp_path / "fork") == 0
    straight = fit(tmp_path / "straight", **settings)
    for folder in ("run", "fork"):
        assert_ends_alike(fit(tmp_path / folder, **settings), straight)


def test_renaming_the_best_file_starts_no_new_run(tmp_path):
    saving = {"monitor": "val_loss", "mode": "max"}
    best = fit(tmp_path, saving=saving).checkpoint_callback.best_model_path
    shutil.move(best, tmp_path / "best.ckpt")
    assert resumed_at(fit(tmp_path, saving=saving, max_epochs=4)) == 12


def test_the_commands_follow_a_linked_last_file(tmp_path):
    fit(tmp_path, saving={"save_last": "link"})
    assert command("verify", tmp_path / "last.ckpt") == 0
