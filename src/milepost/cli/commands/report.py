"""`milepost report`. It imports neither torch nor the user's code."""

import argparse

from milepost.cli.terminal import printable
from milepost.errors import import_extra, require
from milepost.run.reading.run_comparison import compare_runs, report_of
from milepost.storage import Location, locate
from milepost.tuning.report import is_study, read_study_report
from milepost.tuning.study_directory import StudyDirectory


def report(options: argparse.Namespace) -> None:
    places = [locate(path) for path in options.paths]
    default = places[0] / "report.html" if len(places) == 1 else locate("comparison.html")
    output = locate(options.output) if options.output else default
    # The suffix is required so that a mistyped path can't replace one of the run's own files.
    require(output.name.lower().endswith((".html", ".htm")), f"{output} must end in .html.")
    import_extra("matplotlib", "report")
    import_extra("jinja2", "report")
    page = _page(places)
    output.parent.make_folder()
    output.write_text(page)
    print(printable(f"Wrote {output}."))


def _page(places: list[Location]) -> str:
    from milepost.cli.views.report import comparison_page, run_page, study_page

    for place in filter(is_study, places):
        require(
            len(places) == 1,
            f"{place} is a study, which has a report of its own. Give it alone, or name its "
            f"trials, such as {StudyDirectory(place).run(0)}.",
        )
        return study_page.page(read_study_report(StudyDirectory(place)))
    if len(places) == 1:
        return run_page.page(report_of(places[0]))
    return comparison_page.page(compare_runs(places))
