import dataclasses
import errno
import os
import shutil

import pytest
import torch
from torch.testing import assert_close

import milepost as mp
from milepost.checkpoint.directory.leases import Lease
from milepost.cli import main
from tests.export.models import (
    Regression,
    contents,
    experiment,
    export,
    program,
    record,
    trained,
    weights,
)

NAME = "tests.export.models:experiment"


def saved(run, step, part="model"):
    return mp.Checkpoint(run / f"train/ckpt-{step:08d}").load(part)[part]


@pytest.fixture
def run(tmp_path):
    """Steps 0 to 4, of which step 2 has the lowest loss."""
    trained(experiment, tmp_path / "run")
    for checkpoint in mp.checkpoints(tmp_path / "run/train"):
        checkpoint.record("eval_dev", {"loss": abs(checkpoint.step - 2.1)})
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ("", 4),
        ("--checkpoint 1", 1),
        ("--checkpoint run/train/ckpt-00000003", 3),
        ("--checkpoint best --keep.metric eval_dev/loss", 2),
        ("--checkpoint best --keep.metric eval_dev/loss --keep.mode max", 0),
    ],
)
def test_the_command_takes_the_newest_the_best_or_a_named_checkpoint(
    run, monkeypatch, capsys, options, step
):
    monkeypatch.chdir(run.parent)
    assert main(["export", "run", "--formats", "weights", *options.split()]) == 0
    assert capsys.readouterr().out == f"{run}/inference_graphs/model.safetensors\n"
    assert record(run)["step"] == step
    assert_close(weights(run), saved(run, step), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("--checkpoint 9", 2, "It has: 0, 1, 2, 3, 4."),
        ("--checkpoint bets", 2, "takes newest, best, a step"),
        ("--checkpoint best", 2, "Set keep.metric"),
        ("--checkpoint best --keep.metric eval_dev/f1", 1, "They have: eval_dev/loss."),
        ("--formats tflite", 2, "not 'tflite'"),
        ("--signatures ,", 2, "one or more names"),
        ("--task.width 9", 1, "doesn't fit"),
    ],
)
def test_a_wrong_request_gets_one_message_and_no_files(
    run, monkeypatch, capsys, options, code, message
):
    monkeypatch.chdir(run.parent)
    assert main(["export", "run", *options.split()]) == code
    assert message in capsys.readouterr().err
    assert not (run / "inference_graphs").exists()


def test_with_no_checkpoint_it_writes_programs_and_no_weights(tmp_path, capsys):
    options = ["--experiment", NAME, "--task.width", "6", "--formats"]
    assert main(["export", str(tmp_path), *options, "weights,pretrained"]) == 1
    assert "no weights to export" in capsys.readouterr().err
    assert main(["export", str(tmp_path), *options, "weights,pretrained,portable"]) == 0
    assert "weights are untrained" in capsys.readouterr().err
    assert contents(tmp_path).keys() == {"export.json", "inference.pt2"}
    assert program(tmp_path).model.get_parameter("0.weight").shape == (6, 3)


@pytest.mark.parametrize("name", ["model.safetensors", "pretrained/config.json"])
def test_older_weights_dont_pass_for_those_of_an_untrained_export(tmp_path, name):
    stale = tmp_path / "inference_graphs" / name
    stale.parent.mkdir(parents=True)
    stale.write_text("older")
    with pytest.raises(mp.UsageError, match=f"no export recorded.*{name}"):
        export(experiment, tmp_path, formats="portable")
    assert stale.read_text() == "older"
    (tmp_path / "inference_graphs/export.json").write_text(f'{{"step": null, "files": ["{name}"]}}')
    export(experiment, tmp_path, formats="portable")
    assert contents(tmp_path).keys() == {"export.json", "inference.pt2"}


def test_the_checkpoint_before_the_first_step_is_exported_only_by_name(tmp_path):
    with mp.Trainer(experiment, tmp_path) as trainer:
        trainer.save()
    with pytest.raises(mp.MilepostError, match="no weights to export"):
        export(experiment, tmp_path, formats="weights")
    export(experiment, tmp_path, checkpoint=0, formats="weights")
    assert_close(weights(tmp_path), saved(tmp_path, 0))


def test_untrained_weights_never_replace_trained_ones(run):
    export(experiment, run, formats="weights")
    shutil.rmtree(run / "train")
    with pytest.raises(mp.MilepostError, match="won't replace the export of step 4"):
        export(experiment, run, formats="weights")


def test_another_runs_checkpoint_is_only_read(run, tmp_path):
    source = run / "train/ckpt-00000001"
    before = source.stat().st_mtime_ns
    export(experiment, tmp_path / "new", checkpoint=source, formats="weights")
    assert_close(weights(tmp_path / "new"), saved(run, 1))
    assert source.stat().st_mtime_ns == before


def test_a_damaged_checkpoint_is_not_exported(run):
    (file,) = run.glob("train/ckpt-00000004/model.*")
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(mp.DamagedError):
        export(experiment, run, formats="weights")


def test_averaged_weights_are_taken_where_kept(tmp_path):
    averaging = dataclasses.replace(experiment, ema_decay=0.9)
    model = trained(averaging, tmp_path)
    export(averaging, tmp_path, formats="weights")
    assert_close(weights(tmp_path), saved(tmp_path, 4, "averaged"), rtol=0, atol=0)
    assert not torch.equal(weights(tmp_path)["0.weight"], model[0].weight)


def test_each_checkpoint_gets_its_own_stages_model(tmp_path):
    stages = [mp.Stage(Regression(width=4), 2), mp.Stage(Regression(width=9), 2)]
    growing = mp.Experiment(mp.Progressive(stages), save=mp.Every(steps=1))
    trained(growing, tmp_path)
    for step, width in (1, 4), (4, 9):
        export(growing, tmp_path, checkpoint=step, formats="weights")
        assert len(weights(tmp_path)["0.weight"]) == width


def train_on(run):
    trained(dataclasses.replace(experiment, steps=8, keep=mp.Keep(last=1)), run)


def test_retention_spares_a_checkpoint_while_it_is_being_read(run):
    class Overtaken(Regression):
        def build_model(self):
            train_on(run)
            return super().build_model()

    export(mp.Experiment(Overtaken(), steps=4), run, formats="weights")
    assert record(run)["step"] == 4
    assert [checkpoint.step for checkpoint in mp.checkpoints(run / "train")] == [4, 8]
    assert not list(run.glob("train/*/lease*"))


def test_where_retention_comes_first_the_next_newest_is_taken(run, monkeypatch):
    acquire = Lease.acquire

    def late(lease):
        monkeypatch.setattr(Lease, "acquire", acquire)
        train_on(run)
        return acquire(lease)

    monkeypatch.setattr(Lease, "acquire", late)
    export(experiment, run, formats="weights")
    assert record(run)["step"] == 8


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC])
def test_a_run_that_cant_be_written_to_is_exported_elsewhere(run, tmp_path, monkeypatch, number):
    def refusing(real, writes=lambda *_: True):
        def call(path, *arguments, **options):
            if str(path).startswith(str(run)) and writes(*arguments):
                raise OSError(number, os.strerror(number), str(path))
            return real(path, *arguments, **options)

        return call

    monkeypatch.setattr(os, "open", refusing(os.open, lambda flags, *_: flags & os.O_CREAT))
    monkeypatch.setattr(os, "mkdir", refusing(os.mkdir))
    options = ["export", str(run), "--formats", "weights"]
    assert main(options) == 1
    assert main([*options, "--output", str(tmp_path / "inference_graphs")]) == 0
    assert_close(weights(tmp_path), saved(run, 4), rtol=0, atol=0)
