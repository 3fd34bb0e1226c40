"""Tells the user's own code from the libraries', and finds it among the running functions."""

import functools
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))


@functools.lru_cache(maxsize=1024)
def is_users_module(module: str) -> bool:
    """Whether the module of this name is the user's own code, and not an installed library."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_library = file.startswith(_LIBRARIES) or module.startswith(("torch.", "milepost."))
    return module == "__main__" or not is_library


def calling_frames() -> Iterator[FrameType]:
    """Yields the frames of the running functions outside Milepost, the innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not frame.f_globals.get("__name__", "").startswith("milepost."):
            yield frame


def users_frames() -> Iterator[FrameType]:
    """Yields those of the `calling_frames` that are in the user's own code."""
    return (f for f in calling_frames() if is_users_module(f.f_globals.get("__name__", "")))


def instances_in_scope(kind: type) -> list[Any]:
    """Lists a class's instances among the variables of the `users_frames`, and of their `self`."""
    found: dict[int, Any] = {}
    for frame in users_frames():
        own = getattr(frame.f_locals.get("self"), "__dict__", {})
        values = (*frame.f_locals.values(), *own.values(), *frame.f_globals.values())
        found |= {id(value): value for value in values if kind in type(value).__mro__}
    return list(found.values())
