"""File systems that lack something, with the system call mocked."""

import errno
import fcntl
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch

import milepost as mp
from milepost.storage import heartbeat, links, local_lock, locate, retry
from milepost.storage.disk import Disk
from milepost.storage.local import LocalLocation
from tests.checkpoint.disks import WatchedDisk, error
from tests.checkpoint.support import numbered, python, resume, save, steps_in
from tests.storage.test_location import aligned

WRITER_ON_NODE_7 = """
import fcntl, os, socket, sys, time
from milepost.storage import heartbeat, locate

fcntl.flock = lambda *_: None
socket.gethostname, heartbeat._machine = lambda: "node7", lambda: "another/1"
time.time = lambda now=time.time: now() + float(sys.argv[2])
lock = locate(sys.argv[1]).lock()
print(lock.acquire(), flush=True)
input()
"""


def refusing(number):
    def refuse(*_):
        raise error(number)

    return refuse


@pytest.fixture(params=[None, errno.ENOSYS, errno.ENOLCK], ids=["local", "ENOSYS", "ENOLCK"])
def weak_flock(request, monkeypatch):
    """It never excludes anyone: it covers one node only, or fails."""
    monkeypatch.setattr(fcntl, "flock", refusing(request.param) if request.param else lambda *_: 0)


@pytest.mark.parametrize("skew", [0, -3600, 3600])
def test_another_node_has_the_lock_while_it_beats_and_loses_it_when_killed(
    tmp_path, weak_flock, monkeypatch, skew
):
    monkeypatch.setenv(heartbeat.TIMING_VARIABLE, "0.3,1.2")
    (tmp_path / ".milepost").mkdir()
    lock = locate(tmp_path / ".milepost/writer.lock")
    with python(WRITER_ON_NODE_7, lock.address, skew) as other:
        assert other.stdout.readline() == "True\n"
        assert not lock.lock().acquire()
        other.kill()
    assert save(tmp_path, numbered(1)).step == 1
    assert not list(tmp_path.rglob("*.held"))


def test_a_second_writer_is_refused_without_flock(tmp_path, monkeypatch):
    monkeypatch.setenv(heartbeat.TIMING_VARIABLE, "0.05,3600")
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOSYS))
    with mp.Checkpointer(tmp_path) as first:
        first.save(1, numbered(1))
        with pytest.raises(mp.LockedError, match=f"process {os.getpid()}"):
            mp.Checkpointer(tmp_path)
    assert resume(tmp_path, numbered(0)) == 1


def test_contenders_without_flock_hold_the_lock_one_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setenv(heartbeat.TIMING_VARIABLE, "0.005,3600")
    monkeypatch.setattr(local_lock, "_POLL_SECONDS", 0.002)
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOLCK))
    inside = threading.Lock()

    def contend(_):
        lock = locate(tmp_path / "lock").lock()
        while not lock.acquire():
            pass
        was_alone = inside.acquire(blocking=False)
        threading.Event().wait(0.003)
        lock.check()
        if was_alone:
            inside.release()
        lock.release()
        return was_alone

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(contend, range(100)))


def test_a_writer_that_was_taken_over_in_a_pause_commits_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv(heartbeat.TIMING_VARIABLE, "0.05,0.2")
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOSYS))
    with monkeypatch.context() as paused:
        paused.setattr(heartbeat.HeartbeatLoop, "_run", lambda self: None)
        first = mp.Checkpointer(tmp_path)
    save(tmp_path, numbered(1))
    with pytest.raises(mp.LockedError, match="taken over"), first:
        first.save(2, numbered(2))
    assert steps_in(tmp_path) == [1]


@pytest.mark.parametrize(("kind", "number"), [("folders", errno.EPERM), ("files", errno.ENOSYS)])
def test_a_file_system_that_cannot_rename_is_refused_at_opening(
    tmp_path, monkeypatch, kind, number
):
    def replace(source, target, real=os.replace):
        if os.path.isdir(source) == (kind == "folders"):
            raise error(number)
        real(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        with pytest.raises(mp.SaveError, match=f"{tmp_path}.* can't rename {kind}.*bucket's URL"):
            mp.Checkpointer(tmp_path)
    assert save(tmp_path, numbered(1)).step == 1


def like_gcsfuse(operation, path, *_):
    if operation == "rename" and os.path.isdir(path) and os.listdir(path):
        raise error(errno.EMFILE)
    if operation == "link":
        raise error(errno.ENOSYS)


def test_checkpoints_are_set_aside_where_a_full_folder_cannot_be_renamed(tmp_path):
    root = WatchedDisk(like_gcsfuse).at(tmp_path)
    with mp.Checkpointer(root) as saver:
        for step in (1, 2, 3):
            saver.save(step, numbered(step))
    os.truncate(next(tmp_path.glob("ckpt-*3/*.safetensors")), 10)
    assert resume(root, numbered(0)) == 2
    with mp.Checkpointer(root) as saver:
        assert saver.resume(numbered(0), step=1) == 1
    assert [path.name for path in tmp_path.glob("ckpt-*")] == ["ckpt-00000001"]
    assert len(list(tmp_path.glob("damaged-ckpt-00000003-*/manifest.json"))) == 1
    mp.Checkpoint(next(tmp_path.glob("abandoned-ckpt-00000002-*"))).verify()


def test_a_folder_that_is_moved_file_by_file_is_whole_somewhere_at_every_moment(tmp_path):
    files = {"a": b"1", "inner/b": b"22", "z": b""}
    for name, data in files.items():
        (tmp_path / "old" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "old" / name).write_bytes(data)

    def contents(folder):
        found = (path for path in (tmp_path / folder).rglob("*") if path.is_file())
        return {str(path.relative_to(tmp_path / folder)): path.read_bytes() for path in found}

    def look(*call):
        assert files in (contents("old"), contents("new"))
        like_gcsfuse(*call)

    root = WatchedDisk(look).at(tmp_path)
    (root / "old").move_to(root / "new")
    assert (os.listdir(tmp_path), contents("new")) == (["new"], files)


def test_frozen_weights_are_saved_whole_where_there_are_no_links(tmp_path):
    root, model = WatchedDisk(like_gcsfuse).at(tmp_path), torch.nn.Linear(1024, 1024)
    with mp.Checkpointer(root) as saver:
        for step in range(4):
            saver.save(step, {"model": model.requires_grad_(False)})
    for checkpoint in mp.checkpoints(tmp_path):
        assert torch.equal(checkpoint.load()["model"]["weight"], model.weight)


@pytest.mark.parametrize("has_symlinks", [True, False])
def test_a_link_leads_to_its_newest_target_with_or_without_symlinks(
    tmp_path, monkeypatch, has_symlinks
):
    if not has_symlinks:
        monkeypatch.setattr(os, "symlink", refusing(errno.EOPNOTSUPP))
    link, other = tmp_path / "last.ckpt", tmp_path / "other"
    other.write_text("a")
    for target in ("first", "second"):
        links.make_link(link, target)
    assert link.is_symlink() == has_symlinks
    assert links.resolve(str(link)) == str(tmp_path / "second")
    assert links.resolve(str(other)) == str(other)
    assert [links.target_of(str(p)) for p in (link, other, tmp_path)] == ["second", None, None]


def test_a_stale_handle_in_any_call_but_a_write_goes_unnoticed(tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY_SECONDS", 0.001)
    seen = set()

    def stale_at_first(operation, path, *_):
        # A temporary file is new at each attempt. A failed write may stand for lost data.
        call = operation, "partial" if path.endswith(".partial") else path
        if (
            operation not in ("allocate", "close", "fsync", "truncate", "write")
            and call not in seen
        ):
            seen.add(call)
            raise error(errno.ESTALE)

    root = WatchedDisk(stale_at_first).at(tmp_path)
    with mp.Checkpointer(root, keep=mp.Keep(last=1)) as saver:
        for step in (1, 2, 3):
            saver.save(step, numbered(step)).result()
    seen.clear()
    assert resume(root, numbered(0)) == 3
    assert steps_in(tmp_path) == [3]
    assert {"listdir", "open", "read", "stat"} <= {operation for operation, _ in seen}


def test_a_reader_whose_descriptor_stays_stale_opens_the_file_again(tmp_path):
    class Stale(Disk):
        def read(self, descriptor, buffer, offset):
            if descriptor in (reader._buffered, reader._direct):
                raise error(errno.ESTALE)
            return super().read(descriptor, buffer, offset)

    (tmp_path / "a").write_bytes(b"text")
    reader, buffer = LocalLocation(str(tmp_path / "a"), Stale()).open_reader(), aligned(b"")
    assert buffer[: reader.read_into(0, buffer)] == b"text"
    reader.close()


def test_without_fallocate_a_file_is_written_once(tmp_path):
    written = []

    def note(operation, path, *arguments):
        if operation == "allocate":
            raise error(errno.EOPNOTSUPP)
        if operation == "write" and path.endswith(".safetensors"):
            written.append(len(arguments[0]))

    save(WatchedDisk(note).at(tmp_path), numbered(1))
    assert len(written) == len(list(tmp_path.rglob("*.safetensors"))) > 0
    assert resume(tmp_path, numbered(0)) == 1


@pytest.mark.parametrize(
    ("number", "expected"), [(errno.ENOTSUP, [7, "returned"]), (errno.EIO, [])]
)
def test_fsync_stands_in_for_a_full_sync_that_is_missing_but_not_for_one_that_failed(
    monkeypatch, number, expected
):
    calls = []
    with monkeypatch.context() as patch, suppress(OSError):
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", refusing(number))
        patch.setattr(os, "fsync", calls.append)
        Disk().fsync(7)
        calls.append("returned")
    assert calls == expected
