"""The real gcsfs and adlfs, against a server on loopback that gives scripted answers."""

import errno
import json

import pytest

from milepost.storage import failures, locate, retry
from milepost.storage.remote import object_store
from tests.storage.gate import Answer, gate_before


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY_SECONDS", 0.001)
    monkeypatch.setattr(object_store, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(object_store, "_clients", {})
    with gate_before("http://127.0.0.1:0") as gate:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", gate.url)
        settings = f"AccountName=a;AccountKey=a2V5;BlobEndpoint={gate.url}/a"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", settings)
        yield gate


def as_json(status, content):
    return Answer(status, {"Content-Type": "application/json"}, json.dumps(content).encode())


def test_a_refusal_from_google_is_one_of_permission_and_is_not_repeated(server):
    server.rule = lambda _: as_json(403, {"error": {"code": 403, "message": "No access."}})
    with pytest.raises(OSError, match=r"gs://bucket/a: .*Check the credentials") as caught:
        locate("gs://bucket/a?token=anon").write(b"text")
    assert failures.is_read_only(caught.value) and len(server.requests) == 1


def test_a_folder_at_google_that_has_been_filled_meanwhile_is_left_alone(server):
    item = {"kind": "storage#object", "bucket": "bucket", "name": "folder/a", "size": "1"}

    def answer(request):
        if request.command == "DELETE":
            return as_json(409, {"error": {"code": 409, "message": "It isn't empty."}})
        return as_json(200, {"kind": "storage#objects", "items": [item]})

    server.rule = answer
    folder = locate("gs://bucket/folder?token=anon")
    folder._store.delete_empty_folder("folder")
    assert folder.names() == ["a"]


@pytest.mark.parametrize("ending", ["success", "failed"])
def test_a_copy_at_azure_is_awaited_and_one_that_fails_leaves_nothing(server, ending):
    states = ["pending", "pending", ending]
    blob = {"Content-Length": "4", "x-ms-blob-type": "BlockBlob", "ETag": '"1"'}

    def answer(request):
        if request.command == "HEAD" and "target" in request.path:
            state = states.pop(0) if len(states) > 1 else states[0]
            return Answer(200, blob | {"x-ms-copy-status": state})
        if request.command == "HEAD":
            return Answer(200, blob)
        return Answer(202, {"x-ms-copy-status": "pending"})

    server.rule = answer
    source, target = (locate(f"az://container/{name}") for name in ("source", "target"))
    if ending == "success":
        source.share_as(target)
    else:
        with pytest.raises(OSError, match="Copying to it didn't finish") as caught:
            source.share_as(target)
        assert caught.value.errno == errno.EIO
    deleted = [request.path for request in server.requests if request.command == "DELETE"]
    assert (states, bool(deleted)) == ([ending], ending == "failed")
