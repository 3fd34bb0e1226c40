import errno

import pytest

import milepost as mp
from milepost.storage import locate
from milepost.storage.local import LocalLocation
from tests.export.models import contents, experiment, export, record, trained, wrapping


@pytest.fixture
def run(tmp_path):
    trained(experiment, tmp_path)
    export(experiment, tmp_path, checkpoint=1, formats="weights,portable")
    return tmp_path


def test_an_earlier_exports_files_go_and_the_users_stay(run, caplog):
    (run / "inference_graphs/inference_mine.pt2").write_text("mine")
    export(experiment, run, formats="weights")
    assert contents(run).keys() == {"export.json", "model.safetensors", "inference_mine.pt2"}
    assert "Not of this export" in caplog.text


def test_a_failed_export_leaves_the_last_one_whole(run):
    before = contents(run)
    with pytest.raises(mp.MilepostError):
        export(wrapping(lambda model, x: model(x).numpy()), run)
    assert contents(run) == before


def test_an_export_cut_short_is_unrecorded_unmixed_and_cleared_by_the_next(run, monkeypatch):
    before, copy_to = contents(run), LocalLocation.copy_to

    def fill_up(file, target):
        if target.name == "model.safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        copy_to(file, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(LocalLocation, "copy_to", fill_up)
        export(experiment, run, formats="weights,portable")
    assert contents(run).keys() == {"inference.pt2"}
    assert contents(run)["inference.pt2"] != before["inference.pt2"]
    export(experiment, run, formats="weights")
    assert contents(run).keys() == {"export.json", "model.safetensors"}


def test_a_file_that_no_export_wrote_is_never_replaced(run):
    (run / "models").mkdir()
    (run / "models/model.safetensors").write_text("precious")
    with pytest.raises(mp.UsageError, match="no export recorded"):
        export(experiment, run, formats="weights", output=run / "models")
    assert (run / "models/model.safetensors").read_text() == "precious"


def test_a_second_export_to_one_folder_is_turned_away(run):
    lock = locate(run / "inference_graphs/.export.lock").lock()
    assert lock.acquire()
    with pytest.raises(mp.LockedError):
        export(experiment, run, formats="weights")
    lock.release()
    assert record(run)["step"] == 1
