"""Tells the user's own code from the libraries', and finds it among the running functions."""

import functools
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))


@functools.lru_cache(maxsize=1024)
def is_users_module(module: str) -> bool:
    """Whether the module of this name is the user's own code, and not an installed library."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None)
    if package in ("__main__", "milepost", "torch") or not file:
        return package not in ("milepost", "torch", *sys.stdlib_module_names)
    is_on_a_site = "/site-packages/" in file or "/dist-packages/" in file
    if is_on_a_site or file.startswith(_LIBRARIES):
        return False
    # After `pip install --target`, only the installer's records tell.
    parts = Path(file).parts
    top = -1 - module.count(".") - file.endswith("__init__.py")
    return "/".join(parts[top:]) not in _installed_in(Path(*parts[:top]))


@functools.lru_cache(maxsize=64)
def _installed_in(folder: Path) -> frozenset[str]:
    records = folder.glob("*.dist-info/RECORD")
    lines = (line for one in records for line in one.read_text(errors="replace").splitlines())
    return frozenset(line.partition(",")[0] for line in lines)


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
