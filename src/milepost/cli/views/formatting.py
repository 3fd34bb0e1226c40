"""Formats tables, colour and figures as text. It uses no library, so `status` starts quickly."""

import os
import re
import sys
from collections.abc import Mapping, Sequence

from milepost.cli.terminal import printable

BOOKKEEPING_SCORES = ("total_samples", "examples/sec", "num_samples_in_batch")
"""These describe the scoring and not the model, so the views leave them out."""

_MOST_SCORES = 3
_MOST_CHARACTERS = 2000
_LINE_BREAK = re.compile(r"(?<! ) *+[\t\n\r]\s*")
_ANSI_CODES = {
    **dict.fromkeys(("running", "starting"), "36"),
    **dict.fromkeys(("finished", "complete"), "32"),
    **dict.fromkeys(("stopped", "stalled", "pruned", "warning"), "33"),
    **dict.fromkeys(("failed", "dead", "damaged", "infeasible", "skipped"), "31"),
    "heading": "1",
}


def paint(text: str, meaning: str) -> str:
    """Colours text for a state such as "failed", if standard output is a terminal with colour."""
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if is_plain or not sys.stdout.isatty() or meaning not in _ANSI_CODES:
        return text
    return f"\x1b[{_ANSI_CODES[meaning]}m{text}\x1b[0m"


def one_line(text: object, limit: int = 200) -> str:
    """Returns text as one printable line of at most `limit` characters.

    Spaces within a line stay as they are, since they may belong to a path.
    """
    line = printable(_LINE_BREAK.sub(" ", str(text)).strip())
    return line if len(line) <= limit else f"{line[: limit - 1]}…"


def as_text(value: object) -> str:
    """Returns a value as printable text for a report, cut short if it is very long."""
    text = str(value)
    cut = "…" if len(text) > _MOST_CHARACTERS else ""
    return printable(text[:_MOST_CHARACTERS]) + cut


def table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Returns the lines of a table with aligned columns, or no lines if there are no rows.

    Columns that are empty throughout are left out. A column named `state` is coloured.
    """
    used = [index for index in range(len(heading)) if any(row[index] != "" for row in rows)]
    cells = [[one_line(row[index]) for index in used] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def line(row: list[str], is_heading: bool) -> str:
        parts = []
        for name, cell, width in zip(cells[0], row, widths, strict=True):
            meaning = "heading" if is_heading else cell if name == "state" else ""
            parts.append(paint(cell, meaning) + " " * (width - len(cell)))
        return "  ".join(parts).rstrip()

    return [line(row, not index) for index, row in enumerate(cells)] if rows else []


def size(amount: float) -> str:
    """Formats a number of bytes in decimal units, like "1.5 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if amount < 999.95:
            return f"{amount:.{0 if unit == 'B' else 1}f} {unit}"
        amount /= 1000
    return f"{amount:.1f} TB"


def count(number: int, noun: str) -> str:
    """Formats a number with its noun, like "1 step" or "1,200 steps"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def scores_text(metrics: Mapping[str, float | str]) -> str:
    """Formats the first few scores on one line, losses first."""
    names = [name for name in metrics if not name.endswith(BOOKKEEPING_SCORES)]
    names.sort(key=lambda name: not name.endswith("loss"))
    return ", ".join(f"{name} {short_number(metrics[name])}" for name in names[:_MOST_SCORES])


def short_number(value: object) -> str:
    """Formats a number to four significant digits, but a large whole one in full."""
    if isinstance(value, int | float) and 1e4 <= value < 1e15 and value == int(value):
        return f"{value:.0f}"  # A count, such as of tokens.
    return f"{value:.4g}" if isinstance(value, int | float) else str(value)
