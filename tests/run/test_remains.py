"""Runs that have lost something, or were killed at a bad moment."""

import json
import shutil
import tracemalloc
from contextlib import closing
from dataclasses import dataclass, replace

import pytest

import milepost as mp
from milepost.run.metrics_log import MetricsLog, line_of, metrics_of, read_metrics
from milepost.run.scores import ScoreHistory
from milepost.storage import locate
from milepost.trainer.duties.reporting import LogWriter
from tests.checkpoint.disks import WatchedDisk, error
from tests.checkpoint.support import numbered, resume, save_steps, steps_in
from tests.support import Crash, command, saved, saved_steps, scalars, train
from tests.tasks import Regress, regress

LINE = ["train", "tests.tasks:regress"]


def files_of(run):
    return {file: file.read_bytes() for file in run.glob("train/[me]*")}


@pytest.mark.parametrize("lost", ["train/ckpt-*", "train/[c.]*", "train"])
def test_a_run_whose_checkpoints_are_gone_is_not_started_over(tmp_path, capsys, lost):
    train(regress, tmp_path)
    for folder in tmp_path.glob(lost):
        if folder.is_dir():
            shutil.rmtree(folder)
    before = files_of(tmp_path)
    for _ in range(2):
        assert command(*LINE, tmp_path) == 1
        assert "To start over on purpose, delete all of" in capsys.readouterr().err
    assert files_of(tmp_path) == before


def test_a_plain_directory_names_the_newest_checkpoint_that_is_gone(tmp_path, caplog):
    save_steps(tmp_path, [1, 2])
    shutil.rmtree(tmp_path / "ckpt-00000002")
    assert resume(tmp_path, numbered(0)) == 1
    assert "ckpt-00000002 is gone, so this resumes from the older step 1" in caplog.text
    shutil.rmtree(tmp_path / "ckpt-00000001")
    with pytest.raises(mp.DamagedError, match="has had a checkpoint of step 1, and now has none"):
        resume(tmp_path, numbered(0))
    shutil.rmtree(tmp_path / ".milepost")
    assert resume(tmp_path, numbered(0)) == 0


def test_an_unfinished_saves_folder_is_no_progress(tmp_path):
    train(regress, tmp_path, 0)
    (litter := tmp_path / "train/ckpt-00000004").mkdir()
    (litter / "unfinished.0123456789abcdef.json").touch()
    assert command(*LINE, tmp_path, "--task.width", 9) == 0


def test_the_last_row_outlasts_a_kill_just_after_the_last_save(tmp_path, monkeypatch):
    def kill(_):
        raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(LogWriter, "conclude", kill)
        train(replace(regress, steps=5), tmp_path)
    assert train(replace(regress, steps=5), tmp_path) == []
    assert [row["step"] for row in read_metrics(locate(tmp_path / "train"))] == [2, 4, 5]


ODD = {"step": 7.0, "time": 8.0, "a\nloss: 0": 9.0, "\x1b[2Jb": 10.0}


@dataclass(frozen=True)
class OddlyNamed(Regress):
    def loss(self, model, batch):
        return mp.Output(super().loss(model, batch).loss, ODD)


oddly_named = mp.Experiment(OddlyNamed(), 2)


def test_metrics_keep_their_names_and_those_stay_text(tmp_path, capsys):
    assert command("train", f"{__name__}:oddly_named", tmp_path) == 0
    assert command("eval", tmp_path) == command("status", tmp_path) == 0
    assert "\x1b" not in "".join(capsys.readouterr())
    (row,) = read_metrics(locate(tmp_path / "train"))
    score = ScoreHistory(locate(tmp_path / "eval_dev")).read()[2]
    assert row["step"] == 2 and score["loss"] > 0
    for found in (
        metrics_of(row),
        score,
        {k: v[0][1] for k, v in scalars(tmp_path / "train").items()},
    ):
        assert ODD.items() <= found.items()


def test_a_run_stands_for_its_checkpoints_and_a_folder_above_it_says_where_they_are(
    tmp_path, caplog
):
    train(regress, tmp_path / "runs/a", 4)
    assert mp.checkpoints(tmp_path / "runs/a") == saved(tmp_path / "runs/a")
    assert [found.step for found in mp.watch(tmp_path / "runs/a", once=True)] == [0, 4]
    assert list(mp.watch(tmp_path, once=True)) == []
    assert f"but these do: {tmp_path / 'runs/a'}" in caplog.text


def test_evaluating_in_place_shows_no_job_that_was_never_meant_to_start(tmp_path, capsys):
    assert command(*LINE, tmp_path, "--eval.every_steps", 4) == 0
    capsys.readouterr()
    assert command("status", tmp_path, "--json") == 0
    facts = json.loads(capsys.readouterr().out)
    assert (list(facts["jobs"]), facts["sidecars"]["eval_dev"]["scored_step"]) == (["trainer"], 12)


def test_a_roll_back_withdraws_the_exports_of_its_steps(tmp_path):
    task = Regress(count=40, batch=1, shuffle=False, poison=(6,))
    experiment = replace(
        regress,
        task=task,
        keep=mp.Keep(best=1, metric="eval_dev/loss"),
        eval=mp.Evaluation(every_steps=2),
        export=mp.Exporting(every_steps=2, best=True, keep=9),
        divergence=mp.Divergence(1, skip_steps=3),
    )

    def stop_after_the_roll_back(result):
        if (tmp_path / "train/rollbacks.json").exists():
            raise Crash

    with pytest.raises(Crash):
        train_with = mp.Trainer(experiment, tmp_path, hooks=[stop_after_the_roll_back])
        with train_with as trainer:
            trainer.train()
    assert saved_steps(tmp_path)[-1] == 4
    assert [found.step for found in mp.checkpoints(tmp_path / "exported_ckpts")] == [2, 4]
    assert mp.checkpoints(tmp_path / "exported_ckpts/best")[-1].step == 4
    assert [step for step, _ in scalars(tmp_path / "eval_dev")["loss"]] == [2, 4]


def test_trouble_with_deleting_is_one_warning_and_ends_no_run(tmp_path, caplog):
    def refuse(operation, path, *_):
        if operation == "unlink" and path.endswith("manifest.json"):
            raise error(13)

    save_steps(WatchedDisk(refuse).at(tmp_path), [1, 2, 3], keep=mp.Keep(last=1))
    assert caplog.text.count("can't be deleted for now") == 1
    save_steps(tmp_path, [4], keep=mp.Keep(last=1))
    assert steps_in(tmp_path) == [4]


def test_a_save_touches_as_many_files_however_many_checkpoints_are_kept(tmp_path):
    calls, counts = [], []
    disk = WatchedDisk(lambda _, path, *__: calls.append("ckpt-" in str(path)))
    keep = mp.Keep(last=2, best=1, metric="loss", every_steps=2)
    with mp.Checkpointer(disk.at(tmp_path), keep=keep, background=False) as saver:
        for step in range(1, 102):
            calls.clear()
            saver.save(step, {"n": {"n": step}}, {"loss": abs(step - 5)})
            counts.append(sum(calls))
    assert counts[100] == counts[20] > 0


@pytest.mark.slow
def test_a_resume_holds_a_small_part_of_the_log(tmp_path):
    metrics = {f"metric {number}": 0.1 for number in range(100)}
    text = b"".join(line_of(step, 0, 0, metrics).text + b"\n" for step in range(1, 12_001))
    (tmp_path / "metrics.jsonl").write_bytes(text)
    tracemalloc.start()
    with closing(MetricsLog(locate(tmp_path), 12_000)):
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(text) / 3 and (tmp_path / "metrics.jsonl").read_bytes() == text
