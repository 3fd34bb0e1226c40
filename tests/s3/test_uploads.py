import random
from contextlib import closing

import pytest
from botocore.exceptions import ReadTimeoutError

from milepost.storage import ALIGNMENT
from milepost.storage.remote.s3 import part_size
from tests.s3.conftest import BUCKET
from tests.storage.test_location import CHUNK, aligned, write_chunks


@pytest.fixture
def unfinished(folder, s3_client):
    def names():
        answer = s3_client.list_multipart_uploads(Bucket=BUCKET, Prefix=f"{folder.name}/")
        return sorted(item["Key"].partition("/")[2] for item in answer.get("Uploads", ()))

    return names


@pytest.mark.parametrize("size", [CHUNK + 1, 10_000 * CHUNK, 10_000 * CHUNK + 1, 5 << 40])
def test_parts_stay_within_the_limits_of_s3(size):
    part = part_size(size)
    assert CHUNK <= part <= 5 << 30
    assert part % ALIGNMENT == 0
    assert part * 10_000 >= size


def test_a_small_file_takes_one_request(folder, wire):
    with closing((folder / "a").open_writer(4)) as writer:
        write_chunks(writer, b"text")
        writer.finish()
    assert wire.operations() == ["PutObject"]


@pytest.mark.parametrize("size", [4, CHUNK + 4])
def test_closing_without_finishing_leaves_nothing(folder, unfinished, size):
    with closing((folder / "a").open_writer(size)) as writer:
        writer.write(size - 4, aligned(b"text"))
    assert folder.names() == unfinished() == []


def test_an_upload_with_a_gap_is_not_published(folder):
    with closing((folder / "a").open_writer(CHUNK + 4)) as writer:
        writer.write(CHUNK, aligned(b"text"))
        with pytest.raises(OSError, match="weren't written"):
            writer.finish()
    assert folder.names() == []


def test_an_upload_survives_a_failed_part_and_a_lost_answer(folder, wire):
    data = random.Random(0).randbytes(CHUNK + 4)
    wire.before = wire.once("UploadPart", wire.refusal(500, "InternalError"))

    def lose_answer(operation, _):
        if operation == "CompleteMultipartUpload":
            wire.mend()
            wire.before = wire.once(operation, wire.refusal(404, "NoSuchUpload"))
            return ReadTimeoutError(endpoint_url="here")
        return None

    wire.after = lose_answer
    with closing((folder / "a").open_writer(len(data))) as writer:
        write_chunks(writer, data)
        writer.finish()
    assert (folder / "a").read() == data
    assert wire.operations().count("UploadPart") == 3


def test_abandoned_uploads_are_cleared_in_that_folder_only(folder, unfinished):
    (folder / "a").make_folder()
    for path in ("a/1", "a/2", "a/inner/3", "ab/4", "5"):
        (folder / path).open_writer(2 * CHUNK)
    assert "a" in folder.names()
    (folder / "a").clear_partial_writes()
    assert unfinished() == ["5", "a/inner/3", "ab/4"]


def test_a_bucket_that_hides_its_uploads_is_only_a_warning(folder, wire, caplog):
    wire.before = wire.once("ListMultipartUploads", wire.refusal(403, "AccessDenied"))
    folder.clear_partial_writes()
    assert "can't be cleared" in caplog.text


def test_a_file_deleted_under_its_reader_is_not_found(folder):
    (folder / "a").write(b"text")
    reader = (folder / "a").open_reader()
    (folder / "a").remove()
    with pytest.raises(FileNotFoundError):
        reader.read_into(0, aligned(b""))
