"""How long `charlm-grow` takes to reach `charlm`'s dev loss: python -m benchmarks.time_to_loss TEXT

The two take turns in one process, so that a noisy machine slows both alike. Scoring isn't timed.
"""

import argparse
import dataclasses
import tempfile
import time
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import torch

import milepost as mp
from milepost.recipes import charlm, charlm_grow

TURN_STEPS = 20
SCORE_STEPS = 100


class Point(NamedTuple):
    """A run's progress: its seconds of training so far, and its dev loss if it was scored here."""

    step: int
    seconds: float
    loss: float | None


def turns(experiment: mp.Experiment, run: Path, *, scored_throughout: bool) -> Iterator[Point]:
    """Trains a few steps at a time, and yields the progress after each turn."""
    seconds = 0.0
    with mp.Trainer(experiment, run) as trainer:
        while trainer.step < experiment.steps:
            started = time.perf_counter()
            trainer.train(TURN_STEPS)
            seconds += time.perf_counter() - started
            is_due = scored_throughout and trainer.is_last_stage and trainer.step % SCORE_STEPS == 0
            is_due |= trainer.step == experiment.steps
            loss = trainer.evaluate()["validation_loss"] if is_due else None
            yield Point(trainer.step, seconds, loss)


def main() -> None:
    """Trains both recipes, and prints the growing one's loss and time against the other's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    fixed, growing = (
        dataclasses.replace(
            experiment,
            task=dataclasses.replace(experiment.task, text=options.text),
            seed=options.seed,
            keep=mp.Keep(last=1),
        )
        for experiment in (charlm.experiment, charlm_grow.experiment)
    )
    with tempfile.TemporaryDirectory() as folder:
        pairs = list(
            zip_longest(
                turns(fixed, Path(folder, "fixed"), scored_throughout=False),
                turns(growing, Path(folder, "growing"), scored_throughout=True),
            )
        )
    target = [point for point, _ in pairs if point][-1]
    print(f"charlm: {target.loss:.4f} at step {target.step}, after {target.seconds:.1f} s")
    for point in (point for _, point in pairs if point and point.loss is not None):
        mark = ", reached" if point.loss <= target.loss else ""
        ratio = point.seconds / target.seconds
        print(f"charlm-grow: {point.loss:.4f} at step {point.step}, {ratio:.2f}× the time{mark}")


if __name__ == "__main__":
    main()
