"""What `from_pretrained` makes of an export."""

import errno
import json
import os
from dataclasses import dataclass
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub import PyTorchModelHubMixin
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import milepost as mp
from milepost.storage import locate
from milepost.storage.local import LocalLocation
from tests.integrations import zoo
from tests.s3.conftest import bucket_url, s3_client, s3_endpoint  # noqa: F401
from tests.support import command, differences, saved, saved_steps, train

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = torch.arange(8).view(1, 8)
BEST = "exported_ckpts/best_pretrained"
load = transformers.AutoModelForCausalLM.from_pretrained


@dataclass(frozen=True)
class Shaped(zoo.LanguageModel):
    """`shape` makes the model of a function that loads the base."""

    shape: object = None

    def build_model(self):
        return self.shape(self.base)

    def loss(self, model, batch):
        if not isinstance(model, nn.ModuleDict):
            return super().loss(model, batch)
        losses = (
            part(torch.ones(1)).sum() if name == "head" else zoo.Lora.loss(self, part, batch)
            for name, part in model.items()
        )
        return sum(losses)


def lora(base, **options):
    return peft.get_peft_model(base(), peft.LoraConfig(task_type="CAUSAL_LM", **options))


def with_head(base):
    return nn.ModuleDict({"body": base(), "head": nn.Linear(1, 1)})


def with_trained_norm(base):
    model = lora(base)
    model.get_base_model().model.norm.requires_grad_()
    return model


def with_other_layer(base):
    model = base()
    model.lm_head = nn.Linear(64, zoo.VOCABULARY)  # Its config says that it has no bias.
    return model


def exported(task, run, formats="pretrained", **options):
    """The trained model."""
    experiment = mp.Experiment(task, 2, **options)
    with mp.Trainer(experiment, run) as trainer:
        trainer.train()
        model = trainer.model.eval()
    mp.RunnerManager(experiment, run).export(formats=formats)
    return model


def assert_same_logits(loaded, model):
    inputs = {"input_ids": TOKENS, "labels": TOKENS, "use_cache": False}
    assert_close(loaded.eval()(**inputs).logits, model.eval()(**inputs).logits, rtol=0, atol=0)


def record(folder):
    return json.loads((folder / "export.json").read_text())


def keeping_best(task, steps=2, pretrained=None, **options):
    return mp.Experiment(
        task,
        steps,
        save=mp.Every(steps=1),
        keep=mp.Keep(last=None, best=1, metric="eval_dev/loss"),
        export=mp.Exporting(best=True, pretrained=pretrained),
        **options,
    )


def test_the_command_writes_a_model_whose_ties_hold(pretrained, tmp_path):
    with mp.Trainer(mp.Experiment(zoo.TiedT5(pretrained), 2), tmp_path) as trainer:
        trainer.train()
        model = trainer.model
    assert command("export", tmp_path, "--formats", "pretrained", "--output", tmp_path / "t5") == 0
    loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "t5")
    assert loaded.lm_head.weight is loaded.shared.weight
    assert_same_logits(loaded, model)


def test_the_averaged_weights_are_written_and_stay_apart_from_the_plain_file(pretrained, tmp_path):
    model = exported(
        zoo.MixtureOfExperts(pretrained), tmp_path, "weights,pretrained", ema_decay=0.9
    )
    weights = load(tmp_path / "inference_graphs/pretrained").state_dict()
    assert not torch.equal(weights["lm_head.weight"], model.lm_head.weight)
    saved(tmp_path)[-1].restore({"averaged": model})
    assert_close(weights, model.state_dict(), rtol=0, atol=0)
    mp.RunnerManager(mp.Experiment(zoo.MixtureOfExperts(pretrained), 2), tmp_path).export(
        formats="weights"
    )
    assert not (tmp_path / "inference_graphs/pretrained").exists()


ADAPTERS = {
    "lora": lambda base: lora(base, modules_to_save=["lm_head"]),
    "embedding": lambda base: lora(base, target_modules=["embed_tokens", "q_proj"]),
    "biases": lambda base: lora(base, bias="all"),
    "encoded prompt": lambda base: peft.get_peft_model(
        base(),
        peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_dropout=0.5),
    ),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_peft_model_gives_its_adapter_alone(pretrained, tmp_path, kind):
    model = exported(Shaped(pretrained, ADAPTERS[kind]), tmp_path)
    folder = tmp_path / "inference_graphs"
    assert [file.name for file in folder.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(folder), model)


def test_an_adapter_on_a_quantized_base_loads_onto_that(pretrained, tmp_path):
    task = zoo.QLora(pretrained)
    model = exported(task, tmp_path)
    loaded = peft.PeftModel.from_pretrained(task.base(), tmp_path / "inference_graphs")
    assert_close(*map(peft.get_peft_model_state_dict, (loaded, model)), rtol=0, atol=0)


def test_a_second_adapter_gets_a_folder_of_its_own(pretrained, tmp_path):
    def two(base):
        model = lora(base)
        model.add_adapter("other", peft.LoraConfig(task_type="CAUSAL_LM", r=2))
        model.set_adapter("other")
        return model

    model = exported(Shaped(pretrained, two), tmp_path)
    folder = tmp_path / "inference_graphs/other"
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(folder), model)


def test_wrappers_leave_no_trace(pretrained, tmp_path):
    def wrapped(base):
        model = base()
        layers = model.model.layers
        layers[0] = checkpoint_wrapper(layers[0])
        layers[1].mlp = torch.compile(layers[1].mlp, backend="eager")
        return nn.ModuleDict({"held": model})

    model = exported(Shaped(pretrained, wrapped), tmp_path)
    assert_same_logits(load(tmp_path / "inference_graphs"), model.held)


def test_a_student_is_written_without_its_teacher(pretrained, tmp_path):
    def both(base):
        return nn.ModuleDict({"teacher": base().requires_grad_(False), "student": base()})

    model = exported(Shaped(pretrained, both), tmp_path)
    assert_same_logits(load(tmp_path / "inference_graphs"), model.student)
    assert record(tmp_path / "inference_graphs")["left_out"] == ["teacher"]


def test_several_trained_models_get_a_folder_each(pretrained, tmp_path):
    pair = Shaped(pretrained, lambda base: nn.ModuleDict({"a": base(), "b": base()}))
    for name, part in exported(pair, tmp_path).items():
        assert_same_logits(load(tmp_path / "inference_graphs" / name), part)


def test_a_module_with_the_hubs_mixin_is_written_whole(tmp_path):
    class Own(nn.Linear, PyTorchModelHubMixin):
        def __init__(self):
            super().__init__(8, 1)

    model = exported(type("Task", (zoo.Workload,), {"build_model": lambda _: Own()})(), tmp_path)
    assert torch.equal(Own.from_pretrained(tmp_path / "inference_graphs").weight, model.weight)


def test_a_token_in_the_config_and_the_bases_folder_are_not_published(pretrained, tmp_path):
    def with_token(base):
        model = base()
        model.config.hf_token = "made-up-token-1234"
        return model

    model = exported(Shaped(pretrained, with_token), tmp_path)
    for file in (tmp_path / "inference_graphs").iterdir():
        assert b"made-up" not in file.read_bytes() and bytes(pretrained) not in file.read_bytes()
    assert_same_logits(load(tmp_path / "inference_graphs"), model)


def test_statistics_that_training_has_changed_outside_the_model_are_not_lost(pretrained, tmp_path):
    class Centring(Shaped):
        def loss(self, model, batch):
            model.mean += 1
            return super().loss(model, batch)

    def with_mean(base):
        model = nn.ModuleDict({"body": base()})
        model.register_buffer("mean", torch.zeros(()))
        return model

    with pytest.raises(mp.MilepostError, match="mean would be lost"):
        exported(Centring(pretrained, with_mean), tmp_path)


UNFIT = {
    with_head: "head.weight; head.bias would be lost",
    with_trained_norm: "adapter alone would lose base_model.model.model.norm.weight",
    with_other_layer: "doesn't give back lm_head.bias",
    None: "neither Sequential nor a module in it has save_pretrained",
}


@pytest.mark.parametrize("shape", UNFIT, ids=lambda shape: getattr(shape, "__name__", "plain"))
def test_what_would_not_load_back_is_refused_before_the_first_step(pretrained, tmp_path, shape):
    task = Shaped(pretrained, shape) if shape else zoo.Workload()
    with pytest.raises(mp.UsageError, match=UNFIT[shape]):
        train(keeping_best(task, pretrained=True), tmp_path)
    assert saved_steps(tmp_path) == [0]
    with pytest.raises(mp.MilepostError, match=UNFIT[shape]):
        exported(task, tmp_path)
    assert not (tmp_path / "inference_graphs").exists()
    with pytest.raises(mp.UsageError, match=UNFIT[shape]):
        mp.RunnerManager(keeping_best(task, pretrained=True), tmp_path).run("eval_dev", once=True)


def test_a_later_stage_that_cannot_be_written_is_refused_at_the_start(pretrained, tmp_path):
    stages = [
        mp.Stage(zoo.LanguageModel(pretrained), 1),
        mp.Stage(Shaped(pretrained, with_head), 1),
    ]
    with pytest.raises(mp.UsageError, match="model of stage 1"):
        mp.Trainer(keeping_best(mp.Progressive(stages), pretrained=True), tmp_path)


def test_an_adapter_on_a_base_that_a_warm_start_has_changed_is_refused(pretrained, tmp_path):
    train(mp.Experiment(Shaped(pretrained, with_trained_norm), 1), tmp_path / "first")
    second = keeping_best(Shaped(pretrained, lora), pretrained=True, init_from=tmp_path / "first")
    with pytest.raises(mp.UsageError, match="adapter alone would lose"):
        mp.Trainer(second, tmp_path / "second")


def test_a_sidecar_keeps_the_best_and_finishes_a_write_that_was_cut_short(
    pretrained, tmp_path, monkeypatch
):
    experiment, copy = keeping_best(zoo.LanguageModel(pretrained), 3, True), LocalLocation.copy_to
    train(experiment, tmp_path)
    manager, written = mp.RunnerManager(experiment, tmp_path), []

    class Killed(BaseException):
        pass

    def die_at_the_second_weights(file, location):
        written.append(location.name)
        if written.count("model.safetensors") == 2 and location.name == "model.safetensors":
            raise Killed
        copy(file, location)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(LocalLocation, "copy_to", die_at_the_second_weights)
        manager.run("eval_dev", once=True)
    assert not {"config.json", "model.safetensors", "export.json"} & {*os.listdir(tmp_path / BEST)}
    manager.run("eval_dev", once=True)
    best = min(saved(tmp_path), key=lambda checkpoint: checkpoint.scores["eval_dev/loss"])
    assert record(tmp_path / BEST)["step"] == best.step > 0
    assert_close(load(tmp_path / BEST).state_dict(), best.load("model")["model"], rtol=0, atol=0)


def test_a_trainer_that_scores_writes_the_best_adapter_and_trains_the_same(pretrained, tmp_path):
    options = {"eval": mp.Evaluation(every_steps=1), "ema_decay": 0.9}
    for wanted in (False, None, True):
        run = tmp_path / str(wanted)
        train(keeping_best(zoo.Lora(pretrained), 2, wanted, **options), run)
        assert (run / BEST / "adapter_config.json").exists() == (wanted is not False)
        assert differences(tmp_path / "False", run) == []
    model = zoo.Lora(pretrained).build_model()
    mp.checkpoints(run / "exported_ckpts/best")[-1].restore({"model": model})
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(run / BEST), model)


def test_unasked_a_model_that_cannot_be_written_costs_one_warning(pretrained, tmp_path, caplog):
    experiment = keeping_best(Shaped(pretrained, with_head), eval=mp.Evaluation(every_steps=1))
    train(experiment, tmp_path)
    assert caplog.text.count("would be lost") == 1
    assert mp.checkpoints(tmp_path / "exported_ckpts/best")
    assert not (tmp_path / BEST).exists()


def test_a_full_disk_costs_an_unasked_export_but_not_the_run(pretrained, tmp_path, monkeypatch):
    copy = LocalLocation.copy_to

    def fill_up(file, location):
        if location.name == "generation_config.json" and "ckpt-" not in str(location):
            raise OSError(errno.ENOSPC, "No space left on device")
        copy(file, location)

    monkeypatch.setattr(LocalLocation, "copy_to", fill_up)
    train(keeping_best(zoo.LanguageModel(pretrained), eval=mp.Evaluation(every_steps=1)), tmp_path)
    assert saved_steps(tmp_path)[-1] == 2
    assert not (tmp_path / BEST / "config.json").exists()


def test_a_bucket_gets_the_folders_too(pretrained, tmp_path, bucket_url):  # noqa: F811
    task = zoo.LanguageModel(pretrained)
    model = exported(task, tmp_path / "run")
    manager = mp.RunnerManager(mp.Experiment(task, 2), tmp_path / "run")
    for url in manager.export(formats="weights,pretrained", output=bucket_url):
        if "/pretrained/" in url:
            (tmp_path / Path(url).name).write_bytes(locate(url).read())
    assert_same_logits(load(tmp_path), model)
    manager.export(formats="weights", output=bucket_url)
    assert locate(f"{bucket_url}/pretrained").names() == []
