"""A killed run as the first release left it, which every later version must take up."""

import shutil

import pytest

import milepost as mp
from tests.integrations.transformers_trainer import released
from tests.integrations.transformers_trainer.scripts import finish, steps_in
from tests.support import ROOT, command


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/transformers_1", tmp_path / "out")


def test_it_is_whole(folder):
    assert steps_in(folder) == [2, 4, 5]
    assert command("verify", folder) == 0
    assert mp.checkpoints(folder)[-1].scores["eval_loss"] == pytest.approx(0.4225, abs=1e-4)


def test_it_resumes_to_where_an_undisturbed_run_ends(folder, tmp_path, caplog):
    straight, resumed = finish(released.build(tmp_path / "new")), finish(released.build(folder))
    assert "ckpt-00000005 is at step 5" in caplog.text
    assert resumed.output.training_loss == pytest.approx(straight.output.training_loss)
    assert resumed.state.best_model_checkpoint == str(folder / "ckpt-00000002")
    assert resumed.model.weight.item() == pytest.approx(straight.model.weight.item())
    lasts = [mp.checkpoints(f)[-1].load("model")["model"] for f in (folder, tmp_path / "new")]
    assert lasts[0]["weight"].item() == pytest.approx(lasts[1]["weight"].item())
