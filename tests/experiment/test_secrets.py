"""A run with a secret works as any other, and the secret is in none of its files or messages."""

import json
import shlex
import shutil
import subprocess
from dataclasses import replace

import pytest

import milepost as mp
from tests.secretive import Secretive, accept, experiment
from tests.support import ROOT, command, saved_steps, spawn, train

NAME = "tests.secretive:experiment"
FIRST, ROTATED, OLD = "dummy-First-1", "dummy-Rotated-2", "dummy-Old-1"


def holders(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(str(f.relative_to(folder)) for f in files if b"dummy-" in f.read_bytes())


@pytest.fixture(autouse=True)
def nothing_is_printed(capfd):
    yield
    assert "dummy-" not in "".join(capfd.readouterr())


@pytest.mark.parametrize("way", ["default", "flag", "flag from a variable"])
def test_a_run_resumes_is_scored_and_forked_with_a_rotated_token(tmp_path, monkeypatch, way):
    def provide(token):
        accept(monkeypatch, token)
        if way != "flag":
            monkeypatch.setenv("OUR_TOKEN" if way == "default" else "OTHER", token)
        monkeypatch.setattr(NAME.replace(":", "."), replace(experiment, task=Secretive()))
        return [] if way == "default" else ["--task.hf_token", token]

    run, fork = tmp_path / "run", tmp_path / "fork"
    services = ["--mirror", tmp_path / "mirror", "--task.services", "{tries: 3}"]
    assert command("train", NAME, run, *services, *provide(FIRST)) == 0
    again = provide(ROTATED)[: 2 * (way == "flag")]
    assert command("train", NAME, run, "--steps", 4, *again) == 0
    assert command("eval", run, "--once", *again) == 0
    assert command("fork", run, fork, "--steps", 6, *again) == 0
    assert command("train", NAME, fork, *again) == 0
    listing = ["--params", run / "train/trainer_params.txt", "--mirror", "none"]
    assert command("train", NAME, tmp_path / "anew", *listing, *provide(ROTATED)) == 0
    assert command("report", run) == command("show", NAME, *again) == 0
    assert (run / "eval_dev/score-00000004.txt").exists() and saved_steps(fork) == [4, 6]
    record = json.loads((run / "run.json").read_text())
    assert [change["key"] for change in record["changes"]] == ["steps"]
    assert record["params"]["task.tokenizer"] == "bert-base-2024"
    assert holders(tmp_path) == []


def test_a_token_from_a_flag_is_asked_for_until_the_code_has_one(tmp_path, monkeypatch, capfd):
    accept(monkeypatch, FIRST)
    assert command("train", NAME, tmp_path, "--task.hf_token", FIRST) == 0
    assert command("train", NAME, tmp_path, "--steps", 4) == 2
    assert command("eval", tmp_path, "--once") == 2
    assert capfd.readouterr().err.count("again, with --task.hf_token") == 2
    with pytest.raises(mp.UsageError, match=r"--task\.hf_token"):
        train(experiment, tmp_path)
    monkeypatch.setenv("OUR_TOKEN", FIRST)
    assert command("train", NAME, tmp_path, "--steps", 4, "--task.hf_token", FIRST) == 0
    assert command("eval", tmp_path, "--once") == 0


@pytest.mark.parametrize("variable", ["OUR_TOKEN", "OTHER"])
def test_a_sidecar_finds_the_secret_of_an_experiment_built_in_python(
    tmp_path, monkeypatch, variable
):
    for steps, token in [(2, FIRST), (4, ROTATED)]:
        accept(monkeypatch, token)
        monkeypatch.setenv(variable, token)
        task = Secretive(token, services={"search": {"api_key": token}})
        train(mp.Experiment(task, steps=steps), tmp_path)
    assert command("eval", tmp_path, "--once") == 0
    assert holders(tmp_path) == []


@pytest.mark.slow
def test_the_jobs_of_a_study_get_a_token_from_a_flag(tmp_path, monkeypatch, capfd):
    line = ["tune", NAME, tmp_path, "--search", "task.lr=choice:0.1", "--trials", 1]
    for token in (FIRST, ROTATED):
        accept(monkeypatch, token)
        monkeypatch.setenv("OTHER", token)
        assert command(*line, "--task.hf_token", token) == 0
    assert command(*line, "--search", f"task.hf_token=choice:{FIRST},{ROTATED}") == 2
    printed = capfd.readouterr()
    assert "dummy-" not in "".join(printed)
    assert command("train", *shlex.split(printed.out.splitlines()[-1])[2:]) == 0
    assert holders(tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["train", "run"])
def test_a_traceback_that_quotes_the_token_is_scrubbed(tmp_path, monkeypatch, verb):
    accept(monkeypatch, ROTATED)
    jobs = ["--jobs", "trainer"] * (verb == "run")
    process = spawn(verb, NAME, tmp_path, *jobs, "--task.hf_token", FIRST, stderr=subprocess.PIPE)
    said = process.communicate()[1]
    assert process.returncode == 1
    assert "Traceback" in said and "refuses <secret> today" in said and FIRST not in said
    assert holders(tmp_path) == []


@pytest.mark.parametrize(
    "words",
    [
        ["--task.lr", FIRST],
        ["--task.lr", f"postgresql://user:{FIRST}{'x' * 99}@host/db"],
        ["--precision", FIRST],
        ["--restarts", FIRST],
        ["--device", f"postgresql://user:{FIRST}@host/db"],
        ["--device", FIRST],
        ["--eval.device", FIRST],
        ["--eval.splits", f"{FIRST}!"],
        ["--log.to", FIRST],
        ["--plateau_metric", FIRST],
        ["--jobs", FIRST],
        [f"--task.hf_tokn={FIRST}"],
        [FIRST],
    ],
)
def test_a_password_given_to_the_wrong_flag_is_not_echoed(tmp_path, monkeypatch, words):
    monkeypatch.setattr("milepost.scrubbing._remembered", {})
    assert command("run", NAME, tmp_path / "run", *words) == 2


def test_a_run_that_recorded_its_token_resumes_and_stops_spreading_it(tmp_path, monkeypatch):
    run = shutil.copytree(ROOT / "tests/fixtures/run_with_secret", tmp_path / "run")
    before = holders(tmp_path)
    accept(monkeypatch, OLD)
    assert command("inspect", run) == command("report", run) == 0
    assert command("eval", run, "--once") == command("fork", run, tmp_path / "fork") == 0
    assert command("verify", tmp_path / "fork") == 0
    assert command("diff", run, tmp_path / "fork") == 1
    assert holders(tmp_path) == before != []
    assert command("train", NAME, run, "--steps", 4) == 0
    assert holders(tmp_path) == []
    accept(monkeypatch, ROTATED)
    train(replace(experiment, task=Secretive(ROTATED), steps=6), tmp_path / "fork")
    assert saved_steps(tmp_path / "fork")[-1] == 6
