"""The one scrubber, which keeps secrets out of everything that is shown, written down or sent.

`without_secrets` is for values that are recorded, and `censor` for messages. Both hide:

- In a URL or a connection string, whatever isn't known to be harmless.
- A value whose name says that it is a secret: a field, a dict's key, a flag, or `name=value`.
- Wherever else they occur, the secrets that this process knows, from its environment or through
  `remember`, and tokens of well-known shapes.

A credential leaves no trace, so it may be rotated. Something that may as well be a setting, as in
`?sort_key=length`, leaves a mask with a short digest, so that a change to it still shows.

Any text may come here, so each pattern takes time in proportion to its input.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
LEFT_OUT = "<secret> left out"
"""Stands for a whole text in saved state, which the program has to supply again."""
_KNOWN_MASK = "<secret>"
"""Stands for a secret where no name or URL would tell a mask from ordinary stars."""


class _Pattern:
    """A regular expression that is compiled on first use. All at once would slow each command."""

    def __init__(self, pattern: str, flags: int = 0) -> None:
        self.pattern, self._flags = pattern, flags

    def __getattr__(self, name: str) -> Any:
        method = vars(self)[name] = getattr(re.compile(self.pattern, self._flags), name)
        return method


# Names. These patterns see a name's words in lower case, with a space between them.
_NAME_WORD = _Pattern(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_GRANTOR = (
    r"access|account|api|auth|bearer|hf|private|refresh|sas|secret|security|session|subscription|"
    r"\b(admin|anthropic|app|aws|azure|bot|client|comet|db|deploy|encryption|gcp|gh|github|gitlab|"
    r"hub|hugging ?face|kaggle|licen[cs]e|master|mlflow|neptune|open ?ai|service|signing|slack|"
    r"smtp|ssh|wandb)"
)
_SECRET_NAME = _Pattern(
    r"(pass ?(word|wd|phrase|code)|\bpwd|secret|credential|webhook)s?\b"
    rf"|({_GRANTOR}) ?(key|token|pass|pat)s?(id)?\b"
    r"|(authorization|bearer|\bcookies?|creds|jwt|connection ?string|^pass)$"
)
_SECRET_GROUP = _Pattern(r"(api key|\bauth|cookie|credential|password|secret|webhook)s?$")
"""All that lies under one of these is secret."""
_ABOUT_A_SECRET = _Pattern(r" (dir|env|file|len|length|name|path|type|var|variable)$")
_SETTING_NAME = _Pattern(
    r"\b(audio|blank|bos|cache|cls|end|eod|eos|eot|image|mask|pad|padding|placeholder|sep|sort|"
    r"special|start|stop|unk|video) (key|token)$"
)
_HARMLESS_OPTION = _Pattern(
    r"account ?name|anon|charset|columns?|config|(data ?base|db)( ?name)?|data source|download|"
    r"driver|encoding|(\w+ )?endpoints?( url| protocol| suffix)?|format|host|lang|language|limit|"
    r"initial catalog|max tokens|mode|name|offset|path|port|prefix|profile|project|provider|ref|"
    r"region( name)?|rev|revision|schema|seed|server|split|ssl ?mode|subset|table|timeout|"
    r"tokenizer|(api )?version( id)?"
)
_SIGNING_OPTION = _Pattern(r"sig|.*signature|x (amz|goog) .*|expires|se|st|code|otp|pin")
"""These are issued anew with each signed URL."""
_CONNECTION_OPTION = _Pattern(r"account name|data source|dbname|driver|dsn|endpoint|host|server")

# Values.
_TOO_PLAIN = _Pattern(r".{0,3}|[-+]?\d{0,6}(\.\d{1,6})?(e-?\d+)?|true|false|none|null", re.I)
_WORD = _Pattern(r"[a-z._*?/-]{0,11}")
_SHOWN = _Pattern(rf".{{0,5}}|{_WORD.pattern}|[-+\d.,eE_ ()\[\]]*")
_VOCABULARY = _Pattern(r".{0,3}|\s*[<\[].*[>\]]\s*", re.S)
_GENERATED = _Pattern(r"(?<![^\W_])(?=[A-Za-z]*+\d)[^\W_]{20}")
_MASKED = _Pattern(r"\*\*\*([0-9a-f]{8})?(?![\w*])|<secret")
_SURELY_MASKED = _Pattern(r"\*\*\*[0-9a-f]{8}\b|<secret(>| in \$)")
_WELL_KNOWN = _Pattern(
    r"(?:(?<=Bearer )(?![a-z]{1,15}\b)[\w.~+/=-]{8,}|(?<![\w-])(?:hf|gh[opsu])_[A-Za-z0-9]{30,}"
    r"|(?<![\w-])(?:sk|xox[abp]|glpat)-(?=[A-Za-z_-]*+\d)[\w-]{32,})"
)
_CLOSERS = "'\"`.,:)]}>"
"""After a value in a sentence, these more likely belong to the sentence."""

# Text. A URL ends where another begins, and `Path` leaves it only one slash.
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{1,30}"
_URL = _Pattern(rf"({_SCHEME})(://?)((?:(?![,;:|'\"]{{1,4}}{_SCHEME}://)\S)*+)")
# Secret keys often hold slashes that nobody escapes, so a login runs to its "@" regardless.
_LOGIN = _Pattern(r"[^/:?]*:[^@]*@(?:[^/?@]*@)*|[^/:?@]+@")
_PORT = _Pattern(r"[^/:@]*:\d{1,5}/")
_CUT_LOGIN = _Pattern(r"(://[^/:?\[@\s]*+:)(?!\d{1,5}\b|[/?;#`.,:)\]>{$*]|SECRET@)[^\s'\"]++")
"""A message may have cut a URL short before its "@"."""
_CONTAINER_FIRST = {"abfs", "abfss", "az", "oci", "wasb", "wasbs"}
"""What comes before the "@" of these is a container, and not a login."""
_OPTIONS = _Pattern(r"^[^/?;]*+;(?=[\w ]{1,40}=)|\?|#(?=\w{1,40}=|[\w-]{16})")
_BARE_LOGIN = _Pattern(
    r"(?<![\w.%:-])(?!mailto:)[\w.%-]++:[^\s@:/]++@(?=tcp\(|localhost|[\w-]++(?:[./]\w|:\d+\b))"
)
_QUOTED = r"""'(?:\\.|[^'\\\n])*+'?|"(?:\\.|[^"\\\n])*+"?"""
_PAIR = _Pattern(
    rf"((?<=;)[\w ]{{1,40}}|(?:Data )?\w{{1,40}})="
    rf"({_QUOTED}|\{{[^}}\n]{{0,200}}\}}|[^;=\s]*+(?: [^;=\s]++){{1,5}}(?=;)|[^;\s]*+)"
)
_PAIRS = _Pattern(rf"(?<![\w./?&-]){_PAIR.pattern}(?:[; ]{_PAIR.pattern})*+")
_NAMED = _Pattern(
    r"(?<![\w./-])(?=[\w.-]{0,80}?(?i:key|token|pass|pwd|secret|cred|auth|cookie|jwt|webhook))"
    r"(?P<name>(?P<flag>--)?[\w.-]{1,99}+)"
    r"""(?P<link>=|['"]? ?[:=] ?(?=['"])|(?(flag) (?!-)|(?!)))"""
    rf"(?P<value>{_QUOTED}|{_MASKED.pattern}|(?:(?![,&]\w{{1,40}}=)[^;\s])++)"
)
_HEADER = _Pattern(
    r"(?<![\w./-])(?P<name>(?i:authorization)|[A-Za-z]{1,20}+(?:-[A-Za-z]{1,20}+){1,4}+): ?"
    r"(?:[A-Za-z]{1,10}+ )?(?P<value>[\w.~+/=-]{12,})"
)
"""An HTTP header in text, whose value may follow a scheme such as "Basic"."""
_PLACEHOLDERS = ("KEY:SECRET@", "VALUE")
"""Milepost's own advice on how to write a URL has these."""

_MOST_KNOWN = 100
_SHORTEST_IN_A_MESSAGE, _SHORTEST_IN_A_RECORD = 6, 16
"""A short password may also be a folder's name, which a record must keep."""
_remembered: dict[str, None] = {}


def without_secrets(value: Any, name: str = "", *, marked: bool = False) -> Any:
    """Returns a value as it may be recorded. Scrubbing the result again changes nothing.

    Args:
        value: Text, or dicts, lists and tuples at any depth. Any other object is left as it is.
        name: The field or key that holds the value, which may be dotted.
        marked: Whether a URL's credentials leave a mask. Otherwise they are dropped, so that the
            URL still names the same place.
    """
    return _Scrubber(_known(_SHORTEST_IN_A_RECORD), marked=marked).value(value, name)


def mask_credentials(value: Any, name: str) -> Any:
    """Returns a value with `LEFT_OUT` for each text that surely holds a credential.

    It changes no other text, and is for state that must come back exactly, where a mask on a mere
    setting would do harm. `name` is the field or key that holds the value.
    """
    known = _known(_SHORTEST_IN_A_RECORD)

    def masked(leaf: Any, name: str) -> Any:
        if not isinstance(leaf, str):
            return leaf
        scrubber = _Scrubber(known)
        is_within = _KNOWN_MASK in scrubber.text(leaf) or scrubber.found
        is_named = _kind_of(name) == "secret" and is_secret(name, leaf)
        return LEFT_OUT if is_named or is_within else leaf

    return map_leaves(value, name, masked)


def censor(message: str, secrets: Iterable[str | None] = ()) -> str:
    """Returns a message or a traceback as it may be shown: without secrets, and valid in UTF-8.

    `secrets` are further values to hide, plain or %-escaped.
    """
    forms = {form for text in secrets if text for form in (text, quote(text, safe=""))}
    for form in sorted(forms, key=len, reverse=True):
        # A short one, such as the user "a", also occurs inside ordinary words.
        pattern = re.escape(form) if len(form) > 7 else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
        message = re.sub(pattern, MASK, message)
    scrubbed = _Scrubber(_known(_SHORTEST_IN_A_MESSAGE), marked=True).text(message)
    return escape_surrogates(_CUT_LOGIN.sub(rf"\1{MASK}", scrubbed))


def escape_surrogates(text: str) -> str:
    """Returns text that UTF-8 can encode, with each lone surrogate spelt out as in `\\udce9`.

    Python gives such characters for the bytes of a file's name or an argument that aren't UTF-8.
    Messages are cleaned by `censor`, and any other such text is cleaned where it enters.
    """
    return text.encode(errors="backslashreplace").decode()


def quoted(value: Any) -> str:
    """Returns the `repr` of a refused value for a message, cut to 80 characters.

    It may be a password given to the wrong flag, so only numbers and plain words are shown.
    """

    def shown(leaf: Any, name: str) -> Any:
        is_harmless = not isinstance(leaf, str) or _SHOWN.fullmatch(leaf)
        return leaf if is_harmless and not is_secret(name, leaf) else MASK

    return f"{map_leaves(value, '', shown)!r:.80}"


def hide_refused(message: str, values: Any) -> str:
    """Shows each text within `values` as `quoted` does, wherever the message has its `repr`."""
    if isinstance(values, str):
        return message.replace(repr(values), quoted(values))
    if isinstance(values, dict):
        values = list(values.values())
    is_nested = isinstance(values, list | tuple)
    return functools.reduce(hide_refused, values, message) if is_nested else message


def remember(value: Any) -> None:
    """Notes the secrets in a value, to hide them from now on where an error quotes them bare."""
    scrubber = _Scrubber()
    scrubber.value(value, "")
    for secret in scrubber.found[:_MOST_KNOWN]:
        _remembered.update(dict.fromkeys([secret, unquote(secret)]))
    for oldest in list(_remembered)[: -2 * _MOST_KNOWN]:
        _remembered.pop(oldest, None)


def comparable(value: Any, name: str = "") -> Any:
    """Returns a form of the value that is equal for two that differ only in their credentials.

    That holds whether either was scrubbed or not, and also if one has no credentials at all.
    """
    return _Comparer(_known(_SHORTEST_IN_A_RECORD)).value(value, name)


def has_mask(value: Any, name: str = "") -> bool:
    """Whether scrubbing has left a mask in the value, so that it can't stand for the original."""
    text, stand_in = repr(value), "Filled0In0Again0For0A0Test"
    if _SURELY_MASKED.search(text):
        return True
    if MASK not in text:
        return False
    # Stars are a mask only in a place from which anything else would be removed.
    filled = map_leaves(
        value, name, lambda leaf, _: leaf.replace(MASK, stand_in) if isinstance(leaf, str) else leaf
    )
    return repr(_Scrubber().value(filled, name)).count(stand_in) < text.count(MASK)


def unset_credential(value: Any, name: str) -> Any:
    """Returns None for the mask of what is surely a credential, and any other value as it is.

    A constructor can then be given the result. Any other mask stays, since it may stand for a
    setting that the result depends on.
    """
    is_mask = isinstance(value, str) and value == MASK
    return None if is_mask and _kind_of(name) == "secret" else value


def without_credentials(value: Any, name: str = "") -> Any:
    """Returns a copy in which each sure credential is None, for a file that another tool reads."""
    return map_leaves(value, name, _without_credential)


def _without_credential(leaf: Any, name: str) -> Any:
    if not isinstance(leaf, str):
        return leaf
    safe = unset_credential(without_secrets(leaf, name), name)
    # A mask that may stand for a setting would have the other tool compute something else.
    return leaf if has_mask(safe, name) and _KNOWN_MASK not in safe else safe


def is_secret(name: str, value: object) -> bool:
    """Whether a field, a key or a flag of this name, with this value, is a secret as a whole.

    `hf_token` and `password` are, and `tokenizer`, `max_tokens` and `pad_token` aren't. Where the
    name alone can't tell, as with `trigger_token` or `data_key`, the look of the value decides.
    """
    if not (isinstance(value, str) and value and (kind := _kind_of(name))):
        return False
    if value == MASK:
        return True
    if kind == "key":
        return bool(_GENERATED.search(value)) and "." not in value
    if name.lower().endswith("token") and _VOCABULARY.fullmatch(value):
        return False
    return kind == "secret" or not _WORD.fullmatch(value)


def login_of(protocol: str, rest: str) -> str:
    """Returns the login with which `rest`, a URL after its `://`, begins, with its "@"; or ""."""
    match = _LOGIN.match(rest)
    if not match or (_PORT.match(rest) and protocol != "s3"):
        return ""
    return "" if protocol in _CONTAINER_FIRST and ":" not in match.group() else match.group()


def map_leaves(value: Any, name: str, change: Callable[[Any, str], Any]) -> Any:
    """Copies nested dicts, lists and tuples, with `change(leaf, its dotted name)` for each leaf."""
    if isinstance(value, dict):
        items = value.items()
        return {change(key, ""): map_leaves(item, f"{name}.{key}", change) for key, item in items}
    if type(value) in (list, tuple):
        # A command line has each value after its flag, and a header comes as a pair.
        names = [name] + [
            f"{name}.{before}" if _introduces(before, item, len(value)) else name
            for before, item in itertools.pairwise(value)
        ]
        return type(value)(map(map_leaves, value, names, [change] * len(value)))
    return change(value, name)


def _introduces(before: object, item: object, length: int) -> bool:
    if not (isinstance(before, str) and isinstance(item, str)) or len(before) > 80:
        return False
    if before.startswith("--"):
        return "=" not in before and not item.startswith("--")
    return length == 2 and before.replace("-", "_").isidentifier() and not _WORD.fullmatch(item)


class _Scrubber:
    """One pass over a value or a text. `found` collects the credentials that it has removed."""

    def __init__(self, known: Iterable[str] = (), *, marked: bool = False) -> None:
        self.found: list[str] = []
        self._known, self._marked = known, marked

    def value(self, value: Any, name: str) -> Any:
        return map_leaves(value, name, self._leaf)

    def text(self, text: str) -> str:
        if ":/" in text:
            text = _URL.sub(self._url, text)
        if "=" in text:
            text = _PAIRS.sub(self._connection_string, text)
        if "@" in text:
            text = _BARE_LOGIN.sub(self._bare_login, text)
        if "=" in text or ":" in text or "--" in text:
            text = _NAMED.sub(self._named, text)
        if ":" in text:
            text = _HEADER.sub(self._header, text)
        for secret in self._known:
            text = text.replace(secret, _KNOWN_MASK)
        if "Bearer " in text or "_" in text or "-" in text:
            text = _WELL_KNOWN.sub(_KNOWN_MASK, text)
        return text

    def _leaf(self, value: Any, name: str) -> Any:
        if is_secret(name, value):
            self.found.append(value)
            # Issued tokens are long, so a short one under such a name may be a setting.
            return _digest(value) if _kind_of(name) == "token" and len(value) < 16 else MASK
        return self.text(value) if isinstance(value, str) else value

    def _url(self, url: re.Match[str]) -> str:
        protocol = url[1].lower()
        rest = url[3] if url[0] == url.string else url[3].rstrip(_CLOSERS)
        login = login_of(protocol, rest)
        path, options = rest.removeprefix(login), ""
        if start := _OPTIONS.search(path):
            path, options = path[: start.end() - 1], path[start.end() - 1 :]
            separator = ";" if options[0] == ";" else "&"
            scrubbed = (self._option(protocol, option) for option in options[1:].split(separator))
            kept = [option for option in scrubbed if option is not None]
            options = options[0] + separator.join(kept) if kept else ""
        # A name alone is a token on the web. Elsewhere it is a user, who decides what a path means.
        if ":" in login or login == f"{MASK}@" or protocol.endswith(("http", "https")):
            login = login and self._login(login, self._marked)
        elif login:
            login = f"{_digest(login[:-1])}@"
        return f"{url[1]}{url[2]}{login}{path}{options}{url[3][len(rest) :]}"

    def _login(self, login: str, marked: bool) -> str:
        if login in _PLACEHOLDERS:
            return login
        self.found.append(login[:-1].split(":", 1)[-1])
        return f"{MASK}@" if marked else ""

    def _bare_login(self, login: re.Match[str]) -> str:
        shown = self._login(login[0], marked=True)
        return shown if shown == login[0] else f"{MASK}:{shown}"

    def _option(self, protocol: str, option: str) -> str | None:
        """None for a credential that is dropped."""
        name, equals, value = option.partition("=")
        if not equals or not value.strip("="):
            is_plain = _WORD.fullmatch(name) or (equals and len(name) < 16)
            return option if is_plain else _digest(option)
        words = _words(name)
        is_key = words == "key" and protocol not in ("file", "http", "https")
        is_signing = _SIGNING_OPTION.fullmatch(words) and (len(value) > 3 or value == MASK)
        if is_key or is_signing or _kind_of(name) in ("secret", "token"):
            self.found.append(value)
            return f"{name}={MASK}" if self._marked or not protocol else None
        return f"{name}={value if self._is_harmless(words, value) else _digest(value)}"

    def _is_harmless(self, words: str, value: str) -> bool:
        if _HARMLESS_OPTION.fullmatch(words):
            return not re.search(r"[@=;#?]", unquote(value))
        return bool(_TOO_PLAIN.fullmatch(value)) or value in _PLACEHOLDERS

    def _connection_string(self, run: re.Match[str]) -> str:
        names = [_words(name) for name, _ in _PAIR.findall(run[0])]
        if len(names) < 2 or not any(map(_CONNECTION_OPTION.fullmatch, names)):
            return run[0]

        def scrub(pair: re.Match[str]) -> str:
            bare = pair[0] if pair[2][:1] in "'\"{" else pair[0].rstrip(_CLOSERS)
            return f"{self._option('', bare)}{pair[0][len(bare) :]}"

        return str(_PAIR.sub(scrub, run[0]))

    def _header(self, match: re.Match[str]) -> str:
        value = match["value"]
        if _kind_of(match["name"]) != "secret" or re.fullmatch(r"[A-Za-z][a-z.]*", value):
            return match[0]
        self.found.append(value)
        return match[0].removesuffix(value) + _KNOWN_MASK

    def _named(self, match: re.Match[str]) -> str:
        value = match["value"]
        opening = value[0] if value[0] in "'\"" else ""
        bare = value[1:].removesuffix(opening) if opening else value.rstrip(_CLOSERS)
        is_prose = match["link"] == " " and _WORD.fullmatch(bare)
        if is_prose or _MASKED.match(bare) or not is_secret(match["name"], bare):
            return match[0]
        self.found.append(bare)
        return f"{match['name']}{match['link']}{value.replace(bare, MASK, 1)}"


class _Comparer(_Scrubber):
    """The scrubber of `comparable`. It digests even harmless options, as older records may."""

    def _leaf(self, value: Any, name: str) -> Any:
        scrubbed = super()._leaf(value, name)
        is_unset = isinstance(scrubbed, str) and scrubbed in ("", MASK)
        return None if is_unset and _kind_of(name) else scrubbed

    def _is_harmless(self, words: str, value: str) -> bool:
        return False


@functools.lru_cache(maxsize=4096)
def _kind_of(name: str) -> str:
    """Says "secret" for a name that surely holds one, and "token" or "key" for one that may."""
    *groups, words = map(_words, name[-400:].split("."))
    if _ABOUT_A_SECRET.search(words) or _SETTING_NAME.search(words):
        return ""
    if words == "token" or _SECRET_NAME.search(words) or any(map(_SECRET_GROUP.search, groups)):
        return "secret"
    if words.endswith("auth"):  # It may as well name a way to log in, such as "basic".
        return "token"
    return next((kind for kind in ("token", "key") if words.endswith(kind)), "")


def _words(name: str) -> str:
    return " ".join(_NAME_WORD.findall(name[-100:])).lower()


def _known(shortest: int) -> list[str]:
    """The secrets that this process knows, longest first. One that is a plain word is left out."""
    names = [name for name in list(os.environ) if _kind_of(name)]
    variables = [value for name in names if is_secret(name, value := os.environ.get(name, ""))]
    values = {value for value in (*_remembered, *variables) if len(value) >= shortest}
    usable = [v for v in values if not (_WORD.fullmatch(v) or _MASKED.match(v) or v[0] in "/~")]
    return sorted(usable, key=len, reverse=True)


def _digest(value: str) -> str:
    if _MASKED.fullmatch(value):
        return value
    import hashlib  # It loads OpenSSL, which `--help` and `status` can do without.

    return MASK + hashlib.sha256(escape_surrogates(value).encode()).hexdigest()[:8]
