"""A checkpoint is the host's own folder, and every other tool reads it."""

import shutil
import threading

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import milepost as mp
from milepost.checkpoint import Attachments
from milepost.integrations.transformers import Resumable
from tests.checkpoint.support import flip
from tests.integrations.transformers_trainer.scripts import (
    MODELS,
    Stock,
    build,
    crash,
    finish,
    same_weights,
    size_of,
    steps_in,
    stock_steps_in,
    wide,
)
from tests.support import command


@pytest.mark.parametrize("name", MODELS)
def test_the_folder_is_the_stock_one_and_the_only_copy(name, tmp_path):
    ours = finish(build(tmp_path / "ours", model=MODELS[name](), max_steps=2, save_steps=2))
    finish(build(tmp_path / "stock", Stock, model=MODELS[name](), max_steps=2, save_steps=2))
    mine, theirs = (tmp_path / kind / "checkpoint-2" for kind in ("ours", "stock"))
    assert {path.name for path in mine.iterdir()} == {path.name for path in theirs.iterdir()}
    for path in theirs.glob("*.safetensors"):
        assert (mine / path.name).read_bytes() == path.read_bytes()
    first, second = (torch.load(folder / "optimizer.pt") for folder in (mine, theirs))
    assert_close(first["state"], second["state"], rtol=0, atol=0)
    assert first["param_groups"] == second["param_groups"]
    assert size_of(tmp_path / "ours") < size_of(tmp_path / "stock") + 80_000
    live = ours.model.state_dict()
    for key, value in mp.Checkpoint(mine).load("model")["model"].items():
        assert torch.equal(value, live[key])
    assert command("verify", tmp_path / "ours") == 0


def test_from_pretrained_and_peft_load_it_from_the_mirror_too(tmp_path):
    for name, load in {
        "Llama": transformers.AutoModelForCausalLM.from_pretrained,
        "LoRA": lambda folder: peft.PeftModel.from_pretrained(wide(), folder),
    }.items():
        far = tmp_path / name / "far"
        options = {"mirror": far}
        trainer = finish(build(tmp_path / name / "near", model=MODELS[name](), options=options))
        for folder in (tmp_path / name / "near", far):
            loaded = load(folder / "checkpoint-12").state_dict()
            assert_close(loaded, trainer.model.state_dict(), rtol=0, atol=0)


def test_the_stock_trainer_resumes_from_it_as_from_its_own(tmp_path):
    crash(build(tmp_path / "ours", model=wide()), 4)
    crash(build(tmp_path / "stock", Stock, model=wide()), 4)
    ends = [finish(build(tmp_path / name, Stock, model=wide()), True) for name in ("ours", "stock")]
    assert same_weights(*ends)


def test_a_folder_has_no_name_until_it_is_whole_and_the_training_goes_on(tmp_path, monkeypatch):
    may_seal, seal, seen = threading.Event(), Attachments.seal, []

    class Look(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                seen.append(stock_steps_in(tmp_path))
                may_seal.set()

    monkeypatch.setattr(Attachments, "seal", lambda *given: may_seal.wait(20) and seal(*given))
    finish(build(tmp_path, max_steps=4, save_steps=2, callbacks=[Look()]))
    assert (seen, stock_steps_in(tmp_path)) == ([[]], [2, 4])


def test_a_callback_finds_the_folder_and_what_it_adds_is_checked(tmp_path):
    class Adds(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            folder = tmp_path / f"checkpoint-{state.global_step}"
            loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
            (folder / "size.txt").write_text(str(loaded.num_parameters()))

    finish(build(tmp_path, max_steps=2, callbacks=[Adds()]))
    assert command("verify", tmp_path) == 0
    flip(tmp_path / "checkpoint-2/size.txt")
    assert command("verify", tmp_path) == 1


@pytest.mark.parametrize("method", ["_save_optimizer_and_scheduler", "_save_checkpoint"])
def test_a_subclass_saves_in_its_own_way_and_the_run_still_resumes_exactly(method, tmp_path):
    def save(self, *arguments):
        getattr(Stock, method)(self, *arguments)
        folder = tmp_path / self.args.output_dir / f"checkpoint-{self.state.global_step}"
        torch.save(torch.load(folder / "optimizer.pt")["param_groups"], folder / "groups.pt")

    kind = type("Mixed", (Resumable, type("Theirs", (Stock,), {method: save})), {})
    straight = finish(build(tmp_path / "straight", kind, model=wide(), save_total_limit=2))
    crash(build(tmp_path / "run", kind, model=wide(), save_total_limit=2), 4)
    resumed = finish(build(tmp_path / "run", kind, model=wide(), save_total_limit=2))
    assert same_weights(resumed, straight)
    assert steps_in(tmp_path / "run") == stock_steps_in(tmp_path / "run") == [11, 12]
    assert (tmp_path / "run/checkpoint-12/groups.pt").exists()


def test_an_adapter_is_not_resumed_on_another_base(tmp_path):
    crash(build(tmp_path, model=MODELS["LoRA"]()), 2)
    other = MODELS["LoRA"]()
    other.get_input_embeddings().weight.data.mul_(2)
    with pytest.raises(mp.MilepostError, match="other frozen weights"):
        build(tmp_path, model=other).train()


def test_a_user_who_deletes_every_folder_gets_a_new_run(tmp_path):
    crash(build(tmp_path, save_steps=4), 9)
    for folder in tmp_path.glob("checkpoint-*"):
        shutil.rmtree(folder)
    assert finish(build(tmp_path, max_steps=2, learning_rate=0.5)).state.global_step == 2
    assert steps_in(tmp_path) == [1, 2]


@pytest.mark.parametrize("stops_early", [False, True])
def test_a_run_stays_finished_once_its_optimizers_have_been_deleted(stops_early, tmp_path):
    def start(**more):
        stopping = [transformers.EarlyStoppingCallback(1, 100)] * stops_early
        scoring = {"eval_strategy": "steps", "eval_steps": 4, "metric_for_best_model": "loss"}
        return finish(build(tmp_path, save_steps=4, callbacks=stopping, **scoring, **more))

    first, saved = start(), [4, 8] if stops_early else [4, 8, 12]
    for file in [*tmp_path.glob("*/optimizer.pt"), *tmp_path.glob("*/scheduler.pt")]:
        file.unlink()
    assert same_weights(first, start())
    with pytest.raises(mp.UsageError, match="lost its optimizer's file"):
        start(max_steps=13)
    assert stock_steps_in(tmp_path) == saved


def test_a_renamed_folder_starts_no_new_run_and_can_be_named(tmp_path):
    for name in "ab":
        crash(build(tmp_path / name, save_steps=4), 5)
        (tmp_path / name / "checkpoint-4").rename(tmp_path / name / "mine")
    with pytest.raises(mp.DamagedError, match="now has none"):
        build(tmp_path / "a", save_steps=4).train()
    finish(build(tmp_path / "b", save_steps=2), str(tmp_path / "b/mine"))
    assert steps_in(tmp_path / "b") == [6, 8, 10, 12]


def test_the_limit_also_counts_the_folders_of_a_run_that_was_taken_over(tmp_path):
    crash(build(tmp_path, Stock, save_steps=2, save_total_limit=2), 5)
    crash(build(tmp_path, save_steps=2, save_total_limit=2), 7)
    assert stock_steps_in(tmp_path) == [4, 6]
    finish(build(tmp_path, save_steps=2, save_total_limit=2))
    assert stock_steps_in(tmp_path) == [10, 12]


def test_after_going_back_an_unsealed_folder_is_not_taken_for_a_stock_one(tmp_path, monkeypatch):
    class Looks(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            pass

    def fail(*_):
        raise OSError("The machine has gone.")

    finish(build(tmp_path, callbacks=[Looks()]))
    named = str(tmp_path / "checkpoint-3")
    with monkeypatch.context() as patch, pytest.raises(mp.SaveError):
        patch.setattr(Attachments, "seal", fail)
        build(tmp_path, callbacks=[Looks()]).train(named)
    assert stock_steps_in(tmp_path)[-1] == 4
    finish(build(tmp_path, callbacks=[Looks()]))
    assert steps_in(tmp_path) == list(range(1, 13))
