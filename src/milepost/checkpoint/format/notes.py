"""Notes say what a stored value was: an enum, say, or the state dict of a module.

In memory a note wraps its node. On disk notes lie beside the trees, which therefore stay plain data
for a reader that knows nothing of them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

Note = dict[str, Any]
RoutedNote = list[Any]
"""A pair: the JSON keys and indices that lead to a node, and its note."""


class Noted(NamedTuple):
    """A node of a tree in memory, with its note, whose "type" says what the value was."""

    note: Note
    node: Any


_NESTING = frozenset([dict, list, Noted])


def detach(tree: Any) -> tuple[Any, list[RoutedNote]]:
    """Returns the tree as plain JSON, and its notes, inner ones first.

    The tree isn't changed, and a branch that holds no note isn't copied.
    """
    routed: list[RoutedNote] = []
    route: list[Any] = []

    def visit(node: Any) -> Any:
        if type(node) is Noted:
            plain = visit(node.node)
            routed.append([route.copy(), node.note])
            return plain
        if type(node) not in _NESTING:
            return node
        plain = node
        for key, item in node.items() if type(node) is dict else enumerate(node):
            if type(item) in _NESTING:
                route.append(key)
                if (bare := visit(item)) is not item:
                    plain = node.copy() if plain is node else plain
                    plain[key] = bare
                route.pop()
        return plain

    return visit(tree), routed


def attach(tree: Any, routed: list[RoutedNote]) -> Any:
    """Undoes `detach`, in place, and returns the tree.

    Raises a LookupError, TypeError or ValueError for a note that doesn't belong.
    """
    root = [tree]
    for route, note in routed:
        parent, key = root, 0
        for step in route:
            if type(parent[key]) not in (list, dict):
                raise ValueError(route)
            parent, key = parent[key], step
        if type(note["type"]) is not str or type(parent[key]) is Noted:
            raise ValueError(note)
        parent[key] = Noted(note, parent[key])
    return root[0]


def route_to(node: Any, tree: Any) -> tuple[Any, ...]:
    """Returns the keys and indices that lead to that very node. Raises LookupError without it."""
    waiting: list[tuple[Any, tuple[Any, ...]]] = [(tree, ())]
    while waiting:
        here, route = waiting.pop()
        if here is node:
            return route
        if type(here) in _NESTING:
            items = here.items() if type(here) is dict else enumerate(here)
            waiting += [(item, (*route, key)) for key, item in items]
    raise LookupError(node)


def within(node: Any) -> Iterator[Noted]:
    """Yields every noted node in a tree, outer ones first."""
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if type(node) is Noted:
            yield node
            waiting.append(node.node)
        elif type(node) in (list, dict):
            waiting += reversed(node.values() if type(node) is dict else node)
