import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

import pytest

import milepost as mp
from milepost.cli.views.formatting import short_number
from tests.support import command, spawn
from tests.tasks import Regress

FOLLOWED, IN_PLACE = "tests.tuning.support:followed", "tests.tuning.support:in_place"


def test_a_pipe_gets_progress_lines_alone_and_the_last_score_in_the_summary(tmp_path, capsys):
    assert command("run", FOLLOWED, tmp_path, "--jobs", "trainer,eval_dev") == 0
    output, progress = capsys.readouterr()
    assert all(re.match(r"step \d/8 \| ", line) for line in progress.splitlines())
    assert progress.splitlines()[-1].startswith("step 8/8")
    assert "eval_dev at step 8: " in output


@pytest.mark.slow
def test_a_terminal_gets_the_bar_alone_and_keeps_its_cursor(tmp_path):
    ours, theirs = pty.openpty()
    settings = dict(os.environ, TERM="xterm", COLUMNS="120")
    process = spawn(
        "train", IN_PLACE, tmp_path, stderr=theirs, stdout=subprocess.DEVNULL, env=settings
    )
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux ends it with EIO.
        while piece := terminal.read(4096):
            shown += piece
    assert process.wait() == 0
    assert re.search(rb"8/8.*dev loss [0-9.]+ at step 8", shown)
    assert b"evaluation" not in shown
    assert b"\x1b[?25l" not in shown  # A kill would leave the cursor hidden.


@dataclass(frozen=True)
class Loading(Regress):
    def build_model(self):
        print("\rLoading 0%\rLoading 50%\rLoading 100%", file=sys.stderr)
        return super().build_model()


loading = mp.Experiment(Loading(), 1)


@pytest.mark.slow
def test_a_jobs_own_bar_is_shown_once_as_it_ends(tmp_path, capsys):
    assert command("run", f"{__name__}:loading", tmp_path, "--jobs", "controller") == 0
    assert capsys.readouterr().err == "Loading 100%\n"


@pytest.mark.slow
def test_without_a_trainer_each_score_has_its_line(tmp_path, capsys):
    assert command("train", FOLLOWED, tmp_path, "--steps", 2) == 0
    assert command("run", FOLLOWED, tmp_path, "--jobs", "eval_dev") == 0
    assert "End of evaluation of step 2 (eval_dev)" in capsys.readouterr().err


def test_a_keep_metric_that_names_no_job_still_shows_a_score(tmp_path, capsys):
    assert command("train", IN_PLACE, tmp_path, "--keep.metric", "height") == 0
    assert "| dev height 1.000 at step 8" in capsys.readouterr().err


def test_a_count_among_the_scores_is_shown_whole():
    shown = list(map(short_number, (20480.0, 20480.5, 2.83438, 1e20, float("nan"))))
    assert shown == ["20480", "2.048e+04", "2.834", "1e+20", "nan"]
