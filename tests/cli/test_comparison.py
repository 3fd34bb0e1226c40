import json
import math
import shutil
import subprocess
import sys

import pytest
import torch

import milepost as mp
from milepost.cli.views.report_charts import drawable_limit
from milepost.run.reading.run_comparison import short_names
from tests.cli.pages import HOSTILE, Page
from tests.support import command, score_in, train
from tests.tuning.support import Known

LOGGED = "loss logged, by step"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs with the same last name."""
    root = tmp_path_factory.mktemp("comparison")
    for name, lr, note in [("a", 0.01, HOSTILE), ("b", 0.3, "s3://me:hush@bucket/data")]:
        experiment = mp.Experiment(
            Known(lr=lr, trouble=note),
            steps=8,
            log=mp.Logging(2),
            eval=mp.Evaluation(every_steps=2),
        )
        train(experiment, root / name / "run")
    return root / "a/run", root / "b/run"


def log_row(folder, step, metrics):
    with (folder / "metrics.jsonl").open("a") as log:
        print(json.dumps({"step": step, **metrics}), file=log)


def own_loop(folder, scores, metric="eval_f1", mode="max"):
    """A loop that keeps its own log."""
    with mp.Checkpointer(folder, keep=mp.Keep(last=1, best=1, metric=metric, mode=mode)) as saver:
        for step, score in enumerate(scores, 1):
            log_row(folder, step, {"loss": 1 / step, metric: score})
            saver.save(step, {"weights": torch.ones(1)}, {metric: score})
    return folder


def compare(tmp_path, *places):
    assert command("report", *places, "--output", tmp_path / "page.html") == 0
    return Page(tmp_path / "page.html")


def test_runs_and_plain_directories_share_the_axes_of_what_they_have_in_common(runs, tmp_path):
    page = compare(tmp_path, *runs, own_loop(tmp_path / "_mine", [0.1, 0.5, 0.2]))
    charts = page.charts()
    assert charts[LOGGED] == ["a/run", "b/run", "_mine"]
    assert charts["eval_dev/loss by step"] == ["a/run", "b/run"]
    assert charts["eval_f1 logged, by step"] == ["_mine"]
    assert "No parameters are recorded for _mine." in page.texts
    assert page.is_self_contained()


def test_a_followers_scores_in_a_plain_directory_join_a_sidecars_with_a_caveat(runs, tmp_path):
    mp.checkpoints(own_loop(tmp_path / "mine", [0.1]))[0].record("eval_dev", {"loss": 2.0})
    page = compare(tmp_path, runs[0], tmp_path / "mine")
    assert page.charts()["eval_dev/loss by step"] == ["run", "mine"]
    assert "In mine, other processes' scores are those of the kept checkpoints only." in page.texts


def test_the_table_has_each_runs_best_and_last_score(runs, tmp_path):
    names, headings, *rows = compare(tmp_path, *runs).rows("<h2>Scores")
    assert names[1:] == ["loss logged", "eval_dev/loss", "eval_dev/height"]
    assert headings[1:] == ["best", "last", "best", "last", "lowest", "highest", "last"]
    for run, row in zip(runs, rows, strict=True):
        files = run.glob("eval_dev/score-*.txt")
        losses = {int(file.stem[6:]): score_in(file)["loss"] for file in files}
        best = min(losses, key=losses.get)
        assert row[3:5] == [f"{losses[step]:.5g} at {step}" for step in (best, 8)]


def test_the_best_goes_the_runs_own_way_and_is_finite(tmp_path):
    first = own_loop(tmp_path / "first", [0.1, 0.5, math.inf, 0.2, math.nan])
    second = own_loop(tmp_path / "second", [math.nan])
    page = compare(tmp_path, first, second)
    names, _, *rows = page.rows("<h2>Scores")
    assert names[1] == "eval_f1 logged"
    assert [row[1:3] for row in rows] == [["0.5 at 2", "nan at 5"], ["\N{EN DASH}", "nan at 1"]]
    # Each run has its line, and a cross.
    assert page.charts()["eval_f1 logged, by step"] == ["first", "first", "second", "second"]


def test_the_checkpoints_scores_are_drawn_only_where_the_log_does_not_have_them(tmp_path):
    logged = [own_loop(tmp_path / name, [0.1, 0.5]) for name in "abc"]
    kept = "eval_f1 of the kept checkpoints"
    assert kept not in compare(tmp_path, *logged).charts()
    log_row(logged[1], 2, {"eval_f1": 0.9})
    assert compare(tmp_path, *logged[:2]).charts()[kept] == ["a", "b"]
    for log in logged[2].rglob("metrics.jsonl"):
        log.unlink()
    assert compare(tmp_path, logged[0], logged[2]).charts()[kept] == ["a", "c"]


def test_runs_that_disagree_on_which_way_is_better_have_no_best(tmp_path):
    folders = [own_loop(tmp_path / mode, [1.0, 2.0], "val_loss", mode) for mode in ("min", "max")]
    _, headings, *rows = compare(tmp_path, *folders).rows("<h2>Scores")
    assert headings[1:3] == ["lowest", "highest"]
    assert [row[1:3] for row in rows] == [["1 at 1", "2 at 2"]] * 2


def test_only_the_parameters_that_differ_are_listed_as_text_and_without_secrets(runs, tmp_path):
    copy = shutil.copytree(runs[1], tmp_path / "copy")
    record = json.loads((copy / "run.json").read_text())
    record["params"] |= {"task.trouble": "s3://me:hush@bucket/old", "task.new": 1}
    record["changes"] = [{"key": "task.trouble", "old": "s3://me:hush@bucket/x", "new": 2}]
    (copy / "run.json").write_text(json.dumps(record))
    page = compare(tmp_path, *runs, copy)
    assert page.rows("<h2>Parameters that differ") == [
        ["Run", "task.lr", "task.new", "task.trouble"],
        ["a/run", "0.01", "\N{EN DASH}", json.dumps(HOSTILE)],
        ["b/run", "0.3", "\N{EN DASH}", '"s3://bucket/data"'],
        ["copy", "0.3", "1", '"s3://***@bucket/old"'],
    ]
    assert "copy: At a resume, task.trouble changed" in page.source
    assert "hush" not in page.source
    assert "hush" not in compare(tmp_path, copy).source


def test_the_names_of_runs_and_metrics_stay_text(tmp_path):
    name = "<img src=x>&amp;\x1b"
    page = compare(tmp_path, *(own_loop(tmp_path / n, [1.0], HOSTILE) for n in (name, "other")))
    assert page.charts()[f"{HOSTILE} logged, by step"] == ["<img src=x>&amp;\\x1b", "other"]
    assert page.is_self_contained()


def test_an_empty_run_and_a_damaged_one_are_named_beside_the_others(runs, tmp_path):
    (tmp_path / "empty/train").mkdir(parents=True)
    damaged = shutil.copytree(runs[0], tmp_path / "damaged")
    for name in ("run.json", "train/run.copy.json"):
        (damaged / name).write_text("{")
    page = compare(tmp_path, tmp_path / "empty", damaged, runs[1])
    assert page.rows("</header>")[1][:3] == ["empty", "not started", "0 nothing logged"]
    assert page.charts()[LOGGED] == ["damaged", "run"]
    assert any(text.startswith("damaged: ") and "is damaged" in text for text in page.texts)
    assert "There are no two sets of parameters to compare." in page.source


def test_the_page_goes_to_the_working_directory_and_needs_no_torch(runs, tmp_path):
    code = (
        "import sys; from milepost.cli import main\n"
        "assert not main(['report', *sys.argv[1:]]) and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, *runs], cwd=tmp_path, check=True)
    assert "2 runs" in Page(tmp_path / "comparison.html").texts
    assert not (runs[0] / "report.html").exists()


@pytest.mark.parametrize(
    ("other", "message"),
    [("../run/", "is given twice"), ("no", "no doesn't exist"), ("..", "isn't")],
)
def test_a_wrong_path_is_named_and_nothing_is_written(runs, tmp_path, capsys, other, message):
    assert command("report", runs[0], runs[0] / other, "--output", tmp_path / "a/b.html") == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_each_run_has_the_shortest_name_that_is_its_own():
    paths = ["/x/a/run", "/y/a/run", "/y/b/run", "/y/solo", "/run", "s3://bucket/run"]
    assert short_names(paths) == ["x/a/run", "y/a/run", "b/run", "solo", "/run", "bucket/run"]


def test_only_a_diverged_loss_is_left_off_a_chart():
    assert 3 < drawable_limit("loss", [[3, 2], [3, 1e30, math.inf]]) < 1e30
    assert drawable_limit("loss", [[1e-6], [2]]) > 2
    assert drawable_limit("reward", [[1], [1e9]]) > 1e9
