"""TRL's trainers, through the mixin."""

import datasets
import peft
import pytest
import transformers
import trl

import milepost as mp
from milepost.integrations.transformers import Resumable
from tests.integrations.transformers_trainer.scripts import (
    crash,
    finish,
    same_weights,
    save_tiny_llama,
    steps_in,
)

SETTINGS = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 0.1}
QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}


@pytest.fixture
def script(tmp_path):
    base = save_tiny_llama(tmp_path / "base")

    def build(name, folder, columns, settings=(), **options):
        kind = type(name, (Resumable, getattr(trl, f"{name}Trainer")), {})
        config = getattr(trl, f"{name}Config")
        args = config(str(tmp_path / folder), **SETTINGS | QUIET | dict(settings))
        return kind(base, args=args, train_dataset=datasets.Dataset.from_dict(columns), **options)

    return build


def test_a_fine_tune_with_an_adapter_resumes_exactly(script, tmp_path):
    def start(folder):
        transformers.set_seed(0)
        texts = {"text": [f"{letter} bad egg" for letter in "abcdefgh"]}
        adapter = peft.LoraConfig(r=2, lora_dropout=0.1)
        return script("SFT", folder, texts, peft_config=adapter, keep=mp.Keep(last=1))

    crash(start("run"), 4)
    assert same_weights(finish(start("run")), finish(start("straight")))
    assert steps_in(tmp_path / "run") == [6]


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_run_resumes_between_two_uses_of_its_generations(name, script):
    def reward(completions, **_):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    def start(folder):
        settings = {"num_generations": 2, "num_iterations": 2, "max_completion_length": 4}
        return script(name, folder, {"prompt": ["abc", "def"] * 4}, settings, reward_funcs=reward)

    crash(start("run"), 4)
    resumed, straight = finish(start("run")), finish(start("straight"))
    assert same_weights(resumed, straight)
    assert resumed.state.log_history[-1]["reward"] == straight.state.log_history[-1]["reward"]


def test_another_beta_is_another_run(script):
    pairs = {"prompt": ["ab "] * 8, "chosen": ["cde"] * 8, "rejected": ["hgf"] * 8}
    finish(script("DPO", "run", pairs, {"beta": 0.1}))
    with pytest.raises(mp.UsageError, match=r"beta was 0\.1 and is 0\.5"):
        script("DPO", "run", pairs, {"beta": 0.5}).train()
