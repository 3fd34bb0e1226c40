"""Tables and colour for a terminal, without the import time of a library."""

import os
import sys
from collections.abc import Sequence

from milepost.cli.terminal import printable

_CODES = {
    **dict.fromkeys(("running", "starting"), "36"),
    **dict.fromkeys(("finished", "complete"), "32"),
    **dict.fromkeys(("stopped", "pruned", "warning"), "33"),
    **dict.fromkeys(("failed", "dead", "damaged", "infeasible", "skipped"), "31"),
    "heading": "1",
}


def paint(text: str, meaning: str) -> str:
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if is_plain or not sys.stdout.isatty() or meaning not in _CODES:
        return text
    return f"\x1b[{_CODES[meaning]}m{text}\x1b[0m"


def one_line(text: object, limit: int = 200) -> str:
    line = printable(" ".join(str(text).split()))
    return line if len(line) <= limit else f"{line[: limit - 1]}…"


def table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Columns that are empty throughout are left out. A column named `state` is coloured."""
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


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
