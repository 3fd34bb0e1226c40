"""Ordinary Transformers scripts, small enough to run in a moment."""

import os
import random
import signal

import numpy as np
import peft
import tokenizers
import torch
import transformers

import milepost as mp
from milepost.checkpoint.comparison import compare
from milepost.integrations.transformers import Trainer
from tests.support import Crash

Stock = transformers.Trainer
READS = []
"""The indices that any `Tokens` has been asked for."""


def tiny_model():
    transformers.set_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 32}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)  # It has dropout.


def wide(kind=transformers.LlamaConfig, **more):
    """Large enough that its optimizer's file is written in the background too."""
    transformers.set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.AutoModelForCausalLM.from_config(
        kind(vocab_size=2000, **sizes, **heads, **more)
    )


MODELS = {
    "tied weights": tiny_model,
    "Llama": wide,
    "bfloat16": lambda: wide().bfloat16(),
    "fused experts": lambda: wide(transformers.MixtralConfig, num_local_experts=4),
    "LoRA": lambda: peft.get_peft_model(wide(), peft.LoraConfig(r=32, target_modules="all-linear")),
}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def save_tiny_llama(folder):
    """A random model and a tokenizer of letters, for libraries that load both by name."""
    symbols = {symbol: number for number, symbol in enumerate(["<pad>", "<eos>", *"abcdefgh "])}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(symbols, []))
    marks = {"pad_token": "<pad>", "eos_token": "<eos>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, **marks).save_pretrained(folder)
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.LlamaConfig(vocab_size=len(symbols), num_hidden_layers=1, **sizes, **ids)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


class Tokens(torch.utils.data.Dataset):
    def __init__(self, length=22, *, augment=False, seed=0):
        self.rows = torch.randint(32, (length, 6), generator=torch.Generator().manual_seed(seed))
        self.augment = augment

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        READS.append(index)
        row = self.rows[index]
        if self.augment:
            row = (row + random.randrange(3) + np.random.randint(3) + torch.randint(3, (6,))) % 32
        return {"input_ids": row, "labels": row}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        tokens = Tokens(augment=True)
        return (tokens[index] for index in torch.randperm(len(tokens)).tolist())


class Fault(transformers.TrainerCallback):
    """Strikes when the step after `step` is about to begin, or else as the training ends."""

    def __init__(self, step, number=None):
        self.step, self.number = step, number

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            if self.number is None:
                raise Crash
            (os.kill if self.number == signal.SIGKILL else os.killpg)(os.getpid(), self.number)

    on_train_end = on_step_begin


def build(folder, kind=Trainer, *, data=None, model=None, callbacks=(), options=(), **arguments):
    """By default an epoch is 6 batches, the last one short, and there are 2 epochs."""
    defaults = {
        "per_device_train_batch_size": 4,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "save_steps": 1,
        "logging_steps": 4,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
        "dataloader_pin_memory": False,
    }
    return kind(
        model=tiny_model() if model is None else model,
        args=transformers.TrainingArguments(str(folder), **defaults | arguments),
        train_dataset=Tokens() if data is None else data,
        eval_dataset=Tokens(8, seed=1),
        callbacks=list(callbacks),
        **dict(options),
    )


def finish(trainer, *arguments):
    trainer.output = trainer.train(*arguments)
    return trainer


def crash(trainer, step):
    trainer.add_callback(Fault(step))
    try:
        trainer.train()
    except Crash:
        return
    raise AssertionError(f"Step {step} never came.")


def same_weights(first, second):
    ours, theirs = first.model.state_dict(), second.model.state_dict()
    return all(torch.equal(value, theirs[key]) for key, value in ours.items())


def differences(first, second):
    """Between the last checkpoints of two folders, in any part."""
    return [str(found) for found in compare(*(mp.checkpoints(f)[-1] for f in (first, second)))]


def steps_in(folder):
    return [checkpoint.step for checkpoint in mp.checkpoints(folder)]


def stock_steps_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


def losses(trainer):
    return [
        (entry["step"], name, entry[name])
        for entry in trainer.state.log_history
        for name in ("loss", "eval_loss")
        if name in entry
    ]
