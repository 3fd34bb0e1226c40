import pytest
import torch

import milepost as mp
from milepost.storage import locate
from milepost.storage.remote.remote_location import RemoteLocation
from tests.checkpoint.mirrors import numbers_in, resumed_number, send, send_steps
from tests.checkpoint.support import assert_same, numbered, numbered_on_a_base
from tests.waiting import wait_until


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(RemoteLocation, "poll_seconds", 0.02)


def test_unchanged_files_are_copied_within_the_bucket_and_an_empty_machine_resumes(
    tmp_path, folder, wire
):
    def state(step):
        return numbered_on_a_base(step) | {
            "large": torch.full((2_200_000 if step == 4 else 1,), step)
        }

    with mp.Checkpointer(tmp_path / "a", mirror=folder.path, keep=mp.Keep(last=2)) as saver:
        for step in (1, 2, 3, 4):
            send(saver, folder, step, state(step))
    base = [operation for operation, key in wire.requests if "/base." in (key or "")]
    assert (base.count("PutObject"), base.count("CopyObject")) == (2, 2)
    assert "UploadPart" in wire.operations()
    assert [checkpoint.step for checkpoint in mp.checkpoints(folder)] == [3, 4]
    restored = state(4) | {"large": torch.zeros_like(state(4)["large"])}
    with mp.Checkpointer(tmp_path / "b", mirror=folder.path) as saver:
        assert saver.resume(restored) == 4
    assert_same(restored["large"], state(4)["large"])


def test_an_outage_longer_than_the_lock_lasts_costs_no_save(
    tmp_path, folder, wire, monkeypatch, caplog
):
    monkeypatch.setenv("MILEPOST_HEARTBEAT_SECONDS", "0.25,2")
    with mp.Checkpointer(tmp_path / "a", mirror=folder.path) as saver:
        send(saver, folder, 1)
        wire.before = lambda operation, arguments: wire.refusal(503, "SlowDown")
        saver.save(2, numbered(2)).result()
        lock = saver._writer._destinations._mirror._sync._mirror_owner._lock
        wait_until(lambda: "is failing" in caplog.text and not lock._is_fresh())
        saver.save(3, numbered(3)).result()
        wire.mend()
    assert numbers_in(folder) == [1, 3]


def test_a_bucket_that_is_missing_or_down_is_not_taken_for_empty(tmp_path, folder, wire):
    send_steps(tmp_path / "a", folder, [1])
    with pytest.raises(mp.SaveError, match="can't be opened"):
        resumed_number(tmp_path / "b", locate("s3://no-such-bucket/run"))
    wire.before = lambda operation, arguments: wire.refusal(403, "AccessDenied")
    with pytest.raises(mp.SaveError, match="may hold later steps"):
        resumed_number(tmp_path / "b", folder)
    assert resumed_number(tmp_path / "a", folder) == 1
