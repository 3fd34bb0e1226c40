"""What any process can learn about a directory of checkpoints, without a lock or a write.

`milepost status` and the jobs beside a trainer read the directory through this.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypedDict

from milepost.checkpoint.checkpoint import Checkpoint, checkpoints_in, newest_first
from milepost.checkpoint.directory import keep_rules, leases, missing_checkpoints, retention
from milepost.checkpoint.directory.writer_status import (
    MirrorStatus,
    WriterStatus,
    read_status,
    recorded_keep,
    recorded_mirror,
    recorded_pins,
    status_file,
)
from milepost.checkpoint.format import names
from milepost.checkpoint.format.chunks import locate_file
from milepost.checkpoint.format.manifest import encode_scores
from milepost.checkpoint.layouts.native import describe_lost_note
from milepost.checkpoint.policy import Keep
from milepost.errors import DamagedError
from milepost.storage import Location

_MEASURED = 5
"""How many of the newest have their files' sizes checked, at a request each on an object store."""


class CheckpointFacts(TypedDict):
    """One checkpoint, as `milepost status --json` prints it."""

    step: int
    path: str
    bytes: int | None
    age_seconds: float | None
    scores: dict[str, float | str]
    kept: list[str]
    """Why retention keeps it."""
    damage: str | None
    resumable: bool
    """False where it is kept without its optimizers' state."""


class DirectoryView:
    """Answers questions about a directory, which needn't exist. Each call reads it anew."""

    def __init__(self, root: Location) -> None:
        self._root = names.shelf_of(root)

    def steps(self) -> list[int]:
        """Returns the steps of all checkpoints' folders, finished or not, in order."""
        return names.steps_in(self._root.names())

    def newest_step(self) -> int | None:
        """Returns the highest step that has been published, whether it is intact or not."""
        return next((checkpoint.step for checkpoint in newest_first(self._root)), None)

    def step_reached(self) -> int | None:
        """Returns the newest step that was saved and not retired, even if it is gone, or None."""
        return missing_checkpoints.step_reached(self._root)

    def damaged_records(self) -> list[str]:
        """Returns a sentence for each damaged record of the directory, and for a lost newest step.

        `describe` has the damage in the checkpoints themselves.
        """
        problems: list[str] = []
        leases.registered(self._root, problems.append)
        if self.writer().get("state") == "unknown":
            problems.append(f"{status_file(self._root)} is damaged. The next writer replaces it.")
        if missing_checkpoints.is_gone(self._root, reached := self.step_reached() or 0):
            problems.append(f"{self._root / names.folder_name(reached)} was saved, and is gone.")
        return problems

    def has_been_written(self) -> bool:
        """Whether a writer has ever opened the directory, or it has a checkpoint's folder."""
        listing = self._root.names()
        return names.STORE in (self._root.name, *listing) or bool(names.steps_in(listing))

    def set_aside(self) -> list[Location]:
        """Returns the folders of the checkpoints that were set aside as damaged."""
        return [self._root / n for n in self._root.names() if n.startswith(names.DAMAGED_PREFIX)]

    def writer(self) -> WriterStatus:
        """Returns the last writer's status, which is empty where there has been none."""
        return read_status(self._root)

    def keep(self) -> Keep | None:
        """Returns the last writer's rules, or None where they are unknown."""
        return recorded_keep(self.writer())

    def mirror(self) -> MirrorStatus:
        """Returns what the last writer knew of its mirror, which is empty where it had none."""
        return recorded_mirror(self.writer())

    def followers(self) -> dict[str, int]:
        """Returns each registered follower's first step, by its name."""
        return leases.registered(self._root)

    def reached_by_followers(self) -> dict[str, int]:
        """Returns the newest step that each follower has scored or finished with, by its name."""
        reached = {}
        for checkpoint in checkpoints_in(self._root):
            for note in names.members(checkpoint.location.names()):
                if note.kind in ("scores", "done") and note.save_id == checkpoint.save_id:
                    reached[note.owner] = checkpoint.step
        return reached

    def describe(
        self, now: float, on_damage: Callable[[str], object] = lambda _: None
    ) -> list[CheckpointFacts]:
        """Returns the facts on each checkpoint, oldest first, with ages as of the Unix time `now`.

        Manifests are checked and files looked for, but no tensor is read. `on_damage` gets a
        sentence on each file of scores that is damaged or missing.
        """
        described, entries = [], []
        found = checkpoints_in(self._root)
        for checkpoint in found:
            members = names.members(checkpoint.location.names())
            damage = _damage(checkpoint, members, measure=checkpoint in found[-_MEASURED:])
            if damage:  # It may have been deleted or slimmed since the listing.
                if not checkpoint.refresh():
                    continue
                damage = _damage(checkpoint, members, measure=checkpoint in found[-_MEASURED:])
            facts = CheckpointFacts(
                step=checkpoint.step,
                path=str(checkpoint.place),
                bytes=None,
                age_seconds=None,
                scores={},
                kept=[],
                damage=damage,
                resumable=checkpoint.is_resumable,
            )
            if checkpoint.save_id:
                entries.append(entry := retention.entry_of(checkpoint.manifest))
                retention.refresh(self._root, entry, lambda n, _: on_damage(describe_lost_note(n)))
                for problem in entry.damaged_scores:
                    on_damage(problem)
                facts["bytes"], facts["age_seconds"] = checkpoint.nbytes, max(0.0, now - entry.time)
                facts["scores"] = encode_scores(entry.scores)
                leased = leases.leased_saves(checkpoint.location, members, repair=False)
                if checkpoint.save_id in leased:
                    facts["kept"] = ["being read"]
            described.append(facts)
        status = self.writer()
        if keep := recorded_keep(status):
            followers = self.followers()
            reasons = keep_rules.reasons_to_keep(entries, keep, followers, recorded_pins(status))
            # One that another rule keeps may be waiting for its score too.
            scored = keep_rules.last_scored(keep, entries)
            waits = keep_rules.reasons_to_wait(entries, keep, followers, set(), scored)
            for why, steps in waits.items():
                reasons.setdefault(why, set()).update(steps)
            for facts in described:
                facts["kept"][:0] = [
                    why for why, steps in reasons.items() if facts["step"] in steps
                ]
        return described


def _damage(checkpoint: Checkpoint, members: list[names.Member], measure: bool) -> str | None:
    try:
        files = checkpoint.manifest.files.values()
    except DamagedError as error:
        return str(error)
    present = {member.name for member in members}
    for file in files:
        location = locate_file(checkpoint.location, file)
        if not (location.exists() if file.is_attached else file.name in present):
            return f"{location} is missing."
        if measure:
            with suppress(FileNotFoundError), closing(location.open_reader()) as reader:
                if reader.size != file.size:
                    return f"{location} has {reader.size:,} bytes, and should have {file.size:,}."
    return None
