import sys
import traceback

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from milepost.errors import MilepostError, UsageError
from milepost.storage import locate
from milepost.storage.remote.url import parse_url


@pytest.mark.parametrize(
    "url",
    [
        "s3://name:hush@bucket/run",
        "s3://name:hu/sh+hush@bucket/run/",
        "s3://name:12/hush@bucket/run",
        "s3://name:hu?sh@hush@bucket//run",
        "s3://bucket/run?key=name&secret=hush&token=hush==",
    ],
)
def test_credentials_are_in_the_address_alone(url):
    child = locate(url) / "a"
    assert str(child) == child.path == "s3://bucket/run/a"
    assert "hush" not in repr(child) + repr(child._store.endpoint)
    assert parse_url(child.address) == (parse_url(url)[0], "run/a")


def test_credentials_are_unescaped_but_keep_their_plus_signs():
    origin, _ = parse_url("s3://name:a%2Fb+c/d@bucket?token=e+f%26==")
    assert origin.credentials == ("name", "a/b+c/d")
    assert origin.options == {"token": "e+f&=="}


@pytest.mark.parametrize(
    "url", ["s3://bucket/a:b@c", "abfs://box@account/run", "sftp://host:22/me@work"]
)
def test_other_colons_and_at_signs_are_not_taken_for_credentials(url):
    origin, key = parse_url(url)
    assert origin.shown(key) == url


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("s3://", "malformed"),
        ("s3:///run", "malformed"),
        ("s3://name:hush/run", "malformed"),
        ("s3://hush@bucket/run", "malformed"),
        ("s3://bucket/run?hush", "malformed"),
        ("s3://name:hush@bucket/../run", "whole path"),
        ("s3://bucket/run?password=hush", "only these options"),
        ("s4://name:hush@bucket/run", "s4:// isn't a kind of storage"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url, advice):
    with pytest.raises(UsageError, match=advice) as caught:
        locate(url)
    assert "hush" not in "".join(traceback.format_exception(caught.value))


def test_s3_without_its_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(UsageError, match=r"pip install .*\[s3\]"):
        locate("s3://bucket/run")


def test_a_file_system_that_quotes_its_options_is_censored():
    class Talkative(MemoryFileSystem):
        def info(self, path, **_):
            raise RuntimeError(f"rejected {self.storage_options['token']}")

    fsspec.register_implementation("talkative", Talkative, clobber=True)
    with pytest.raises(OSError, match=r"talkative://bucket/a: rejected \*\*\*") as caught:
        locate("talkative://bucket/a?token=hush").read()
    assert isinstance(caught.value, MilepostError)
    assert caught.value.__context__ is None


@pytest.mark.parametrize("text", ["s3:/key:secret@bucket/a", "simplecache::s3://key:secret@bucket"])
def test_a_mangled_url_never_becomes_a_local_folder(text):
    with pytest.raises(UsageError, match="isn't a usable URL") as caught:
        locate(text)
    assert "secret" not in str(caught.value)
