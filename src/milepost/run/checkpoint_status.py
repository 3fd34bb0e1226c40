"""Each checkpoint of a directory, and why retention keeps it."""

from __future__ import annotations

from contextlib import closing, suppress
from typing import Any

from milepost.checkpoint.checkpoint import Checkpoint, checkpoints
from milepost.checkpoint.directory import followers, keeping, leases, ownership, retention
from milepost.checkpoint.directory.keeping import KnownSave
from milepost.checkpoint.format import names
from milepost.checkpoint.format.manifest import encode_scores
from milepost.errors import DamagedError
from milepost.storage import Location

_MEASURED = 5
"""How many of the newest have their files' sizes checked, at a request each on an object store."""


def describe_checkpoints(folder: Location, now: float) -> list[dict[str, Any]]:
    """Oldest first. Manifests are checked and files looked for, but no tensor is read."""
    described, entries = [], []
    found = checkpoints(folder)
    for checkpoint in found:
        members = names.members(checkpoint.location.names())
        damage = _damage(checkpoint, members, measure=checkpoint in found[-_MEASURED:])
        if damage and not checkpoint.is_current():  # Deleted since the listing.
            continue
        facts: dict[str, Any] = {"step": checkpoint.step, "path": str(checkpoint.location)}
        facts |= {"bytes": None, "age_seconds": None, "scores": {}, "kept": [], "damage": damage}
        if checkpoint.save_id:
            entries.append(entry := retention.entry_of(checkpoint.manifest))
            retention.refresh(folder, entry)
            facts["bytes"], facts["age_seconds"] = checkpoint.nbytes, max(0.0, now - entry.time)
            facts["scores"] = encode_scores(entry.scores)
            if checkpoint.save_id in leases.leased_saves(checkpoint.location, members):
                facts["kept"] = ["being read"]
        described.append(facts)
    reasons = _reasons(folder, entries)
    return [facts | {"kept": reasons.get(facts["step"], []) + facts["kept"]} for facts in described]


def _damage(checkpoint: Checkpoint, members: list[names.Member], measure: bool) -> str | None:
    try:
        files = checkpoint.manifest.files.values()
    except DamagedError as error:
        return str(error)
    present = {member.name for member in members}
    for file in files:
        location = checkpoint.location / file.name
        if file.name not in present:
            return f"{location} is missing."
        if measure:
            with suppress(FileNotFoundError), closing(location.open_reader()) as reader:
                if reader.size != file.size:
                    return f"{location} has {reader.size:,} bytes, and should have {file.size:,}."
    return None


def _reasons(folder: Location, entries: list[KnownSave]) -> dict[int, list[str]]:
    status = ownership.read_status(folder) or {}
    if (keep := ownership.recorded_keep(status)) is None:
        return {}
    labels = {
        "all": "all are kept",
        "last": f"last {keep.last}",
        "every_steps": f"every {keep.every_steps} steps",
        "every_hours": f"every {keep.every_hours or 0:g} h",
    }
    rules = {labels[rule]: steps for rule, steps in keeping.plain_reasons(entries, keep).items()}
    rules["best"] = keeping.best_steps(entries, keep)
    rules["for a roll-back"] = {e.step for e in entries if e.step == status.get("pinned")}
    reasons = {e.step: [rule for rule, steps in rules.items() if e.step in steps] for e in entries}
    registered = followers.registered(folder)
    waiting = [
        (entry.step, awaited)
        for entry in reversed(entries)
        if not reasons[entry.step] and (awaited := keeping.awaited_by(entry, keep, registered))
    ]
    for step, awaited in waiting[: keep.unscored]:
        reasons[step].append(f"awaits {' and '.join(awaited)}")
    return reasons
