"""The Checkpointer and its readers, sharing nothing but a bucket."""

import logging
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

import milepost as mp
from milepost.storage import heartbeat, locate
from tests.s3.conftest import BUCKET, KEY, SECRET

# Saves step 1, and stops its whole process just before it would complete step 2's upload.
STOPPING_WRITER = """
import os, signal, sys, torch
import milepost as mp
from milepost.storage.remote.s3 import MultipartWriter

finish = MultipartWriter.finish

def stop_and_finish(writer):
    os.kill(os.getpid(), signal.SIGSTOP)
    finish(writer)

MultipartWriter.finish = stop_and_finish
with mp.Checkpointer(sys.argv[1], background=False) as saver:
    saver.save(1, {"weights": torch.full((4,), 1.0)})
    saver.save(2, {"weights": torch.full((3 << 20,), 2.0)})
"""


@pytest.fixture(autouse=True)
def _quick_heartbeats(monkeypatch):
    monkeypatch.setenv(heartbeat.TIMING_VARIABLE, "0.2,3600")


def state_of(step):
    return {"weights": torch.full((4,), float(step))}


def steps(url):
    return [checkpoint.step for checkpoint in mp.checkpoints(url)]


def unfinished_uploads(url, s3_client):
    answer = s3_client.list_multipart_uploads(Bucket=BUCKET, Prefix=f"{locate(url).name}/")
    return answer.get("Uploads", [])


@contextmanager
def writer_stopped_in_an_upload(url):
    environment = os.environ | {heartbeat.TIMING_VARIABLE: "0.2,2"}
    command = [sys.executable, "-c", STOPPING_WRITER, url]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as writer:
        try:
            _, status = os.waitpid(writer.pid, os.WUNTRACED)
            assert os.WIFSTOPPED(status), writer.stderr.read()
            yield writer
        finally:
            writer.kill()


def test_a_state_of_several_parts_resumes_exactly(bucket_url):
    saved = {"weights": torch.randn(5 << 20), "notes": {"epoch": 3}}
    with mp.Checkpointer(bucket_url) as saver:
        assert saver.resume(saved) == 0
        checkpoint = saver.save(7, saved).result()
    assert checkpoint.path == f"{bucket_url}/ckpt-00000007"
    mp.Checkpoint(checkpoint.path).verify()
    restored = {"weights": torch.zeros(5 << 20), "notes": {"epoch": 0}}
    with mp.Checkpointer(bucket_url) as saver:
        assert saver.resume(restored) == 7
    assert torch.equal(restored["weights"], saved["weights"])
    assert restored["notes"] == {"epoch": 3}


def test_only_what_is_kept_stays_in_the_bucket(bucket_url):
    with mp.Checkpointer(bucket_url, keep=mp.Keep(last=1, best=1, metric="loss")) as saver:
        for step in (1, 2, 3, 3):
            saver.save(step, state_of(step), {"loss": step})
    root = locate(bucket_url)
    beside_the_log = [name for name in root.names() if not name.startswith("metrics.jsonl")]
    assert beside_the_log == [".milepost", "ckpt-00000001", "ckpt-00000003"]
    assert len((root / "ckpt-00000003").names()) == 2


def test_a_follower_gets_every_checkpoint_once_and_sweeps_up(bucket_url):
    following = mp.watch(bucket_url, "eval")
    with mp.Checkpointer(bucket_url, keep=mp.Keep(last=1)) as saver:
        for step in (1, 2, 3):
            saver.save(step, state_of(step))
    seen = []
    for checkpoint in following:
        seen.append(checkpoint.load()["weights"][0].item())
        checkpoint.record("eval", {"loss": seen[-1]})
    assert seen == [1, 2, 3]
    assert [checkpoint.scores for checkpoint in mp.checkpoints(bucket_url)] == [{"eval/loss": 3}]
    assert list(mp.watch(bucket_url, "eval")) == []


def test_a_leased_checkpoint_outlasts_retention(bucket_url):
    with mp.Checkpointer(bucket_url, keep=mp.Keep(last=1), background=False) as saver:
        saver.save(1, state_of(1))
        for checkpoint in mp.watch(bucket_url, once=True):
            saver.save(2, state_of(2))
            assert checkpoint.load()["weights"][0] == 1
    assert steps(bucket_url) == [2]


def test_a_damaged_checkpoint_is_set_aside_whole(bucket_url):
    with mp.Checkpointer(bucket_url) as saver:
        saver.save(1, state_of(1))
        folder = saver.save(2, state_of(2)).result().location
    names = folder.names()
    tensors = folder / next(name for name in names if name.endswith(".safetensors"))
    tensors.write(tensors.read()[:-1] + b"\xff")
    with mp.Checkpointer(bucket_url) as saver:
        assert saver.resume(state_of(0)) == 1
    assert not folder.exists()
    assert (folder.parent / folder.parent.names()[-1]).names() == names


def test_a_second_writer_is_refused_and_told_of_the_first(bucket_url):
    with mp.Checkpointer(bucket_url) as saver:
        with pytest.raises(mp.LockedError, match=f"process {os.getpid()}"):
            mp.Checkpointer(bucket_url)
        saver.save(1, state_of(1))
    assert steps(bucket_url) == [1]


def test_a_restarted_writer_waits_out_a_killed_one_and_clears_its_litter(
    bucket_url, s3_client, caplog
):
    with writer_stopped_in_an_upload(bucket_url) as writer:
        writer.kill()
    assert unfinished_uploads(bucket_url, s3_client)
    state = state_of(0)
    with mp.Checkpointer(bucket_url) as saver:
        assert saver.resume(state) == 1
    assert state["weights"][0] == 1
    assert f"process {writer.pid}" in caplog.text
    assert not unfinished_uploads(bucket_url, s3_client)
    assert locate(bucket_url).names() == [".milepost", "ckpt-00000001"]


def test_a_writer_that_lost_its_lock_can_not_commit(bucket_url):
    with writer_stopped_in_an_upload(bucket_url) as stale:
        # The bare lock, since a Checkpointer would abort the upload, and so fail it another way.
        lock = (locate(bucket_url) / ".milepost" / "writer.lock").lock()
        assert lock.acquire()
        stale.send_signal(signal.SIGCONT)
        assert "LockedError: Step 2 wasn't saved" in stale.communicate()[1]
        lock.check()
        lock.release()
    assert steps(bucket_url) == [1]


def test_a_checkpoint_deleted_in_the_middle_of_a_read_has_vanished(bucket_url, wire, s3_client):
    with mp.Checkpointer(bucket_url) as saver:
        checkpoint = saver.save(1, state_of(1)).result()
    folder = checkpoint.location
    keys = [f"{folder.parent.name}/{folder.name}/{name}" for name in folder.names()]

    def delete_all(_, arguments):
        if "Range" in arguments:
            for key in keys:
                s3_client.delete_object(Bucket=BUCKET, Key=key)

    wire.before = delete_all
    with pytest.raises(mp.VanishedError):
        checkpoint.load()


def test_a_follower_moves_on_from_a_checkpoint_that_vanishes(bucket_url):
    with mp.Checkpointer(bucket_url) as saver:
        folders = [saver.save(step, state_of(step)).result().location for step in (1, 2, 3)]
    following = mp.watch(bucket_url)
    assert next(following).step == 1
    for name in folders[1].names():
        (folders[1] / name).remove()
    assert [checkpoint.step for checkpoint in following] == [3]


def test_credentials_in_the_url_reach_no_file_log_or_message(bucket_url, s3_client, caplog):
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.DEBUG, "milepost")
    url = bucket_url.replace("://", f"://{KEY}:{SECRET}@")
    with mp.Checkpointer(url) as saver:
        checkpoint = saver.save(1, state_of(1)).result()
        with pytest.raises(mp.LockedError) as refusal:
            mp.Checkpointer(url)
    followed = list(mp.watch(url, "eval"))
    texts = [caplog.text, repr([saver.directory, checkpoint.path, followed, refusal.value])]
    listing = s3_client.list_objects_v2(Bucket=BUCKET, Prefix=locate(url).name)["Contents"]
    for key in (item["Key"] for item in listing if item["Size"]):
        texts += [key, repr(s3_client.get_object(Bucket=BUCKET, Key=key)["Body"].read())]
    assert not [text for text in texts if KEY in text or SECRET in text]


def test_a_missing_bucket_is_named_when_the_writer_opens(bucket_url):
    with pytest.raises(mp.MilepostError, match=r"s3://no-such-bucket/run.*bucket doesn't exist"):
        mp.Checkpointer("s3://no-such-bucket/run")


@pytest.mark.parametrize("length", [1 << 18, 3 << 20], ids=["one request", "in parts"])
def test_unchanged_files_are_copied_within_the_bucket(bucket_url, wire, monkeypatch, length):
    monkeypatch.setattr("milepost.storage.remote.s3.COPIED_PART", 8 << 20)
    base = {"base": torch.arange(length, dtype=torch.float32)}
    with mp.Checkpointer(bucket_url, keep=mp.Keep(last=2), memory=1) as saver:
        for step in range(1, 5):
            wire.requests.clear()
            checkpoint = saver.save(step, state_of(step) | base).result()
        on_the_base = {operation for operation, key in wire.requests if "/base." in (key or "")}
    assert on_the_base & {"CopyObject", "UploadPartCopy"}
    assert not on_the_base & {"PutObject", "UploadPart", "GetObject"}
    assert (steps(bucket_url), checkpoint.new_bytes) == ([3, 4], 4096 + 16)
    assert torch.equal(checkpoint.load()["base"], base["base"])


def test_a_refused_copy_costs_no_save(bucket_url, wire):
    wire.before = lambda operation, _: (
        operation == "CopyObject" and wire.refusal(403, "AccessDenied")
    )
    base = {"base": torch.ones(1 << 18)}
    with mp.Checkpointer(bucket_url) as saver:
        saved = [saver.save(step, base).result() for step in range(5)]
    assert wire.operations().count("CopyObject") == 1
    assert all(torch.equal(checkpoint.load()["base"], base["base"]) for checkpoint in saved)
