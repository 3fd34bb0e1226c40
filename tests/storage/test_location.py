"""What every kind of location promises. tests/s3 runs the same contract on S3."""

import errno
import mmap
import pickle
import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import fsspec
import pytest

from milepost.errors import StorageError
from milepost.storage import ALIGNMENT, locate
from milepost.storage.remote import segmented_log as remote_log
from tests.waiting import wait_until

CHUNK = 8 << 20


def aligned(data):
    buffer = memoryview(mmap.mmap(-1, len(data) + -len(data) % ALIGNMENT or ALIGNMENT))
    buffer[: len(data)] = data
    return buffer


def write_chunks(writer, data):
    """From several threads, last chunk first."""
    buffer, step = aligned(data), writer.chunk_size
    offsets = reversed(range(0, len(data), step))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda offset: writer.write(offset, buffer[offset : offset + step]), offsets))


class LocationContract:
    def test_a_write_replaces_the_whole_file(self, folder):
        (folder / "a").write(b"a long first version")
        (folder / "a").write(b"short")
        assert (folder / "a").read() == b"short"

    def test_missing_things_are_absent_or_empty(self, folder):
        missing = folder / "missing"
        assert not missing.exists()
        assert missing.names() == []
        assert missing.read_record() is None
        assert missing.read_log() == b""
        for action in (missing.read, missing.open_reader, lambda: missing.move_to(folder / "b")):
            with pytest.raises(FileNotFoundError):
                action()
        missing.remove()
        missing.remove_if_empty()
        missing.clear_partial_writes()

    def test_names_are_the_files_and_folders_directly_inside(self, folder):
        (folder / "b" / "deep").make_folder()
        (folder / "b" / "deep" / "file").write(b"")
        (folder / "empty").make_folder()
        (folder / "b.txt").write(b"text")
        (folder / "a").touch()
        assert folder.names() == ["a", "b", "b.txt", "empty"]
        assert all((folder / name).exists() for name in folder.names())
        assert (folder / "b.txt").names() == (folder / "empty").names() == []

    def test_a_longer_name_does_not_make_a_shorter_one_exist(self, folder):
        (folder / "ckpt-10").make_folder()
        (folder / "ckpt-10" / "file").write(b"")
        assert not (folder / "ckpt-1").exists()
        assert (folder / "ckpt-1").names() == []

    def test_spaces_brackets_and_accents_in_names_mean_nothing(self, folder):
        name = "été [1] a+b %41 #*"
        (folder / name).make_folder()
        (folder / name / name).write(b"text")
        (folder / name).move_to(folder / f"{name}2")
        assert folder.names() == [f"{name}2"]
        assert locate((folder / f"{name}2" / name).address).read() == b"text"

    def test_a_child_knows_its_name_and_parent(self, folder):
        child = folder / "a" / "b"
        assert child.name == "b"
        assert child.parent.parent.address == folder.address
        assert str(child.path) == f"{folder.path}/a/b"

    def test_a_file_over_the_limit_is_refused(self, folder):
        (folder / "a").write(b"12345")
        assert (folder / "a").read(5) == b"12345"
        with pytest.raises(OSError) as caught:
            (folder / "a").read(4)
        assert caught.value.errno == errno.EFBIG

    def test_touch_keeps_what_is_there(self, folder):
        (folder / "a").write(b"text")
        (folder / "a").touch()
        assert (folder / "a").read() == b"text"

    def test_a_folder_goes_only_once_it_is_empty(self, folder):
        inner = folder / "inner"
        inner.make_folder()
        (inner / "a").write(b"text")
        inner.remove_if_empty()
        with suppress(OSError):
            inner.remove()
        assert (inner / "a").read() == b"text"
        (inner / "a").remove()
        inner.remove_if_empty()
        assert not inner.exists()
        assert folder.names() == []

    def test_a_folder_is_not_a_file(self, folder):
        (folder / "inner").make_folder()
        (folder / "inner" / "a").write(b"text")
        assert (folder / "inner").read_record() is None
        with pytest.raises(FileNotFoundError):
            (folder / "inner").open_reader()

    def test_a_moved_folder_takes_everything_along(self, folder):
        (folder / "old" / "inner").make_folder()
        (folder / "old" / "a").write(b"1")
        (folder / "old" / "inner" / "b").write(b"2")
        (folder / "old").move_to(folder / "new")
        assert folder.names() == ["new"]
        assert (folder / "new" / "a").read() == b"1"
        assert (folder / "new" / "inner" / "b").read() == b"2"

    def test_a_tree_to_remove_may_be_a_folder_a_file_or_nothing(self, folder):
        (folder / "tree" / "inner").make_folder()
        for name in ("tree/inner/a", "file", "kept"):
            (folder / name).write(b"1")
        for name in ("tree", "file", "missing"):
            (folder / name).remove_tree()
        assert folder.names() == ["kept"]

    @pytest.mark.parametrize("size", [0, 5, CHUNK, 2 * CHUNK + 5])
    def test_chunks_in_any_order_make_the_file_without_padding(self, folder, size):
        data = random.Random(size).randbytes(size)
        with closing((folder / "big").open_writer(size)) as writer:
            write_chunks(writer, data)
            writer.finish()
        assert (folder / "big").read() == data

    def test_a_range_is_short_only_at_the_end(self, folder):
        data = random.Random(0).randbytes(2 * ALIGNMENT + 5)
        (folder / "a").write(data)
        buffer = aligned(b"")
        with closing((folder / "a").open_reader()) as reader:
            assert reader.size == len(data)
            for offset in range(0, 4 * ALIGNMENT, ALIGNMENT):
                count = reader.read_into(offset, buffer)
                assert buffer[:count] == data[offset : offset + ALIGNMENT]

    def test_a_log_holds_its_start_and_every_record(self, folder, monkeypatch):
        monkeypatch.setattr(remote_log, "SEGMENT_BYTES", 8)
        expected = b"start\n"
        with closing((folder / "log").open_log(expected)) as log:
            for number in range(6):
                assert (folder / "log").read_log() == expected
                log.append(b"%4d\n" % number)
                expected += b"%4d\n" % number
                log.flush()
            log.append(b"last\n")
        assert (folder / "log").read_log() == expected + b"last\n"
        assert (folder / "log").exists()

    def test_records_show_without_a_flush(self, folder, monkeypatch):
        monkeypatch.setattr(remote_log, "FLUSH_SECONDS", 0.01)
        with closing((folder / "log").open_log()) as log:
            log.append(b"record\n")
            wait_until(lambda: (folder / "log").read_log() == b"record\n")

    def test_opening_a_log_replaces_that_log_alone(self, folder):
        (folder / "log").write(b"plain\n")
        assert (folder / "log").read_log() == b"plain\n"
        (folder / "log.2").open_log(b"other\n").close()
        for start in (b"first\n", b""):
            (folder / "log").open_log(start).close()
            assert (folder / "log").read_log() == start
        assert (folder / "log.2").read_log() == b"other\n"
        assert len(folder.names()) == 2

    def test_a_lock_has_one_holder_until_it_is_released(self, folder, monkeypatch):
        # A release that went unnoticed would run into the test's time limit.
        monkeypatch.setenv("MILEPOST_HEARTBEAT_SECONDS", "0.05,3600")
        first, second = (folder / "lock").lock(), (folder / "lock").lock()
        for holder, other in ((first, second), (second, first), (first, second)):
            assert holder.acquire()
            assert not other.acquire()
            other.release()
            holder.check()
            holder.release()


class TestLocal(LocationContract):
    @pytest.fixture
    def folder(self, tmp_path):
        return locate(tmp_path)


class TestMemory(LocationContract):
    @pytest.fixture
    def folder(self):
        location = locate(f"memory://bucket/{uuid.uuid4().hex}")
        location.make_folder()
        yield location
        fsspec.filesystem("memory").rm(location.address, recursive=True)


def test_a_failure_has_the_systems_class_and_one_that_says_it_is_the_storages(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        locate(tmp_path / "missing").read()
    assert isinstance(caught.value, StorageError)
    assert caught.value.filename == str(tmp_path / "missing")
    sent = pickle.loads(pickle.dumps(caught.value))
    assert (type(sent), str(sent)) == (FileNotFoundError, str(caught.value))


def test_removing_a_tree_leaves_what_its_links_lead_to(tmp_path):
    for name in ("target", "tree"):
        (tmp_path / name).mkdir()
    (tmp_path / "target/file").touch()
    for link in ("link", "tree/link"):
        (tmp_path / link).symlink_to(tmp_path / "target")
    for name in ("link", "tree"):
        locate(tmp_path / name).remove_tree()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "target"]
