"""Every warning that Milepost may give is listed in `allowed_warnings.txt`, with its category.

A new one is a decision. If a wrong result, a loss or a leak can follow it, don't add it to the
list: put the result right, or raise. `milepost/log.py` says what each category is for.
"""

import ast
import logging
import re

from tests.checkpoint.support import file_of, flip, numbered, resume, save_steps
from tests.support import ROOT

SOURCE = ROOT / "src/milepost"
CATEGORIES = ("notice", "trouble", "inexact", "failure")


def calls_in(file):
    """Those of methods, each with the source of its object."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            yield ast.unparse(node.func.value), node.func.attr, node


def warnings_in_the_source():
    """A line for each, which names it by its first words, or else by its arguments."""
    for file in SOURCE.rglob("*.py"):
        for owner, method, call in calls_in(file):
            if method in CATEGORIES and re.search("logger", owner, re.IGNORECASE):
                message = getattr(call.args[0], "value", None)
                is_telling = isinstance(message, str) and re.search(r"[A-Za-z]{2}", message)
                text = message if is_telling else ", ".join(map(ast.unparse, call.args))
                words = " ".join(text.split()[:12])
                yield f"{method}  {file.relative_to(SOURCE)}  {words}"


def test_the_source_gives_exactly_the_allowed_warnings():
    allowed = (ROOT / "tests/allowed_warnings.txt").read_text().splitlines()
    assert sorted(warnings_in_the_source()) == allowed


def test_nothing_warns_without_a_category():
    direct = [
        f"{file.relative_to(SOURCE)}: {owner}.{method}"
        for file in sorted(SOURCE.rglob("*.py"))
        for owner, method, call in calls_in(file)
        if method in ("warn", "warning", "critical")
        or (method == "exception" and call.args)  # A future's takes no message.
        or (method in ("log", "error") and re.search("logg", owner, re.IGNORECASE))
    ]
    # The second passes on what a child process has logged, with its category.
    assert direct == [
        "log.py: self._logger.log",
        "runtime/child_process.py: logging.getLogger(name).log",
    ]


def test_a_record_has_its_category(tmp_path, caplog):
    flip(file_of(save_steps(tmp_path, [1, 2])[-1], "weights"))
    with caplog.at_level(logging.WARNING, "milepost"):
        assert resume(tmp_path, numbered(0)) == 1
    assert {record.category for record in caplog.records} == {"trouble"}
