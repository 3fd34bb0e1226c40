"""Pretrains a small GPT on a stream of text files: `plain/pretrain.py`, as an experiment.

    pip install datasets transformers
    milepost run examples/pretrain.py runs/pretrain [--task.files 'texts/*.txt']

Kill it anywhere, and the same command resumes from the same place in the stream. The last file is
held out. For several ranks, start `-m milepost train` under torchrun.
"""

import glob
import sysconfig
from dataclasses import dataclass
from typing import Any

import torch
from datasets import load_dataset
from transformers import GPT2Config, GPT2LMHeadModel, get_cosine_schedule_with_warmup

import milepost as mp

CONTEXT = 64


def pack(paragraphs: dict[str, list[str]]) -> dict[str, list[list[int]]]:
    """Joins the texts, with their bytes as tokens, and cuts that into blocks."""
    tokens = list("\n\n".join(paragraphs["text"]).encode())
    starts = range(0, len(tokens) - CONTEXT + 1, CONTEXT)
    return {"tokens": [tokens[start : start + CONTEXT] for start in starts]}


def blocks(pattern: str, split: str) -> Any:
    files = sorted(glob.glob(pattern))
    if len(files) < 2:
        raise mp.UsageError(f"{pattern} must match two files or more, since one is held out.")
    files = files[:-1] if split == "train" else files[-1:]
    texts = load_dataset("text", data_files=files, sample_by="paragraph", streaming=True)["train"]
    return texts.map(pack, batched=True, batch_size=200, remove_columns="text").with_format("torch")


@dataclass(frozen=True)
class Pretrain(mp.Task):
    files: str = f"{sysconfig.get_path('stdlib')}/*.py"
    batch_size: int = 16
    lr: float = 3e-3

    def build_model(self) -> Any:
        sizes = {"vocab_size": 256, "n_positions": CONTEXT, "n_embd": 64, "n_layer": 2, "n_head": 4}
        return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))

    def build_optimizer(self, model: Any) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), self.lr)

    def build_schedule(self, optimizer: torch.optim.Optimizer, steps: int) -> Any:
        return get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)

    def build_data(self, split: str) -> mp.Loader:
        stream = blocks(self.files, split)
        if split != "train":
            return mp.Loader(stream, self.batch_size)
        return mp.Loader(stream, self.batch_size, shuffle=True, buffer=2000, workers=2)

    def loss(self, model: Any, batch: dict[str, torch.Tensor]) -> mp.Output:
        tokens = batch["tokens"]
        return mp.Output(model(tokens, labels=tokens).loss, {"tokens": mp.Sum(tokens.numel())})


experiment = mp.Experiment(
    Pretrain(), steps=1000, clip_norm=1.0, save=mp.Every(steps=200), eval=mp.Evaluation(steps=20)
)
