import json
import shutil
import sys
from dataclasses import dataclass

import pytest

import milepost as mp
from milepost.run.directory import RunDirectory
from milepost.run.reading.run_history import read_history
from milepost.run.reading.run_status import describe_run
from tests.cli.pages import HOSTILE, Page
from tests.support import command, score_in, train, train_until_crash
from tests.tasks import Regress


@dataclass(frozen=True)
class Wordy(Regress):
    note: str = HOSTILE

    def evaluate(self, model, batch):
        return {"loss": self.loss(model, batch).loss, HOSTILE: 1.0}

    def decode(self, model, batch):
        return mp.Output(per_example={HOSTILE: [f"said {HOSTILE}\0"] * len(batch["x"])})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """In two stages, crashed at step 10 and resumed from 8."""
    run = tmp_path_factory.mktemp("report") / "<b>run"
    experiment = mp.Experiment(
        mp.Progressive([mp.Stage(Wordy(), 5), mp.Stage(Wordy(), 7)]),
        save=mp.Every(steps=4),
        keep=mp.Keep(best=1, metric="eval_dev/loss", mode="max"),
        log=mp.Logging(2),
    )
    train_until_crash(experiment, run, 10)
    train(experiment, run)
    for job in ("eval_dev", "decoder_dev"):
        mp.RunnerManager(experiment, run).run(job, once=True)
    assert command("report", run) == 0
    return run


def test_the_curves_are_the_runs_own_with_its_stage_restart_and_best_checkpoint(run):
    directory = RunDirectory(run)
    history = read_history(directory, describe_run(directory)["checkpoints"], [])
    losses = {s: score_in(run / f"eval_dev/score-{s:08d}.txt")["loss"] for s in (0, 4, 8, 12)}
    best = max(losses, key=losses.get)
    assert history.curves["loss"]["eval_dev"] == losses
    assert list(history.curves["loss"]["train"]) == [2, 4, 5, 6, 8, 10, 12]
    assert (history.stages, history.restarts) == ({5: 1}, [8])
    assert history.best == ("eval_dev/loss", best, pytest.approx(losses[best]))
    assert max(history.saves["written"]) == 12
    marks = {"train", "eval_dev", "stage 1", "restart", f"best checkpoint, step {best}"}
    sections = {"Save durations", "until durable", "steps redone", "task.stages.1.task.width"}
    assert marks | sections <= set(Page(run / "report.html").texts)


def test_the_page_needs_nothing_but_itself(run):
    page = Page(run / "report.html")
    assert not {"script", "link", "img", "image", "iframe"} & set(page.tags)
    ids, links = page.values_of("id"), page.values_of("href", "xlink:href", "src")
    assert len(ids) == len(set(ids))
    assert links
    assert set(links) <= {f"#{name}" for name in ids}
    assert "@import" not in (run / "report.html").read_text()


def test_a_users_text_stays_text(run):
    texts = Page(run / "report.html").texts
    assert {"<b>run", HOSTILE, f"said {HOSTILE}\\x00", json.dumps(HOSTILE)} <= set(texts)


def test_a_damaged_run_is_reported_with_its_problems(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    for name in ("run.json", "train/ckpt-00000012/manifest.json", ".jobs/trainer.status.json"):
        (copy / name).write_text("{")
    (copy / "decoder_dev/decoder_out_00000012.jsonl").write_bytes(b"\xff\n[1]")
    (copy / "eval_dev/score-00000004.txt").write_text("loss: -inf\n")
    rows = [{"step": 2, "loss": "nan"}, {"step": 4, "loss": 1e308}, {"step": 6, "loss": [1]}]
    (copy / "train/metrics.jsonl").write_text("\n".join(map(json.dumps, rows)) + '\n{"st')
    assert command("report", copy, "--output", tmp_path / "new/page.html") == 0
    page = Page(tmp_path / "new/page.html")
    assert sum("is damaged" in text for text in page.texts) == 3
    assert "svg" in page.tags


def test_a_run_that_has_logged_nothing_is_reported(tmp_path):
    (tmp_path / "train").mkdir()
    assert command("report", tmp_path) == 0
    assert "Nothing has been logged yet." in Page(tmp_path / "report.html").texts


def test_a_long_run_gives_a_small_page(tmp_path):
    (tmp_path / "train").mkdir()
    rows = (json.dumps({"step": step, "loss": step * 7919 % 101}) for step in range(30_000))
    (tmp_path / "train/metrics.jsonl").write_text("\n".join(rows))
    assert command("report", tmp_path) == 0
    assert (tmp_path / "report.html").stat().st_size < 60_000


def test_the_output_cannot_replace_a_runs_file(run, capsys):
    assert command("report", run, "--output", run / "run.json") == 2
    assert "must end in .html" in capsys.readouterr().err


def test_a_missing_extra_names_its_install_command(run, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert command("report", run) == 2
    assert 'pip install ".[report]"' in capsys.readouterr().err
