"""The targets. Each is a ratio of medians within one run."""

from typing import NamedTuple

from benchmarks.measuring import Samples
from benchmarks.registry import PEERS, PEERS_RESTORING


class Target(NamedTuple):
    """A limit on the ratio of the subject's median to its rivals', for one figure."""

    figure: str
    subject: str
    rivals: tuple[str, ...]
    """The best of these counts."""
    limit: float
    least: float | None = None
    """Where too low a ratio is a miss as well."""


class Verdict(NamedTuple):
    """A target with its measured values, against the best rival."""

    figure: str
    subject: str
    value: float
    rival: str
    rival_value: float
    ratio: float
    limit: float
    least: float | None
    holds: bool


_NEAR = 1.2
"""How far behind its rival any everyday interface may be."""

TARGETS = [
    Target("LoRA: written, MB", "milepost", ("peft and torch.save",), 1.1),
    Target("LoRA: durable, ms", "milepost", ("a full save",), 0.3),
    Target("LoRA: CPU time, ms", "milepost", ("a full save",), 0.3),
    Target("LoRA: disk held, MB", "10 checkpoints", ("1 checkpoint",), 2.2),
    Target("full save: durable, ms", "milepost", ("floor",), 1.1),
    Target("full save: CPU time, ms", "milepost", ("floor",), 1.1),
    Target("full save: durable, ms", "a tenth of the memory", ("milepost",), 1.2),
    Target("extra memory, MB", "saving in a tenth", ("allowance for a tenth",), 1),
    Target("wall time lost, %", "Every(overhead=)", ("asked for",), 1.5, least=0.5),
    # On a noisier run than this, landing in that band would be luck.
    Target("wall time lost, %", "its standard error", ("asked for",), 0.25),
    Target("Transformers: added by a save, ms", "milepost", ("stock",), 0.25),
    Target("Transformers: added by a save, ms", "milepost", ("floor",), 1.1),
    Target("Lightning: added by a save, ms", "milepost", ("stock",), 0.25),
    Target("Transformers: a LoRA run's folder, MB", "milepost", ("stock",), 1.1),
    Target("added to a busy loop, ms", "milepost-none", PEERS, 1),
    Target("blocked without overlap, ms", "milepost-none", ("floor",), 1.2),
    Target("extra memory, MB", "saving", ("allowance for saving",), 1),
    Target("extra memory, MB", "resuming", ("allowance for restoring",), 1),
    Target("extra memory, MB", "a reader's restore", ("allowance for restoring",), 1),
    Target("step, µs", "Trainer", ("bare",), 1.07),
    Target("small steps under Transformers, ms", "milepost", ("stock",), 1.08),
    Target("small steps under Lightning, ms", "milepost", ("stock",), 1.08),
    Target("own loop's step, µs", "Checkpointer", ("no exactness",), 1.03),
    Target("own loop's step, µs", "Checkpointer", ("saves alone",), 1.03),
    Target("own loop's step over tensors, µs", "Checkpointer", ("no exactness",), 1.03),
    Target("own loop's step over a Python dataset, µs", "Checkpointer", ("no exactness",), 1.03),
    Target("own loop's save: blocked, ms", "Checkpointer", ("saves alone",), 1.05),
    Target("a sample of tensors, µs", "Loader", ("DataLoader",), 0.25),
    Target("a sample of a datasets table, µs", "Loader", ("DataLoader",), 0.9),
    Target("a sample of a Python dataset, µs", "Loader", ("DataLoader",), 1.3),
    Target("a sample of a stream, µs", "Loader", ("DataLoader",), 1.5),
    Target("a sample of a shuffled datasets stream, µs", "Loader", ("DataLoader",), 1.1),
    *(
        Target(f"a sample of {kind}, µs", "Loader", ("DataLoader",), _NEAR)
        for kind in (
            *("a Python dataset, by 640", "a Python dataset, by 8", "a token file", "images"),
            *("images, with two workers", "a stream, by 640"),
        )
    ),
    *(
        Target(f"{work}, ms", "milepost", ("by hand",), _NEAR)
        for work in (
            *("export", "fork", "report", "tune", "a restart of a loop"),
            *("from a small save to its score", "from a large save to its score"),
        )
    ),
    Target("a restart of a loop, ms", "an experiment", ("by hand",), _NEAR),
    Target("a restart of Transformers, ms", "milepost", ("stock",), _NEAR),
    Target("a restart of Lightning, ms", "milepost", ("stock",), _NEAR),
    Target("two ranks: durable, ms", "milepost", ("dcp",), _NEAR),
    Target("two ranks: cold restore, ms", "milepost", ("dcp",), _NEAR),
    Target("to a bucket, ms", "milepost", ("rclone",), _NEAR),
    Target("to a bucket, ms", "a mirror", ("rclone",), _NEAR),
    Target("from a bucket, ms", "milepost", ("rclone",), _NEAR),
    Target("save by bytes, ms", "10×", ("1×",), 12),
    Target("restore by bytes, ms", "10×", ("1×",), 12),
    Target("save by tensors, ms", "10×", ("1×",), 12),
    Target("restore by tensors, ms", "10×", ("1×",), 12),
    Target("open and resume by number kept, ms", "10×", ("1×",), 12),
    Target("save by number kept, ms", "10×", ("1×",), 1.1),  # No growth, give or take the noise.
    Target("mirrored save by number kept, ms", "10×", ("1×",), 1.2),
    Target("command, ms", "milepost --help", ("import torch",), 0.25),
    Target("command, ms", "milepost status", ("import torch",), 0.25),
    Target("inspect, ms", "milepost", ("by hand",), 0.2),
    Target("verify, ms", "milepost", ("by hand",), 1.5),
    Target("diff of equals, ms", "milepost", ("by hand",), 1),
    Target("convert, ms", "milepost", ("by hand",), 1),
    Target("average, ms", "milepost", ("by hand",), 1),
    Target("to the end of the first step, ms", "milepost run", ("bare script",), 1.8),
    Target("GPU: added by a save, ms", "milepost", PEERS, 0.25),
    Target("GPU: added by a save, ms", "milepost", ("allowance on an H100",), 1),
    Target("GPU: added by a save, ms", "milepost, no spare memory", PEERS, 1),
    Target("GPU: cold restore, ms", "milepost", PEERS_RESTORING, 0.8),
    Target("GPU: a step of ResNet-50, ms", "Trainer", ("bare",), 1.02),
    Target("GPU: a step of GPT-2 small, ms", "Trainer", ("bare",), 1.02),
]


def judge(samples: Samples) -> list[Verdict]:
    """Returns a verdict on each target whose subject, and one rival at least, were run."""
    verdicts = []
    for figure, subject, rivals, limit, least in TARGETS:
        value = samples.median(figure, subject)
        field = [(x, name) for name in rivals if (x := samples.median(figure, name)) is not None]
        if value is not None and field:
            best, rival = min(field)
            ratio = value / best
            holds = value <= limit * best and (least is None or value >= least * best)
            verdicts.append(
                Verdict(figure, subject, value, rival, best, ratio, limit, least, holds)
            )
    return verdicts
