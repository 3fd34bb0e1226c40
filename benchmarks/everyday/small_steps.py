"""Steps so small that the loop's own time shows: under each host, and in Milepost's Trainer."""

import logging
import warnings
from functools import partial

from benchmarks import measuring, stepping
from benchmarks.everyday import programs
from benchmarks.measuring import Samples, alternating, milliseconds
from benchmarks.settings import Settings

_HOSTS = {"Transformers": programs.under_transformers, "Lightning": programs.under_lightning}


def measure(settings: Settings, samples: Samples) -> None:
    """Times a host's whole training with two saves, and the Trainer's step beside a bare loop's."""
    size, folder = settings.size, settings.folder / "small"
    steps = size.host_steps
    logging.disable(logging.WARNING)
    for host, train in _HOSTS.items():
        for turn, name in enumerate(alternating(["milepost", "stock"], size.repeats + 1)):
            run = partial(train, folder, name == "milepost", 64, steps, steps // 2, lambda _: None)
            with warnings.catch_warnings(action="ignore"):
                taken = milliseconds(run)
            if turn >= 2:  # The first of each also imports its libraries.
                samples.add(f"small steps under {host}, ms", name, taken)
            measuring.remove(folder)
    logging.disable(logging.NOTSET)
    for name, step in stepping.in_turns(stepping.TinyMLP(), settings, size.steps, size.repeats * 5):
        samples.add("step, µs", name, step * 1e3)
