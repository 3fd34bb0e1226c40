"""Files and folders, on local disks and on object stores, behind one interface.

`locate` turns a path or a URL into a `Location`, which `location` defines. `local` implements it
for file systems, and `remote/` for S3 and whatever else fsspec reaches. `failures` sorts their
errors, `retry` and `deadlines` bound the attempts and the waits, and `heartbeat` tells whether
another process is alive. Nothing here imports torch.
"""

import os
import re

from milepost.errors import UsageError
from milepost.storage.local import LocalLocation
from milepost.storage.local_files import reserve
from milepost.storage.location import (
    ALIGNMENT,
    BulkReader,
    BulkWriter,
    LapsedLockError,
    Location,
    Lock,
    Log,
)

__all__ = [
    "ALIGNMENT",
    "BulkReader",
    "BulkWriter",
    "LapsedLockError",
    "Location",
    "Lock",
    "Log",
    "Place",
    "locate",
    "reserve",
]

Place = str | os.PathLike[str] | Location
"""Whatever names a file or a folder: a path, an fsspec URL, or a `Location`."""

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_MANGLED_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(:/(?!/)|::)")


def locate(place: Place) -> Location:
    """Returns the location of a path or an fsspec URL, without touching the storage.

    A path is made absolute, with `~` expanded. A malformed URL, or one whose package isn't
    installed, raises UsageError.
    """
    if isinstance(place, Location):
        return place
    text = os.fspath(place).removeprefix("file://")
    # What `Path(url)` leaves of a URL, or a chain of them, would name a folder for a secret.
    if mangled := _MANGLED_URL.match(text):
        raise UsageError(
            f"{mangled[0]}… isn't a usable URL. Give one like s3://bucket/run, as a string."
        )
    if _URL.match(text):
        from milepost.storage.remote.remote_location import open_url

        return open_url(text)
    return LocalLocation(os.path.abspath(os.path.expanduser(text)))
