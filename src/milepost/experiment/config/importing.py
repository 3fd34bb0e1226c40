"""Imports the user's code, by file or by module name, from any working directory.

Every job imports the experiment anew. While it does, that code mustn't start a run.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType

from milepost.errors import UsageError, require
from milepost.storage import locate

_importing: ContextVar[str | None] = ContextVar("importing", default=None)


def refuse_while_importing() -> None:
    """Raises UsageError if a job is importing the user's code just now.

    A script that starts a run at its top level would start it again in every job.
    """
    require(
        _importing.get() is None,
        f"{_importing.get()} starts a run when it is imported. Put that part under "
        '`if __name__ == "__main__":`.',
    )


def import_file(path: str) -> ModuleType:
    """Runs a file or a URL as a new module, which may import its neighbours.

    Raises UsageError if it can't be read. The file's own errors pass through.
    """
    try:
        source = locate(path).read()
    except OSError as error:
        raise UsageError(f"{locate(path)} can't be read: {error.strerror}.") from None
    name = os.path.splitext(os.path.basename(path))[0].replace(".", "_")
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != path:
        name += "_"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = path
    _search_first(os.path.dirname(path))
    try:
        with _marked(path):
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def import_module(name: str, search_path: str | None) -> ModuleType:
    """Imports a module, with `search_path` on `sys.path`. Raises UsageError if it is absent."""
    if search_path and name not in sys.modules:
        _search_first(search_path)
    try:
        with _marked(name):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"There is no module {name} to import.") from None
        raise


def search_path_of(module: ModuleType) -> str | None:
    """Returns the folder from which `import` finds this module, or None if it has no file."""
    path = getattr(module, "__file__", None)
    if not path:
        return None
    depth = module.__name__.count(".") + 1 + (os.path.basename(path) == "__init__.py")
    for _ in range(depth):
        path = os.path.dirname(os.path.abspath(path))
    return str(path)


def _search_first(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()


@contextmanager
def _marked(what: str) -> Iterator[None]:
    token = _importing.set(what)
    try:
        yield
    finally:
        _importing.reset(token)
