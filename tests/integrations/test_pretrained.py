"""Models from `from_pretrained`, and the folders that `save_pretrained` writes."""

import json
import logging

import peft
import pytest
import torch
from torch import nn

import milepost as mp
from tests.checkpoint.support import assert_same, copy_of, save
from tests.integrations import zoo
from tests.support import saved, train

pytestmark = pytest.mark.filterwarnings("ignore")


def with_model(task, build):
    return type("Task", (type(task),), {"build_model": lambda _: build()})(task.pretrained)


def first_weights(task, source, run):
    with mp.Trainer(mp.Experiment(task, 1, seed=5, init_from=source), run) as trainer:
        return copy_of(trainer.model)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM"),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["lora", "prompt"],
)
def test_a_base_under_peft_trains_with_dropout_and_recomputation(pretrained, tmp_path, config):
    task, calls = zoo.LanguageModel(pretrained), []

    def build():
        base = task.base()
        base.gradient_checkpointing_enable()
        base.model.layers[0].self_attn.register_forward_pre_hook(
            lambda m, _: calls.append(m.training)
        )
        return peft.get_peft_model(base, config)

    train(mp.Experiment(with_model(task, build), 1), tmp_path)
    assert calls == [True, True]


@pytest.mark.parametrize("is_frozen", [True, False], ids=["frozen", "not optimized"])
def test_a_pretrained_student_trains_and_its_teacher_stays(pretrained, tmp_path, is_frozen, caplog):
    class Distilling(zoo.LanguageModel):
        def build_model(self):
            teacher = self.base().requires_grad_(not is_frozen)
            return nn.ModuleDict({"student": self.base(), "teacher": teacher})

        def build_optimizer(self, model):
            return torch.optim.SGD((model if is_frozen else model.student).parameters())

        def loss(self, model, batch):
            return super().loss(model.student, batch)

    caplog.set_level(logging.INFO, "milepost")
    for _ in range(2):
        with mp.Trainer(mp.Experiment(Distilling(pretrained), 2), tmp_path) as trainer:
            trainer.train(1)
            trainer.evaluate()
            assert all(module.training for module in trainer.model.student.modules())
            assert not any(module.training for module in trainer.model.teacher.modules())
    assert caplog.messages.count("In evaluation mode while training: teacher.") == 2


@pytest.mark.parametrize("kind", [zoo.TiedT5, zoo.MixtureOfExperts])
@pytest.mark.parametrize("name", ["whole", "sharded", "sharded/model.safetensors.index.json"])
def test_a_save_pretrained_folder_is_a_warm_start(pretrained, tmp_path, kind, name, caplog):
    task = kind(pretrained)
    source = task.base()
    source.save_pretrained(tmp_path / "whole")
    source.save_pretrained(tmp_path / "sharded", max_shard_size="4KB")
    fresh = with_model(task, lambda: type(source)(source.config))
    assert_same(first_weights(fresh, tmp_path / name, tmp_path / "run"), copy_of(source))
    assert "Warm start" not in caplog.text


def test_a_folder_of_another_head_gives_its_body_and_warns_of_the_rest(
    pretrained, tmp_path, caplog
):
    task = zoo.LanguageModel(pretrained)
    source = task.base()
    source.model.save_pretrained(tmp_path / "body")
    fresh = with_model(task, lambda: type(source)(source.config))
    weights = first_weights(fresh, tmp_path / "body", tmp_path / "run")
    assert torch.equal(weights["model.norm.weight"], source.model.norm.weight)
    assert torch.equal(weights["model.embed_tokens.weight"], source.model.embed_tokens.weight)
    assert "Left fresh: lm_head.weight." in caplog.text


def test_an_adapters_folder_is_a_warm_start(pretrained, tmp_path):
    task = zoo.Lora(pretrained)
    with mp.Trainer(mp.Experiment(task, 2), tmp_path / "first") as trainer:
        trainer.train()
        trainer.model.save_pretrained(tmp_path / "adapter")
    weights = first_weights(task, tmp_path / "adapter", tmp_path / "second")
    assert_same(weights, copy_of(trainer.model))


def test_a_folder_is_scored_as_its_own_library_scores_it(pretrained):
    task = zoo.MixtureOfExperts(pretrained)
    source, data = task.base(), [task.examples("dev")]
    model = type(source)(source.config)
    evaluator = mp.SidecarEvaluator(model, data, pretrained / "mixtral", evaluate=task.loss, step=3)
    evaluator.start()
    assert evaluator.results["loss"] == pytest.approx(task.loss(source, data[0]).item())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda index, shard: shard.unlink(), "which isn't there"),
        (lambda index, shard: index.write_text("[1]"), "isn't an index"),
        (lambda index, _: index.write_text('{"weight_map": {"a": "../a.bin"}}'), "its own folder"),
        (lambda index, shard: index.unlink(), "holds neither checkpoints nor"),
    ],
)
def test_a_broken_folder_is_refused(pretrained, tmp_path, damage, message):
    task = zoo.TiedT5(pretrained)
    task.base().save_pretrained(tmp_path / "hf", max_shard_size="4KB")
    index = tmp_path / "hf/model.safetensors.index.json"
    damage(index, index.with_name(max(json.loads(index.read_text())["weight_map"].values())))
    with pytest.raises(mp.UsageError, match=message):
        first_weights(task, tmp_path / "hf", tmp_path / "run")


@pytest.mark.parametrize("double", [True, False])
def test_four_bit_weights_bring_their_scales_into_a_model_with_others(tmp_path, double):
    import bitsandbytes

    def build(scale):
        layer = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4", compress_statistics=double)
        layer.weight.data *= scale
        return nn.Sequential(layer, nn.Linear(64, 1)).to("cpu")

    source, restored, inputs = build(3), build(1), torch.randn(2, 64)
    checkpoint = save(tmp_path / "source", {"model": source})
    checkpoint.restore({"model": restored})
    task = with_model(zoo.Workload(), lambda: build(1))
    with mp.Trainer(mp.Experiment(task, 1, init_from=checkpoint.path), tmp_path / "run") as trainer:
        outputs = [model(inputs) for model in (source, restored, trainer.model)]
    assert torch.equal(outputs[0], outputs[1]) and torch.equal(outputs[0], outputs[2])


def test_a_wider_quantization_aware_stage_takes_what_fits_and_warns(tmp_path, caplog):
    class Wider(zoo.QuantizationAware):
        def build_model(self):
            stubs = torch.ao.quantization.QuantStub(), torch.ao.quantization.DeQuantStub()
            model = nn.Sequential(stubs[0], zoo.Workload.build_model(self), stubs[1])
            model[1][0], model[1][3] = nn.Linear(8, 24), nn.Linear(24, 1)
            model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
            return torch.ao.quantization.prepare_qat(model)

    stages = mp.Progressive([mp.Stage(zoo.QuantizationAware(), 2), mp.Stage(Wider(), 2)])
    train(mp.Experiment(stages), tmp_path)
    assert saved(tmp_path)[-1].load("model")["model"]["1.0.weight_fake_quant.scale"].shape == (24,)
    assert "1.0.weight is [16, 8] there and [24, 8] here" in caplog.text


def test_schedule_free_is_scored_where_its_own_eval_leads(tmp_path):
    task = zoo.ScheduleFree()
    with mp.Trainer(mp.Experiment(task, 20), tmp_path) as trainer:
        trainer.train()
        found = trainer.evaluate()["validation_loss"]
        batch = torch.utils.data.default_collate(task.examples("dev"))
        at_training_point = task.loss(trainer.model.eval(), batch).item()
        trainer.optimizer.eval()
        assert found == pytest.approx(task.loss(trainer.model, batch).item())
    assert found != pytest.approx(at_training_point)
