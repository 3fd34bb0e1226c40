"""Splits a storage URL into its `Endpoint` and its key, and keeps its credentials from showing."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from milepost.errors import UsageError
from milepost.scrubbing import censor, login_of

_HOST = re.compile(r"(?:[^:]*|\[[0-9A-Fa-f:]+\])(?::\d{1,5})?")
_PUBLIC_OPTIONS = {"anon", "endpoint_url", "profile", "region"}


@dataclass(frozen=True)
class Endpoint:
    """All of a URL but its path: which store it is, and how to get in."""

    protocol: str
    host: str
    login: str = field(repr=False)
    query: str = field(repr=False)

    def shown(self, key: str) -> str:
        """Returns the key's URL without credentials or options, for messages and for users."""
        return f"{self.protocol}://{self.host}{'/' if key else ''}{key}"

    def address(self, key: str) -> str:
        """Returns the key's whole URL, from which another process can open it. Never log it."""
        login = f"{self.login}@" if self.login else ""
        query = f"?{self.query}" if self.query else ""
        return self.shown(key).replace("://", f"://{login}", 1) + query

    @property
    def credentials(self) -> tuple[str, str]:
        """The login's user and password, unescaped. Both are empty without a login."""
        user, _, password = self.login.partition(":")
        return unquote(user), unquote(password)

    @property
    def options(self) -> dict[str, str]:
        """The query's options, with their values unescaped."""
        # parse_qs would read the "+" in a token as a space.
        pairs = (item.partition("=") for item in self.query.split("&") if item)
        return {name: unquote(value) for name, _, value in pairs}

    def scrub(self, text: str) -> str:
        """Returns another library's message without this URL's credentials."""
        hidden = [value for name, value in self.options.items() if name not in _PUBLIC_OPTIONS]
        return censor(text, [*hidden, *self.credentials, self.login, self.query])


def parse_url(url: str) -> tuple[Endpoint, str]:
    """Returns a URL's endpoint and key, or raises UsageError.

    The error doesn't quote the URL, since the secrets in a malformed one could be anywhere.
    """
    protocol, _, rest = url.partition("://")
    login = login_of(protocol.lower(), rest)
    if ":" not in login:  # A user without a password stays with the host, where fsspec reads it.
        login = ""
    path, _, query = rest.removeprefix(login).partition("?")
    host, *names = path.split("/")
    if not _HOST.fullmatch(host) or any("=" not in item for item in query.split("&") if item):
        raise malformed(protocol)
    if ".." in names:
        raise UsageError(f"A {protocol}:// URL can't hold '..'. Give the whole path.")
    key = "/".join(name for name in names if name not in ("", "."))
    return Endpoint(protocol.lower(), host, login.removesuffix("@"), query), key


def malformed(protocol: str) -> UsageError:
    """Returns the error for a URL that can't be parsed, which shows how to write one."""
    return UsageError(
        f"This {protocol}:// URL is malformed. Write {protocol}://BUCKET/FOLDER, or "
        f"{protocol}://KEY:SECRET@BUCKET/FOLDER?OPTION=VALUE with special characters %-escaped."
    )
