import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import milepost as mp
from milepost.checkpoint.directory import leases
from milepost.checkpoint.directory.owner import expect_writer
from milepost.cli.views.formatting import size
from milepost.run.directory import RunDirectory
from milepost.run.job_status import JobStatus
from milepost.storage import locate
from tests.support import command, exit_code, fork, saved, spawn, train, train_until_crash
from tests.tasks import Regress, regress
from tests.waiting import wait_until

EXPERIMENT = mp.Experiment(Regress(), 12, save=mp.Every(steps=4), log=mp.Logging(2))


@pytest.fixture
def status(capsys):
    def status(run, *options):
        capsys.readouterr()
        assert command("status", run, *options) == 0
        output = capsys.readouterr().out
        return json.loads(output, parse_constant=pytest.fail) if options else output

    return status


def kept(facts):
    return {checkpoint["step"]: checkpoint["kept"] for checkpoint in facts["checkpoints"]}


def test_a_running_trainer_shows_its_step_time_left_and_the_work_at_risk(tmp_path, status):
    stages = mp.Progressive([mp.Stage(Regress(), 5), mp.Stage(Regress(), 7)])
    with mp.Trainer(replace(EXPERIMENT, task=stages), tmp_path) as trainer:
        trainer.train(6)
        wait_until(lambda: status(tmp_path, "--json")["at_risk"]["steps"] == 2)
        wait_until(lambda: status(tmp_path, "--json")["at_risk"]["checkpoint"] == 4)
        facts, text = status(tmp_path, "--json"), status(tmp_path)
    assert [facts[key] for key in ("state", "step", "steps", "stage")] == ["running", 6, 12, 1]
    speed = facts["metrics"]["steps/sec"]
    assert facts["seconds_left"] == pytest.approx(6 / speed)
    assert facts["at_risk"] == {"steps": 2, "seconds": pytest.approx(2 / speed), "checkpoint": 4}
    assert "running, step 6 of 12, stage 1" in text
    assert "A crash now would lose 2 steps" in text
    assert status(tmp_path, "--json")["state"] == "stopped"


def test_a_killed_trainer_is_dead_a_crashed_one_failed_and_a_resumed_one_finished(tmp_path, status):
    (tmp_path / "7.SIGKILL").touch()
    run, line = tmp_path / "run", ["train", "tests.tasks:regress", tmp_path / "run"]
    assert exit_code(fork(command, *line, FATE=tmp_path)) == -signal.SIGKILL
    assert status(run, "--json")["state"] == "dead"
    assert "A resume starts from" in status(run)
    train_until_crash(regress, run, 10)
    assert status(run, "--json")["jobs"]["trainer"]["reason"].startswith("Crash")
    assert "failed, step 10 of 12" in status(run)
    assert "starts from step 8, and redoes 2 steps" in status(run)
    assert command(*line) == 0
    facts = status(run, "--json")
    assert (facts["state"], facts["restarts"], facts["seconds_left"]) == ("finished", 2, None)
    assert "steps redone" in status(run)


def test_each_checkpoint_says_why_it_is_kept_and_each_sidecar_how_far_it_lags(tmp_path, status):
    keep = mp.Keep(last=1, every_steps=10, best=1, metric="eval_dev/loss")
    experiment = replace(EXPERIMENT, save=mp.Every(steps=2), keep=keep)
    leases.register_follower(locate(tmp_path / "train"), "eval_dev")
    train(experiment, tmp_path, steps=4)
    assert status(tmp_path, "--json")["jobs"]["eval_dev"]["state"] == "not started"
    mp.RunnerManager(experiment, tmp_path).run("eval_dev", once=True)
    saved(tmp_path)[1].record("eval_dev", {"loss": -1.0, "odd": float("nan")})
    train(experiment, tmp_path)
    reader = mp.watch(tmp_path / "train", first_step=12)
    next(reader)
    facts = status(tmp_path, "--json")
    reader.close()
    assert kept(facts) == {
        0: ["every 10 steps"],
        2: ["best"],
        6: ["awaits eval_dev"],
        8: ["awaits eval_dev"],
        10: ["every 10 steps", "awaits eval_dev"],
        12: ["last 1", "awaits eval_dev", "being read"],
    }
    best = facts["checkpoints"][1]
    assert best["scores"] == {"eval_dev/loss": -1.0, "eval_dev/odd": "nan"}
    assert best["bytes"] == saved(tmp_path)[1].nbytes
    lag = facts["sidecars"]["eval_dev"]
    assert (lag["scored_step"], lag["lag_checkpoints"], lag["lag_steps"]) == (4, 4, 8)
    assert "4 checkpoints, 8 steps" in status(tmp_path)


def test_a_runs_pin_is_for_a_roll_back(tmp_path, status):
    with mp.Checkpointer(tmp_path / "train", keep=mp.Keep(last=1)) as saver:
        saver.pin(1)
        for step in (1, 2):
            saver.save(step, {"step": {"number": step}})
    assert kept(status(tmp_path, "--json")) == {1: ["for a roll-back"], 2: ["last 1"]}


def test_checkpoints_that_share_files_show_the_room_that_they_take_together(tmp_path, status):
    model = torch.nn.Linear(512, 512).requires_grad_(False)
    with mp.Checkpointer(tmp_path / "linked", keep=mp.Keep(last=None)) as saver:
        for step in range(5):
            saver.save(step, {"model": model})
    found = mp.checkpoints(tmp_path / "linked")
    taken, summed = sum(c.new_bytes for c in found), sum(c.nbytes for c in found)
    line = f"share files, so together they take {size(taken)}, not {size(summed)}."
    assert line in status(tmp_path / "linked")
    shutil.copytree(tmp_path / "linked", tmp_path / "copied")
    assert "share files" not in status(tmp_path / "copied")


def test_damaged_checkpoints_are_named_and_count_as_lost_work(tmp_path, status):
    train(replace(EXPERIMENT, steps=16), tmp_path)
    (tmp_path / "train/ckpt-00000016/manifest.json").write_text("{")
    next(tmp_path.glob("train/ckpt-00000012/model.*")).unlink()
    next(tmp_path.glob("train/ckpt-00000008/model.*")).write_text("short")
    facts = status(tmp_path, "--json")
    assert [c["step"] for c in facts["checkpoints"] if c["damage"]] == [8, 12, 16]
    assert (facts["at_risk"]["steps"], facts["at_risk"]["checkpoint"]) == (12, 4)
    assert status(tmp_path).count("warning:") == 3


@pytest.mark.slow
def test_a_run_is_shown_whichever_of_its_files_is_lost_or_garbled(tmp_path, status):
    train_until_crash(EXPERIMENT, tmp_path, 2)
    train(replace(EXPERIMENT, keep=mp.Keep(last=1)), tmp_path)
    mp.RunnerManager(EXPERIMENT, tmp_path).run("eval_dev", once=True, all_checkpoints=True)
    for file in [path for path in tmp_path.rglob("*") if path.is_file()]:
        original, garbled = file.read_bytes(), [b"\xff{"]
        if file.suffix == ".json":
            fields = json.loads(original)
            changes = [{key: odd} for key in fields for odd in ("?", [1], None)]
            garbled += [json.dumps(fields | change).encode() for change in changes]
        for data in garbled if file.name != "manifest.json" else garbled[:1]:
            file.write_bytes(data)
            assert "step 12" in status(tmp_path)
        file.unlink()
        assert status(tmp_path, "--json")["step"] == 12
        file.write_bytes(original)
    (tmp_path / "run.json").write_text("[]")
    assert "run.json is damaged" in status(tmp_path)


def test_a_run_whose_trainer_is_still_importing_is_starting(tmp_path, status):
    expect_writer(locate(tmp_path / "train"), mp.Keep())
    assert "starting, step 0" in status(tmp_path)
    assert "No checkpoint yet" in status(tmp_path)


def test_what_is_not_a_run_is_refused(tmp_path, capsys):
    for path, message in [(tmp_path, "isn't a run or a study"), (tmp_path / "x", "doesn't exist")]:
        assert command("status", path) == 2
        assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_colour_is_for_terminals_and_a_users_text_stays_text(tmp_path, status, monkeypatch):
    JobStatus(RunDirectory(tmp_path), "trainer").end("failed", "\x1b[2J[red]two\nlines")
    assert "\\x1b[2J[red]two lines" in status(tmp_path)
    assert "\x1b" not in status(tmp_path)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[31mfailed" in status(tmp_path)
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in status(tmp_path)


def test_a_watch_outlasts_a_stop_and_ends_with_the_run(tmp_path):
    train(EXPERIMENT, tmp_path, steps=5)
    with spawn("status", tmp_path, "--watch", "--json", stdout=subprocess.PIPE) as watch:
        try:
            assert json.loads(watch.stdout.readline())["state"] == "stopped"
            train(EXPERIMENT, tmp_path)
            assert json.loads(watch.stdout.readlines()[-1])["state"] == "finished"
            assert watch.wait() == 0
        finally:
            watch.kill()


@pytest.mark.parametrize(
    ("name", "unwanted"),
    [("status", "torch tests numpy optuna rich pydantic fsspec"), ("report", "torch tests optuna")],
)
def test_neither_torch_nor_the_users_code_is_imported(tmp_path, name, unwanted):
    train(regress, tmp_path)
    code = "import sys, milepost.cli as c; assert not c.main(sys.argv[1:]); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, name, tmp_path], text=True)
    assert not set(unwanted.split()) & set(output.splitlines()[-1].split())
