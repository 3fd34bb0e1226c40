"""`milepost show` and `milepost check`, which need an experiment but no run."""

import argparse

from milepost.cli.loading import named_experiment
from milepost.cli.views.progress import without_evaluation_lines
from milepost.experiment.config import params
from milepost.runtime.signals import exiting_on_signals


def show(options: argparse.Namespace) -> None:
    experiment = named_experiment(options)
    from milepost.launch.jobs import analyse

    listed = params.flatten(experiment)
    if listed.get("early_stop.window_epochs"):  # The default in steps then has no effect.
        del listed["early_stop.window"]
    print(params.to_text(listed))
    print(analyse(experiment)[0], end="")


def check(options: argparse.Namespace) -> int:
    with exiting_on_signals(), without_evaluation_lines():
        experiment = named_experiment(options)
        from milepost.check.verdict import check_experiment

        verdict = check_experiment(experiment, options.length)
    print(verdict.text)
    return 0 if verdict.matches else 1
