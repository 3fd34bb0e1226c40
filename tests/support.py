"""Ways to run Milepost and to compare what it leaves."""

import os
import subprocess
import sys
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import milepost as mp
from milepost.checkpoint.comparison import compare
from milepost.cli import main
from tests.ranks import fork_server, start_as_a_program

ROOT = Path(__file__).parent.parent


def train(experiment, run, steps=None, **options):
    """Each step's result."""
    results = []
    with mp.Trainer(experiment, run, hooks=[results.append], **options) as trainer:
        trainer.train(steps)
    return results


class Crash(Exception):
    pass


def train_until_crash(experiment, run, step):
    """Ends at `step` as a kill does, with nothing saved that wasn't due before."""

    def crash(result):
        if result.step == step:
            raise Crash

    try:
        with mp.Trainer(experiment, run, hooks=[crash]) as trainer:
            trainer.train()
    except Crash:
        return
    raise AssertionError(f"Step {step} never came.")


def saved(run):
    return mp.checkpoints(f"{run}/train")


def saved_steps(run):
    return [checkpoint.step for checkpoint in saved(run)]


def differences(first_run, second_run, ignore=()):
    """Between the newest checkpoints: weights, optimizers, data, generators and all."""
    first, second = saved(first_run)[-1], saved(second_run)[-1]
    assert first.step == second.step
    return [str(found) for found in compare(first, second) if found.part not in ignore]


def scalars(folder):
    """Each tag's (step, value) pairs, by TensorBoard's own reader."""
    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def score_in(file):
    lines = (line.split(": ") for line in Path(file).read_text().splitlines())
    return {name: float(value) for name, value in lines}


def command(*arguments):
    """Runs a command in this process, and returns its exit code."""
    return main([str(argument) for argument in arguments])


def spawn(*arguments, **options):
    """Starts the real `python -m milepost`. It takes seconds, so use `fork` where that will do."""
    line = [sys.executable, "-m", "milepost", *map(str, arguments)]
    return subprocess.Popen(line, **{"cwd": ROOT, "text": True, **options})


def fork(function, *arguments, **environment):
    """Starts a process that has Milepost loaded already. `function`'s result is its exit code."""
    settings = dict(os.environ) | {name: str(value) for name, value in environment.items()}
    process = fork_server().Process(target=_call, args=(function, arguments, settings))
    process.start()
    return process


def exit_code(process):
    process.join(240)
    if process.is_alive():
        process.kill()
        raise AssertionError("The process hangs.")
    return process.exitcode


def _call(function, arguments, environment):
    start_as_a_program(environment)
    sys.exit(function(*arguments))
