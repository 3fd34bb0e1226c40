"""A SQL database that holds a study in place of the journal file, for `--storage URL`.

The URL may have credentials, so only the database's kind is ever shown or recorded. This module is
imported only when it is needed, since SQLAlchemy is slow to import.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy
from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from milepost.errors import MilepostError, UsageError, require
from milepost.scrubbing import censor


class Database:
    """The database at a SQLAlchemy URL. `kind` is its backend's name, such as "postgresql"."""

    def __init__(self, url: str) -> None:
        """Checks the URL, and that a server answers there. It writes nothing."""
        self._url = url
        try:
            parsed = sqlalchemy.make_url(url)
        except (ArgumentError, ValueError):
            raise UsageError(
                "--storage must be a database URL, like sqlite:///study.db or "
                "postgresql://HOST/NAME."
            ) from None
        # What follows an unescaped @ in a password is parsed as the host, and errors show hosts.
        require("@" not in (parsed.host or ""), "In --storage, write a password's @ as %40.")
        self.kind = parsed.get_backend_name()
        require(
            self.kind != "sqlite" or parsed.database not in (None, "", ":memory:"),
            "--storage needs a file, like sqlite:///study.db: a study in memory can't be resumed.",
        )
        options = [value for values in parsed.normalized_query.values() for value in values]
        self._secrets = [url, parsed.username, parsed.password, *options]
        try:
            engine = sqlalchemy.create_engine(parsed)
        except (ImportError, SQLAlchemyError, TypeError, ValueError) as error:
            raise UsageError(
                f"--storage: {self.kind} can't be used: {self._scrubbed(error)}. Check the URL, "
                "and install the database's driver."
            ) from None
        if self.kind != "sqlite":  # Connecting would create its file.
            with self.guarded():
                engine.connect().close()
        engine.dispose()

    def open(self) -> RDBStorage:
        """Returns Optuna's storage in this database, creating its tables if they are missing."""
        # The server may drop a connection that sits idle for a whole trial, so test it before use.
        return RDBStorage(self._url, engine_kwargs={"pool_pre_ping": True})

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Turns the database's errors into ours, without the credentials."""
        try:
            yield
        except (SQLAlchemyError, StorageInternalError) as error:
            raise MilepostError(
                f"The study's {self.kind} database failed: {self._scrubbed(error)}"
            ) from None

    def _scrubbed(self, error: BaseException) -> str:
        text = str(getattr(error, "orig", None) or error)
        return censor(text, self._secrets).strip().partition("\n")[0]
