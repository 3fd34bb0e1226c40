import os
import signal

import pytest
import torch

import milepost as mp
from milepost.launch import forking
from tests.lifecycle import ways
from tests.support import command
from tests.tasks import Regress

LINE = ["train", "tests.tasks:regress"]
HOSTED = [pytest.param(way, marks=pytest.mark.slow) for way in (ways.Transformers, ways.Lightning)]
SEEN = []


class Watched(Regress):
    def loss(self, model, batch):
        SEEN.append(batch["index"].tolist())
        return super().loss(model, batch)


watched = mp.Experiment(Watched(), 12, save=mp.Every(steps=4))


@pytest.mark.parametrize("kind", [ways.OwnLoop, *HOSTED])
def test_a_plain_directorys_fork_has_its_log_and_ends_as_it_did(tmp_path, kind):
    old, new = kind(tmp_path / "old"), kind(tmp_path / "new")
    weights, taken = old.train(), []
    assert command("fork", old.folder, new.folder, "--checkpoint", 8) == 0
    assert new.losses() == [row for row in old.losses() if row[0] <= 8]
    ending = new.train({n: lambda n=n: taken.append(n) for n in range(13)})
    torch.testing.assert_close(ending, weights, rtol=0, atol=0)
    assert (taken, old.saved_steps()) == ([9, 10, 11, 12], [4, 8, 12])
    assert set(new.losses()) >= set(old.losses())
    assert command("fork", old.folder, new.folder) == 2


def test_a_plain_directory_has_no_parameters_to_override(tmp_path, capsys):
    ways.OwnLoop(tmp_path / "old").train()
    assert command("fork", tmp_path / "old", tmp_path / "new", "--steps", 20) == 2
    assert "in the script" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_a_killed_fork_of_a_plain_directory_is_refused_until_it_is_made_again(tmp_path):
    old, new = ways.OwnLoop(tmp_path / "old"), ways.OwnLoop(tmp_path / "new")
    old.train()

    def die_midway():
        forking.copy_log = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
        command("fork", old.folder, new.folder)

    assert ways.in_a_child(die_midway) == -signal.SIGKILL
    with pytest.raises(forking.UsageError, match="hasn't finished"):
        new.train()
    assert command("fork", old.folder, new.folder, "--checkpoint", 4) == 0
    assert (new.saved_steps(), new.logged_steps()) == ([4], [2, 4])


def test_a_fork_takes_up_other_data(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    assert command(*LINE, old) == 0
    assert command("fork", old, new, "--checkpoint", 8, "--task.count", 77) == 0
    assert command(*LINE, new) == 0
    assert mp.checkpoints(new / "train")[-1].load("data")["data"]["length"] == 77


def test_a_fork_leaves_out_the_data_of_the_steps_that_it_skips(tmp_path, capsys):
    old, new = tmp_path / "old", tmp_path / "new"
    assert command("train", f"{__name__}:watched", old) == 0
    before, SEEN[:] = list(SEEN), []
    assert command("fork", old, new, "--checkpoint", 8, "--skip", "7-9") == 2
    assert "in the checkpoint of step 8 already" in capsys.readouterr().err
    assert command("fork", old, new, "--checkpoint", 4, "--skip", "6-8") == 0
    assert command("train", f"{__name__}:watched", new) == 0
    assert (len(SEEN), SEEN[:5]) == (8, [before[4], *before[8:]])
