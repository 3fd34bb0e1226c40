"""Reads the `for` statements that a script is running, for what no variable of it tells.

Without the script's source, as at a prompt, there are none to read.
"""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

from milepost.runtime.callers import users_frames

_ARITHMETIC = {"len", "range", "min", "max"}
"""The only functions that may be called when one of the script's expressions is evaluated."""


class Loop:
    """A `for` statement in a running function of the script."""

    def __init__(self, node: ast.For, frame: FrameType) -> None:
        self.node, self._frame = node, frame
        target = node.target.elts[0] if isinstance(node.target, ast.Tuple) else node.target
        self.counter = getattr(target, "id", "None")
        """The name of its first variable."""
        self.variable = f"{frame.f_code.co_name} {self.counter}"
        self.place = frame.f_code.co_filename, node.lineno
        positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
        running, first = (frame.f_lineno, next(positions)[2] or 0), node.body[0]
        self.is_drawing = running < (first.lineno, first.col_offset)
        """Whether it is asking for its next item, and not running its body."""

    def value_of(self, expression: ast.expr | str, **values: int) -> Any:
        """Evaluates an expression. The result is None if it fails, or calls other functions."""
        node = (
            ast.parse(expression, mode="eval").body if isinstance(expression, str) else expression
        )
        calls = (one.func for one in ast.walk(node) if isinstance(one, ast.Call))
        if all(getattr(function, "id", "") in _ARITHMETIC for function in calls):
            with suppress(Exception):  # It may name a variable that only the loop's body sets.
                code = compile(ast.Expression(node), "<loop>", "eval")
                return eval(code, self._frame.f_globals, dict(self._frame.f_locals) | values)
        return None

    def breaks_at(self, count: int, *, before_its_work: bool = False) -> bool:
        """Says whether an `if` on the counter leaves the loop when that has this value.

        With `before_its_work`, only those count that come before any call but in an `if`.
        """
        for node in self.node.body:
            if not isinstance(node, ast.If):
                if before_its_work and any(isinstance(one, ast.Call) for one in ast.walk(node)):
                    break
                continue
            is_exit = isinstance(node.body[-1], ast.Break) and self.counter in _names(node.test)
            if is_exit and self.value_of(node.test, **{self.counter: count}) is True:
                return True
        return False

    def calls_left(self) -> list[str]:
        """Returns the calls and the loops that follow the running statement, as source text."""
        rest = (node for node in self.node.body if node.lineno > self._frame.f_lineno)
        return [text for node in rest for text in _calls(node)]

    def offsets(self) -> dict[str, int]:
        """Returns the fixed integers that the body adds to the counter, or compares it with."""
        values = {name: self.value_of(name) for name in _added(self.node, self.counter)}
        return {name: value for name, value in values.items() if type(value) is int}


def running_loops() -> Iterator[Loop]:
    """Yields the `for` statements that the script is in, the innermost first."""
    for frame in users_frames():
        yield from (Loop(node, frame) for node in _loops_around(frame.f_code, frame.f_lineno))


@functools.lru_cache(maxsize=64)
def _loops_around(code: CodeType, line: int) -> list[ast.For]:
    with suppress(SyntaxError):
        nodes = ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
        loops = [node for node in nodes if isinstance(node, ast.For)]
        first = code.co_firstlineno
        return [one for one in loops[::-1] if first <= one.lineno <= line <= (one.end_lineno or 0)]
    return []


@functools.lru_cache(maxsize=64)
def _added(loop: ast.For, counter: str) -> set[str]:
    nodes = list(ast.walk(loop))
    assigned = {ast.unparse(one) for one in nodes if isinstance(getattr(one, "ctx", 0), ast.Store)}
    sums = [_terms(one) for one in nodes if isinstance(one, ast.BinOp | ast.Compare)]
    return {term for terms in sums if counter in terms for term in terms} - assigned


def _calls(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Call):
        return [ast.unparse(node.func)]
    inner = [text for child in ast.iter_child_nodes(node) for text in _calls(child)]
    return ["for", *inner] if isinstance(node, ast.For) else inner


def _terms(node: ast.expr) -> list[str]:
    if isinstance(node, ast.Compare):
        return [term for side in (node.left, *node.comparators) for term in _terms(side)]
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        return _terms(node.left) + _terms(node.right)
    return [ast.unparse(node)]


def _names(node: ast.AST) -> set[str]:
    return {one.id for one in ast.walk(node) if isinstance(one, ast.Name)}
