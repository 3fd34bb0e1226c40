"""`milepost report`. It imports neither torch nor the user's code."""

import argparse

from milepost.cli.terminal import printable
from milepost.cli.views.summary import decoded_rows
from milepost.errors import import_extra, require
from milepost.run import scores
from milepost.run.directory import RunDirectory, RunRecord
from milepost.run.history import read_history
from milepost.run.status import collecting_errors, describe_run
from milepost.storage import locate
from milepost.tuning.directory import StudyDirectory

_SAMPLES = 6


def report(options: argparse.Namespace) -> None:
    run = RunDirectory(options.path)
    study = StudyDirectory(run.root)
    require(
        not study.record_file.exists(),
        f"{study} is a study. Name one of its trials, such as {study.run(0)}.",
    )
    output = locate(options.output) if options.output else run.root / "report.html"
    # The suffix is required so that a mistyped path can't replace one of the run's own files.
    require(output.name.lower().endswith((".html", ".htm")), f"{output} must end in .html.")
    facts = describe_run(run)
    import_extra("matplotlib", "report")
    import_extra("jinja2", "report")
    from milepost.cli.views.report_page import Samples, page

    problems = facts["problems"]
    record: RunRecord = {}
    samples: Samples = {}
    with collecting_errors(problems):
        record = run.read_record() or {}
    for job in run.sidecar_names():
        with collecting_errors(problems):
            for step in scores.scored_steps(run.sidecar(job))[-1:]:
                samples[job] = step, decoded_rows(run, job, step, _SAMPLES)
    history = read_history(run, facts["checkpoints"], problems)
    output.parent.make_folder()
    output.write_text(page(run.root.name, facts, history, samples, record))
    print(printable(f"Wrote {output}."))
