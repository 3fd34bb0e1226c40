"""Fills in a template, so that users' text stays text and their credentials stay out."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import jinja2

from milepost.cli.terminal import printable
from milepost.cli.views.text import scores_text, size
from milepost.experiment.config import params
from milepost.run.directory import RunRecord
from milepost.run.reading.run_status import RunFacts
from milepost.run.stall import duration
from milepost.scrubbing import censor, without_secrets

_MOST_CHARACTERS = 2000
_MOODS = {
    **dict.fromkeys(("finished", "running", "complete"), "good"),
    **dict.fromkeys(("failed", "dead", "infeasible", "skipped"), "bad"),
}


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        text=as_text,
        show=show,
        scrubbed=lambda text: censor(str(text)),
        mood=lambda state: _MOODS.get(state, ""),
        duration=duration,
        size=size,
        scores_text=scores_text,
    )
    now = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
    return environment.get_template(template).render(now=now, **values)


def as_text(value: object) -> str:
    text = str(value)
    cut = "…" if len(text) > _MOST_CHARACTERS else ""
    return printable(text[:_MOST_CHARACTERS]) + cut


def show(value: object, key: str = "") -> str:
    """A parameter's value. An older release may have left a secret in its record."""
    return params.show(without_secrets(value, key, marked=True))


def troubles(facts: RunFacts) -> list[str]:
    failures = [
        f"{job}: {found['reason']}"
        for job, found in facts["jobs"].items()
        if found["state"] == "failed"
    ]
    return failures + facts["problems"]


def change_notes(record: RunRecord) -> Iterator[str]:
    changes = record["changes"] if isinstance(record.get("changes"), list) else []
    for change in changes:
        if isinstance(change, dict):
            old, new = (show(change.get(side), str(change.get("key"))) for side in ("old", "new"))
            yield f"At a resume, {change.get('key')} changed from {old} to {new}."
