"""Under the Transformers Trainer, no best model is lost and no secret is saved."""

import shutil

import pytest
import transformers
from transformers.trainer_callback import ExportableState

import milepost as mp
from tests.integrations.transformers_trainer.scripts import (
    build,
    crash,
    finish,
    same_weights,
    steps_in,
    tiny_model,
)
from tests.integrations.transformers_trainer.test_saving import peaking_at_step_4


class Reporter(transformers.TrainerCallback, ExportableState):
    def __init__(self, api_key):
        self.api_key = api_key
        self.client = {"urls": [f"https://us:{api_key}@localhost"], "password": api_key, "sent": 0}
        self.best_token = None

    def on_step_end(self, args, state, control, **_):
        self.client["sent"] += 1
        self.best_token = self.best_token or f"Word{state.global_step}"

    def state(self):
        attributes = {"client": self.client, "best_token": self.best_token}
        return {"args": {"api_key": self.api_key}, "attributes": attributes}


def test_tokens_are_in_no_file_and_may_be_rotated(tmp_path):
    def script(token):
        model = tiny_model()
        model.config.hf_token = token
        settings = {"hub_token": token, "restore_callback_states_from_checkpoint": True}
        return build(tmp_path, model=model, callbacks=[Reporter(token)], max_steps=3, **settings)

    crash(script("made-up-token-1"), 2)
    resumed = finish(script("made-up-token-2"))
    reporter = resumed.pop_callback(Reporter)
    assert reporter.api_key == "made-up-token-2"
    assert reporter.client == Reporter("made-up-token-2").client | {"sent": 3}
    assert reporter.best_token == "Word1"
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"made-up" in f.read_bytes()]


def test_a_misspelt_metric_is_refused_at_the_first_evaluation_and_costs_nothing(tmp_path):
    def script(metric):
        keep = mp.Keep(last=1, best=1, metric=metric, mode="max")
        settings = {"eval_steps": 4, "save_steps": 1, "load_best_model_at_end": False}
        return build(tmp_path, **peaking_at_step_4(keep=keep) | settings)

    with pytest.raises(mp.UsageError, match=r"Keep ranks by 'score'.*eval_score"):
        script("score").train()
    assert steps_in(tmp_path) == [1, 2, 3, 4]
    finish(script("eval_score"))
    assert {4, 12} <= set(steps_in(tmp_path))


def test_with_slim_checkpoints_it_resumes_and_loads_the_best(tmp_path):
    def script(folder):
        return build(tmp_path / folder, **peaking_at_step_4(keep=mp.Keep(None, resumable=1)))

    crash(script("run"), 9)
    saved = mp.checkpoints(tmp_path / "run")
    assert [checkpoint.step for checkpoint in saved if checkpoint.is_resumable] == [4, 8]
    with pytest.raises(mp.MismatchError, match="kept for scoring only"):
        script("fork").train(saved[0].path)
    assert same_weights(finish(script("run")), finish(script("straight")))


def test_the_last_weights_dont_pass_for_a_best_that_has_gone(tmp_path):
    crash(build(tmp_path, **peaking_at_step_4()), 9)
    shutil.rmtree(tmp_path / "checkpoint-4")
    with pytest.raises(mp.MilepostError, match="checkpoint-4, has gone"):
        build(tmp_path, **peaking_at_step_4()).train()
    settings = peaking_at_step_4() | {"load_best_model_at_end": False}
    assert finish(build(tmp_path, **settings)).state.global_step == 12


def test_a_relative_mirror_stays_where_it_was_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = build(tmp_path / "out", max_steps=1, options={"mirror": "far"})
    monkeypatch.chdir(tmp_path / "out")
    trainer.train()
    assert steps_in(tmp_path / "far") == [1]
