"""Gives the file system's errors a type by which they differ from those of the user's code."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from milepost.errors import MilepostError, StorageError

Class = TypeVar("Class", bound=type)


def raising_storage_errors(cls: Class) -> Class:
    """Makes each `OSError` that leaves the class's public methods a `StorageError`."""
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_"):
            setattr(cls, name, _translating(method))
    return cls


def _translating(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except (StorageError, MilepostError):
            raise
        except OSError as error:
            # In a local variable it would form a cycle with this frame, and keep the callers alive.
            raise _as_storage_error(error) from error.__cause__

    return call


def _as_storage_error(error: OSError) -> StorageError:
    kind: type = type(error)
    mixed = _mixed_with(kind)(*error.__reduce__()[1])
    vars(mixed).update(vars(error))
    return mixed.with_traceback(error.__traceback__)


@functools.cache
def _mixed_with(kind: type) -> type[StorageError]:
    return type(kind.__name__, (StorageError, kind), {"__module__": kind.__module__})
