"""Keeps the credentials in URLs out of everything that is shown or written down."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from urllib.parse import quote

MASK = "***"

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{0,30})://((?:(?!::\w+://)\S)*)")
# Secret keys often hold slashes that nobody escapes, so a login runs to its "@" regardless.
_LOGIN = re.compile(r"[^/:?]*:[^@]*@(?:[^/?@]*@)*|[^/:?@]+@")
_PORT = re.compile(r"[^/:@]*:\d{1,5}/")
_CONTAINER_FIRST = {"abfs", "abfss", "az", "oci", "wasb", "wasbs"}
"""What comes before the "@" of these is a container, and not a login."""
_CREDENTIAL = re.compile(
    r"sig|pwd|.*(password|passwd|secret|signature|credentials?|connectionstring)"
    r"|.*(access|account|api|private|secret|subscription)key(id)?"
    r"|.*(access|api|auth|bearer|hf|private|refresh|sas|security|session)token"
)
_SUSPECT = re.compile(r".*(key|token|sig)s?|.*(secret|password|credential).*")
_DIGEST = re.compile(r"\*\*\*[0-9a-f]{8}")
_HIDDEN = re.compile(r"://\*\*\*([0-9a-f]{8})?@|://\S*[?&][^=&\s]+=\*\*\*([0-9a-f]{8})?(?![\w*])")


def without_secrets(text: str, *, marked: bool = False) -> str:
    """Drops the credentials of each URL in the text or, if `marked`, leaves a mask for each.

    A value that may as well be a setting, as in `sort_key=length`, becomes a mask with a short
    digest. That keeps it secret, and a change to it still shows.
    """
    if "://" not in text:
        return text
    return _URL.sub(lambda url: f"{url[1]}://{_scrubbed(url[1].lower(), url[2], marked)}", text)


def has_mask(text: str) -> bool:
    """Whether `without_secrets` has left a mask in it."""
    return MASK in text and bool(_HIDDEN.search(text))


def censor(message: str, secrets: Iterable[str | None]) -> str:
    """Another library's message, without these values, and without any URL's credentials."""
    forms = {form for text in secrets if text for form in (text, quote(text, safe=""))}
    for form in sorted(forms, key=len, reverse=True):
        # A short one, such as the user "a", also occurs inside ordinary words.
        pattern = re.escape(form) if len(form) > 7 else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
        message = re.sub(pattern, MASK, message)
    return without_secrets(message, marked=True)


def login_of(protocol: str, rest: str) -> str:
    """The part of a URL from `://` up to and with its "@", if that is a login."""
    match = _LOGIN.match(rest)
    if not match or (_PORT.match(rest) and protocol != "s3"):
        return ""
    return "" if protocol in _CONTAINER_FIRST and ":" not in match.group() else match.group()


def _scrubbed(protocol: str, rest: str, marked: bool) -> str:
    login = login_of(protocol, rest)
    path, question_mark, query = rest.removeprefix(login).partition("?")
    # A name alone is a token on the web. Elsewhere it is a user, who decides what the path means.
    if (
        login
        and ":" not in login
        and login != f"{MASK}@"
        and not protocol.endswith(("http", "https"))
    ):
        path = f"{_digest(login[:-1])}@{path}"
    elif login and marked:
        path = f"{MASK}@{path}"
    options = []
    for option in query.split("&"):
        name, _, value = option.partition("=")
        plain_name = re.sub(r"[^a-z]", "", name.lower())
        if value and _is_credential(protocol, plain_name):
            options += [f"{name}={MASK}"] * marked
        elif value and _SUSPECT.fullmatch(plain_name):
            options.append(f"{name}={_digest(value)}")
        else:
            options.append(option)
    return path + (question_mark + "&".join(options) if options else "")


def _is_credential(protocol: str, name: str) -> bool:
    if name == "token":
        return protocol != "file"
    if name == "key":
        return protocol not in ("file", "http", "https")
    return bool(_CREDENTIAL.fullmatch(name))


def _digest(value: str) -> str:
    if _DIGEST.fullmatch(value):
        return value
    return MASK + hashlib.sha256(value.encode(errors="backslashreplace")).hexdigest()[:8]
