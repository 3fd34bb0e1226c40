"""The character model, grown in stages: `milepost run charlm-grow RUN [--task.text FILE]`.

Each stage doubles the depth by stacking the layers that it has. It shows `mp.Progressive`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import milepost as mp
from milepost.recipes import charlm
from milepost.recipes.gpt import GPT


def stack(old: GPT, new: GPT) -> None:
    """Gives a deeper model the old one's weights, with the old blocks repeated in order."""
    weights = {key: value for key, value in old.state_dict().items() if "blocks." not in key}
    new.load_state_dict(weights, strict=False)
    for index, block in enumerate(new.blocks):
        block.load_state_dict(old.blocks[index % len(old.blocks)].state_dict())


@dataclass(frozen=True)
class GrowingCharLM(mp.Progressive):
    """Trains `CharLM` with one layer, then two, then four, and so on, on the same data.

    Args:
        text: The text file. The default is Python's own reference text.
        encoding: The file's encoding, if it is neither UTF-8 nor marked.
        lengths: The steps of each stage.
        width: The size of each token's vector.
        lr: AdamW's highest learning rate.

    Raises:
        ValueError: A number is out of its range.
        UsageError: The text can't be read, or is too short.
    """

    text: Path | None = None
    encoding: str | None = None
    lengths: tuple[int, ...] = (700, 600, 900)
    """Each stage's steps. The first stage has one layer."""
    width: int = 128
    lr: float = 1e-3
    stages: Sequence[mp.Stage] = field(init=False)

    def __post_init__(self) -> None:
        if not self.lengths or min(self.lengths) < 1:
            raise ValueError(f"lengths must be steps above 0, not {list(self.lengths)}.")
        base = charlm.CharLM(self.text, self.encoding, width=self.width, lr=self.lr)
        stages = []
        for index, steps in enumerate(self.lengths):
            # A new optimizer needs a short warm-up, and only the last stage lets the rate fall.
            task = replace(base, layers=2**index, warmup_steps=30 if index else base.warmup_steps)
            if index < len(self.lengths) - 1:
                task = replace(task, final_lr_ratio=1.0)
            stages.append(mp.Stage(task, steps, grow=stack, keep_data=True))
        object.__setattr__(self, "stages", tuple(stages))


experiment = mp.Experiment(
    GrowingCharLM(),
    clip_norm=1.0,
    save=mp.Every(steps=100),
    keep=mp.Keep(last=3, best=1, metric="eval_dev/loss"),
    decode=mp.Decoding(samples=2),
)
