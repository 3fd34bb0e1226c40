"""The commands that show how runs and studies are doing: `status` and `report`.

They change nothing in a run, and import neither torch nor the user's code.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from milepost.cli.terminal import printable
from milepost.cli.views.status_text import run_text, study_text
from milepost.errors import import_extra, require
from milepost.run.directory import RunDirectory
from milepost.run.reading.plain_status import describe_plain, is_plain
from milepost.run.reading.run_status import RunFacts, bytes_counted_again, describe_run
from milepost.runtime import memory
from milepost.storage import Location, locate
from milepost.tuning.study_directory import StudyDirectory
from milepost.tuning.study_status import StudyFacts, describe_study

_LOG_SECONDS = 10.0
"""Off a terminal, how often a watch prints while no job's state changes."""

_Facts = RunFacts | StudyFacts


def status(options: argparse.Namespace) -> None:
    """Prints the state of a run, a study or a directory of checkpoints, once or until its end."""
    place = locate(options.path)
    facts = _describe(place)
    if not options.watch:
        print(json.dumps(facts, indent=1) if options.json else _text(facts))
        return
    with (
        _redrawing()
        if sys.stdout.isatty() and not options.json
        else _appending(options.json) as show
    ):
        while True:
            show(facts)
            if _is_over(facts):
                return
            time.sleep(max(1.0, 5 * place.poll_seconds))
            facts = _describe(place)


def _describe(place: Location) -> _Facts:
    if is_plain(place):
        return describe_plain(place)
    return describe_study(StudyDirectory(place)) or describe_run(RunDirectory(place))


def _text(facts: _Facts) -> str:
    if facts["kind"] == "study":
        return study_text(facts)
    return run_text(facts, bytes_counted_again(facts["checkpoints"]))


def _states(facts: _Facts) -> list[str]:
    parts = facts["trials"] if facts["kind"] == "study" else facts["jobs"].values()
    return [facts["state"], *(part["state"] for part in parts)]


def _is_over(facts: _Facts) -> bool:
    """Whether to stop watching. A run that has died or stopped may yet be started again."""
    return facts["state"] == "finished" and "running" not in _states(facts)


@contextmanager
def _appending(as_json: bool) -> Iterator[Callable[[_Facts], None]]:
    """Yields a function that prints each status after the one before, for a pipe or a file."""
    last_time, last_states = 0.0, list[str]()

    def show(facts: _Facts) -> None:
        nonlocal last_time, last_states
        if as_json:
            print(json.dumps(facts), flush=True)
        elif _states(facts) != last_states or time.monotonic() - last_time >= _LOG_SECONDS:
            last_time, last_states = time.monotonic(), _states(facts)
            print(f"--- {time.strftime('%H:%M:%S')}\n{_text(facts)}\n", flush=True)

    yield show


@contextmanager
def _redrawing() -> Iterator[Callable[[_Facts], None]]:
    """Yields a function that redraws the terminal's second screen. The last status is kept."""
    from rich.live import Live
    from rich.text import Text

    text = ""

    def show(facts: _Facts) -> None:
        nonlocal text
        text = _text(facts)
        live.update(Text.from_ansi(text, no_wrap=True, overflow="ellipsis"), refresh=True)

    try:
        with Live(screen=True, auto_refresh=False, redirect_stdout=False) as live:
            yield show
    finally:
        print(text)


def report(options: argparse.Namespace) -> None:
    """Writes an HTML page of charts for a run, several runs or a study."""
    places = [locate(path) for path in options.paths]
    default = places[0] / "report.html" if len(places) == 1 else locate("comparison.html")
    output = locate(options.output) if options.output else default
    # The suffix is required so that a mistyped path can't replace one of the run's own files.
    require(output.name.lower().endswith((".html", ".htm")), f"{output} must end in .html.")
    with memory.importing():
        import_extra("matplotlib", "report")
        import_extra("jinja2", "report")
        from milepost.cli.views.report_pages import page_of

    page = page_of(places)
    output.parent.make_folder()
    output.write_text(page)
    print(printable(f"Wrote {output}."))
