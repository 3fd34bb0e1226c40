"""An experiment with a mirror, which is a whole run directory."""

import json
import shutil
from dataclasses import replace

import pytest

import milepost as mp
from milepost.run.directory import RunDirectory
from milepost.run.metrics_log import read_metrics
from milepost.run.mirrored_run import run_to_resume
from milepost.storage import locate
from tests.support import (
    Crash,
    command,
    differences,
    saved,
    saved_steps,
    scalars,
    score_in,
    train,
    train_until_crash,
)
from tests.tasks import Regress, regress
from tests.waiting import wait_until

LINE = ["train", "tests.tasks:regress"]
SCORED = replace(
    regress,
    keep=mp.Keep(last=1, best=1, metric="eval_dev/loss"),
    eval=mp.Evaluation(every_steps=2),
    export=mp.Exporting(every_steps=4, best=True),
)


@pytest.fixture
def near(tmp_path):
    return tmp_path / "near"


@pytest.fixture
def far(tmp_path):
    return tmp_path / "far"


def status_of(run, capsys):
    capsys.readouterr()
    assert command("status", run, "--json") == 0
    return json.loads(capsys.readouterr().out)


def contents(run):
    return {
        "rows": [
            (row["step"], f"{row['loss']:.5g}") for row in read_metrics(locate(run / "train"))
        ],
        "events": scalars(run / "train")["loss"],
        "scores' events": [(at, f"{value:.5g}") for at, value in scalars(run / "eval_dev")["loss"]],
        "scores": {file.name: score_in(file)["loss"] for file in run.glob("eval_dev/score-*")},
        "checkpoints": saved_steps(run),
        "exported": mp.checkpoints(run / "exported_ckpts")[-1].step,
        "best": mp.checkpoints(run / "exported_ckpts/best")[-1].scores,
    }


def test_an_empty_machine_goes_on_from_the_mirror_and_both_end_as_an_undisturbed_run(
    near, far, tmp_path, capsys, caplog
):
    train(SCORED, tmp_path / "straight")
    experiment = replace(SCORED, mirror=far)
    for step in (5, 9):
        train_until_crash(experiment, near, step)
        shutil.rmtree(near)
    assert train(experiment, near)[0].step == 9
    assert [record.message for record in caplog.records if record.levelname != "INFO"] == []
    for run in (near, far):
        assert differences(run, tmp_path / "straight") == []
        assert contents(run) == contents(tmp_path / "straight")
        facts = status_of(run, capsys)
        assert (facts["state"], facts["restarts"], facts["problems"]) == ("finished", 2, [])
    assert status_of(near, capsys)["mirror"]["lag_steps"] == 0
    assert read_metrics(locate(far / "train"))[-1] == read_metrics(locate(near / "train"))[-1]


def test_recorded_overrides_hold_and_a_change_is_refused_on_an_empty_machine(near, far, capsys):
    assert command(*LINE, near, "--mirror", far, "--task.lr", 0.5, "--steps", 4) == 0
    shutil.rmtree(near)
    assert command(*LINE, near, "--mirror", far, "--task.lr", 0.1) == 2
    assert f"{far} was trained with other parameters: task.lr was 0.5" in capsys.readouterr().err
    assert not near.exists()
    assert command(*LINE, near, "--mirror", far, "--steps", 8) == 0
    assert saved(far)[-1].load("progress")["progress"]["params"]["task.lr"] == 0.5
    shutil.rmtree(near)
    with pytest.raises(mp.UsageError, match=r"task\.width was 8 and is now 9"):
        train(replace(regress, task=replace(regress.task, width=9), mirror=far), near)
    assert json.loads((far / "run.json").read_text())["params"]["task.width"] == 8


def test_a_sidecar_of_the_mirror_decides_what_is_kept_and_when_the_run_stops(near, far):
    rule = mp.EarlyStop("eval_dev/counter", window=4)  # It never changes, so step 0 is the best.
    experiment = replace(regress, steps=100, keep=mp.Keep(last=1), early_stop=rule, mirror=far)
    with mp.Trainer(experiment, near) as trainer:
        wait_until(lambda: saved_steps(far) == [0])
        trainer.train(4)
        wait_until(lambda: 4 in saved_steps(far))
        mp.RunnerManager(experiment, far).run("eval_dev", once=True, all_checkpoints=True)
        wait_until(lambda: len(list(near.glob("eval_dev/score-*"))) == 2 and saved(near)[0].scores)
    assert train(experiment, near) == []
    assert saved_steps(near) == saved_steps(far) == [0, 4]


def test_what_is_scored_and_exported_after_the_end_reaches_the_mirror(near, far):
    keep = ["--keep.last", 1, "--keep.best", 1, "--keep.metric", "eval_dev/loss", "--export.best"]
    assert command(*LINE, near, "--mirror", far, *keep) == 0
    assert command("eval", near, "--all") == 0
    assert command("export", near, "--formats", "weights") == 0
    assert len(list(far.glob("eval_dev/score-*"))) == 4
    assert saved_steps(far) == saved_steps(near) != [0, 4, 8, 12]
    assert mp.checkpoints(far / "exported_ckpts/best")[-1].step == saved_steps(near)[0]
    weights = [run / "inference_graphs/model.safetensors" for run in (near, far)]
    assert weights[0].read_bytes() == weights[1].read_bytes()


def test_a_roll_back_takes_back_the_mirrors_rows_and_scores(near, far, tmp_path):
    task = Regress(count=40, batch=1, shuffle=False, poison=(8,))
    experiment = replace(SCORED, task=task, divergence=mp.Divergence(1, skip_steps=4))

    def let_it_arrive(result):
        if result.step == 8 and not (near / "train/rollbacks.json").exists():
            wait_until((far / "eval_dev/score-00000006.txt").exists)
        elif result.step == 11:
            raise Crash

    experiment = replace(experiment, keep=replace(SCORED.keep, last=5))
    train(experiment, tmp_path / "straight")
    experiment = replace(experiment, mirror=far)
    with pytest.raises(Crash), mp.Trainer(experiment, near, hooks=[let_it_arrive]) as trainer:
        trainer.train()
    shutil.rmtree(near)
    train(experiment, near)
    assert differences(far, tmp_path / "straight") == []
    for key in ("rows", "events", "scores", "scores' events", "best"):
        assert contents(far)[key] == contents(tmp_path / "straight")[key]


@pytest.mark.parametrize(
    ("run", "mirror", "message"),
    [
        ("near", "near/copy", "must be apart"),
        ("far", "far", "is this run's mirror. Train in a local directory"),
        ("memory://mirrored", "far", "saves to a disk first"),
        ("near", "unmounted/far", "doesn't exist. Mount it"),
    ],
)
def test_a_mirror_that_cannot_work_is_refused(tmp_path, monkeypatch, run, mirror, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mp.MilepostError, match=message):
        train(replace(regress, mirror=mirror), run)


@pytest.mark.slow
@pytest.mark.parametrize(
    "lost", ["train/metrics.jsonl", "train/events*", "run.json", "exported_ckpts/best/*/model*"]
)
@pytest.mark.parametrize("machine", ["empty", "older"])
def test_damage_in_the_mirror_is_repaired_and_spreads_nowhere(near, far, tmp_path, lost, machine):
    train(SCORED, tmp_path / "straight")
    experiment = replace(SCORED, mirror=far)
    train(experiment, near, 4)
    train(experiment, tmp_path / "second", 4)
    for file in far.glob(lost):
        file.write_bytes(b"")
    if machine == "empty":
        shutil.rmtree(near)
    train(experiment, near)
    for run in (near, far):
        assert contents(run) == contents(tmp_path / "straight")
        assert command("verify", run) == 0
        assert json.loads((run / "run.json").read_text())["params"]["steps"] == 12


def test_a_disk_that_returns_gets_the_scores_of_checkpoints_that_the_mirror_has_deleted(
    near, far, tmp_path
):
    keep = ["--keep.last", 1, "--keep.best", 1, "--keep.metric", "eval_dev/counter"]  # 0 is best.
    assert command(*LINE, near, "--mirror", far, *keep, "--steps", 4) == 0
    assert command(*LINE, tmp_path / "second", "--mirror", far, "--steps", 8) == 0
    assert command("eval", far, "--all") == 0
    assert saved_steps(far) == [0, 8]
    assert command(*LINE, near, "--steps", 12) == 0
    assert saved_steps(near) == [0, 12]


def test_a_copy_is_refused_its_originals_mirror_and_sends_nothing_there(
    near, far, tmp_path, capsys
):
    assert command(*LINE, near, "--mirror", far, "--steps", 4) == 0
    copy = shutil.copytree(near, tmp_path / "copy")
    assert command("eval", copy) == command("export", copy, "--formats", "weights") == 0
    assert not (far / "eval_dev").exists() and not (far / "inference_graphs").exists()
    change = ["--steps", 8, "--task.lr", 0.3, "--allow-change", "task.lr"]
    assert command(*LINE, copy, *change) != 0
    assert "is a copy of" in capsys.readouterr().err
    assert command(*LINE, copy, *change, "--mirror", "none") == 0
    assert command(*LINE, near, "--steps", 12) == 0
    assert saved(far)[-1].load("progress")["progress"]["params"]["task.lr"] == 0.01


def test_an_original_takes_no_record_of_a_copy_that_got_its_mirror(near, far, tmp_path, capsys):
    assert command(*LINE, near, "--mirror", far, "--steps", 4) == 0
    copy, away = shutil.copytree(near, tmp_path / "copy"), near.rename(tmp_path / "away")
    assert command(*LINE, copy, "--steps", 8, "--task.lr", 0.3, "--allow-change", "task.lr") == 0
    record = (away.rename(near) / "run.json").read_text()
    assert run_to_resume(RunDirectory(near), far).root.path == near
    assert command(*LINE, near) != 0
    assert "are copies of one directory" in capsys.readouterr().err
    assert ((near / "run.json").read_text(), saved_steps(near)) == (record, [0, 4])


@pytest.mark.parametrize("step", [4, 8])
@pytest.mark.parametrize("is_parent_here", [True, False])
def test_a_fork_is_refused_its_parents_mirror(near, far, tmp_path, step, is_parent_here):
    assert command(*LINE, near, "--mirror", far, "--steps", 8) == 0
    assert command("fork", near, tmp_path / "fork", "--checkpoint", step) == 0
    if not is_parent_here:
        shutil.rmtree(near)
    newest = saved(far)[-1]
    assert command(*LINE, tmp_path / "fork", "--mirror", far, "--steps", 12) != 0
    assert (saved_steps(tmp_path / "fork"), saved(far)[-1]) == ([step], newest)
    assert command(*LINE, tmp_path / "fork", "--mirror", tmp_path / "own", "--steps", 12) == 0


@pytest.mark.parametrize("way_in", ["command", "python"])
def test_a_run_that_was_trained_in_its_mirror_goes_on_from_there_and_keeps_the_mirror(
    near, far, tmp_path, way_in
):
    assert command(*LINE, near, "--mirror", far, "--steps", 4) == 0
    assert command(*LINE, far, "--mirror", "none", "--steps", 8) == 0
    trained_there = saved(far)[-1]
    if way_in == "command":
        assert command(*LINE, near, "--steps", 12) == 0
    else:
        train(replace(regress, steps=16, mirror=far), near)
    assert trained_there in saved(far)
    assert [c.save_id for c in saved(near)][2:] == [c.save_id for c in saved(far)][2:]
    assert saved_steps(far)[-1] >= 12
