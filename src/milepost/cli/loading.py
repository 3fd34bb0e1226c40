"""Loads the experiment that a command line describes, with its overrides applied.

A later source of parameters wins over an earlier one: the experiment's code, the overrides that the
run has recorded, the file of `--params`, and then the flags.
"""

import argparse
import contextlib
import dataclasses
import difflib
import os

from milepost.errors import UsageError
from milepost.experiment.config import params, provenance, run_record, secrets
from milepost.experiment.config.params_file import Unquoted, read_params
from milepost.experiment.experiment import Experiment
from milepost.log import Logger
from milepost.run.directory import RunDirectory
from milepost.runtime.check_orders import orders

logger = Logger(__name__)


def is_rank_0() -> bool:
    """Whether this process is alone or is rank 0. It is known before any process group is up."""
    return os.environ.get("RANK", "0") == "0"


def overridden_keys(options: argparse.Namespace) -> set[str]:
    """Returns the parameters that flags set, with underscores where a flag had hyphens."""
    return {key.replace("-", "_") for key in options.overrides}


def check_spelling(options: argparse.Namespace) -> None:
    """Raises `UsageError` for a misspelt option, before anything slow is imported or waited for."""
    fields = [field.name for field in dataclasses.fields(Experiment)]
    flags = [flag.removeprefix("--") for flag in options.flags]
    for key in options.overrides:
        nearest = difflib.get_close_matches(key.partition(".")[0], fields + flags, n=1, cutoff=0.7)
        if nearest and nearest[0] in flags:
            raise UsageError(f"There is no option --{key}. Did you mean --{nearest[0]}?")


def named_experiment(options: argparse.Namespace, run: RunDirectory | None = None) -> Experiment:
    """Loads the experiment that the command line names, or else the one that `run` has recorded."""
    check_spelling(options)
    record = run.read_record() if run else None
    if record and options.command in ("run", "train") and is_rank_0():
        again = overridden_keys(options)
        recorded = run_record.recorded_overrides(record)
        run_record.log_overrides({k: v for k, v in recorded.items() if k not in again})
    if run:
        experiment = run_record.load_experiment(run, options.experiment)
    else:
        experiment = provenance.load(provenance.parse_name(options.experiment))
    return secrets.require_secrets(_apply_overrides(experiment, options), record)


def experiment_to_train(options: argparse.Namespace, run: RunDirectory) -> Experiment:
    """Loads the experiment for `run` and `train`. The working directory may change.

    Only the experiment says where its mirror is. If the mirror is ahead of `run`, the experiment is
    loaded again, with the overrides that are recorded there.
    """
    experiment, here = named_experiment(options, run), os.getcwd()
    _enter_recorded_directory(options, experiment, run)
    if experiment.mirror and not orders():
        from milepost.run.mirrored_run import run_to_resume

        if (ahead := run_to_resume(run, experiment.mirror)) is not run:
            with contextlib.chdir(here):  # The command line's own paths hold there.
                return named_experiment(options, ahead)
    return experiment


def _enter_recorded_directory(
    options: argparse.Namespace, experiment: Experiment, run: RunDirectory
) -> None:
    """Changes to where the run was trained, if a parameter is a path that is only valid there.

    A path in an override that isn't given again counts even if it leads somewhere from here too.
    """
    record, now = run.read_record() or {}, params.flatten(experiment)
    recorded = record.get("overrides", {}).keys() - overridden_keys(options)
    for key, value in record.get("params", {}).items():
        for path in value if isinstance(value, list) else [value]:
            there = run_record.from_recorded_cwd(path, record)
            is_meant = key in recorded and there != path and os.path.exists(there)
            is_meant = is_meant or run_record.exists_only_from_recorded_cwd(path, record)
            if is_meant and now.get(key) == value:
                logger.info("Working in %s, where %s is.", record["working_directory"], key)
                return os.chdir(record["working_directory"])
    return None


def experiment_of_run(options: argparse.Namespace, run: RunDirectory) -> Experiment:
    """Loads a run's own experiment from where it was trained, so that its relative paths hold.

    Resolve any path from the command line before this, since the working directory may change.
    """
    check_spelling(options)
    here, trained_in = os.getcwd(), (run.read_record() or {}).get("working_directory")
    if options.experiment or not trained_in or not os.path.isdir(trained_in):
        return named_experiment(options, run)
    os.chdir(trained_in)
    experiment = run_record.load_experiment(run)
    if options.params or options.overrides:
        os.chdir(here)
        experiment = _apply_overrides(experiment, options)
        os.chdir(trained_in)
    return secrets.require_secrets(experiment, run.read_record())


def experiment_name(run: RunDirectory) -> str:
    """Returns what to type for the run's experiment, or a placeholder if a script built it."""
    source = (run.read_record() or {}).get("source") or {}
    code = source["code"] if source.keys() == {"code"} else {}
    if place := code.get("file") or code.get("module"):
        return f"{place}:{code['name']}"
    return str(source.get("built_in", "EXPERIMENT"))


def _apply_overrides(experiment: Experiment, options: argparse.Namespace) -> Experiment:
    if options.params:
        experiment = provenance.with_overrides(
            experiment, read_params(options.params), options.params
        )
    current = params.flatten(experiment)
    words: dict[str, str] = {}
    for key, value in options.overrides.items():
        known = key.replace("-", "_")
        if value is None and known in current and not isinstance(current[known], bool):
            raise UsageError(f"--{key} needs a value.")
        # An unset shell variable gives an empty value, which mustn't be read as None, the default.
        words[key] = Unquoted("true") if value is None else Unquoted(value) if value else ""
    return provenance.with_overrides(experiment, secrets.fill_from_environment(words))
