"""Commands find their places again: when pasted, from another folder, and after a failure."""

import errno
import json
import os
import shutil
import signal
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

import milepost as mp
from milepost.errors import command_line
from milepost.storage.local import LocalLocation
from tests.support import ROOT, command, differences, exit_code, fork, saved_steps, train
from tests.tasks import Regress, regress

LINE = ["train", "tests.tasks:regress"]
ODD_NAMES = ["a  b;c", 'it\'s "$HOME"', "-x", "new\nline\tand\xa0\x1b'é"]


def pasted(line):
    """The arguments that a shell passes to the command."""
    script = f"milepost() {{ printf '%s\\0' \"$@\"; }}; {line}"
    return subprocess.check_output(["bash", "-c", script], text=True).split("\0")[:-1]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = tmp_path_factory.mktemp("trained") / "run"
    assert command(*LINE, run) == command("eval", run, "--once", "--all") == 0
    return run


@pytest.mark.parametrize("name", ODD_NAMES)
def test_printed_commands_paste(tmp_path, capsys, monkeypatch, name):
    assert command_line("milepost", name).isprintable()
    monkeypatch.chdir(tmp_path)
    old, new = tmp_path / name, tmp_path / (name * 2)
    best = ["--checkpoint", "best", "--keep.best", 1, "--keep.metric", "eval_dev/loss"]
    assert command(*LINE, old, "--steps", 1) == 0
    assert command("export", old, *best) == 1
    assert command(*pasted(capsys.readouterr().err.split("`")[1])) == 0
    assert command("fork", old, new, "--checkpoint", "best", *best[2:], "--steps", 2) == 0
    _, *arguments = pasted(capsys.readouterr().out.partition("Start it with: ")[2])
    assert command("train", *arguments) == 0
    assert saved_steps(new)[-1] == 2


@pytest.fixture
def move(tmp_path, monkeypatch):
    """Starts in one working directory, and gives the call that goes to another."""
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "first")
    return lambda: monkeypatch.chdir(tmp_path / "second")


@pytest.mark.parametrize("way", ["flag", "older record", "code"])
def test_a_relative_mirror_stays_the_same_place(tmp_path, move, way):
    run, mirrored = tmp_path / "run", replace(regress, mirror="backup")
    if way == "code":
        train(mirrored, run)
    else:
        assert command(*LINE, run, "--mirror", "backup") == 0
    if way == "older record":
        record = json.loads((run / "run.json").read_text())
        record["overrides"]["mirror"] = record["params"]["mirror"] = "backup"
        (run / "run.json").write_text(json.dumps(record))
    move()
    for steps in (16, 20):
        if way == "code":
            train(replace(mirrored, steps=steps), run)
        else:
            assert command(*LINE, run, "--steps", steps) == 0
    assert saved_steps(tmp_path / "first/backup")[-1] == 20
    assert os.listdir() == []


@dataclass(frozen=True)
class Reading(Regress):
    file: str = ""

    def build_data(self, split):
        assert Path(self.file).read_text() == "first"
        return super().build_data(split)


reading = mp.Experiment(Reading(), steps=2)


def test_a_recorded_relative_file_stays_the_same_file(tmp_path, move):
    for name in ("first", "second"):
        (tmp_path / name / "data.txt").write_text(name)
    line = ["train", f"{__name__}:reading", tmp_path / "run"]
    assert command(*line, "--task.file", "data.txt") == 0
    move()
    assert command(*line, "--steps", 4) == 0


def test_a_forks_relative_mirror_is_where_its_command_was_given(trained, tmp_path, move):
    assert command("fork", trained, "new", "--mirror", "backup", "--steps", 16) == 0
    move()
    assert command(*LINE, tmp_path / "first/new") == 0
    assert saved_steps(tmp_path / "first/backup")[-1] == 16


def interrupted_at(name, is_killed, *line):
    """Runs a command that fails, or is killed, as it is about to write a file of this name."""
    write = LocalLocation.write

    def failing(self, *arguments, **options):
        if self.name == name and is_killed:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.name == name:
            raise mp.SaveError(os.strerror(errno.ENOSPC))
        write(self, *arguments, **options)

    LocalLocation.write = failing
    return command(*line)


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("name", ["manifest.json", "score-00000004.txt", "run.copy.json"])
def test_a_fork_that_was_cut_short_is_no_run_and_can_be_given_again(
    trained, tmp_path, capsys, name, is_killed
):
    line = ["fork", trained, tmp_path, "--checkpoint", 8]
    code = exit_code(fork(interrupted_at, name, is_killed, *line))
    assert code == (-signal.SIGKILL if is_killed else 1)
    if is_killed:
        assert command(*LINE, tmp_path) == 2
        assert "hasn't finished" in capsys.readouterr().err
    else:
        assert os.listdir(tmp_path) == [".fork.lock"]
    assert command(*line) == command(*LINE, tmp_path) == 0
    assert differences(trained, tmp_path) == []
    assert command(*line) == 2


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("verb", ["average", "convert", "export"])
def test_another_command_that_was_cut_short_can_be_given_again(trained, tmp_path, verb, is_killed):
    result = tmp_path / "result"
    torch.save({"weight": torch.ones(2)}, tmp_path / "weights.pt")
    last_file, *line = {
        "average": ["manifest.json", verb, trained, result, "--last", 2],
        "convert": ["manifest.json", verb, tmp_path / "weights.pt", result, "--step", 3],
        "export": ["export.json", verb, trained, "--formats", "weights", "--output", result],
    }[verb]
    assert exit_code(fork(interrupted_at, last_file, is_killed, *line)) in (1, -signal.SIGKILL)
    assert not list(result.rglob(last_file))
    assert command(*line) == 0
    assert list(result.rglob(last_file))


@pytest.fixture(params=["read-only", "full", "out of inodes"])
def unwritable(request, trained, tmp_path):
    """A copy of the run, beside another tool's file, on a real disk that takes no write."""
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m,nr_inodes=300", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("Mounting a disk needs privileges.")
    try:
        shutil.copytree(trained, disk / "run")
        shutil.copytree(ROOT / "tests/fixtures/run_1", disk / "older")
        torch.save({"weight": torch.ones(2)}, disk / "weights.pt")
        if request.param == "read-only":
            subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
        with pytest.raises(OSError, match=r"No space|Read-only"):
            for number in range(300):
                (disk / f"filler-{number}").write_bytes(bytes(2 << 20) * (request.param == "full"))
        yield disk / "run"
    finally:
        subprocess.run(["umount", disk], check=True)


def test_commands_that_read_a_run_need_not_write_there(unwritable, trained, tmp_path):
    run, newest = unwritable, unwritable / "train/ckpt-00000012"
    lines = [
        ["status", run],
        ["inspect", run],
        ["verify", run],
        ["diff", run, trained],
        ["prune", run, "--keep.last", 1],
        ["report", run, "--output", tmp_path / "report.html"],
        ["average", run, tmp_path / "mean", "--last", 2],
        ["convert", run.parent / "weights.pt", tmp_path / "converted", "--step", 1],
        ["export", run, "--formats", "weights", "--output", tmp_path / "export"],
        ["eval", tmp_path / "scores", "--experiment", LINE[1], "--checkpoint", newest],
        ["fork", run, tmp_path / "fork"],
        [
            "fork",
            run.parent / "older",
            tmp_path / "older",
            "--experiment",
            "tests.run_1:experiment",
        ],
    ]
    assert [line[0] for line in lines if command(*line)] == []
    assert (tmp_path / "fork/eval_dev/score-00000012.txt").exists()
    assert (tmp_path / "older/decoder_dev/score-00000004.txt").exists()
    assert [found.step for found in mp.watch(run / "train", name="reader")][-1] == 12


def test_a_checkpoint_without_its_optimizer_is_shown_and_is_not_forked(tmp_path, capsys):
    run, new = tmp_path / "run", tmp_path / "new"
    assert command(*LINE, run, "--keep.resumable", 2) == 0
    assert command("prune", run, "--keep.resumable", 1, "--yes") == 0
    assert "and the optimizer's state of 1 other." in capsys.readouterr().out
    assert command("status", run) == command("inspect", run / "train/ckpt-00000004") == 0
    shown = capsys.readouterr().out
    assert shown.count("no optimizer") == 2 and "can be scored but not resumed" in shown
    assert command("fork", run, new, "--checkpoint", 4) == 2
    assert "steps that have theirs (0, 12)" in capsys.readouterr().err
    assert not new.exists()
    assert command("fork", run, new) == 0
