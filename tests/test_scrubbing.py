import os
import pickle

import pytest

import milepost as mp
from milepost.scrubbing import censor, comparable, has_mask, without_secrets

HIDDEN = [
    "postgresql://user:Hush1@host/db",
    "redis://:Hush1@host:6379/0",
    "https://host/a?split=train&unheard_of=Hush1",
    "https://host/a#access_token=Hush1",
    "https://host/?Hush1",
    "s3://bucket/a?endpoint_url=http://user:Hush1@host",
    "s3://a/x,s3://key:Hush1@b/y",
    "/data/s3:/key:Hush1/Hush1@bucket/a",
    "jdbc:sqlserver://host:1433;databaseName=x;password=Hush1",
    "Server=host;User ID=me;Pwd={Hush1;Hush1};Unheard=Hush1 Hush1;x=1",
    "AccountName=name;AccountKey=Hush1==;EndpointSuffix=core.windows.net",
    "host=here dbname=data password='Hush1 Hush1' unheard_of=Hush1",
    "user:Hush1@tcp(host:3306)/db",
    "Task(hf_token='Hush1', pad_token='<pad>')",
    '{"api_key": "Hush1"}',
    "fetch --hf-token Hush1 --task.password=Hush1",
    "sort_key=a,password=Hush1",
    "Authorization: Bearer Hush1Hush1",
    'curl -H "Authorization: Basic Hush1Hush1Hush1=="',
    "X-Api-Key: Hush1Hush1Hush1",
    f"hf_{'Hush1' * 7}",
]
KEPT = [
    "s3://bucket/run?endpoint_url=http://127.0.0.1:9000&region=eu-west-1",
    "file:///data?tokenizer=wordpiece&max_tokens=4096",
    "s3://bucket/shard-??.tar",
    "s3://bucket/a b;c#d",
    "http://[::1]:80/a and mongodb://a:1,b:2/db",
    "runs/secret=santa/train",
    "image:tag@sha256:12ab",
    "step=300 split=Validation",
    "--task.hf_token needs a value.",
    "Write s3://KEY:SECRET@BUCKET/FOLDER?OPTION=VALUE instead.",
    "a *** b",
    "Content-Type: application/json",
    "No authorization: the administrator must grant it.",
]


@pytest.mark.parametrize("text", HIDDEN)
def test_what_is_not_known_to_be_harmless_is_hidden_once_and_for_all(text):
    marked, bare = without_secrets(text, marked=True), without_secrets(text)
    assert "Hush1" not in marked + bare + censor(f"Not {text!r}.")
    assert has_mask(marked) and not has_mask(text)
    assert (without_secrets(marked, marked=True), without_secrets(bare)) == (marked, bare)
    assert comparable(text) == comparable(marked) == comparable(bare)


@pytest.mark.parametrize("text", KEPT)
def test_harmless_text_stays(text):
    assert without_secrets(text) == censor(text) == text
    assert not has_mask(text)


SECRET_NAMES = (
    *("hf_token", "HF_TOKEN", "hubToken", "token", "api_key", "apiKey", "X-Api-Key", "password"),
    *("db_pass", "client_secret", "aws_secret_access_key", "credentials", "Authorization"),
    *("wandb_key", "slack_webhook_url"),
)


@pytest.mark.parametrize("name", SECRET_NAMES)
def test_a_name_that_says_secret_is_masked_at_any_depth_and_may_be_rotated(name):
    def nested(value):
        return {"a": [{name: value}], "b": (1, "text")}

    assert without_secrets(nested("hush")) == nested("***")
    assert has_mask(nested("***"))
    assert comparable(nested("hush")) == comparable(nested("other")) == comparable(nested(None))
    assert without_secrets(nested("")) == nested("")


@pytest.mark.parametrize(
    "values",
    [
        {"tokenizer": "bert-base-2024", "max_tokens": 512, "special_tokens": ["START1", "END1"]},
        {"pad_token": "PADDING", "eos_token": "<|end|>", "tool_token": "<tool>", "token": "[X1]"},
        {"sort_key": "Length2", "key": "data/2024/train.bin", "image_key": "observation.cam1"},
        {"token_file": "/run/token", "password_env": "DB_PASS", "use_auth_token": True},
        {"author": "Someone1", "keyword": "Hello1", "first_pass": "Greedy", "separator": "***"},
        {"columns": ["password", "strength"], "vocabulary": {"secret": 17}, "auth": "basic"},
    ],
)
def test_settings_that_only_sound_like_secrets_stay(values):
    assert without_secrets(values) == values
    assert not has_mask(values)


def test_the_value_decides_where_the_name_cannot():
    generated = "a81Kd93jfUw0Pq7zLm24"
    values = {
        "acme_token": "Hush-123-Hush-456",
        "acme_key": generated,
        "args": ["--api-key", "hush"],
    }
    assert without_secrets(values) == {
        "acme_token": "***",
        "acme_key": "***",
        "args": ["--api-key", "***"],
    }
    assert without_secrets({"s3://key:hush@bucket": 1}) == {"s3://bucket": 1}


def test_a_secret_of_the_environment_is_hidden_under_any_name(monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", secret := "a81Kd93jfUw0Pq7zLm24")
    assert without_secrets({"greeting": f"Use {secret}"}) == {"greeting": "Use <secret>"}


def test_an_error_and_its_notes_hold_no_secret_even_of_a_url_that_was_cut_short():
    error = mp.UsageError("'postgresql://user:Hush1 is wrong, and so is password=Hush1.")
    error.add_note("From s3://key:Hush1@bucket.")
    assert b"Hush1" not in pickle.dumps(error)
    assert str(error) == "'postgresql://user:*** is wrong, and so is password=***."


@pytest.mark.parametrize(
    "unit", ["a", "key=", "key='", "ab://", "a:b@", "--key ", "host=b;", "a={", " ", "?&", "sk-"]
)
def test_a_long_and_repetitive_text_is_scrubbed_to_its_end(unit):
    """A pattern that took the square of the length would need hours."""
    text = f"{unit * (500_000 // len(unit))}\n s3://key:Hush1@bucket?a=b"
    assert "Hush1" not in censor(text)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [("trigger_token", "SKS1", "SKS2"), ("url", "https://a/b?code=en", "https://a/b?code=fr")],
)
def test_a_change_to_what_may_be_a_setting_still_shows(name, first, second):
    recorded = without_secrets(first, name)
    assert comparable(recorded, name) == comparable(first, name) != comparable(second, name)


def test_a_message_about_a_file_whose_name_is_not_utf_8_can_be_written():
    name = os.fsdecode(b"caf\xe9/\xc3\xa9")
    assert censor(f"{name} is damaged.").encode() == "caf\\udce9/é is damaged.".encode()
