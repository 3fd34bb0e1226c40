import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
from transformers.trainer_callback import ExportableState

import milepost as mp
from milepost.integrations.transformers import Trainer
from tests.integrations.transformers_trainer.scripts import (
    READS,
    Fault,
    Stock,
    Stream,
    Tokens,
    build,
    crash,
    differences,
    finish,
    losses,
    same_weights,
    steps_in,
    tiny_model,
)
from tests.support import Crash


class Noisy(Tokens):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        row = (self.rows[index] + self.generator.integers(3)) % 32
        return {"input_ids": row, "labels": row}


class OwnLoader(Trainer):
    """Overrides the loader without calling the original, as many scripts do."""

    def get_train_dataloader(self):
        order = torch.Generator().manual_seed(3)
        return torch.utils.data.DataLoader(self.train_dataset, 4, shuffle=True, generator=order)


class MilepostLoader(Trainer):
    def get_train_dataloader(self):
        return mp.Loader(self.train_dataset, 4, shuffle=True)


class Draws(transformers.TrainerCallback):
    """Uses the global generator as a callback that generates samples does."""

    def draw(self, *_, **__):
        torch.rand(1)

    on_train_begin = on_epoch_begin = on_epoch_end = on_evaluate = on_save = draw


class ShortEpochs(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step % 4 == 0


class Shrinks(transformers.TrainerCallback, ExportableState):
    """Changes the weights as training and each epoch begin, as pruning does."""

    times = 0

    def on_epoch_begin(self, args, state, control, model, **_):
        self.times += 1
        model.lm_head.weight.data.mul_(0.9)

    on_train_begin = on_epoch_begin

    def state(self):
        return {"args": {}, "attributes": {"times": self.times}}


def lora(alpha=8):
    config = peft.LoraConfig(r=2, lora_alpha=alpha, lora_dropout=0.1, fan_in_fan_out=True)
    return peft.get_peft_model(tiny_model(), config)


def shuffled_stream():
    rows = Tokens().rows.tolist()
    table = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
    return table.to_iterable_dataset(num_shards=2).shuffle(seed=1, buffer_size=5)


EVALUATING = {"eval_strategy": "epoch", "eval_on_start": True}
GROUPED = {"train_sampling_strategy": "group_by_length"}
if hasattr(transformers.TrainingArguments, "group_by_length"):  # Its name in older versions.
    GROUPED = {"group_by_length": True}
WORKERS = {"dataloader_num_workers": 2}
# Each script, with the steps after which it crashes: in mid-epoch, at an epoch's end, at its own.
SCRIPTS = {
    "plain": (dict, [1, 6, 8, 12]),
    "evaluating": (lambda: EVALUATING | {"callbacks": [Draws()]}, [3, 6, 7, 12]),
    "by epochs": (lambda: EVALUATING | {"save_strategy": "epoch", "callbacks": [Draws()]}, [8, 12]),
    "accumulating": (lambda: {"gradient_accumulation_steps": 4}, [1, 2, 3]),
    "augmenting": (lambda: {"data": Tokens(augment=True)}, [2, 6, 9]),
    "a dataset's own generator": (lambda: {"data": Noisy()}, [2, 6, 9]),
    "in workers": (lambda: WORKERS | {"data": Tokens(augment=True)}, [2, 6, 9]),
    "in workers that stay": (
        lambda: (
            WORKERS
            | EVALUATING
            | {"data": Tokens(augment=True), "dataloader_persistent_workers": True}
        ),
        [6, 9],
    ),
    "grouped by length": (lambda: dict(GROUPED), [2, 6, 9]),
    "with its own loader": (lambda: {"kind": OwnLoader}, [2, 6, 9]),
    "with a Loader": (lambda: {"kind": MilepostLoader}, [2, 6, 9]),
    "a stream": (lambda: {"data": Stream(), "max_steps": 14}, [2, 6, 9]),
    "a stream in workers": (
        lambda: WORKERS | {"data": Stream(), "max_steps": 16, "dataloader_drop_last": True},
        [3, 13],
    ),
    "a stream of datasets": (
        lambda: {"data": shuffled_stream(), "max_steps": 6, "gradient_accumulation_steps": 4},
        [1, 2, 3],
    ),
    "with a callback that changes weights": (lambda: {"callbacks": [Shrinks()]}, [3, 6, 8]),
    "short epochs": (lambda: {"callbacks": [ShortEpochs()]}, [4, 5]),
    "LoRA": (lambda: {"model": lora(), "options": {"overlap": "all"}}, [3, 8]),
    "bfloat16": (lambda: {"bf16": True}, [3]),
    "Adafactor": (lambda: {"optim": "adafactor"}, [3]),
    "schedule-free": (
        lambda: EVALUATING | {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"},
        [3, 6, 8],
    ),
    "on a plateau": (
        lambda: {
            "eval_strategy": "steps",
            "eval_steps": 1,
            "metric_for_best_model": "loss",
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 1},
        },
        [3, 8],
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_same_script_resumes_and_ends_where_an_undisturbed_one_does(name, tmp_path, caplog):
    settings, crashes = SCRIPTS[name]
    straight = finish(build(tmp_path / "straight", **settings()))
    for step in crashes:
        crash(build(tmp_path / "crashed", **settings()), step)
    resumed = finish(build(tmp_path / "crashed", **settings()))
    assert same_weights(resumed, straight)
    assert differences(tmp_path / "crashed", tmp_path / "straight") == []
    assert losses(resumed) == losses(straight)
    assert resumed.output.training_loss == pytest.approx(straight.output.training_loss)
    assert "exact" not in caplog.text


@pytest.mark.parametrize("name", ["plain", "evaluating", "accumulating", "grouped by length"])
def test_changing_the_import_changes_no_result(name, tmp_path):
    ours = finish(build(tmp_path / "ours", **SCRIPTS[name][0]()))
    stock = finish(build(tmp_path / "stock", Stock, **SCRIPTS[name][0]()))
    assert same_weights(ours, stock)
    assert losses(ours) == losses(stock)
    assert ours.output.training_loss == pytest.approx(stock.output.training_loss)


def test_a_resume_does_not_read_the_batches_that_are_done(tmp_path):
    crash(build(tmp_path, data=Tokens(400), num_train_epochs=1, save_steps=90), 95)
    READS.clear()
    finish(build(tmp_path, data=Tokens(400), num_train_epochs=1, save_steps=90))
    # The 10 batches that are left, the first one twice, and the samples that describe the data.
    assert 10 * 4 < len(READS) <= 10 * 4 + 2 * 4 + 256 + 8


def test_it_resumes_past_a_damaged_checkpoint(tmp_path, caplog):
    straight = finish(build(tmp_path / "straight"))
    crash(build(tmp_path / "crashed"), 7)
    file = next(mp.checkpoints(tmp_path / "crashed")[-1].path.glob("optimizer*"))
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert same_weights(finish(build(tmp_path / "crashed")), straight)
    assert "Resuming from the older step 6" in caplog.text


@pytest.mark.parametrize("step, torn", [(3, "trainer_state.json"), (6, "optimizer.pt")])
def test_it_takes_over_the_stock_trainers_run_past_a_torn_checkpoint(step, torn, tmp_path):
    straight = finish(build(tmp_path / "straight", Stock))
    crash(build(tmp_path / "run", Stock), step + 1)
    (tmp_path / f"run/checkpoint-{step + 1}/{torn}").write_bytes(b"")
    crash(build(tmp_path / "run"), step + 2)
    assert steps_in(tmp_path / "run") == [step + 1, step + 2]
    assert same_weights(finish(build(tmp_path / "run")), straight)


@pytest.mark.parametrize("kind, name", [(Stock, "checkpoint-3"), (Trainer, "checkpoint-3")])
def test_a_named_checkpoint_is_where_a_run_begins_and_not_where_it_restarts(kind, name, tmp_path):
    first = finish(build(tmp_path / "first", kind))
    named = tmp_path / "first" / name
    finish(build(tmp_path / "second", max_steps=12), named)
    assert steps_in(tmp_path / "second") == list(range(4, 13))
    before = mp.checkpoints(tmp_path / "second")
    assert same_weights(finish(build(tmp_path / "second"), str(named)), first)
    assert mp.checkpoints(tmp_path / "second") == before


def test_a_run_goes_back_once_and_the_same_command_then_resumes(tmp_path):
    first, named = finish(build(tmp_path)), str(tmp_path / "checkpoint-3")
    with pytest.raises(Crash):
        build(tmp_path, callbacks=[Fault(7)]).train(named)
    assert steps_in(tmp_path)[-1] < 9 and len(list(tmp_path.glob(".milepost/abandoned-*"))) == 9
    assert same_weights(finish(build(tmp_path), named), first)
    assert len(list(tmp_path.glob(".milepost/abandoned-*"))) == 9


def test_another_directorys_checkpoint_is_refused_where_a_run_has_begun_elsewhere(tmp_path):
    for name in "ab":
        finish(build(tmp_path / name))
    with pytest.raises(mp.UsageError, match="at step 12, which didn't begin at"):
        build(tmp_path / "a").train(str(tmp_path / "b/checkpoint-3"))
    assert steps_in(tmp_path / "a") == list(range(1, 13))


@pytest.mark.parametrize("length", [4, 6])
def test_a_finished_run_can_be_extended(length, tmp_path):
    constant = {"lr_scheduler_type": "constant"}
    straight = finish(build(tmp_path / "straight", **constant))
    finish(build(tmp_path / "run", max_steps=length, **constant))
    assert same_weights(finish(build(tmp_path / "run", **constant)), straight)


def with_dropout(rate):
    model = tiny_model()
    model.config.resid_pdrop = rate
    return {"model": model}


def with_typos(typo):
    rows = [[row % 31, row // 31, typo * (row % 20 == 7)] for row in range(400)]
    return datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})


def with_optimizer(rate):
    model = tiny_model()
    optimizers = torch.optim.AdamW(model.parameters(), rate), None
    return {"model": model, "options": {"optimizers": optimizers}}


@pytest.mark.parametrize(
    ("script", "said", "name"),
    [
        (lambda n: {"learning_rate": n / 100}, "learning_rate was 0.01 and is 0.02", "optimizer"),
        (lambda n: {"per_device_train_batch_size": 4 // n}, "batch size was 4 and is 2", "data"),
        (lambda n: {"data": Tokens(seed=n)}, "samples are other ones", "data"),
        (lambda n: {"data": with_typos(n)}, "samples are other ones", "data"),
        (lambda n: with_dropout(n / 10), "the model's resid_pdrop was 0.1 and is 0.2", "code"),
        (lambda n: with_optimizer(n / 10), "first rate was 0.1 and is 0.2", "optimizer"),
        (lambda n: {"model": lora(n)}, "lora_alpha was 1 and is 2", "code"),
    ],
)
def test_another_runs_checkpoints_are_taken_up_only_if_allowed(script, said, name, tmp_path):
    crash(build(tmp_path, **script(1)), 3)
    with pytest.raises(mp.UsageError, match=said):
        build(tmp_path, **script(2)).train(True)
    assert steps_in(tmp_path) == [1, 2, 3]
    edited = script(2)
    edited["options"] = edited.get("options", {}) | {"allow_change": [name]}
    assert finish(build(tmp_path, **edited)).state.global_step > 3


def test_a_run_that_is_past_this_ones_end_is_not_taken_up_unasked(tmp_path):
    crash(build(tmp_path, max_steps=4), 3)
    with pytest.raises(mp.UsageError, match="it is at step 3, and this run has only 2"):
        build(tmp_path, max_steps=2).train()
    assert finish(build(tmp_path, max_steps=2), True).state.global_step == 3


def test_an_old_stock_run_is_taken_over_only_if_it_is_this_one_and_has_not_ended(tmp_path):
    crash(build(tmp_path / "other", Stock, seed=1), 3)
    with pytest.raises(mp.UsageError, match="seed was 1 and is 42"):
        build(tmp_path / "other").train()
    assert [c.step for c in mp.watch(tmp_path / "other", once=True)] == [1, 2, 3]

    stock = finish(build(tmp_path, Stock, max_steps=3))
    with pytest.raises(mp.UsageError, match="that run has ended"):
        build(tmp_path, max_steps=3).train()
    assert same_weights(finish(build(tmp_path, max_steps=3), True), stock)
    finish(build(tmp_path, max_steps=4))
    assert steps_in(tmp_path) == [4]


def test_a_loop_over_models_in_one_folder_is_refused_rather_than_skipped(tmp_path):
    trainer = finish(build(tmp_path, max_steps=2))
    other = tiny_model()
    other.lm_head.weight.data.mul_(2)
    for again in (trainer, build(tmp_path, model=other, max_steps=2)):
        with pytest.raises(mp.UsageError, match="already finished"):
            again.train()
    with pytest.raises(mp.UsageError, match="resume_from_checkpoint is False"):
        build(tmp_path).train(resume_from_checkpoint=False)


def test_asking_to_resume_where_there_is_nothing_fails_as_in_the_stock_trainer(tmp_path):
    for kind in (Stock, Trainer):
        with pytest.raises(ValueError, match="No valid checkpoint found"):
            build(tmp_path, kind).train(resume_from_checkpoint=True)


def test_what_the_optimizer_trains_outside_the_model_resumes_too(tmp_path):
    def script(folder):
        model, projection = tiny_model(), torch.nn.Linear(32, 3)

        class Distilling(Trainer):
            def compute_loss(self, model, inputs, **_):
                return projection(model(inputs["input_ids"]).logits).square().mean()

        optimizer = torch.optim.AdamW([*model.parameters(), *projection.parameters()], 0.01)
        return build(folder, Distilling, model=model, options={"optimizers": (optimizer, None)})

    crash(script(tmp_path / "run"), 4)
    assert same_weights(finish(script(tmp_path / "run")), finish(script(tmp_path / "straight")))


class Counted(torch.utils.data.IterableDataset):
    """Keeps its own position."""

    position = 0

    def __iter__(self):
        tokens = Tokens(400)
        while self.position < len(tokens):
            self.position += 1
            yield tokens[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def counted_table():
    rows = Tokens(400).rows.tolist()
    table = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
    return table.to_iterable_dataset(num_shards=20).map(lambda row: READS.append(row) or row)


@pytest.mark.parametrize("stream", [Counted, counted_table])
def test_a_resume_jumps_to_its_place_in_a_stream_that_has_a_state(stream, tmp_path):
    def script(folder):
        settings = {"max_steps": 45, "save_steps": 40, "gradient_accumulation_steps": 2}
        return build(folder, data=stream(), **settings)

    straight = finish(script(tmp_path / "straight"))
    crash(script(tmp_path / "run"), 42)
    READS.clear()
    assert same_weights(finish(script(tmp_path / "run")), straight)
    assert len(READS) < 100
