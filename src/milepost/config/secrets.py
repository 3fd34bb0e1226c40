"""Parameters that hold credentials: how they are recorded, and when they must be given again."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from milepost.config import changes, params
from milepost.errors import UsageError
from milepost.experiment.experiment import FREE_PARAMETERS, Experiment
from milepost.scrubbing import has_mask

KEEPS_URLS = "keeps_urls"
"""A record without this flag has lost each URL's user, and every option named like those below."""

_OLD_LOGIN = re.compile(r"(?<=://)[^/@\s:]*(:[^@\s]*)?@")
_OLD_OPTION = re.compile(r"[?&][^=&?]*(key|secret|token|password|sig|credential)[^=&]*=[^&]*", re.I)


def masked(values: Mapping[str, Any]) -> dict[str, Any]:
    """Values that a later start builds on. A mask marks each secret that it must ask for.

    A place such as `init_from` gets none, since without credentials it is the same place.
    """
    return {
        key: params.without_credentials(value, marked=not changes.is_under(key, FREE_PARAMETERS))
        for key, value in values.items()
    }


def masked_source(source: dict[str, Any]) -> dict[str, Any]:
    keywords = {"keywords": masked(source["keywords"])} if "keywords" in source else {}
    return dict(params.without_credentials(source)) | keywords


def require_given(experiment: Experiment) -> Experiment:
    """Refuses a parameter that has come from a record, with a mask in place of its secret."""
    for key, value in params.flatten(experiment).items():
        if not changes.is_under(key, FREE_PARAMETERS) and has_mask(text := params.show(value)):
            raise UsageError(
                f"{key} is {text:.300}: what may be a secret isn't recorded. Give its whole value "
                f"again, with --{key} or in the experiment."
            )
    return experiment


def recorded_params(record: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """A run's or a study's parameters, in the form that `now` has where the record lost more."""
    then: dict[str, Any] = dict(record.get("params", now))
    if not record.get(KEEPS_URLS):
        then = params.without_credentials(then)
        then |= {k: v for k, v in now.items() if k in then and _stripped(v) == _stripped(then[k])}
    return then


def _stripped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _stripped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_stripped, value))
    if not isinstance(value, str) or "://" not in value:
        return value
    bare = _OLD_OPTION.sub("", _OLD_LOGIN.sub("", value))
    return bare.replace("&", "?", 1) if "?" in value and "?" not in bare else bare
