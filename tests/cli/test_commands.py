import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import milepost as mp
from milepost.cli.parser import build
from tests.support import ROOT, command, saved, saved_steps, score_in, spawn, train
from tests.tasks import Regress

EXPERIMENT = """
from dataclasses import dataclass
import milepost as mp
from neighbour_of_{name} import Regress

@dataclass(frozen=True)
class Mine(Regress):
    def build_data(self, split):
        open("relative.txt").close()
        return super().build_data(split)

experiment = mp.Experiment(Mine(), 2)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder, as the working directory."""
    folder = tmp_path / "project"
    (folder / "code").mkdir(parents=True)
    (folder / "code/mine.py").write_text(EXPERIMENT.format(name=tmp_path.name))
    (folder / f"code/neighbour_of_{tmp_path.name}.py").write_text("from tests.tasks import Regress")
    (folder / "relative.txt").touch()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return folder


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run charlm RUN --task.text missing.txt", "missing.txt can't be read"),
        ("run charlm RUN --task.text=", "can't be read"),
        ("run charml RUN", "Did you mean charlm?"),
        ("run missing.py RUN", "missing.py can't be read"),
        ("run no.such:module RUN", "no module no.such"),
        ("run tests.tasks:other RUN", "defines no other"),
        ("run tests.tasks:Points RUN", "must be an Experiment"),
        ("run charlm RUN --stpes 3", "Did you mean steps?"),
        ("run charlm RUN --steps", "--steps needs a value"),
        ("run charlm RUN --steps 1 --steps 2", "given twice"),
        ("run charlm RUN --jbos trainer", "Did you mean --jobs?"),
        ("run charlm RUN --jobs evaler", "There is no job"),
        ("run charlm RUN --params missing.yaml", "missing.yaml can't be read"),
        ("run charlm RUN --allow-change task.rl", "no parameter task.rl"),
        ("run charlm RUN --device cuda:63", "no device cuda:63"),
        ("train charlm RUN --task.width 130", "multiple of heads"),
        ("train charlm RUN --compile bogus", "compile must be one of"),
        ("train charlm", "required: RUN_DIR"),
        ("eval RUN --once", "isn't a run directory"),
        ("eval RUN --al", "Did you mean --all?"),
        ("verify RUN", "does not exist"),
        ("trian", "Did you mean train?"),
    ],
)
def test_wrong_usage_gives_one_line_and_code_2_and_writes_nothing(
    tmp_path, monkeypatch, capsys, line, message
):
    monkeypatch.chdir(tmp_path)
    assert command(*line.split()) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error
    assert list(tmp_path.iterdir()) == []


def test_an_exception_in_the_users_code_keeps_its_traceback(project):
    (project / "relative.txt").unlink()
    with pytest.raises(FileNotFoundError) as caught:
        command("train", "code/mine.py", "run")
    assert caught.traceback[-1].name == "build_data"


@pytest.mark.slow
def test_a_file_imports_its_neighbours_and_its_run_is_followed_from_elsewhere(project, tmp_path):
    assert command("train", "code/mine.py", "run", "--task.width", 3) == 0
    assert (
        spawn(
            "eval", "project/run", cwd=tmp_path, env=dict(os.environ, PYTHONPATH=str(ROOT))
        ).wait()
        == 0
    )
    assert score_in(project / "run/eval_dev/score-00000002.txt")["total_samples"] == 11


def test_changed_code_is_warned_of_and_moved_code_is_named_anew(project, capsys):
    command("train", "code/mine.py", "run", "--task.width", 3)
    assert command("eval", "run") == 0
    assert "has changed" not in capsys.readouterr().err
    with open("code/mine.py", "a") as file:
        file.write("# Edited.\n")
    assert command("eval", "run") == 0
    assert "code has changed" in capsys.readouterr().err
    shutil.move("code/mine.py", "code/moved.py")
    assert command("eval", "run", "--all") == 2
    assert "pass --experiment" in capsys.readouterr().err
    assert command("eval", "run", "--all", "--experiment", "code/moved.py") == 0


def test_a_script_that_trains_when_imported_is_told_to_guard_that(project, capsys):
    with open("code/mine.py", "a") as file:
        file.write("mp.Trainer(experiment, 'other').train()\n")
    assert command("show", "code/mine.py") == 2
    assert '__name__ == "__main__"' in capsys.readouterr().err


def test_a_runs_params_can_be_fed_back_and_flags_come_last(project):
    command("train", "code/mine.py", "first", "--task.width", 3, "--seed", 4, "--deterministic")
    assert (
        command(
            "train",
            "code/mine.py",
            "second",
            "--params",
            "first/train/trainer_params.txt",
            "--steps",
            3,
        )
        == 0
    )
    first, second = (
        json.loads((project / run / "run.json").read_text()) for run in ("first", "second")
    )
    assert second["params"] == first["params"] | {"steps": 3}
    assert first["params"]["deterministic"] is True


def test_show_prints_the_parameters_and_the_model_and_trains_nothing(project, capsys):
    assert command("show", "code/mine.py", "--task.width", 200) == 0
    output = capsys.readouterr().out
    assert "task.width : 200\n" in output and output.endswith("total #params: 1,201\n")
    assert sorted(path.name for path in project.iterdir()) == ["code", "relative.txt"]


@pytest.mark.parametrize(("field", "is_listed"), [("window", True), ("window_epochs", False)])
def test_show_lists_the_window_in_steps_only_where_it_applies(project, capsys, field, is_listed):
    assert command("show", "code/mine.py", f"--early_stop.{field}", 3) == 0
    output = capsys.readouterr().out
    assert f"early_stop.{field} : 3\n" in output
    assert ("early_stop.window :" in output) == is_listed


def test_a_run_record_that_is_too_new_or_damaged_with_its_copy_is_refused(tmp_path, capsys):
    train(mp.Experiment(Regress(), 1), tmp_path)
    (tmp_path / "run.json").write_text("{")
    assert command("eval", tmp_path) == 0
    assert "run.copy.json stands in" in capsys.readouterr().err
    (tmp_path / "train/run.copy.json").write_text("")
    for content, message in [("{", "is damaged"), ('{"format_version": 99}', "Upgrade Milepost")]:
        (tmp_path / "run.json").write_text(content)
        assert command("eval", tmp_path) == 1
        assert message in capsys.readouterr().err
    assert saved_steps(tmp_path) == [0, 1]


@pytest.mark.parametrize("path", [".", "train", "train/ckpt-00000001"])
def test_verify_names_each_damaged_file(tmp_path, capsys, path):
    train(mp.Experiment(Regress(), 1), tmp_path)
    assert command("verify", tmp_path / path) == 0
    files = [next(saved(tmp_path)[-1].path.glob(f"{part}.*")) for part in ("model", "rng")]
    files[0].write_bytes(files[0].read_bytes()[:-1] + b"?")
    files[1].unlink()
    capsys.readouterr()
    assert command("verify", tmp_path / path) == 1
    output = capsys.readouterr().out
    assert all(file.name in output for file in files) and "optimizer." not in output


def test_diff_says_what_differs_and_by_how_much(tmp_path, capsys):
    for name, value, note in [("a", 1.0, "x"), ("b", 1.0, "x"), ("c", 1.5, "y")]:
        with mp.Checkpointer(tmp_path / name) as saver:
            saver.save(1, {"model": {"w": torch.tensor([0.0, value])}, "notes": {"n": note}})
    assert command("diff", tmp_path / "a", tmp_path / "b/ckpt-00000001") == 0
    assert command("diff", tmp_path / "a", tmp_path / "c") == 1
    output = capsys.readouterr().out
    assert "model.w: 1 of 2 elements differ, by up to 0.5" in output
    assert "notes.n: 'x' against 'y'" in output


def test_help_and_verify_import_no_torch(tmp_path):
    train(mp.Experiment(Regress(), 1), tmp_path)
    for arguments in (["--help"], ["verify", tmp_path]):
        line = [sys.executable, "-X", "importtime", "-m", "milepost", *arguments]
        result = subprocess.run(line, capture_output=True, text=True, check=True)
        assert "milepost.cli" in result.stderr and " torch" not in result.stderr


def test_every_argument_of_every_command_is_explained():
    for name, parser in build()[1].items():
        assert [action.dest for action in parser._actions if not action.help] == [], name
        assert parser.format_help()


def test_train_shows_scores_in_its_summary_and_not_in_a_line_for_each(tmp_path, capsys):
    assert command("train", "tests.tasks:regress", tmp_path, "--eval.every_steps", 4) == 0
    printed = capsys.readouterr()
    assert "eval_dev at step 12: " in printed.out
    assert "End of evaluation" not in printed.err
