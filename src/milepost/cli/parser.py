"""Defines the commands and their options, and parses a command line.

Where a command takes an experiment, any other `--dotted.key VALUE` overrides one of its parameters.
This module imports nothing slow, so that `--help` is quick.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from milepost.errors import UsageError, suggest
from milepost.scrubbing import quoted

_EXPERIMENT = (
    "your file.py, which defines `experiment`; file.py:name or module:name; "
    "or a built-in one: charlm, charlm-grow or punctuator"
)
_RUN_DIR = "the run's directory: a path, or a URL such as s3://bucket/run"
_CHECKPOINT = "a checkpoint; or a run or a directory of checkpoints, for its newest"
_FIRST_STEPS = (
    "A run is the directory that holds one training's checkpoints, logs and scores. "
    "To try one: milepost run charlm runs/first. For a command's options: milepost COMMAND --help."
)
_KEEP_RULES: dict[str, tuple[type, str, str]] = {
    "last": (int, "N", "keep the newest N checkpoints"),
    "every_steps": (int, "N", "also keep the first at or after each multiple of N steps"),
    "every_hours": (float, "HOURS", "also keep one for every so many hours"),
    "best": (int, "N", "also keep the N with the best scores"),
    "metric": (str, "NAME", "the score that says which are best, such as eval_dev/loss"),
    "mode": (str, "min|max", "whether a lower or a higher score is better"),
    "unscored": (int, "N", "also keep up to N that still wait for a score"),
    "resumable": (int, "N", "keep the optimizer's state only in the newest N"),
}
_OVERRIDES = (
    "Any of the experiment's parameters can be set by its name, as in --steps 100 or "
    "--task.width 512. "
    "`milepost show EXPERIMENT` lists them."
)
_REFUSED = re.compile(
    r"(?<=unrecognized arguments: )(?P<stray>.+)|(?<= value: ).+|(?<=choice: ).+(?= \(choose)", re.S
)


class _Parser(argparse.ArgumentParser):
    """Lists its own flags, and raises `UsageError` where argparse would exit."""

    def __init__(self, **settings: Any) -> None:
        self.flags: list[str] = []
        super().__init__(allow_abbrev=False, **settings)

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        self.flags += [name for name in names if name.startswith("--")]
        return super().add_argument(*names, **settings)

    def error(self, message: str) -> NoReturn:
        # argparse repeats what it refuses, which may be a password in the wrong place.
        if refused := _REFUSED.search(message):
            words = refused[0].split(" ") if refused["stray"] else [refused[0].strip("'\"")]
            shown = " ".join(map(quoted, words))
            message = f"{message[: refused.start()]}{shown}{message[refused.end() :]}"
        raise UsageError(f"{message}. See `{self.prog} --help`.")


_AddCommand = Callable[..., _Parser]
"""Adds a command, given its name, its module in `cli.commands` and its help."""


def build() -> tuple[_Parser, dict[str, _Parser]]:
    """Returns the parser of the whole command line, and each command's own parser by name."""
    root = _Parser(
        prog="milepost",
        description="PyTorch training that is built around its checkpoints.",
        epilog=_FIRST_STEPS,
    )
    choices = root.add_subparsers(dest="command", metavar="COMMAND", required=True)
    commands: dict[str, _Parser] = {}

    def command(name: str, module: str, text: str, *, overrides: bool = False) -> _Parser:
        epilog = _OVERRIDES if overrides else None
        parser = commands[name] = choices.add_parser(
            name, help=text, description=text, epilog=epilog
        )
        parser.set_defaults(module=module)
        if overrides:
            parser.add_argument(
                "--params",
                metavar="FILE",
                help="read parameters from a YAML file, or from a run's params.txt",
            )
        return parser

    _add_training(command)
    _add_scoring(command)
    _add_export(command)
    _add_show_and_check(command)
    _add_tune(command)
    _add_monitoring(command)
    _add_checkpoint_tools(command)
    return root, commands


_ANY_COMMAND = (
    "`milepost run -- COMMAND` runs any script that uses the Trainer of Transformers or Lightning, "
    "and makes that resumable."
)


def _add_training(command: _AddCommand) -> None:
    for name, text in (
        ("run", "Train, and score the checkpoints as they appear. The same command resumes."),
        ("train", "Only train, with no process beside it to score. Use this under torchrun."),
    ):
        parser = command(name, "experiments", text, overrides=True)
        if name == "run":
            parser.epilog = f"{_ANY_COMMAND} {parser.epilog}"
        parser.add_argument("experiment", metavar="EXPERIMENT", help=_EXPERIMENT)
        parser.add_argument("run_dir", metavar="RUN_DIR", help=_RUN_DIR)
        parser.add_argument(
            "--allow-change",
            action="append",
            default=[],
            metavar="KEY",
            help="resume although this has changed: a parameter such as task.lr, or optimizer, "
            "schedule, data or code; may be repeated",
        )
        if name == "run":
            _add_job_options(parser)


def _add_job_options(parser: _Parser) -> None:
    parser.add_argument(
        "--jobs",
        help="which processes to start, with commas between: trainer, eval_SPLIT (scores), "
        "decoder_SPLIT (writes samples) and controller (describes the model); default: all",
    )
    parser.add_argument(
        "--restarts",
        type=int,
        default=0,
        metavar="N",
        help="start a crashed, killed or stalled job again, up to N times (default: 0)",
    )


def _add_scoring(command: _AddCommand) -> None:
    for name, text in (
        ("eval", "Score a run's checkpoints as they appear."),
        ("decode", "Write the model's outputs for a run's checkpoints as they appear."),
    ):
        parser = command(name, "runs", text, overrides=True)
        _add_run_and_experiment(parser)
        parser.add_argument("--split", default="dev", help="the data to use (default: dev)")
        parser.add_argument(
            "--all",
            action="store_true",
            help="take every checkpoint, oldest first, and not only the newest",
        )
        parser.add_argument(
            "--checkpoint", help="take only this one: newest, best, a step, or a path"
        )
        parser.add_argument(
            "--once", action="store_true", help="exit without waiting for more checkpoints"
        )
        parser.add_argument(
            "--strict", action="store_true", help="fail if there is no new checkpoint"
        )
        parser.add_argument(
            "--timeout",
            type=float,
            metavar="SECONDS",
            help="fail after this long without a checkpoint",
        )


def _add_export(command: _AddCommand) -> None:
    parser = command(
        "export", "runs", "Write a checkpoint's model to files for inference.", overrides=True
    )
    _add_run_and_experiment(parser)
    parser.add_argument(
        "--checkpoint", default="newest", help="newest (the default), best, a step, or a path"
    )
    parser.add_argument(
        "--signatures",
        metavar="NAMES",
        help="which of the task's signatures (its entry points) to export, with commas "
        "between; default: all",
    )
    formats = (
        "with commas between: weights (safetensors), portable (torch.export), accel (the same with "
        "fixed shapes, in bfloat16), onnx, and pretrained (for from_pretrained); default: all but "
        "pretrained"
    )
    parser.add_argument("--formats", help=formats)
    parser.add_argument("--output", metavar="FOLDER", help="default: RUN_DIR/inference_graphs")


def _add_show_and_check(command: _AddCommand) -> None:
    parser = command(
        "show",
        "experiments",
        "Print an experiment's parameters, and the sizes of its model's weights.",
        overrides=True,
    )
    parser.add_argument("experiment", metavar="EXPERIMENT", help=_EXPERIMENT)

    parser = command(
        "check",
        "experiments",
        "Test in short runs that an experiment, or a command after --, resumes exactly.",
        overrides=True,
    )
    parser.add_argument("experiment", metavar="EXPERIMENT", nargs="?", help=_EXPERIMENT)
    parser.add_argument(
        "--length", type=int, default=8, help="how many steps to compare (default: 8)"
    )


def _add_tune(command: _AddCommand) -> None:
    parser = command(
        "tune",
        "studies",
        "Search for the best parameters, in a study of many runs. The same command resumes.",
        overrides=True,
    )
    parser.add_argument("experiment", metavar="EXPERIMENT", help=_EXPERIMENT)
    parser.add_argument(
        "study_dir",
        metavar="STUDY_DIR",
        help="a path or a URL; to run trials in parallel, give the same command several times",
    )
    parser.add_argument(
        "--trials",
        type=int,
        required=True,
        metavar="N",
        help="how many runs, or trials, the study has in all",
    )
    parser.add_argument(
        "--search",
        action="extend",
        nargs="+",
        required=True,
        metavar="KEY=VALUES",
        help="a parameter and its values, such as task.lr=log:1e-4:1e-2. VALUES is float:LOW:HIGH, "
        "log:LOW:HIGH, int:LOW:HIGH[:STEP], logint:LOW:HIGH or choice:A,B",
    )
    parser.add_argument(
        "--metric",
        help="the score that ranks the trials, such as accuracy (default: keep.metric, or loss)",
    )
    parser.add_argument(
        "--mode", choices=("min", "max"), help="whether a lower or a higher score is better"
    )
    parser.add_argument(
        "--storage", metavar="URL", help="a database for Optuna, in place of a file in STUDY_DIR"
    )
    parser.add_argument(
        "--prune-after",
        type=int,
        metavar="STEP",
        help="from this step on, stop trials that score worse than the median (default: a quarter "
        "of the steps)",
    )
    parser.add_argument("--no-prune", action="store_true", help="run every trial to its end")
    parser.add_argument("--skip-failed", action="store_true", help="continue when a trial crashes")


def _add_monitoring(command: _AddCommand) -> None:
    parser = command("status", "monitoring", "Say how a run or a study is doing.")
    parser.add_argument("path", metavar="RUN", help="a run, a study or a directory of checkpoints")
    parser.add_argument("--json", action="store_true", help="print JSON, for programs to read")
    parser.add_argument("--watch", action="store_true", help="keep updating until it has finished")

    parser = command(
        "report", "monitoring", "Chart a run, several runs or a study in an HTML file."
    )
    parser.add_argument(
        "paths",
        metavar="RUN",
        nargs="+",
        help="a run, a directory of checkpoints or a study; several runs share the same axes",
    )
    parser.add_argument(
        "--output",
        metavar="FILE",
        help="default: RUN/report.html, or ./comparison.html for several runs",
    )


def _add_checkpoint_tools(command: _AddCommand) -> None:
    parser = command(
        "verify", "checkpoints", "Check every byte of the checkpoints, and name each damaged file."
    )
    parser.add_argument("path", metavar="PATH", help="a checkpoint, a directory of them, or a run")

    parser = command(
        "diff", "checkpoints", "Say how two checkpoints differ, or at which step two runs begin to."
    )
    parser.add_argument("first", metavar="A", help=_CHECKPOINT)
    parser.add_argument("second", metavar="B", help="the one to compare it with")

    parser = command("inspect", "checkpoints", "List the tensors and other values in a checkpoint.")
    parser.add_argument("path", metavar="CHECKPOINT", help=_CHECKPOINT)

    parser = command(
        "fork",
        "runs",
        "Make a new run that continues from a checkpoint of a run or a directory.",
        overrides=True,
    )
    _add_run_and_experiment(parser)
    parser.add_argument("new_run_dir", metavar="NEW_RUN_DIR", help="where to put the new run")
    parser.add_argument(
        "--checkpoint", default="newest", help="newest (the default), best or a step"
    )
    parser.add_argument(
        "--skip", metavar="FIRST-LAST", help="leave out the data of these steps, as of a loss spike"
    )

    parser = command(
        "average", "checkpoints", "Average the weights of the newest checkpoints into a new one."
    )
    parser.add_argument("path", metavar="RUN", help="a run or a directory of checkpoints")
    parser.add_argument("directory", metavar="DIRECTORY", help="a new directory, for the result")
    parser.add_argument(
        "--last", type=int, required=True, metavar="N", help="how many checkpoints to average"
    )

    parser = command(
        "prune",
        "checkpoints",
        "List the checkpoints that stricter rules wouldn't keep. --yes deletes them.",
    )
    parser.epilog = "A rule that you leave out stays as the run has it."
    parser.add_argument("path", metavar="RUN", help="a run or a directory of checkpoints")
    for name, (kind, metavar, text) in _KEEP_RULES.items():
        parser.add_argument(f"--keep.{name}", type=kind, metavar=metavar, help=text)
    parser.add_argument(
        "--yes", action="store_true", help="delete them; without this, nothing is changed"
    )

    parser = command(
        "convert",
        "checkpoints",
        "Convert another tool's checkpoint into one that Milepost can resume.",
    )
    parser.add_argument(
        "source", metavar="SOURCE", help="that tool's file or folder: a path or a URL"
    )
    parser.add_argument(
        "directory",
        metavar="DIRECTORY",
        help="where to put it: RUN_DIR/train for an experiment, or a Checkpointer's directory",
    )
    parser.add_argument(
        "--step",
        type=int,
        metavar="N",
        help="the step that it was saved at (default: what SOURCE says)",
    )
    parser.add_argument(
        "--same-order",
        action="store_true",
        help="confirm that your optimizer lists its parameters in the same order as SOURCE's, "
        "where their names aren't saved",
    )


def _add_run_and_experiment(parser: _Parser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help=_RUN_DIR)
    parser.add_argument(
        "--experiment",
        help="the experiment to use, if its code has moved or RUN_DIR is new (default: the run's)",
    )


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Returns a command line's options, or raises `UsageError`.

    Beside the command's own options, the result has `command`, its `module` in `cli.commands`, its
    `flags`, and the `overrides`, which map each other flag's key to its text or to None.
    """
    root, commands = build()
    name = arguments[0] if arguments else "--help"
    if name not in commands:
        if not name.startswith("-"):
            raise UsageError(
                f"There is no command {name}.{suggest(name, commands)} See `milepost --help`."
            )
        return root.parse_args(arguments or ["--help"])
    if list(arguments[:2]) == ["run", "--"]:
        return argparse.Namespace(command="run", module="programs", program=list(arguments[2:]))
    end = arguments.index("--") if name == "check" and "--" in arguments else len(arguments)
    known, overrides = _split(arguments[1:end], commands[name].flags)
    options = root.parse_args([name, *known])
    options.program = list(arguments[end + 1 :])
    options.overrides, options.flags = overrides, commands[name].flags
    return options


def _split(arguments: Sequence[str], flags: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Separates the command's own arguments from the overrides. A missing value is None."""
    known: list[str] = []
    overrides: dict[str, Any] = {}
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        flag, equals, value = argument.partition("=")
        if argument == "--":
            return [*known, argument, *rest], overrides
        if not flag.startswith("--") or flag in flags:
            known.append(argument)
        elif "--params" not in flags:
            raise UsageError(f"There is no option {flag}.{suggest(flag, flags)}")
        elif flag[2:] in overrides:
            raise UsageError(f"{flag} is given twice.")
        elif equals or (rest and not rest[0].startswith("--")):
            overrides[flag[2:]] = value if equals else rest.pop(0)
        else:
            overrides[flag[2:]] = None
    return known, overrides
