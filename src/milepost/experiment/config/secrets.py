"""Parameters that hold secrets: how they are recorded, and where a later start gets them from.

A record never has a secret. One that an environment variable holds is recorded as that variable's
name, and read from there again. Any other leaves a mask, and must come from the code or a flag.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from milepost.errors import UsageError, command_line
from milepost.experiment.config import changes, params
from milepost.experiment.experiment import Experiment
from milepost.scrubbing import has_mask, is_secret, map_leaves, without_secrets

KEEPS_URLS = "keeps_urls"
"""A record without this flag has lost each URL's user, and every option named like those below."""

_IN_VARIABLE = re.compile(r"<secret in \$(\w+)>")
_OLD_LOGIN = re.compile(r"(?<=://)[^/@\s:]*(:[^@\s]*)?@")
_OLD_OPTION = re.compile(r"[?&][^=&?]*(key|secret|token|password|sig|credential)[^=&]*=[^&]*", re.I)


def masked(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns overrides as they are recorded, with a mask or a variable's name for each secret."""
    return {key: _masked(value, key) for key, value in values.items()}


def masked_source(node: Any, key: str = "") -> Any:
    """Does what `masked` does for an experiment's source, which may be a blueprint."""
    match node:
        case {"call": _, "arguments": arguments, "keywords": dict(keywords)}:
            named = {k: masked_source(v, f"{key}.{k}".lstrip(".")) for k, v in keywords.items()}
            return node | {"arguments": masked_source(arguments, key), "keywords": named}
        case {"dict": list(pairs)}:
            return {"dict": [[masked_source(k), masked_source(v, f"{key}.{k}")] for k, v in pairs]}
        case {"tuple": items}:
            return {"tuple": masked_source(items, key)}
        case list() if any(isinstance(item, dict | list) for item in node):
            return [masked_source(item, key) for item in node]
        case {"code": dict(found_at)}:
            return without_secrets(node) if "://" in found_at.get("file", "") else node
    return _masked(node, key)


def _masked(value: Any, key: str) -> Any:
    if isinstance(value, str) and _IN_VARIABLE.fullmatch(value):
        return value
    # A place such as `init_from` needs no mask, since without credentials it is the same place.
    scrubbed = without_secrets(value, key, marked=changes.affects_learning(key))
    if scrubbed == value or not isinstance(value, str):
        return scrubbed
    names = [name for name, held in os.environ.items() if held == value and name.isidentifier()]
    # The variable that is named like a secret is the likeliest to be set in the next job too.
    names.sort(key=lambda name: (not is_secret(name, value), name))
    return f"<secret in ${names[0]}>" if names and has_mask(scrubbed, key) else scrubbed


def fill_from_environment(recorded: Any) -> Any:
    """Returns recorded values, with each secret that names a variable read from the environment."""

    def fill(value: Any, _: str) -> Any:
        found = _IN_VARIABLE.fullmatch(value) if isinstance(value, str) else None
        return os.environ.get(found[1], value) if found else value

    return map_leaves(recorded, "", fill)


def usable(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's recorded overrides with their secrets, and leaves out those that lack one."""
    return {
        key: value
        for key, value in fill_from_environment(dict(overrides)).items()
        if not _lacks_secret(key, value)
    }


def require_secrets(
    experiment: Experiment, record: Mapping[str, Any] | None = None, expired: Collection[str] = ()
) -> Experiment:
    """Returns the experiment, unless it has a mask for a secret or lacks one that its run had.

    Then it raises UsageError. An override of `record` that lacks its secret must have been given
    again, unless it is among the `expired`, or the code now has another value than the one which it
    replaced.
    """
    now, record = params.flatten(experiment), record or {}
    given = experiment.origin.overrides if experiment.origin else {}
    lacking = {key: value for key, value in now.items() if _lacks_secret(key, value)}
    for key, value in fill_from_environment(record.get("overrides", {})).items():
        if _lacks_secret(key, value) and key not in given and not changes.is_under(key, expired):
            own = without_secrets(now.get(key), key)
            is_replaced = not params.same(own, record.get("overridden", {}).get(key))
            if not is_replaced or changes.differ(key, record["params"].get(key), own):
                lacking[key] = value
    if lacking:
        key, value = next(iter(lacking.items()))
        raise UsageError(
            f"{key} is {params.show(value):.300}: what may be a secret isn't recorded. Give its "
            f"whole value again, with {command_line(f'--{key}')} or in the experiment."
        )
    return experiment


def _lacks_secret(key: str, value: Any) -> bool:
    """Whether a value still has a mask. `init_from` may, since only a new run reads it."""
    return not changes.is_under(key, ["init_from"]) and has_mask(value, key)


def recorded_params(record: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's or a study's recorded parameters, ready to be compared with `now`.

    An older record has lost more of each URL than `now` has. A value that differs in that alone is
    taken from `now`. Without a record, the result is `now`.
    """
    then: dict[str, Any] = without_secrets(dict(record.get("params", now)))
    if not record.get(KEEPS_URLS):
        for key in then.keys() & now.keys():
            if map_leaves(now[key], key, _bare_url) == map_leaves(then[key], key, _bare_url):
                then[key] = now[key]
    return then


def _bare_url(value: Any, _: str) -> Any:
    """Strips a URL as a record without `KEEPS_URLS` did. Other values stay as they are."""
    if not isinstance(value, str) or "://" not in value:
        return value
    bare = _OLD_OPTION.sub("", _OLD_LOGIN.sub("", value))
    return bare.replace("&", "?", 1) if "?" in value and "?" not in bare else bare
