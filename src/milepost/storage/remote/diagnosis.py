"""Gives an errno to what fsspec's file systems raise, since few of their errors carry one.

With that, callers treat a store's failure as they do a disk's, by the predicates of `failures`.
"""

import errno
import traceback
from typing import NamedTuple

from milepost.storage.failures import is_transient

# These libraries are known by name, since they may not be installed.
_CREDENTIAL_PROVIDERS = (
    "aiobotocore.credentials",
    "azure.identity",
    "botocore.credentials",
    "gcsfs.credentials",
    "google.auth",
    "google.oauth2",
)
_BROKEN_TRANSFERS = {
    "aiohttp.ClientError",
    "azure.IncompleteReadError",
    "azure.ServiceRequestError",
    "azure.ServiceResponseError",
    "gcsfs.ChecksumError",
    "requests.ConnectionError",
    "requests.Timeout",
}
CHECK_CREDENTIALS = "Check the credentials, and what the bucket lets them do."


class Diagnosis(NamedTuple):
    """What a failed request means, with a reason and any advice for the error's message."""

    number: int
    """An errno. `EIO` marks what is worth another try."""

    reason: str
    advice: str = ""

    needs_credentials: bool = False
    """Whether looking the credentials up again may help."""


# This avoids ENOENT, which callers would take for an empty folder.
NO_BUCKET = Diagnosis(errno.ENXIO, "The bucket doesn't exist", "Create it, or check its name.")


def diagnose(error: Exception) -> Diagnosis:
    """Sorts any client's exception, by where it was raised, its class or its HTTP status."""
    reason = str(error) or type(error).__name__
    if _is_from_a_provider(error):
        return Diagnosis(errno.EIO, f"Getting credentials failed: {reason}", needs_credentials=True)
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return Diagnosis(errno.ENOENT, reason)
    if isinstance(error, FileExistsError):
        return Diagnosis(errno.EEXIST, reason)
    if status := _http_status(error):
        return diagnose_status(status, reason)
    kinds = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(error).mro()}
    if is_transient(error) or kinds & _BROKEN_TRANSFERS:
        return Diagnosis(errno.EIO, reason)
    if isinstance(error, PermissionError) or reason.startswith("Forbidden"):  # gcsfs's 403.
        return Diagnosis(errno.EACCES, reason, CHECK_CREDENTIALS)
    return Diagnosis((error.errno if isinstance(error, OSError) else None) or errno.EINVAL, reason)


def diagnose_status(status: int, reason: str) -> Diagnosis:
    """Sorts a failed request by its HTTP status."""
    if status in (401, 403):
        return Diagnosis(errno.EACCES, reason, CHECK_CREDENTIALS, needs_credentials=status == 401)
    if status != 501 and (status >= 500 or status in (408, 429)):
        return Diagnosis(errno.EIO, reason)
    known = {404: errno.ENOENT, 412: errno.EEXIST, 501: errno.ENOSYS}
    return Diagnosis(known.get(status, errno.EINVAL), reason)


def _is_from_a_provider(error: Exception) -> bool:
    """Only where it was raised tells a missing token file from a missing object."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return any(module.startswith(_CREDENTIAL_PROVIDERS) for module in modules)


def _http_status(error: Exception) -> int | None:
    values = (getattr(error, name, None) for name in ("status_code", "status", "code"))
    return next((value for value in values if isinstance(value, int) and 400 <= value < 600), None)
