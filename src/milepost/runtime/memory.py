"""This process's host memory: how much more it can take, and pausing the garbage collector."""

import gc
import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CONTROLLERS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""For cgroups of versions 2 and 1: the mount, the limit, the usage, and the statistics' prefix."""


def available_bytes(root: Path = Path("/")) -> int | None:
    """Returns how much more memory this process can take before it is refused any, or is killed.

    That is the least that the machine, the cgroups and `ulimit -v` allow, and None where not on
    Linux. `root` is the folder that holds `proc` and `sys`.
    """
    try:
        bounds = [_field((root / "proc/meminfo").read_text(), "MemAvailable") << 10]
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        if limit != resource.RLIM_INFINITY:
            bounds.append(limit - (_field((root / "proc/self/status").read_text(), "VmSize") << 10))
    except (OSError, LookupError):
        return None
    with suppress(OSError):
        bounds += _left_in_cgroups(root)
    return max(0, min(bounds))


def _left_in_cgroups(root: Path) -> Iterator[int]:
    """A job's limit is often on an ancestor, and a container sees its own cgroup as the root."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _CONTROLLERS:
            continue
        mount, limit, usage, prefix = _CONTROLLERS[controller]
        own = Path(path.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            with suppress(OSError, LookupError, ValueError):  # No limit is written as "max".
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                statistics = (folder / "memory.stat").read_text()
                cache = (
                    _field(statistics, f"{prefix}{age}_file") for age in ("active", "inactive")
                )
                yield left + sum(cache)  # The kernel drops cached files before it kills.


def _field(text: str, name: str) -> int:
    return int(re.findall(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)[0])


_is_paused = False


@contextmanager
def gc_paused() -> Iterator[None]:
    """Turns the cyclic garbage collector off within the block, which makes many small objects.

    This affects every thread, so keep slow work, such as reading tensors, out of the block.
    """
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _is_paused = False
        gc.enable()


@contextmanager
def importing() -> Iterator[None]:
    """Speeds up a program's own slow imports, and its exit.

    The collector never looks at what they have made, which for torch spares most of a second. Nor
    does it look at older objects, so the user's, which may need finalizing, mustn't exist yet.
    """
    modules = len(sys.modules)
    with gc_paused():
        yield
        if len(sys.modules) > modules:
            gc.freeze()


def _resume_gc_in_child() -> None:
    if _is_paused:
        gc.enable()


# A data loader's `state_dict` may fork its workers, which would never leave the block.
os.register_at_fork(after_in_child=_resume_gc_in_child)
