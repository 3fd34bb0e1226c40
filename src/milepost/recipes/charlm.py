"""A character-level language model: `milepost run charlm RUN [--task.text FILE]`.

It shows a whole task: training, scoring, decoding samples, and export with a vocabulary file.
"""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import Dim
from torch.nn import functional as F

import milepost as mp
from milepost.recipes.corpus import load_text, split_range
from milepost.recipes.gpt import GPT


@dataclass(frozen=True)
class Windows:
    """A dataset of stretches of text, each with the stretch one character later as its target."""

    tokens: Tensor
    starts: range
    length: int

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        window = self.tokens[self.starts[index] :][: self.length + 1]
        return window[:-1], window[1:]


@dataclass(frozen=True)
class CharLM(mp.Task):
    """Trains a small GPT to predict a text's next character.

    Args:
        text: The text file. The default is Python's own reference text.
        encoding: The file's encoding, if it is neither UTF-8 nor marked.
        layers: The number of Transformer blocks.
        heads: The number of attention heads, which must divide `width`.
        width: The size of each token's vector.
        context: The most characters that the model sees at once.
        dropout: The dropout rate on each block's two outputs.
        batch_size: The windows in a training batch, summed over all ranks.
        lr: AdamW's highest learning rate.
        final_lr_ratio: The fraction of `lr` that the cosine schedule ends at.
        warmup_steps: The steps over which the rate rises to `lr`.
        weight_decay: AdamW's decay, which applies to matrices only.
        sample_length: The characters that the decoder adds to each prompt.
        temperature: The temperature at which it samples them.

    Raises:
        ValueError: A number is out of its range.
        UsageError: The text can't be read, or is too short.
    """

    text: Path | None = None
    encoding: str | None = None
    layers: int = 4
    heads: int = 4
    width: int = 128
    context: int = 64
    dropout: float = 0.0
    batch_size: int = 12
    lr: float = 1e-3
    final_lr_ratio: float = 0.1
    warmup_steps: int = 100
    weight_decay: float = 0.1
    sample_length: int = 240
    temperature: float = 0.8

    def __post_init__(self) -> None:
        for name in (
            "layers",
            "heads",
            "width",
            "context",
            "batch_size",
            "lr",
            "sample_length",
            "temperature",
        ):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be above 0, not {getattr(self, name)}.")
        for name in ("final_lr_ratio", "warmup_steps", "weight_decay"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} can't be {getattr(self, name)}.")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {self.dropout}.")
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads}).")
        self._read()  # A bad file is refused before anything is written.

    def _read(self) -> str:
        return load_text(self.text, self.encoding, least=10 * (self.context + 1))

    @cached_property
    def corpus(self) -> tuple[str, Tensor]:
        """The text's alphabet, and the text as indices into it."""
        points = np.frombuffer(self._read().encode("utf-32-le"), np.uint32)
        alphabet, tokens = np.unique(points, return_inverse=True)
        return "".join(map(chr, alphabet)), torch.from_numpy(tokens)

    def build_model(self) -> GPT:
        symbols = len(self.corpus[0])
        return GPT(symbols, self.context, self.width, self.layers, self.heads, self.dropout)

    def build_optimizer(self, model: GPT) -> torch.optim.Optimizer:
        groups: list[dict[str, Any]] = [
            {"params": [p for p in model.parameters() if p.ndim > 1]},
            {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(
            groups, self.lr, betas=(0.9, 0.99), weight_decay=self.weight_decay, fused=True
        )

    def build_schedule(self, optimizer: torch.optim.Optimizer, steps: int) -> Any:
        def factor(step: int) -> float:
            if step < self.warmup_steps:
                return (step + 1) / self.warmup_steps
            done = (step - self.warmup_steps) / max(1, steps - self.warmup_steps)
            height = (1 + math.cos(math.pi * done)) / 2
            return self.final_lr_ratio + (1 - self.final_lr_ratio) * height

        return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)

    def build_data(self, split: str) -> mp.Loader:
        """Training takes windows from anywhere. Scoring takes each held-out character once."""
        tokens, trains = self.corpus[1], split == "train"
        starts = split_range(len(tokens), split)[: -self.context : 1 if trains else self.context]
        windows = Windows(tokens, starts, self.context)
        size = self.batch_size if trains else 32
        return mp.Loader(windows, size, shuffle=trains, seed_samples=False)

    def loss(self, model: Any, batch: list[Tensor]) -> Tensor:
        tokens, targets = batch
        return F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())

    def decode(self, model: GPT, batch: list[Tensor]) -> mp.Output:
        prompts = batch[0]
        samples = model.continue_text(prompts, self.sample_length, self.temperature)
        return mp.Output(per_example={"prompt": self.spell(prompts), "sample": self.spell(samples)})

    def signatures(self, model: GPT) -> dict[str, mp.Signature]:
        """Exports a map from up to `context` indices into `alphabet.json` to the next logits."""
        alphabet, tokens = self.corpus
        length = Dim("length", min=1, max=self.context) if self.context > 2 else None
        shapes = ({0: Dim("batch", min=1), 1: length},)
        files = {"alphabet.json": json.dumps(list(alphabet))}
        return {"default": mp.Signature(model, (tokens[None, : self.context],), shapes, files)}

    def spell(self, tokens: Tensor) -> list[str]:
        """Returns the text of each row of tokens."""
        return ["".join(self.corpus[0][token] for token in row) for row in tokens.tolist()]


experiment = mp.Experiment(
    CharLM(),
    steps=2000,
    clip_norm=1.0,
    save=mp.Every(steps=100),
    keep=mp.Keep(last=3, best=1, metric="eval_dev/loss"),
    decode=mp.Decoding(samples=2),
)
