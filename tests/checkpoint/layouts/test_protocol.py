"""What holds for a checkpoint in every layout, and for reading its tensors in small batches."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import milepost as mp
from milepost.checkpoint import Watcher
from milepost.checkpoint.layouts.discovery import layout_of
from milepost.checkpoint.load import tensor_reader
from milepost.storage import locate
from tests.checkpoint import disks
from tests.checkpoint.support import save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def weights(step):
    return {"w": torch.full([2, 3], float(step))}


def write_milepost(folder, step):
    with mp.Checkpointer(folder, keep=mp.Keep(last=None)) as saver:
        return saver.save(step, {"model": weights(step)}).result().path


def write_hugging_face(folder, step):
    (path := folder / f"checkpoint-{step}").mkdir()
    save_file(weights(step), path / "model.safetensors")
    (path / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return path


def write_torch_save(folder, step):
    torch.save({"state_dict": weights(step), "global_step": step}, path := folder / f"{step}.ckpt")
    return path


def write_dcp(folder, step):
    dcp.save({"model": weights(step)}, checkpoint_id=folder / f"step_{step}", no_dist=True)
    return folder / f"step_{step}"


WRITERS = {
    "MilepostLayout": write_milepost,
    "HuggingFaceLayout": write_hugging_face,
    "TorchSaveLayout": write_torch_save,
    "DCPLayout": write_dcp,
}
every_layout = pytest.mark.parametrize("layout", WRITERS)


@every_layout
def test_a_checkpoint_is_recognized_read_and_missed_once_it_is_deleted(tmp_path, layout):
    path = WRITERS[layout](tmp_path, 7)
    assert (layout_of(locate(path)).__name__, layout_of(locate(tmp_path))) == (layout, None)
    checkpoint = mp.Checkpoint(path)
    checkpoint.verify()
    assert checkpoint.step == 7 and checkpoint.is_current()
    assert torch.equal(checkpoint.load("model")["model"]["w"], weights(7)["w"])
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(mp.VanishedError):
        checkpoint.load("model")


@every_layout
def test_a_named_follower_takes_each_checkpoint_once_across_restarts(tmp_path, layout):
    for steps in ([2, 10], [11], []):
        for step in steps:
            WRITERS[layout](tmp_path, step)
        assert [found.step for found in mp.watch(tmp_path, "eval", once=True)] == steps


@pytest.mark.parametrize("name", ["checkpoint-3", "3.ckpt", "step_3"])
def test_a_folder_whose_save_has_only_begun_is_waited_for(tmp_path, name, caplog):
    (tmp_path / name).mkdir()
    (tmp_path / name / "__0_0.distcp").touch()
    assert list(mp.watch(tmp_path, once=True)) == [] and "passed over" not in caplog.text


def test_scores_that_waited_for_room_in_another_trainers_folder_are_kept(tmp_path):
    for step in (1, 2):
        write_hugging_face(tmp_path, step)
    disk = disks.FillingDisk()
    watcher = Watcher(disk.at(tmp_path), "eval", all_checkpoints=True)
    for checkpoint in watcher.follow(once=True):
        disk.full = checkpoint.step == 1
        watcher.write_scores(checkpoint, {"loss": checkpoint.step})
    notes = sorted((tmp_path / ".milepost/scores/eval").iterdir())
    assert [json.loads(note.read_text())["scores"] for note in notes] == [{"loss": 1}, {"loss": 2}]


@pytest.mark.parametrize("is_foreign", [False, True])
def test_strided_tensors_are_read_a_few_rows_at_a_time(tmp_path, monkeypatch, is_foreign):
    monkeypatch.setattr(tensor_reader, "_STAGING_BYTES", 100)
    monkeypatch.setattr("milepost.checkpoint.load.restoration._ALL_OR_NOTHING_BYTES", 0)
    base = torch.arange(210.0).view(7, 5, 6)
    views = [base, base.permute(2, 0, 1), base[1::2, 1:, ::3], base[0].expand(9, 5, 6)]
    saved = {f"w{number}": view for number, view in enumerate([*views, base[3, 2, 1]])}
    torch.save(saved, tmp_path / "w.pt")
    checkpoint = (
        mp.Checkpoint(tmp_path / "w.pt") if is_foreign else save(tmp_path, {"model": saved})
    )
    dtype = torch.float64 if is_foreign else torch.float32
    live = {key: torch.zeros(*view.shape, 2, dtype=dtype)[..., 0] for key, view in saved.items()}
    checkpoint.restore({"model": dict(live)})
    torch.testing.assert_close(live, saved, rtol=0, atol=0, check_dtype=False)
