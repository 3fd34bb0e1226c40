"""Several runs side by side: what to call them, which curves are alike, and where they differ."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from milepost.checkpoint import DirectoryView, Mode, best_step
from milepost.errors import require
from milepost.run.directory import RunDirectory
from milepost.run.reading.plain_status import describe_plain, is_plain
from milepost.run.reading.run_history import TRAINING, Curve, RunReport, read_report
from milepost.run.reading.run_status import collecting_errors, describe_run
from milepost.storage import Location

_HELD_OUT = re.compile(r"(eval|val|valid|validation|dev|test)[_/](?!.*(runtime|per_second)$)")


class Series(NamedTuple):
    """Curves that mean the same in every run, and so may share axes."""

    name: str
    """As `keep.metric` would name it: `eval_dev/loss`, or `loss` for the training's own."""
    source: Literal["job", "log", "checkpoints"]
    """A follower, the training log, or the scores that were given to `save`."""

    @property
    def is_score(self) -> bool:
        """Other libraries' trainers put their evaluations in the training log."""
        return self.source != "log" or bool(_HELD_OUT.match(self.name))


class Point(NamedTuple):
    """One value of a curve."""

    step: int
    value: float


@dataclass(frozen=True)
class ComparedRun:
    """One of the runs in a comparison, with the short name that it is shown under."""

    label: str
    report: RunReport
    curves: dict[Series, Curve]
    modes: dict[str, Mode]
    """Which way is better, for the metric that ranks its checkpoints."""

    @property
    def has_only_kept_scores(self) -> bool:
        """In a plain directory, a follower's score is deleted with its checkpoint."""
        is_followed = any(series.source == "job" for series in self.curves)
        return is_followed and self.report.facts["kind"] == "checkpoints"


def report_of(place: Location) -> RunReport:
    """Returns the report of an experiment's run, or of a plain directory of checkpoints."""
    run = RunDirectory(place)
    return read_report(run, describe_plain(place) if is_plain(place) else describe_run(run))


def compare_runs(places: Sequence[Location]) -> list[ComparedRun]:
    """Reads these runs or plain directories. Raises UsageError if one is given twice."""
    paths = [str(place) for place in places]
    for path in paths:
        require(paths.count(path) == 1, f"{path} is given twice. Name each run once.")
    runs = list(map(read_compared, places, short_names(paths)))
    for series in {series for run in runs for series in run.curves}:
        holders = [run for run in runs if series in run.curves]
        if all(_repeats_log(run, series) for run in holders):
            for run in holders:
                del run.curves[series]
    return runs


def _repeats_log(run: ComparedRun, series: Series) -> bool:
    """Whether the checkpoints' scores are only a few points of a curve that the log has."""
    logged, saved = run.curves.get(Series(series.name, "log")), run.curves[series]
    if series.source != "checkpoints" or not logged:
        return False
    shared = saved.keys() & logged.keys()
    return bool(shared) and all(repr(saved[step]) == repr(logged[step]) for step in shared)


def read_compared(place: Location, label: str) -> ComparedRun:
    """Reads one run or plain directory, and sorts its curves by the series that they belong to."""
    report, modes = report_of(place), dict[str, Mode]()
    is_run = report.facts["kind"] == "run"
    with collecting_errors(report.facts["problems"]):
        keep = DirectoryView(RunDirectory(place).train if is_run else place).keep()
        modes = {keep.metric: keep.mode} if keep and keep.metric else {}
    curves = {}
    for metric, sources in report.history.curves.items():
        for source, curve in sources.items():
            if source == TRAINING:
                curves[Series(metric, "log")] = curve
            elif is_run or source in report.facts["sidecars"]:
                curves[Series(f"{source}/{metric}", "job")] = curve
            else:
                curves[Series(metric, "checkpoints")] = curve
    return ComparedRun(label, report, curves, modes)


def short_names(paths: Sequence[str]) -> list[str]:
    """The shortest end of each path that no other ends in, such as `a/run` and `b/run`."""
    split = [path.split("/") for path in paths]

    def shortest(parts: list[str]) -> str:
        for length in range(1, len(parts)):
            if sum(other[-length:] == parts[-length:] for other in split) == 1:
                return "/".join(parts[-length:])
        return "/".join(parts)

    return [shortest(parts) for parts in split]


def mode_of(series: Series, runs: Sequence[ComparedRun]) -> Mode | None:
    """Which way is better. None where nothing says, or where the runs disagree."""
    modes = {run.modes[series.name] for run in runs if series.name in run.modes}
    if not modes and re.search(r"(^|[_/])loss$", series.name):
        return "min"
    return modes.pop() if len(modes) == 1 else None


def best_point(curve: Curve, mode: Mode) -> Point | None:
    """Returns the curve's best finite value with its step, or None if it has none."""
    step = best_step({at: value for at, value in curve.items() if math.isfinite(value)}, mode)
    return None if step is None else Point(step, curve[step])


def last_point(curve: Curve) -> Point:
    """Returns the value at the curve's highest step."""
    return Point(max(curve), curve[max(curve)])


def differing_params(
    records: Sequence[Mapping[str, Any]], show: Callable[[object], str]
) -> dict[str, list[str | None]]:
    """Each key that isn't shown alike for all, with None where a run has no such parameter."""
    keys = sorted({key for record in records for key in record})
    rows = {key: [show(one[key]) if key in one else None for one in records] for key in keys}
    return {key: row for key, row in rows.items() if len(set(row)) > 1}
