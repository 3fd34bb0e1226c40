import sqlite3
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

import milepost as mp
from milepost.tuning.study_plan import needed_jobs
from tests.tasks import lenet
from tests.tuning.support import followed, in_place, optuna_study, trials_of, tune

pytestmark = pytest.mark.usefixtures("jobs_in_process")

LR = ["--search", "task.lr=log:1e-4:1e-2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--search task.lr", "write it like"),
        ("--search task.lr=lg:1:2", "Did you mean log?"),
        ("--search task.lr=log:0:1", "must start above 0"),
        ("--search task.lr=float:2:1", "LOW must be below HIGH"),
        ("--search task.lr=float:0:inf", "finite numbers"),
        ("--search task.lr=float:1", "write float:LOW:HIGH"),
        ("--search task.lrr=float:0:1", "Did you mean task.lr?"),
        ("--search task.width=float:1:4", "integer"),
        ("--search task.width=int:1:4.5", "whole numbers"),
        ("--search task.width=int:1:4:2", "from LOW to HIGH exactly"),
        ("--search task.width=int:1:4:0", "STEP must be above 0"),
        ("--search task.width=choice:8,wide", "'wide'"),
        ("--search task.width=choice:8,,4", "a choice is empty"),
        ("--search task.width=choice:8,8", "given twice"),
        ("--search task.shape=choice:[1,2", "brackets"),
        ("--search task.trouble=float:0:1", "isn't a number"),
        ("--search ema_decay=float:0.5:1", "between 0 and 1"),
        (
            "--search init_from=choice:memory://key:secret@bucket/a",
            "a URL's credentials",
        ),
        ("--search seed=int:0:1 seed=int:0:2", "seed twice"),
        ("--search seed=int:0:1 --seed 3", "both set and searched"),
        ("--search seed=int:0:1 --trials 0", "--trials must be"),
        ("--search seed=int:0:1 --metric height", "--mode min or --mode max"),
        ("--search seed=int:0:1 --metric eval_test/loss", "Add --reporting_job eval_test"),
        ("--search seed=int:0:1 --reporting_job decoder_dev", "a decode method"),
        ("--search seed=int:0:1 --reporting_job eval_test", "eval.splits must hold test"),
        ("--search seed=int:0:1 --storage study.db", "must be a database URL"),
        ("--search seed=int:0:1 --storage sqlite://", "can't be resumed"),
        ("--search seed=int:0:1 --storage nosuch://me:secret@localhost/x", "can't be used"),
        ("--search seed=int:0:1 --storage postgresql://me:a@secret@localhost/x", "%40"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(study, capsys, arguments, message):
    assert tune(study, 2, *arguments.split()) == 2
    error = capsys.readouterr().err
    assert message in error
    assert "secret" not in error
    assert not study.exists()


def test_a_missing_extra_names_its_install_command(study, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert tune(study, 1, *LR) == 2
    assert 'pip install ".[tune]"' in capsys.readouterr().err


def test_a_study_can_be_extended_but_not_changed(study, capsys):
    assert tune(study, 2, *LR) == 0
    first = trials_of(study)
    for trials, arguments, message in [
        (2, ["--search", "task.lr=log:1e-4:1"], "--search was"),
        (2, [*LR, "--task.width", 4], "task.width was 8 and is now 4"),
        (2, [*LR, "--eval.samples", 4], "eval.samples was null"),
        (2, [*LR, "--mode", "max"], "--mode was"),
        (2, [*LR, "--metric", "height", "--mode", "min"], "--metric was"),
        (2, [*LR, "--storage", f"sqlite:///{study}/a.db"], "--storage was"),
        (1, LR, "has begun 2 trials"),
    ]:
        assert tune(study, trials, *arguments) == 2
        assert message in capsys.readouterr().err
    assert tune(study, 3, "--search", "task.lr=log:0.0001:0.01", "--keep.last", 1) == 0
    assert trials_of(study)[:2] == first
    assert len({trial.params["task.lr"] for trial in trials_of(study)}) == 3


def test_a_misspelt_metric_can_be_put_right_without_losing_the_trial(study, capsys):
    assert tune(study, 1, *LR, "--metric", "hieght", "--mode", "min", "--skip-failed") == 2
    assert "Did you mean height?" in capsys.readouterr().err
    assert tune(study, 1, *LR, "--metric", "height", "--mode", "min") == 0
    assert [(trial.state, trial.value) for trial in trials_of(study)] == [("complete", 1.0)]


def test_a_run_directory_is_not_taken_for_a_study(study, capsys):
    mp.Trainer(followed, study).close()
    assert tune(study, 1, *LR) == 2
    assert "is a run directory" in capsys.readouterr().err


def test_a_torn_journal_line_is_dropped_and_a_damaged_or_lost_journal_is_rebuilt(study, capsys):
    tune(study, 1, *LR)
    journal = study / "journal.log"
    journal.write_bytes(journal.read_bytes() + b'{"op_code":4,"wor')
    assert tune(study, 2, *LR) == 0
    before = [(trial.params, trial.value) for trial in optuna_study(study).trials]
    assert len(before) == 2
    for damage in (lambda: journal.write_bytes(b"?" + journal.read_bytes()), journal.unlink):
        damage()
        assert tune(study, 2, *LR) == 0
        assert "journal.log is damaged or missing, and is rebuilt" in capsys.readouterr().err
        assert [(trial.params, trial.value) for trial in optuna_study(study).trials] == before


def test_a_trial_whose_values_are_lost_twice_over_is_named_and_left_as_it_is(study, capsys):
    tune(study, 1, *LR)
    for name in ("journal.log", "trial-0000/trial.json"):
        (study / name).write_bytes(b"")
    assert tune(study, 2, *LR) == 1
    assert "trial.json are both damaged or missing" in capsys.readouterr().err
    assert [trial.number for trial in trials_of(study)] == [0]


def test_a_study_that_has_lost_its_record_and_the_copy_is_refused(study, capsys):
    tune(study, 1, *LR)
    for name in ("study.json", "study.copy.json"):
        (study / name).unlink()
    assert tune(study, 2, *LR) == 1
    assert "has trials, but study.json and its copy are missing" in capsys.readouterr().err


@pytest.mark.slow
def test_studies_share_a_database_whose_url_reaches_no_file_or_log(tmp_path, capfd):
    url = f"sqlite:///{tmp_path}/secret-name.db"
    for name, trials in [("a", 1), ("b", 1), ("a", 2)]:
        assert tune(tmp_path / "studies" / name, trials, *LR, "--storage", url) == 0
    assert [len(optuna_study(tmp_path / "studies" / n, url).trials) for n in "ab"] == [2, 1]
    files = [path for path in (tmp_path / "studies").rglob("*") if path.is_file()]
    assert not [path for path in files if b"secret-name" in path.read_bytes()]
    assert "journal.log" not in [path.name for path in files]
    assert "secret-name" not in "".join(capfd.readouterr())


def test_a_databases_error_is_shown_without_its_credentials(study, capsys, monkeypatch):
    def refuse(**options):
        raise sqlite3.OperationalError(f"{options['user']} can't log in with {options['password']}")

    errors = {name: value for name, value in vars(sqlite3).items() if name.endswith("Error")}
    driver = SimpleNamespace(connect=refuse, paramstyle="pyformat", __version__="1.1", **errors)
    monkeypatch.setitem(sys.modules, "pymysql", driver)
    assert tune(study, 1, *LR, "--storage", "mysql+pymysql://alice:se%2Fcret@localhost/x") == 1
    assert "mysql database failed: *** can't log in with ***" in capsys.readouterr().err
    assert not study.exists()


def test_a_parameters_credentials_reach_neither_the_study_nor_its_command(study, capfd):
    assert tune(study, 1, *LR, "--task.trouble", "memory://key:hush@folder") == 0
    assert tune(study, 1, *LR, "--task.trouble", "memory://key:rotated@folder") == 0
    output = "".join(capfd.readouterr())
    assert "--task.trouble 'memory://***@folder'" in output
    assert "hush" not in output
    for name in ("study.json", "journal.log", "trial-0000/trial.json"):
        assert "key:" not in (study / name).read_text()


def test_a_trial_runs_only_the_jobs_whose_scores_are_used():
    assert needed_jobs(lenet) == ["trainer", "eval_dev"]
    assert needed_jobs(in_place) == ["trainer"]
    decoded = replace(lenet, reporting_job="decoder_dev")
    assert needed_jobs(decoded) == ["trainer", "decoder_dev"]
    stopped = replace(decoded, early_stop=mp.EarlyStop("eval_test/loss"))
    assert needed_jobs(stopped) == ["trainer", "decoder_dev", "eval_test"]


@pytest.mark.parametrize("name", ["height", "eval_height"])
def test_a_keep_metric_without_its_job_is_refused_with_its_whole_name(study, capsys, name):
    keep = ["--keep.best", 1, "--keep.mode", "max", "--keep.metric"]
    assert tune(study, 1, *LR, *keep, name) == 2
    assert f"--keep.metric eval_dev/{name}" in capsys.readouterr().err
    assert not study.exists()
    assert tune(study, 1, *LR, *keep, "eval_dev/height") == 0
    assert "max eval_dev/height" in capsys.readouterr().out
