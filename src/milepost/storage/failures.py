"""What storage's errors mean, and the type by which they differ from those of the user's code.

File systems report the same trouble with many errnos. The predicates here sort them, so that no
other module keeps a list of its own. Each takes any exception, and is False for one that isn't an
`OSError`. Object stores' errors are first given an errno by `remote/diagnosis`.
"""

import errno
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from milepost.errors import MilepostError, StorageError

Class = TypeVar("Class", bound=type)

_ENOTSUPP = 524  # Linux's own code, which some network file systems let out.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, _ENOTSUPP}
_NETWORK_TROUBLE = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.ECONNABORTED,
    errno.ECONNRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.ESHUTDOWN,
    errno.ESTALE,
    errno.ETIMEDOUT,
}


def is_full(error: BaseException) -> bool:
    """Whether the disk, or the user's quota on it, has no room left."""
    return _has_errno(error, [errno.ENOSPC]) or is_over_quota(error)


def is_over_quota(error: BaseException) -> bool:
    """Whether the user's quota is used up, which the disk's free space doesn't show."""
    return _has_errno(error, [errno.EDQUOT])


def is_too_large(error: BaseException) -> bool:
    """Whether a file is beyond a limit: the system's on writing, or that given to `read`."""
    return _has_errno(error, [errno.EFBIG])


def lacks_room(error: BaseException) -> bool:
    """Whether a write failed for its size, on a full disk or at a limit on the size of files."""
    return is_full(error) or is_too_large(error)


def is_read_only(error: BaseException) -> bool:
    """Whether writing is forbidden, by permissions or by a read-only mount."""
    forbidden = (errno.EACCES, errno.EPERM, errno.EROFS)
    return isinstance(error, PermissionError) or _has_errno(error, forbidden)


def is_unreadable(error: BaseException) -> bool:
    """Whether a read failed for good, because of what has that name, such as a folder."""
    lasting = (errno.EISDIR, errno.EACCES, errno.EFBIG, errno.EINVAL, errno.ELOOP)
    return _has_errno(error, lasting)


def is_network_trouble(error: BaseException) -> bool:
    """Whether a network file system's server, or a file that it has cached, is changing."""
    return _has_errno(error, _NETWORK_TROUBLE)


def is_transient(error: BaseException) -> bool:
    """Whether the error tends to pass, so that the operation is worth another try."""
    is_cut_off = isinstance(error, ConnectionError | TimeoutError)
    return is_cut_off or is_network_trouble(error) or _has_errno(error, [errno.EIO])


def is_unsupported(error: BaseException, *also: int) -> bool:
    """Whether the file system lacks the operation, which may `also` say so with these errnos."""
    return _has_errno(error, _UNSUPPORTED) or _has_errno(error, also)


def lacks_hard_links(error: BaseException) -> bool:
    """Whether a hard link was refused as such. Another user's file may be refused alike."""
    return is_unsupported(error, errno.EPERM, errno.EACCES, errno.EXDEV)


def _has_errno(error: BaseException, numbers: Collection[int]) -> bool:
    return isinstance(error, OSError) and error.errno in numbers


@contextmanager
def refusing_without_renames(folder: str, what: str) -> Iterator[None]:
    """Turns a refused rename within the block into a StorageError that says what to do.

    It is for renaming something of our own within `folder`, which only a file system without
    renames would refuse. `what` is "files" or "folders", for the message.
    """
    try:
        yield
    except OSError as error:
        if not is_unsupported(error, errno.EPERM, errno.EXDEV):
            raise
        raise StorageError(
            error.errno,
            f"The file system of {folder} can't rename {what} ({error.strerror}). If it is a "
            "mounted bucket, give the bucket's URL instead, such as s3://BUCKET/FOLDER.",
        ) from None


def raising_storage_errors(cls: Class) -> Class:
    """Decorates a class, so that each `OSError` from a public method is also a `StorageError`."""
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_"):
            setattr(cls, name, _translating(method))
    return cls


def _translating(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def iterate(self: object) -> Iterator[Any]:
        try:
            yield from method(self)
        except (StorageError, MilepostError):
            raise
        except OSError as error:
            raise _as_storage_error(error, self) from error.__cause__

    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except (StorageError, MilepostError):
            raise
        except OSError as error:
            # In a local variable it would form a cycle with this frame, and keep the callers alive.
            raise _as_storage_error(error, arguments[0]) from error.__cause__

    return iterate if inspect.isgeneratorfunction(method) else call


def _as_storage_error(error: OSError, source: object) -> StorageError:
    kind: type = type(error)
    mixed = _mixed_with(kind)(*error.__reduce__()[1])
    vars(mixed).update(vars(error))
    # A call on a descriptor names no file, and a temporary file's name would say nothing.
    path = getattr(source, "_path", None)
    if path and mixed.errno and (not mixed.filename or str(mixed.filename).endswith(".partial")):
        mixed.filename = path
    return mixed.with_traceback(error.__traceback__)


@functools.cache
def _mixed_with(kind: type) -> type[StorageError]:
    return type(kind.__name__, (StorageError, kind), {"__module__": kind.__module__})
