"""Fine-tunes a language model with a LoRA adapter. It needs `pip install transformers peft`.

    milepost run examples/finetune_lora.py runs/lora --task.text FILE [--task.model NAME]

Kill it anywhere, and the same command resumes. It trains on a GPU where there is one. The last
tenth of the text is held out, and a sidecar scores each checkpoint on it.

To use the result, restore a checkpoint into the same model, and let peft write the adapter:

    model = experiment.task.build_model()
    mp.checkpoints("runs/lora/train")[-1].restore({"model": model})
    model.save_pretrained("adapter")
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup
from transformers.utils import logging as transformers_logging

import milepost as mp
from milepost.recipes.corpus import load_text, split_range

transformers_logging.disable_progress_bar()  # Every job would draw its own.


@dataclass(frozen=True)
class Lora(mp.Task):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A name on the hub, or a folder."""
    text: Path | None = None
    encoding: str | None = None
    context: int = 128
    batch_size: int = 4
    rank: int = 8
    lr: float = 1e-3

    def __post_init__(self) -> None:
        for name, least in (("context", 1), ("batch_size", 0), ("rank", 0), ("lr", 0)):
            if not least < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be above {least}, not {getattr(self, name)}.")
        self._read()  # A bad file is refused before anything is written.

    def _read(self) -> str:
        return load_text(self.text, self.encoding, least=10 * self.context)

    def _fetch(self, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(self.model, **options)
        except (OSError, ValueError) as error:
            gist = str(error).strip().partition("\n")[0]
            raise mp.UsageError(f"--task.model {self.model} can't be loaded: {gist}") from None

    def build_model(self) -> Any:
        base = self._fetch(AutoModelForCausalLM, dtype=torch.float32)
        if self.context > (limit := base.config.max_position_embeddings):
            raise mp.UsageError(f"--task.context can be at most {limit} for {self.model}.")
        adapter = LoraConfig(
            task_type="CAUSAL_LM", r=self.rank, lora_alpha=2 * self.rank, lora_dropout=0.05
        )
        return get_peft_model(base, adapter)

    def build_optimizer(self, model: Any) -> torch.optim.Optimizer:
        return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], self.lr)

    def build_schedule(self, optimizer: torch.optim.Optimizer, steps: int) -> Any:
        return get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    def build_data(self, split: str) -> mp.Loader:
        text = self._read()
        part = split_range(len(text), split)
        tokenizer = self._fetch(AutoTokenizer)
        tokens = tokenizer(text[part.start : part.stop], verbose=False)["input_ids"]
        if len(tokens) < self.context:
            raise mp.UsageError(
                f"The text's {split} part has {len(tokens)} tokens, fewer than --task.context."
            )
        windows = torch.tensor(tokens).unfold(0, self.context, self.context)
        return mp.Loader(windows, self.batch_size, shuffle=split == "train", seed_samples=False)

    def loss(self, model: Any, batch: Tensor) -> Any:
        return model(input_ids=batch, labels=batch, use_cache=False).loss


experiment = mp.Experiment(
    Lora(),
    steps=100,
    clip_norm=1.0,
    deterministic=True,  # Some of a GPU's fastest kernels add up in no fixed order.
    save=mp.Every(steps=20),
    keep=mp.Keep(last=1, best=1, metric="eval_dev/loss"),
    eval=mp.Evaluation(samples=32),
)
