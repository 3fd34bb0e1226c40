import logging
import multiprocessing
import socket
import traceback
from concurrent.futures import ThreadPoolExecutor

import fsspec.config
import pytest
from aiohttp import ClientPayloadError
from botocore.exceptions import ReadTimeoutError

from milepost.errors import MilepostError
from milepost.storage import locate, retry
from milepost.storage.remote import object_store
from tests.s3.conftest import BUCKET, KEY, SECRET


def test_changes_by_another_client_show_at_once(folder, s3_client):
    key = f"{folder.name}/a"
    assert folder.names() == []
    assert not (folder / "a").exists()
    for body in (b"1", b"22"):
        s3_client.put_object(Bucket=BUCKET, Key=key, Body=body)
        assert folder.names() == ["a"]
        assert (folder / "a").open_reader().size == len(body)
    s3_client.delete_object(Bucket=BUCKET, Key=key)
    assert folder.names() == []
    assert not (folder / "a").exists()


def test_a_listing_goes_on_past_a_thousand_names(folder, wire):
    names = [f"{number:04d}" for number in range(1010)]
    paths = [f"{name}/a" if name.endswith("00") else name for name in names]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda path: (folder / path).write(b""), paths))
    assert folder.names() == names
    assert wire.operations().count("ListObjectsV2") == 2


def test_passing_failures_are_tried_again(folder, wire):
    (folder / "a").write(b"text")
    for error in (
        wire.refusal(503, "SlowDown"),
        wire.refusal(500, "InternalError"),
        wire.refusal(409, "ConditionalRequestConflict"),
        ReadTimeoutError(endpoint_url="here"),
        ClientPayloadError("cut short"),
    ):
        wire.requests.clear()
        wire.before = wire.once("GetObject", error)
        assert (folder / "a").read() == b"text"
        assert wire.operations() == ["GetObject"] * 2


@pytest.mark.parametrize(("status", "attempts"), [(403, 1), (500, retry.ATTEMPTS)])
def test_a_lasting_failure_is_an_os_error_that_names_the_file(folder, wire, status, attempts):
    wire.before = lambda *_: wire.refusal(status, "Trouble")
    with pytest.raises(OSError, match=f"{folder}/a: .*Trouble"):
        (folder / "a").write(b"text")
    assert len(wire.requests) == attempts


def test_a_missing_bucket_is_not_taken_for_an_empty_folder(bucket_url):
    location = locate("s3://no-such-bucket/run")
    for action in (location.names, location.exists, location.read_record, location.read_log):
        with pytest.raises(MilepostError, match=r"no-such-bucket.*bucket doesn't exist"):
            action()


def test_missing_credentials_say_what_to_set(bucket_url, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(MilepostError, match="Set AWS_ACCESS_KEY_ID"):
        locate(bucket_url).names()


def test_a_url_alone_can_carry_the_credentials_and_the_endpoint(folder, s3_endpoint, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        url = f"s3://{KEY}:{SECRET}@{BUCKET}/{folder.name}?endpoint_url={s3_endpoint}"
        locate((locate(f"{url}&region=us-east-1") / "a").address).write(b"text")
    assert (folder / "a").read() == b"text"


def test_an_unreachable_store_is_reported_without_credentials(wire, monkeypatch, caplog):
    monkeypatch.setattr(retry, "ATTEMPTS", 2)
    caplog.set_level(logging.INFO)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://gate:hush1@127.0.0.1:{deaf.getsockname()[1]}"
        location = locate(f"s3://hush2:hush3@bucket/run?token=hush4&endpoint_url={endpoint}")
        with pytest.raises(OSError, match="s3://bucket/run: ") as caught:
            location.names()
    assert "hush" not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_a_forked_child_works_and_leaves_its_parent_undisturbed(folder, monkeypatch):
    monkeypatch.setenv("MILEPOST_HEARTBEAT_SECONDS", "0.05,3600")
    lock, log = (folder / "lock").lock(), (folder / "log").open_log()
    assert lock.acquire()

    def work():
        (folder / "a").write(b"from the child")
        log.append(b"stray\n")
        log.close()
        lock.release()

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert (folder / "a").read() == b"from the child"
    assert (folder / "log").read_log() == b""
    assert not (folder / "lock").lock().acquire()
    log.close()
    lock.release()


def test_fsspecs_settings_reach_the_requests_that_take_them(bucket_url, wire, monkeypatch):
    settings = {"requester_pays": True, "s3_additional_kwargs": {"ServerSideEncryption": "AES256"}}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    monkeypatch.setattr(object_store, "_clients", {})
    sent = {}
    wire.before = lambda operation, arguments: sent.update({operation: arguments})
    file = locate(bucket_url) / "a"
    file.write_text("1")
    assert file.read() == b"1"
    assert sent["PutObject"]["ServerSideEncryption"] == "AES256"
    assert "ServerSideEncryption" not in sent["GetObject"]
    assert sent["PutObject"]["RequestPayer"] == sent["GetObject"]["RequestPayer"] == "requester"
