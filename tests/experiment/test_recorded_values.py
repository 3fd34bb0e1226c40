"""What a run writes down of its parameters, and what a later start makes of that."""

import json
from dataclasses import dataclass, replace

import pytest

import milepost as mp
from milepost.experiment.config.overrides import override
from milepost.experiment.config.params_file import read_params
from milepost.scrubbing import censor, has_mask, without_secrets
from tests.support import command, train
from tests.tasks import Regress

seen = []


@dataclass(frozen=True)
class Sourced(Regress):
    url: str = ""
    files: tuple[str, ...] = ()

    def build_data(self, split):
        seen.append(self.url)
        return super().build_data(split)


experiment = mp.Experiment(Sourced(), steps=2)
NAME = f"{__name__}:experiment"


def train_on(run, steps, url=None):
    seen.clear()
    return command("train", NAME, run, "--steps", steps, *(["--task.url", url] if url else []))


def all_bytes(run):
    return b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "url",
    [
        "file:///data?tokenizer=bpe&design=b&keyframes=3&max_tokens_seen=5&signal=ecg",
        "abfs://train@account.dfs.core.windows.net/data",
        "https://host:8080/data@v2",
        "hf://datasets/name@main/train",
        "simplecache::s3://bucket/a?anon=true",
    ],
)
def test_a_setting_in_a_url_is_recorded_and_resumed_as_it_was_given(tmp_path, url):
    assert train_on(tmp_path, 2, url) == 0
    assert train_on(tmp_path, 4) == 0
    assert set(seen) == {url}
    assert train_on(tmp_path, 6, url.replace("a", "o")) == 2


@pytest.mark.parametrize(
    "url",
    [
        "s3://name:hu/sh@bucket/a",
        "s3://name:12/hush@bucket/a",
        "https://hush@host/a",
        "https://host/a?id=1&X-Amz-Signature=hush&apiKey=hush",
        "zip://a::s3://name:hush@bucket/b.zip",
    ],
)
def test_a_credential_is_asked_for_again_and_may_be_rotated(tmp_path, capsys, url):
    assert train_on(tmp_path, 2, url) == 0
    assert train_on(tmp_path, 4) == command("eval", tmp_path, "--once") == 2
    assert not seen
    assert capsys.readouterr().err.count("Give its whole value again, with --task.url") == 2
    assert train_on(tmp_path, 4, rotated := url.replace("sh", "shed")) == 0
    assert command("eval", tmp_path, "--once", "--task.url", rotated) == 0
    assert set(seen) == {rotated}
    assert b"hush" not in all_bytes(tmp_path)
    assert b"hu/sh" not in all_bytes(tmp_path)


@pytest.mark.parametrize("url", ["https://host/a?sort_key=hush", "sftp://hush@host/a"])
def test_what_may_be_a_secret_or_a_setting_is_hidden_and_still_may_not_change(tmp_path, url):
    assert train_on(tmp_path, 2, url) == 0
    assert train_on(tmp_path, 4) == 2
    assert train_on(tmp_path, 4, url.replace("hush", "other")) == 2
    listing = tmp_path / "train/trainer_params.txt"
    assert command("train", NAME, tmp_path / "again", "--params", listing) == 2
    assert train_on(tmp_path, 4, url) == 0
    assert b"hush" not in all_bytes(tmp_path)


def test_an_experiment_built_in_python_asks_a_sidecar_for_its_credentials(tmp_path):
    url, run = "s3://name:hush@bucket/a", tmp_path / "run"
    train(mp.Experiment(Sourced(url=url), steps=2), run)
    assert command("eval", run, "--once") == 2
    assert command("eval", run, "--once", "--task.url", url) == 0
    assert b"hush" not in all_bytes(run)


def test_a_run_whose_record_lost_a_urls_settings_goes_on_and_records_them(tmp_path):
    url = "abfs://train@account/data?tokenizer=bpe&split=a"
    assert train_on(tmp_path, 2, "abfs://account/data?split=a") == 0
    record = json.loads((tmp_path / "run.json").read_text())
    del record["keeps_urls"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert train_on(tmp_path, 4, url.replace("split=a", "split=b")) == 2
    assert train_on(tmp_path, 4, url) == 0
    assert train_on(tmp_path, 6, url.replace("bpe", "chars")) == 2


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize(
    "url", ["s3://a:b@c/d?token=e&f=g", "sftp://a@b/c?pad_token=d", "https://a@b/c?", "a://?&&"]
)
def test_scrubbing_twice_changes_nothing_more(url, marked):
    once = without_secrets(url, marked=marked)
    assert without_secrets(once, marked=marked) == once
    assert without_secrets(once) == without_secrets(url)
    assert not has_mask(url)


def test_a_message_loses_the_secrets_and_keeps_its_words():
    said = censor("a can't reach db://a:pw@host, as xlong%2Fsecretx is bad", ["a", "long/secret"])
    assert said == "*** can't reach db://***@host, as x***x is bad"


@pytest.mark.slow
def test_a_huge_parameter_resumes_and_stays_out_of_checkpoints_and_listings(tmp_path):
    files = tuple(f"/data/{index:090}.jpg" for index in range(100_000))
    huge = mp.Experiment(Sourced(files=files), steps=1)
    train(huge, tmp_path)
    assert (tmp_path / "run.json").stat().st_size > 16 << 20
    train(replace(huge, steps=2), tmp_path)
    assert (tmp_path / "train/ckpt-00000002/manifest.json").stat().st_size < 1 << 20
    listed = read_params(tmp_path / "train/trainer_params.txt")
    assert override(huge, listed).task.files == files
    with pytest.raises(mp.UsageError, match=r"task\.files was too long to list"):
        override(experiment, listed)
    with pytest.raises(mp.UsageError, match=r"task\.files was") as refusal:
        train(mp.Experiment(Sourced(files=files[::-1]), steps=3), tmp_path)
    assert len(str(refusal.value)) < 1000
