"""A killed run as the first release left it, which every later version must take up."""

import shutil

import pytest

from tests.integrations.lightning_trainer import released
from tests.integrations.lightning_trainer.support import files_in, steps
from tests.support import ROOT, command


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/lightning_1", tmp_path / "out", symlinks=True)


def test_it_is_whole_and_its_names_load(folder):
    assert steps(folder) == [2, 5, 6]
    assert command("verify", folder) == 0
    best = released.Line.load_from_checkpoint(folder / "epoch=0-step=2.ckpt")
    assert dict(best.hparams) == {"lr": 0.3, "api_key": released.KEY}
    assert (
        0.5 < best.weight < 0.6 < released.Line.load_from_checkpoint(folder / "recent.ckpt").weight
    )


def test_it_resumes_to_where_an_undisturbed_run_ends(folder, tmp_path):
    straight, resumed = released.fit(tmp_path / "new"), released.fit(folder)
    assert resumed.ckpt_path == str(folder / "ckpt-00000006")
    assert resumed.model.weight.item() == pytest.approx(straight.model.weight.item())
    assert resumed.checkpoint_callback.best_model_path == str(folder / "epoch=0-step=2.ckpt")
    assert files_in(folder) == files_in(tmp_path / "new")
    for name in files_in(folder):
        ours, new = (
            released.Line.load_from_checkpoint(f / name) for f in (folder, tmp_path / "new")
        )
        assert ours.weight.item() == pytest.approx(new.weight.item())
