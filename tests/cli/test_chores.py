import json
import shlex
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import milepost as mp
from milepost.run.metrics_log import read_metrics
from milepost.storage import locate
from tests.checkpoint.support import file_of, flip, save, steps_in, training
from tests.support import command, differences, saved, saved_steps, score_in, train
from tests.tasks import Regress, regress

LINE = ["train", "tests.tasks:regress"]


def test_inspect_lists_tensors_and_values_without_reading_the_tensors(tmp_path, capsys):
    model = nn.Sequential(nn.Linear(300, 2, bias=False), nn.Linear(300, 2, bias=False))
    model[1].weight = model[0].weight
    state = {"model": model, "notes": {"text": "\x1b[2J", "sizes": [1, 2], "rng": mp.RNG()}}
    checkpoint = save(tmp_path, state)
    file = file_of(checkpoint, "model")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert command("inspect", tmp_path) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {
        "model 2.4 kB",
        "model.0.weight 2.4 kB float32 [2, 300]",
        "model.1.weight float32 [2, 300], tied to model.0.weight",
        "notes.text '\\x1b[2J'",
        "notes.sizes [1, 2]",
        "notes.rng.python.words 2.5 kB uint32 [625]",
    } <= {*lines}


def test_inspect_shows_arrays_and_sparse_and_lazy_tensors(tmp_path, capsys):
    odd = {
        "words": np.array(["ab", "c"]),
        "big": np.ones(2, ">f4"),
        "eye": torch.eye(3).to_sparse(),
    }
    save(tmp_path, {"odd": odd | {"kind": torch.half}, "model": nn.LazyLinear(2)})
    assert command("inspect", tmp_path) == 0
    assert {
        "odd.words 16 B <U2 [2]",
        "odd.big 8 B >f4 [2]",
        "odd.eye float32 [3, 3], sparse",
        "odd.kind torch.float16",
        "model.weight lazy, with no shape yet",
    } <= {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}


def test_inspect_fork_and_a_diff_of_equals_need_no_torch(tmp_path):
    state = training()
    paths = [save(tmp_path / name, state).path for name in "ab"]
    code = (
        "import sys; from milepost.cli import main\n"
        "assert not main(['inspect', sys.argv[1]]) and not main(['diff', *sys.argv[1:]])\n"
        f"assert not main(['fork', {str(tmp_path / 'a')!r}, {str(tmp_path / 'c')!r}])\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, *paths], check=True, capture_output=True)


def test_inspect_takes_another_tools_file(tmp_path, capsys):
    torch.save({"model": {"w": torch.ones(3).half()}, "step": 7}, tmp_path / "last.pt")
    assert command("inspect", tmp_path / "last.pt") == 0
    assert "float16 [3]" in capsys.readouterr().out


@pytest.fixture
def scored(tmp_path):
    with mp.Checkpointer(tmp_path, keep=mp.Keep(last=9, best=1, metric="loss")) as saver:
        for step, loss in enumerate([3, 1, 2, 4, 5], 1):
            saver.save(step, {"model": nn.Linear(1, 1)}, {"loss": loss})
    return tmp_path


def test_prune_lists_first_and_keeps_what_the_runs_other_rules_and_readers_hold(scored, capsys):
    assert command("prune", scored, "--keep.last", 1) == 0
    assert "With --yes, this deletes 3 checkpoints." in capsys.readouterr().out
    assert steps_in(scored) == [1, 2, 3, 4, 5]
    for _ in mp.watch(scored, once=True, first_step=4):
        assert command("prune", scored, "--keep.last", 1, "--yes") == 0
        break
    assert "being read" in capsys.readouterr().out
    assert steps_in(scored) == [2, 4, 5]


def test_prune_does_not_guess_why_a_program_has_pinned_a_step(tmp_path, capsys):
    with mp.Checkpointer(tmp_path) as saver:
        saver.pin(1)
        for step in (1, 2):
            saver.save(step, {"model": nn.Linear(1, 1)})
    assert command("prune", tmp_path, "--keep.last", 1) == 0
    assert capsys.readouterr().out.splitlines()[1].split() == ["1", "stays", "pinned"]


def test_prune_deletes_nothing_beside_a_writer_a_misspelt_metric_or_damage(scored, capsys):
    line = ["prune", scored, "--keep.last", 1, "--yes"]
    assert command(*line, "--keep.metric", "los") == 2
    assert "Did you mean loss?" in capsys.readouterr().err
    with mp.Checkpointer(scored, keep=mp.Keep(last=9)):
        assert command(*line) == 1
    flip(file_of(mp.checkpoints(scored)[-1], "model"))
    assert command(*line) == 1
    assert steps_in(scored) == [1, 2, 3, 4, 5]


def test_average_gives_the_mean_and_leaves_frozen_weights_and_counters_exact(tmp_path):
    run, mean = tmp_path / "run", tmp_path / "mean"
    experiment = replace(regress, task=Regress(norm=True, frozen=True, count=16))
    train(experiment, run)
    assert command("average", run, mean, "--last", 4) == 2
    assert command("average", run, mean, "--last", 3) == 0
    sources = [checkpoint.load("model")["model"] for checkpoint in saved(run)[1:]]
    (made,), model = mp.checkpoints(mean), experiment.task.build_model()
    made.restore({"model": model})
    torch.testing.assert_close(model[4].weight, sum(s["4.weight"] for s in sources) / 3)
    assert torch.equal(model[0].weight, sources[0]["0.weight"])
    assert made.step == model[1].num_batches_tracked == 12
    assert command("average", run, mean, "--last", 3) == 2


def test_average_refuses_weights_of_two_shapes_and_changing_integers(tmp_path, capsys):
    for name, make in {"shape": torch.ones, "codes": lambda n: torch.full((2,), n)}.items():
        for step in (1, 2):
            save(tmp_path / name, {"model": {"w": make(step)}}, step)
        assert command("average", tmp_path / name, tmp_path / "mean", "--last", 2) == 1
        assert "can't be averaged" in capsys.readouterr().err


def test_a_fork_without_changes_ends_as_its_run_did(tmp_path, caplog):
    old, new = tmp_path / "old", tmp_path / "new"
    options = ["--task.poison", 5, "--task.shuffle", False, "--task.batch", 1, "--task.count", 40]
    options += ["--divergence.rollbacks", 1, "--eval.every_steps", 4, "--mirror", tmp_path / "far"]
    assert command(*LINE, old, *options) == 0
    assert command("fork", old, new, "--checkpoint", 8) == 0
    assert [file.name for file in sorted(new.glob("eval_dev/score-*"))][-1] == "score-00000008.txt"
    assert command(*LINE, new) == 0
    assert (saved_steps(new), differences(old, new)) == ([8, 12], [])
    losses = [[row["loss"] for row in read_metrics(locate(run / "train"))] for run in (old, new)]
    assert losses[0] == losses[1]
    assert json.loads((new / "run.json").read_text())["params"]["mirror"] is None


def test_a_fork_made_from_elsewhere_prints_a_command_that_starts_it(tmp_path, capsys, monkeypatch):
    assert command(*LINE, tmp_path / "old") == 0
    monkeypatch.chdir(tmp_path)
    assert command("fork", "old", "new one", "--checkpoint", 8) == 0
    said, _, line = capsys.readouterr().out.splitlines()[-1].partition(" Start it with: ")
    assert said == "new one continues from step 8 of old."
    cd, there, _, program, verb, *arguments = shlex.split(line)
    assert (cd, program, verb) == ("cd", "milepost", "run")
    monkeypatch.chdir(there)
    assert command("train", *arguments) == 0
    assert saved_steps(tmp_path / "new one") == [8, 12]


def test_a_fork_takes_other_parameters_with_the_optimizers_state(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    assert command(*LINE, old) == 0
    assert command("fork", old, new, "--checkpoint", 8, "--steps", 7) == 2
    assert command("fork", old, new, "--checkpoint", 4, "--steps", 6, "--task.lr", 0.5) == 0
    assert command("fork", old, new) == 2
    assert command(*LINE, new) == 0
    state = saved(new)[-1].load()
    assert state["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.5 * (1 - 6 / 7))
    assert (state["optimizer"]["state"][0]["step"], state["progress"]["draws"]) == (6, 6)
    assert saved_steps(old) == [0, 4, 8, 12]


@pytest.mark.parametrize("way", [["--once"], ["--once", "--all"], ["--checkpoint", 12]])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_one_off_evaluation_with_other_settings_replaces_no_score(
    tmp_path, capsys, way, in_place
):
    assert command(*LINE, tmp_path, *["--eval.every_steps", 4] * in_place) == 0
    assert in_place or command("eval", tmp_path) == 0
    assert command("eval", tmp_path, *way, "--eval.samples", 3) == 0
    assert "total_samples=3" in capsys.readouterr().err
    assert score_in(tmp_path / "eval_dev/score-00000012.txt")["total_samples"] == 11
    assert saved(tmp_path)[-1].scores["eval_dev/total_samples"] == 11


def test_the_best_checkpoint_can_be_scored_on_another_split(tmp_path):
    keep = ["--keep.best", 1, "--keep.metric", "eval_dev/loss", "--keep.mode", "max"]
    assert command(*LINE, tmp_path, "--eval.every_steps", 4, *keep) == 0
    assert command("eval", tmp_path, "--split", "test", "--checkpoint", "best") == 0
    assert [file.name for file in tmp_path.glob("eval_test/score-*")] == ["score-00000004.txt"]
