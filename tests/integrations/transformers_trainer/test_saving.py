import json
import signal
import subprocess

import pytest
import torch
import transformers

import milepost as mp
from milepost.integrations.transformers import Resumable, Trainer
from milepost.trainer.stage.warm_start import warm_start
from tests.integrations.transformers_trainer.scripts import (
    Stock,
    Tokens,
    build,
    crash,
    finish,
    losses,
    same_weights,
    steps_in,
    stock_steps_in,
    tiny_model,
)
from tests.support import command


def peaking_at_step_4(**options):
    """A metric's settings. The score follows the step, so that a resume gets the same."""

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            self.step = state.global_step

    watch = Watch()
    return {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "metric_for_best_model": "score",
        "load_best_model_at_end": True,
        "callbacks": [watch],
        "options": {"compute_metrics": lambda _: {"score": -abs(watch.step - 4)}, **options},
    }


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"save_total_limit": 1},
        {"save_total_limit": 3},
        {"save_total_limit": 2, "greater_is_better": False},
        {"save_total_limit": 2, "save_steps": 5, "load_best_model_at_end": False},
        {"save_total_limit": 2, "save_steps": 0.25, "load_best_model_at_end": False},
        {"save_strategy": "epoch", "eval_strategy": "epoch"},
        {"save_strategy": "best"},
    ],
    ids=str,
)
def test_it_keeps_and_loads_what_the_stock_trainer_does(change, tmp_path):
    stock = finish(build(tmp_path / "stock", Stock, **peaking_at_step_4() | change))
    crash(build(tmp_path / "ours", **peaking_at_step_4() | change), 9)
    ours = finish(build(tmp_path / "ours", **peaking_at_step_4() | change))
    last = [12] if change.get("save_total_limit") == 1 else []
    assert steps_in(tmp_path / "ours") == stock_steps_in(tmp_path / "stock") + last
    assert same_weights(ours, stock)
    assert ours.state.best_metric == stock.state.best_metric
    if best := stock.state.best_model_checkpoint:
        assert mp.Checkpoint(ours.state.best_model_checkpoint).step == int(best.split("-")[-1])


def test_early_stopping_keeps_its_count_and_stays_stopped(tmp_path):
    def script(folder, *kind):
        settings = peaking_at_step_4()
        settings["callbacks"].append(transformers.EarlyStoppingCallback(3))
        return build(folder, *kind, **settings)

    stock = finish(script(tmp_path / "stock", Stock))
    crash(script(tmp_path / "ours"), 9)
    for _ in range(2):
        ours = finish(script(tmp_path / "ours"))
        assert ours.state.global_step == stock.state.global_step == 10
        assert same_weights(ours, stock)
        assert losses(ours) == losses(stock)
    longer = build(tmp_path / "ours", **peaking_at_step_4(), num_train_epochs=3)
    assert finish(longer).state.global_step == 18


def test_ctrl_c_saves_and_does_not_change_which_model_is_the_best(tmp_path):
    class Presses(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 3:
                signal.raise_signal(signal.SIGINT)

    def script(folder, *kind):
        return build(folder, *kind, **peaking_at_step_4() | {"save_steps": 6})

    interrupted = script(tmp_path / "ours")
    interrupted.add_callback(Presses())
    with pytest.raises(KeyboardInterrupt):
        interrupted.train()
    assert steps_in(tmp_path / "ours") == [4]
    stock = finish(script(tmp_path / "stock", Stock))
    assert same_weights(finish(script(tmp_path / "ours")), stock)


def test_a_warm_start_takes_the_model_that_was_saved_at_the_end(tmp_path):
    trainer = finish(build(tmp_path, **peaking_at_step_4()))
    trainer.save_model()
    model = tiny_model()
    warm_start(model, mp.WarmStart(tmp_path))
    assert torch.equal(model.lm_head.weight, trainer.model.lm_head.weight)


def test_a_run_that_a_callback_has_paused_goes_on(tmp_path):
    class Pause(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = control.should_training_stop = state.global_step == 3

    straight = finish(build(tmp_path / "straight"))
    finish(build(tmp_path / "run", callbacks=[Pause()]))
    assert steps_in(tmp_path / "run") == [3]
    assert same_weights(finish(build(tmp_path / "run")), straight)


def test_a_moved_folder_still_finds_its_best_checkpoint(tmp_path):
    straight = finish(build(tmp_path / "straight", **peaking_at_step_4()))
    crash(build(tmp_path / "here", **peaking_at_step_4()), 9)
    (tmp_path / "here").rename(tmp_path / "there")
    assert same_weights(finish(build(tmp_path / "there", **peaking_at_step_4())), straight)


def test_milepost_keywords_set_the_times_and_what_is_kept(tmp_path):
    options = {"every": mp.Every(steps=5), "keep": mp.Keep(last=2), "memory": 1 << 24}
    finish(build(tmp_path / "run", save_strategy="no", options=options))
    assert steps_in(tmp_path / "run") == [10, 12]


def test_a_script_that_asks_for_no_saves_gets_none(tmp_path):
    finish(build(tmp_path, save_strategy="no"))
    assert list(tmp_path.iterdir()) == []


def test_save_only_model_is_honoured_and_such_a_run_is_not_resumed(tmp_path):
    crash(build(tmp_path, save_only_model=True), 2)
    assert "optimizer" not in mp.checkpoints(tmp_path)[-1].parts
    with pytest.raises(mp.UsageError, match="save_only_model"):
        build(tmp_path, save_only_model=True).train()


def test_the_commands_and_a_sidecar_work_on_its_folder(tmp_path, capsys):
    trainer = finish(build(tmp_path, eval_strategy="steps", eval_steps=6, save_steps=6))
    capsys.readouterr()
    assert command("status", tmp_path, "--json") == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], status["step"], status["steps"]) == ("finished", 12, 12)
    assert command("verify", tmp_path) == 0
    assert command("diff", tmp_path / "checkpoint-6", tmp_path / "checkpoint-12") == 1
    assert command("report", tmp_path) == 0
    assert "grad_norm" in (tmp_path / "report.html").read_text()

    sidecar = mp.SidecarEvaluator(
        tiny_model(),
        mp.Loader(Tokens(8, seed=1), 8),
        tmp_path,
        evaluate=lambda model, batch: {"loss": model(**batch).loss},
    )
    sidecar.start()
    assert same_weights(sidecar, trainer)
    rows = Tokens(8, seed=1).rows
    assert sidecar.results["loss"] == pytest.approx(trainer.model(rows, labels=rows).loss.item())


def test_a_batch_size_that_was_found_is_taken_up_again(tmp_path):
    class Small(Trainer):
        def training_step(self, model, inputs, *rest):
            if len(inputs["labels"]) > 3:
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(model, inputs, *rest)

    straight = finish(build(tmp_path / "straight", Small, auto_find_batch_size=True))
    crash(build(tmp_path / "crashed", Small, auto_find_batch_size=True), 5)
    resumed = finish(build(tmp_path / "crashed", Small, auto_find_batch_size=True))
    assert same_weights(resumed, straight)


def test_a_host_that_lacks_one_of_the_private_methods_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr(Stock, "_load_rng_state")
    with pytest.raises(mp.UsageError, match="_load_rng_state"):
        build(tmp_path).train()


def test_the_mixin_in_the_wrong_place_is_refused():
    with pytest.raises(mp.UsageError, match="must come first"):
        type("Wrong", (transformers.Seq2SeqTrainer, Resumable), {})


def test_a_push_to_the_hub_leaves_our_files_out(tmp_path, monkeypatch):
    """The Hub applies `.gitignore`, so git says what it would take. The host omits its own."""
    finish(build(tmp_path, max_steps=2))
    trainer = build(tmp_path, max_steps=2)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert any(tmp_path.glob(".milepost/abandoned-*"))
    (tmp_path / ".gitignore").write_text("notes.txt")
    (tmp_path / "notes.txt").touch()
    monkeypatch.setattr(Stock, "push_to_hub", lambda self: None)
    trainer.push_to_hub()
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    listing = ["git", "ls-files", "--others", "--exclude-standard"]
    taken = subprocess.check_output(listing, cwd=tmp_path, text=True)
    assert {name.partition("/")[0] for name in taken.split()} == {
        *(".gitignore", "checkpoint-1", "checkpoint-2")
    }


def test_the_arguments_beside_a_saved_model_hold_no_token(tmp_path):
    trainer = build(tmp_path, hub_token="made-up-token-1", max_steps=3)
    trainer.args.model_init_kwargs = {"token": "made-up-token-2", "pad_token": "<pad>"}
    trainer.save_model()
    saved = torch.load(tmp_path / "training_args.bin", weights_only=False)
    assert saved.model_init_kwargs == {"token": None, "pad_token": "<pad>"}
    assert (saved.hub_token, saved.max_steps) == (None, 3)
    assert trainer.args.hub_token == "made-up-token-1"
