"""Symbolic links, also on file systems that have none, such as a Google Drive mount.

There a link is a small text file that names its target. Other programs can list and delete it, but
only `target_of` and `resolve` follow it.
"""

import os
from contextlib import suppress
from pathlib import Path

from milepost.storage.local import LocalLocation

_HEADER = b"This file stands for a symbolic link to:\n"
_MOST_BYTES = 8192


def make_link(link: Path, target: str) -> None:
    """Replaces `link`, atomically, with a link to `target`, which may be relative to its folder."""
    partial = link.with_name(f".{link.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        partial.symlink_to(target)
    except OSError:  # File systems refuse with many codes. Any other trouble stops the write too.
        LocalLocation(str(link)).write(_HEADER + os.fsencode(target))
    else:
        partial.replace(link)


def target_of(link: str) -> str | None:
    """Returns a link's target, as `os.readlink` does, or None for anything that isn't a link."""
    with suppress(OSError):
        if os.path.islink(link):
            return os.readlink(link)
        if (text := LocalLocation(link).read(_MOST_BYTES)).startswith(_HEADER):
            return os.fsdecode(text.removeprefix(_HEADER))
    return None


def resolve(path: str) -> str:
    """Returns the real path, also where `path` leads to a text file that stands for a link."""
    real = os.path.realpath(path)
    return os.path.realpath(os.path.join(os.path.dirname(real), target_of(real) or real))
