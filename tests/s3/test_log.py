import io
import itertools
import threading
from contextlib import closing

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.summary import scalar

from milepost.storage.remote import segmented_log as remote_log
from tests.s3.conftest import BUCKET
from tests.waiting import wait_until


def write_in_segments(location, records):
    with closing(location.open_log()) as log:
        for record in records:
            log.append(record)
            log.flush()


def test_replacing_a_log_cut_off_at_any_request_leaves_the_old_or_the_new(
    folder, wire, monkeypatch
):
    monkeypatch.setattr(remote_log, "SEGMENT_BYTES", 1)
    location, seen = folder / "log", set()
    for allowed in itertools.count():
        write_in_segments(location, [b"1", b"2", b"3"])
        wire.requests.clear()
        refusal = wire.refusal(403, "Cut")
        wire.before = lambda *_, n=allowed, e=refusal: e if len(wire.requests) > n else None
        try:
            location.open_log(b"new").close()
            break
        except OSError:
            wire.mend()
            seen.add(location.read_log())
    assert seen == {b"123", b"new"}


def test_a_replaced_writer_can_not_add_to_the_new_log(folder):
    with closing((folder / "log").open_log(b"old")) as stale:
        (folder / "log").open_log(b"new").close()
        stale.append(b"late")
    assert (folder / "log").read_log() == b"new"


def test_a_reader_starts_over_where_the_log_is_replaced_under_it(folder, wire, s3_client):
    (folder / "log").open_log(b"old").close()

    def replace(operation, arguments):
        if operation == "GetObject":
            wire.mend()
            newer = arguments["Key"].replace("-000001-", "-000002-")
            s3_client.put_object(Bucket=BUCKET, Key=newer, Body=b"new")
            s3_client.delete_object(Bucket=BUCKET, Key=arguments["Key"])

    wire.before = replace
    assert (folder / "log").read_log() == b"new"


def test_appending_does_not_wait_until_an_upload(folder, wire, monkeypatch):
    monkeypatch.setattr(remote_log, "FLUSH_SECONDS", 0.01)
    uploading, appended, waits = threading.Event(), threading.Event(), []

    def stall(*_):
        uploading.set()
        waits.append(appended.wait(30))

    with closing((folder / "log").open_log()) as log:
        wire.before = stall
        log.append(b"1")
        assert uploading.wait(30)
        log.append(b"2")
        appended.set()
    assert all(waits)
    assert (folder / "log").read_log() == b"12"


def test_records_outlast_an_outage(folder, wire, monkeypatch, caplog):
    monkeypatch.setattr(remote_log, "FLUSH_SECONDS", 0.01)
    with closing((folder / "log").open_log()) as log:
        wire.before = lambda *_: wire.refusal(403, "Outage")
        log.append(b"1")
        wait_until(lambda: "held in memory" in caplog.text)
        with pytest.raises(OSError, match="Outage"):
            log.flush()
        wire.mend()
        wait_until(lambda: (folder / "log").read_log() == b"1")


def test_frequent_flushes_share_a_segment(folder):
    write_in_segments(folder / "log", [b"record\n"] * 5)
    assert len(folder.names()) == 1


def test_tensorboard_reads_the_segments_in_order(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(remote_log, "SEGMENT_BYTES", 1)
    records = []
    for step in range(12):
        event = Event(step=step, summary=scalar("loss", step))
        RecordWriter(framed := io.BytesIO()).write(event.SerializeToString())
        records.append(framed.getvalue())
    write_in_segments(folder / "events.out.tfevents.1.host", records)
    for name in folder.names():
        (tmp_path / name).write_bytes((folder / name).read())
    assert len(folder.names()) == 12
    scalars = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [point.step for point in scalars] == list(range(12))
