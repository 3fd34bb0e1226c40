"""A peft adapter gives what peft's own loader gives, or is refused, however it comes in."""

import json
import shutil
from dataclasses import dataclass
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import milepost as mp
from tests.integrations.test_stock_files import (
    LikeTransformers,
    adapted,
    fit_transformers,
    llama,
    loss_of,
    mixtral,
    sidecar,
)
from tests.support import command

pytestmark = pytest.mark.filterwarnings("ignore")

LORA = partial(peft.LoraConfig, r=2, target_modules=["q_proj", "v_proj"])
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
ON_TWO = {"target_modules": ["q_proj", "v_proj"]}
MLP = ["up_proj", "down_proj", "gate_proj"]


def save_trained(config, folder, seed=1):
    model = adapted(config, seed)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def by_peft(folder):
    return loss_of(peft.PeftModel.from_pretrained(llama(), folder))


def restore(model, folder):
    mp.Checkpoint(folder).restore({"model": model})


def warm_start(model, folder, **options):
    @dataclass(frozen=True)
    class Given(LikeTransformers):
        def build_model(self):
            return model

    experiment = mp.Experiment(Given(""), 1, init_from=mp.WarmStart(folder, **options))
    mp.Trainer(experiment, folder.parent / "run").close()


def renamed_warm_start(model, folder):
    warm_start(model, folder, rename={r"(lora_[AB])\.weight": r"\1.default.weight"})


def score(model, folder):
    sidecar(model, folder, step=1).start()


def convert(model, folder):
    assert command("convert", folder, folder.parent / "converted", "--step", 1) == 0
    mp.checkpoints(folder.parent / "converted")[0].restore({"model": model})


def average(model, folder):
    for name in ("checkpoint-1", "checkpoint-2"):
        shutil.copytree(folder, folder.parent / "output" / name)
        (folder.parent / "output" / name / "trainer_state.json").write_text("{}")
    assert command("average", folder.parent / "output", folder.parent / "mean", "--last", 2) == 0
    mp.checkpoints(folder.parent / "mean")[0].restore({"model": model})


@pytest.mark.parametrize("load", [restore, warm_start, renamed_warm_start, score, convert, average])
def test_an_adapter_that_rewrites_its_base_needs_a_model_that_does_too(tmp_path, load):
    folder = save_trained(LORA(init_lora_weights="pissa"), tmp_path / "a/adapter")
    copy = shutil.copytree(folder, tmp_path / "b/adapter")
    with pytest.raises(mp.MismatchError, match="init_lora_weights is pissa there and True here"):
        load(adapted(LORA()), copy)
    load(model := adapted(LORA(init_lora_weights="pissa")), folder)
    assert loss_of(model) == by_peft(folder)


@pytest.mark.parametrize(
    ("config", "setting"),
    [
        (LORA, {"lora_alpha": 3}),
        (LORA, {"use_rslora": True}),
        (LORA, {"use_dora": True}),
        (LORA, {"rank_pattern": {"q_proj": 3}}),
        (LORA, {"alpha_pattern": {"q_proj": 3}}),
        (LORA, {"init_lora_weights": "olora"}),
        (LORA, {"trainable_token_indices": [1, 2]}),
        (partial(LORA, task_type="CAUSAL_LM"), {"alora_invocation_tokens": [3]}),
        (
            partial(peft.IA3Config, target_modules=MLP, feedforward_modules=[]),
            {"feedforward_modules": MLP},
        ),
        (partial(peft.FourierFTConfig, n_frequency=4, **ON_TWO), {"random_loc_seed": 3}),
        (partial(peft.FourierFTConfig, n_frequency=4, **ON_TWO), {"scaling": 3.0}),
        (
            partial(peft.VeraConfig, r=2, save_projection=False, **ON_TWO),
            {"projection_prng_key": 3},
        ),
        (partial(peft.LoHaConfig, r=2, **ON_TWO), {"alpha": 3}),
    ],
    ids=lambda value: next(iter(value)) if type(value) is dict else "",
)
def test_a_setting_that_changes_the_meaning_must_be_the_same(tmp_path, config, setting):
    save_trained(config(**setting), tmp_path)
    with pytest.raises(mp.MismatchError, match=f"adapter's {next(iter(setting))} is"):
        restore(adapted(config()), tmp_path)
    restore(model := adapted(config(**setting)), tmp_path)
    assert loss_of(model) == by_peft(tmp_path)


@pytest.mark.parametrize(
    "setting",
    [
        {"lora_dropout": 0.5},
        {"init_lora_weights": "gaussian"},
        {"fan_in_fan_out": True},
        {"target_modules": r".*\.[qv]_proj"},
        {"task_type": "CAUSAL_LM"},
    ],
    ids=str,
)
def test_a_setting_that_does_not_may_differ(tmp_path, setting):
    save_trained(LORA(**setting), tmp_path)
    restore(model := adapted(LORA()), tmp_path)
    assert loss_of(model) == by_peft(tmp_path)


def test_a_setting_that_an_old_file_lacks_has_its_default(tmp_path):
    save_trained(LORA(), tmp_path)
    old = {"peft_type": "LORA", "r": 2, "lora_alpha": 8, **ON_TWO}
    (tmp_path / "adapter_config.json").write_text(json.dumps(old))
    with pytest.raises(mp.MismatchError, match="use_rslora is False there and True here"):
        restore(adapted(LORA(use_rslora=True)), tmp_path)
    restore(model := adapted(LORA()), tmp_path)
    assert loss_of(model) == by_peft(tmp_path)


def test_a_folder_without_the_settings_is_refused_but_its_file_can_be_named(tmp_path):
    expected = by_peft(save_trained(LORA(), tmp_path))
    (tmp_path / "adapter_config.json").unlink()
    with pytest.raises(mp.UsageError, match=r"has no adapter_config\.json"):
        mp.Checkpoint(tmp_path)
    restore(model := adapted(LORA()), tmp_path / "adapter_model.safetensors")
    assert loss_of(model) == expected


def test_the_active_adapter_takes_the_weights_unless_it_is_merged(tmp_path):
    save_trained(LORA(), tmp_path)
    model = adapted(LORA(lora_alpha=3))
    model.add_adapter("second", LORA())
    model.set_adapter("second")
    restore(model, tmp_path)
    assert loss_of(model) == by_peft(tmp_path)
    model.merge_adapter()
    with pytest.raises(mp.MismatchError, match="merged into the base"):
        restore(model, tmp_path)


def test_the_output_of_a_prompt_encoder_is_not_taken_for_its_input(tmp_path):
    config = peft.PromptEncoderConfig
    folder = save_trained(config(**PROMPT), tmp_path / "adapter")
    with pytest.raises(mp.MismatchError, match="inference_mode=True"):
        warm_start(adapted(config(**PROMPT)), folder)
    restore(model := adapted(config(**PROMPT, inference_mode=True)), folder)
    assert loss_of(model) == by_peft(folder)


def test_adapters_of_different_settings_are_not_averaged(tmp_path, capsys):
    for step in (1, 2):
        folder = save_trained(LORA(lora_alpha=step), tmp_path / f"output/checkpoint-{step}")
        (folder / "trainer_state.json").write_text("{}")
    assert command("average", tmp_path / "output", tmp_path / "mean", "--last", 2) == 1
    assert "different settings" in capsys.readouterr().err


def test_the_mean_of_a_stock_trainers_checkpoints_loads_under_the_models_own_keys(tmp_path):
    output, model = tmp_path / "output", mixtral(seed=3)
    fit_transformers(mixtral(), output)
    (output / "checkpoint-6/optimizer.pt").write_bytes(b"")  # Only the weights are needed.
    before = sorted(output.rglob("*"))
    assert command("average", output, tmp_path / "mean", "--last", 2) == 0
    assert sorted(output.rglob("*")) == before
    (made,) = mp.checkpoints(tmp_path / "mean")
    made.restore({"model": model})
    load = transformers.MixtralForCausalLM.from_pretrained
    first, second = (load(output / f"checkpoint-{step}").state_dict() for step in (4, 6))
    assert made.step == 6
    assert load_file(output / "checkpoint-6/model.safetensors").keys() != first.keys()
    torch.testing.assert_close(model.state_dict(), {k: (first[k] + second[k]) / 2 for k in first})
