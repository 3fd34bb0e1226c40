import json
import subprocess
import sys

import pytest
import torch

import milepost as mp
from milepost.run.directory import RunDirectory
from milepost.run.reading.plain_status import describe_plain
from milepost.run.reading.run_history import read_report
from milepost.storage import locate
from tests.support import command

STATE = {"weights": torch.ones(2)}
LOG = """\
{"step": 10, "time": 100, "steps": 90, "loss": 0.9}
{"step": 20, "time": 105, "steps": 90, "loss": 0.8}
{"step": 20, "time": 106, "val/loss": 0.5}
{"step": 30, "time": 111, "loss": 0.7}
{"step": 40, "time": 116, "loss": 0.6, "undone": 1}
{"step": 5

{"step": 30, "time": 900, "steps": 100, "loss": 0.75, "norm": "inf"}
"""


@pytest.fixture
def writer(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "run.json").write_text("the program's own")
    (tmp_path / "metrics.jsonl").write_text(LOG)
    with mp.Checkpointer(tmp_path, keep=mp.Keep(last=1, best=1, metric="val/loss")) as writer:
        writer.pin([10, 11])
        writer.save(10, STATE, {"val/loss": 0.4}).result().record("judge", {"loss": 2.0})
        writer.save(20, STATE, {"val/loss": 0.5}).result()
        yield writer


def test_status_shows_the_latest_rows_the_work_at_risk_and_the_followers(tmp_path, writer, capsys):
    assert command("status", tmp_path, "--json") == 0
    facts = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert [facts[key] for key in ("kind", "state", "steps")] == ["checkpoints", "running", 100]
    assert facts["metrics"] == {"loss": 0.75, "val/loss": 0.5, "norm": "inf"}
    assert facts["at_risk"] == {"steps": 10, "seconds": 5, "checkpoint": 20}
    assert [c["kept"][0] for c in facts["checkpoints"]] == ["best", "last 1"]
    judge = {"scored_step": 10, "scores": {"loss": 2}, "lag_checkpoints": 1, "lag_steps": 10}
    assert (facts["sidecars"], facts["problems"]) == ({"judge": judge}, [])
    writer.close()
    assert command("status", tmp_path, "--watch") == 0
    text = capsys.readouterr().out
    assert all(
        part in text
        for part in ("finished, step 30 of 100", "best, pinned", "loss 0.75", "10: loss 2")
    )


def test_the_report_draws_the_later_row_of_a_step_and_the_checkpoints_scores(tmp_path, writer):
    history = read_report(RunDirectory(tmp_path), describe_plain(locate(tmp_path))).history
    assert history.curves == {
        "loss": {"train": {10: 0.9, 20: 0.8, 30: 0.75}, "judge": {10: 2}},
        "val/loss": {"train": {10: 0.4, 20: 0.5}, "checkpoints": {10: 0.4, 20: 0.5}},
        "norm": {"train": {30: float("inf")}},
    }
    assert (history.best_curve, history.best.step) == ("val/loss", 10)


def test_both_work_without_a_log_and_without_torch(tmp_path, writer):
    (tmp_path / "metrics.jsonl").unlink()
    code = (
        "import sys; from milepost.cli import main\n"
        "assert not main(['status', sys.argv[1]]) and not main(['report', sys.argv[1]])\n"
        "assert 'torch' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    assert "A crash now would go back to step 20." in output
    assert "best checkpoint, step 10" in (tmp_path / "report.html").read_text()
