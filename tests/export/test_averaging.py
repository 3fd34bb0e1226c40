"""`milepost average` and `convert` when their sources or their targets are not as usual."""

import errno

import pytest
import torch
from torch import nn

import milepost as mp
from milepost.storage.local_files import LocalWriter
from tests.support import command


def test_checkpoints_that_are_kept_without_their_optimizer_are_averaged(tmp_path):
    model = nn.Linear(2, 1)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    with mp.Checkpointer(tmp_path / "run", keep=mp.Keep(last=3, resumable=1)) as saver:
        for step in (1, 2, 3):
            model(torch.ones(2)).sum().backward()
            state["optimizer"].step()
            model.bias.data.fill_(step)
            saver.save(step, state).result()
    assert [found.is_resumable for found in mp.checkpoints(tmp_path / "run")] == [
        False,
        False,
        True,
    ]
    assert command("average", tmp_path / "run", tmp_path / "mean", "--last", 3) == 0
    assert mp.checkpoints(tmp_path / "mean")[0].load("model")["model"]["bias"].item() == 2


@pytest.fixture
def output(tmp_path):
    """Two checkpoints in Lightning's form."""
    (tmp_path / "output").mkdir()
    for step in (1, 3):
        saved = {"state_dict": {"w": torch.full([9], float(step))}, "global_step": step}
        torch.save(saved, tmp_path / f"output/step={step}.ckpt")
    return tmp_path / "output"


@pytest.mark.parametrize(("words", "value"), [(["convert"], 3), (["average", "--last", 2], 2)])
def test_a_failed_attempt_does_not_block_the_next(tmp_path, output, monkeypatch, words, value):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(LocalWriter, "write", fail)
        assert command(*words, output, tmp_path / "made") == 1
    assert command(*words, output, tmp_path / "made") == 0
    assert mp.checkpoints(tmp_path / "made")[0].load("model")["model"]["w"].tolist() == [value] * 9
    assert len(list(output.iterdir())) == 2  # Nothing is written there, so it may be read-only.


def test_damage_in_another_tools_file_is_not_averaged_in(tmp_path, output, capsys):
    file, ones = output / "step=1.ckpt", torch.ones(9).numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(ones, b"\1" + ones[1:]))
    assert command("average", output, tmp_path / "mean", "--last", 2) == 2
    assert "doesn't match its checksum" in capsys.readouterr().err
