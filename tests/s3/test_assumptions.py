"""Stores, credentials and libraries that differ from the usual, seen through a proxy."""

import base64
import errno
import hashlib
import json
import os
import re
import sys
from urllib.parse import parse_qs, urlsplit

import botocore
import fsspec.config
import pytest
import torch

import milepost as mp
from milepost.errors import UsageError
from milepost.storage import deadlines, locate, retry
from milepost.storage.remote import object_store
from milepost.storage.remote.s3 import S3Store
from tests.checkpoint.support import numbered, resume, save
from tests.s3.conftest import KEY, SECRET
from tests.storage.gate import Answer, gate_before


@pytest.fixture
def gate(bucket_url, s3_endpoint, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY_SECONDS", 0.001)
    monkeypatch.setattr(object_store, "_clients", {})
    with gate_before(s3_endpoint) as gate:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gate.url)
        yield gate


@pytest.fixture
def aws_file(gate, tmp_path, monkeypatch):
    """The only source of credentials."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return tmp_path / "credentials"


def refusal(status, code):
    return Answer(status, {}, f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode())


def key_of(request):
    return re.search(r"Credential=([^/]+)", request.headers["Authorization"])[1]


def profile(key):
    return f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}\n"


@pytest.mark.parametrize(
    ("status", "code", "action"),
    [
        (400, "ExpiredToken", "read"),
        (400, "ExpiredToken", "revision"),  # A HEAD, whose answer has no code.
        (403, "InvalidAccessKeyId", "read"),
        (403, "AccessDenied", "read"),
    ],
)
def test_a_rewritten_credentials_file_is_read_again(
    gate, aws_file, bucket_url, status, code, action
):
    file = locate(bucket_url) / "a"
    aws_file.write_text(profile("old"))
    gate.rule = lambda request: Answer(200, {})
    file.write(b"text")
    aws_file.write_text(profile(KEY))
    gate.rule = lambda request: (
        refusal(status, code) if key_of(request) == "old" else Answer(200, {"ETag": "1"}, b"1")
    )
    assert getattr(file, action)()
    *earlier, last = map(key_of, gate.requests)
    assert ({*earlier}, last) == ({"old"}, KEY)


def test_a_save_outlasts_a_credentials_file_that_is_slow_to_be_rewritten(
    gate, aws_file, bucket_url, monkeypatch
):
    versions = ["", "[default", "[default]\naws_access_key_id=half", profile(KEY)]

    def write_the_next_version(*_):
        aws_file.write_text(versions.pop(0))
        if not versions:
            gate.mend()

    monkeypatch.setenv("MILEPOST_HEARTBEAT_SECONDS", "600")
    aws_file.write_text(profile(KEY))
    with mp.Checkpointer(bucket_url) as saver:
        with monkeypatch.context() as patch:
            patch.setattr(retry.logger, "trouble", write_the_next_version)  # Before each retry.
            gate.rule = lambda request: refusal(400, "ExpiredToken")
            assert locate(bucket_url).names() == [".milepost"]
        assert not versions
        saver.save(1, numbered(1))
    assert resume(bucket_url, numbered(0)) == 1


def test_credentials_that_never_worked_fail_at_once(gate, bucket_url):
    gate.rule = lambda request: refusal(403, "InvalidAccessKeyId")
    with pytest.raises(OSError, match="Check the credentials") as caught:
        locate(bucket_url).names()
    assert (caught.value.errno, len(gate.requests)) == (errno.EACCES, 1)


PROVIDER = """
import datetime, pathlib, sys
script = pathlib.Path(sys.argv[1])
mode, _, rest = script.read_text().partition(" ")
script.write_text(rest)
if mode == "fail":
    sys.exit("The vault is busy.")
seconds = {"expired": -60, "garbled": 0}.get(mode, 60)  # Always due for a refresh.
ends = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=seconds)
print("{" if mode == "garbled" else sys.argv[2] % ends.isoformat())
"""


def test_a_refresh_that_fails_is_tried_again(gate, aws_file, bucket_url, tmp_path):
    answer = {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET, "Expiration": "%s"}
    (tmp_path / "provider.py").write_text(PROVIDER)
    script = tmp_path / "script"
    command = f"{sys.executable} -S {tmp_path}/provider.py {script} '{json.dumps(answer)}'"
    aws_file.write_text(f"[default]\ncredential_process={command}\n")
    for mode in ("fail", "fail", "garbled", "expired"):  # The first is at the start.
        script.write_text(mode)
        (locate(bucket_url) / mode).write(b"text")
        assert script.read_text() == ""
    assert locate(bucket_url).names() == ["expired", "fail", "garbled"]


def test_a_missing_token_file_is_not_taken_for_a_missing_object(
    aws_file, bucket_url, tmp_path, monkeypatch
):
    monkeypatch.setattr(retry, "ATTEMPTS", 2)
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/trainer")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    with pytest.raises(OSError, match=r"Getting credentials failed.*token"):
        (locate(bucket_url) / "a").read_record()


@pytest.mark.parametrize("source", [None, "environment", "file", "fsspec"])
def test_checksums_are_sent_only_if_the_user_asks(gate, bucket_url, tmp_path, monkeypatch, source):
    name, value = "request_checksum_calculation", "when_supported"
    if source == "environment":
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    if source == "file":
        (tmp_path / "config").write_text(f"[default]\n{name}={value}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    if source == "fsspec":
        monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {name: value}})
    file = locate(bucket_url) / "a"
    file.write(b"text")
    assert file.read() == b"text"
    headers = [header.lower() for request in gate.requests for header in request.headers]
    assert any("checksum" in header for header in headers) == bool(source)


def test_only_whole_folders_are_listed(gate, bucket_url):
    save(bucket_url, numbered(1))
    assert resume(bucket_url, numbered(0)) == 1
    log = locate(bucket_url) / "log"
    log.open_log(b"row\n").close()
    assert log.exists() and log.read_log() == b"row\n"
    assert not (locate(bucket_url) / "lo").exists()
    queries = [parse_qs(urlsplit(request.path).query) for request in gate.requests]
    prefixes = [query["prefix"][0] for query in queries if "prefix" in query]
    assert prefixes and all(prefix.endswith("/") for prefix in prefixes)


@pytest.mark.parametrize("bucket", ["locked", "express--use1-az4--x-s3"])
def test_each_put_and_part_has_a_digest_except_in_a_directory_bucket(wire, monkeypatch, bucket):
    sent = []

    async def note(_store, _fs, method, **arguments):
        sent.append((method, "ContentMD5" in arguments))
        return {"UploadId": "1", "ETag": "1"}

    monkeypatch.setattr(S3Store, "_send", note)
    file = locate(f"s3://{bucket}/a")
    file.write(b"")
    file.open_writer(9 << 20).write(0, memoryview(b"text"))
    has_digest = bucket == "locked"
    assert (sent[0], sent[-1]) == (("put_object", has_digest), ("upload_part", has_digest))


def test_a_bucket_with_object_lock_takes_saves_and_prunes_them(gate, s3_client):
    bucket = f"locked-{os.urandom(8).hex()}"
    s3_client.create_bucket(Bucket=bucket, ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
    s3_client.put_object_lock_configuration(
        Bucket=bucket, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )

    def as_s3_does(request):
        """moto doesn't compare the digest, and asks for none with a part."""
        if request.command == "PUT" and "x-amz-copy-source" not in request.headers:
            digest = base64.b64encode(hashlib.md5(request.body()).digest()).decode()
            return request.headers["Content-MD5"] != digest and refusal(400, "InvalidRequest")
        return None

    gate.rule = as_s3_does
    url, weights = f"s3://{bucket}/run", torch.zeros(3 << 20)
    with mp.Checkpointer(url, keep=mp.Keep(last=1)) as saver:
        for step in (1, 2):
            saver.save(step, {"weights": weights + step})
    assert any("partNumber" in request.path for request in gate.requests)
    assert [checkpoint.step for checkpoint in mp.checkpoints(url)] == [2]
    assert resume(url, {"weights": weights}) == 2 and weights.min() == 2


def test_a_botocore_that_would_drop_the_condition_is_refused(bucket_url, monkeypatch):
    monkeypatch.setattr(botocore, "__version__", "1.34.162")
    with pytest.raises(UsageError, match=r"botocore 1\.36 or later.*upgrade"):
        mp.Checkpointer(bucket_url)


def test_a_store_that_refuses_conditional_writes_is_refused_at_opening(gate, bucket_url):
    gate.rule = lambda request: "If-None-Match" in request.headers and refusal(501, "Unknown")
    with pytest.raises(mp.MilepostError, match="refuses conditional writes"):
        mp.Checkpointer(bucket_url)


@pytest.mark.moto
@pytest.mark.skipif("MILEPOST_TEST_S3_ENDPOINT" in os.environ, reason="The header is signed.")
def test_a_store_that_ignores_conditions_is_named_and_still_has_one_writer(
    gate, bucket_url, monkeypatch, caplog
):
    monkeypatch.setenv("MILEPOST_HEARTBEAT_SECONDS", "0.1,3600")
    gate.rule = lambda request: request.headers.__delitem__("If-None-Match")
    first, second = ((locate(bucket_url) / "lock").lock() for _ in range(2))
    assert first.acquire() and not second.acquire()
    first.release()
    assert caplog.text.count("ignores conditional writes") == 1


def test_a_store_that_stops_reading_an_upload_fails_it(gate, bucket_url, monkeypatch):
    monkeypatch.setattr(deadlines, "allowance", lambda size: 0.5)
    monkeypatch.setattr(deadlines, "RETRY_SECONDS", 0.2)
    gate.rule = gate.hang
    with pytest.raises(OSError, match=r"/a: No answer in") as caught:
        (locate(bucket_url) / "a").write(bytes(32 << 20))
    assert caught.value.errno == errno.EIO
    assert len(gate.requests) <= 2
