"""Says whose history a directory and its mirror hold, and which checkpoints belong to it.

Steps can't say that: a higher one may have been retired, or left behind on a machine that the run
has moved away from. So both sides hold a list of *turns*, in `history.json`. A writer adds one
before its first save, and before it retires checkpoints or goes back. It does so even when it runs
without the mirror, or in the mirror itself. A turn reaches the mirror before any checkpoint that
follows it, so a mirror with a turn that the directory lacks has had another writer.

That writer may have got the run from the mirror, as on a new machine, and the directory then
follows it. Or it is a copy of the directory, and so a run of its own. The two are told apart by the
directory's *home* record, which a copy takes along, and which never goes to the mirror.
"""

import json
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from milepost.checkpoint.directory import missing_checkpoints
from milepost.checkpoint.directory.keep_rules import KnownSave
from milepost.checkpoint.directory.view import DirectoryView
from milepost.checkpoint.format import names
from milepost.checkpoint.format.manifest import MALFORMED, MAX_BYTES, is_sealed, seal
from milepost.errors import LockedError
from milepost.storage import Location, locate


class Conflict(LockedError):
    """The mirror is another writer's or another run's, so trying again won't help."""


class Turn(NamedTuple):
    """One entry of a history: a writer began to save, retired some checkpoints, or went back."""

    id: str
    after: int | None = None
    """The run continued from this step, so earlier turns' later steps are abandoned."""
    has_base: bool = False
    """Whether the mirror had a checkpoint, without which a start would be from nothing."""
    retired: tuple[str, ...] = ()
    """The save ids of the checkpoints that were deleted."""
    is_return: bool = False
    """Whether the run was sent back to `after`, which sets the later steps aside."""
    reached: int | None = None
    """The newest step that the writer knew of."""
    home: str | None = None
    """The id in the home record of the writer's directory."""
    directory: str | None = None
    """Where that directory lay."""

    def abandons(self, save: KnownSave) -> bool:
        """Returns whether this turn leaves behind a save that was made before it."""
        return save.save_id in self.retired or (self.after is not None and save.step > self.after)


class Home(NamedTuple):
    """Where a directory and its mirror lay when they were last in sync."""

    id: str
    directory: str
    mirror: str
    relative_mirror: str | None = None
    """The mirror's path as the user gave it, if that was a relative one."""


class History:
    """One directory's turns. Only its writer may add to them, on one thread at a time."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self.turns = read_turns(root)
        """Oldest first. There are none unless the directory has, has had, or is a mirror."""
        self.mirror_step: int | None = None
        """The step of the newest checkpoint that the mirror was seen to have."""
        self._home = read_home(root)
        self._home_id = self._home.id if self._home else names.new_id()
        self._reached = missing_checkpoints.step_reached(root) if self.turns else None
        self._has_saved = False

    def new_turn(self) -> Turn:
        """Returns a turn of this directory that abandons nothing. It isn't added."""
        return Turn(names.new_id(), home=self._home_id, directory=real_path(self.root.path))

    @property
    def awaits_first_save(self) -> bool:
        """Whether the directory has a history, to which `note_first_save` has yet to add."""
        return bool(self.turns) and not self._has_saved

    def note_first_save(self, saves: Sequence[KnownSave]) -> None:
        """Adds this writer's turn, before its first save is published.

        Here and in the other `note_` methods, `saves` are the directory's, oldest first.
        """
        last = self.turns[-1]  # A return may have set aside all that the mirror was seen to have.
        has_base = last.has_base or (self.mirror_step is not None and not last.is_return)
        after = saves[-1].step if saves else -1
        self._add(self.new_turn()._replace(after=after, has_base=has_base), saves)
        self._has_saved = True

    def note_retirement(self, saves: Sequence[KnownSave], retired: Collection[str]) -> None:
        """Adds a turn before the save ids in `retired` are deleted.

        Retiring the newest also abandons the steps after those that stay, which only the mirror may
        have.
        """
        if not retired or not self.turns:
            return
        staying, after = [save.step for save in saves if save.save_id not in retired], None
        if saves and saves[-1].save_id in retired:
            after = staying[-1] if staying else saves[0].step - 1
        turn = self.new_turn()._replace(after=after, retired=tuple(sorted(retired)))
        self._add(turn._replace(has_base=bool(staying)), saves)

    def note_return(self, saves: Sequence[KnownSave], step: int) -> None:
        """Adds a turn before the checkpoints after `step` are set aside, which for -1 is all."""
        if self.turns:
            turn = self.new_turn()._replace(after=step, has_base=step >= 0, is_return=True)
            self._add(turn, saves)

    def is_last_mirror(self, mirror: Location) -> bool:
        """Returns whether this is the mirror that the directory last had."""
        return self._home is not None and real_path(self._home.mirror) == real_path(mirror.path)

    def record_home(self, mirror: Location, relative_mirror: str | None) -> None:
        """Writes the home record. Call it once the directory is up to date with this mirror."""
        home = Home(self._home_id, real_path(self.root.path), str(mirror.path), relative_mirror)
        if home != self._home:
            with suppress(OSError):  # A full disk mustn't keep checkpoints from being sent.
                home_file(self.root).write_record(home._asdict())
            self._home = home

    def is_overtaken(self, mirror: Location, theirs: Sequence[Turn]) -> bool:
        """Returns whether the mirror, whose turns are `theirs`, has continued without this side.

        A restored backup may know every turn. It is noticed by having resumed from too early a
        step.
        """
        if not {*theirs} <= {*self.turns}:
            return True
        reached = next((turn.reached for turn in self.turns[len(theirs) :]), None)
        if not theirs or reached is None:
            return False
        mirror_step = DirectoryView(mirror).newest_step()
        return mirror_step is not None and mirror_step > reached

    def refuse_if_copy(self, mirror: Location, theirs: Sequence[Turn] = ()) -> None:
        """Raises Conflict if a directory and its copy would share the mirror with these turns.

        One that was moved, or restored from a backup, is no copy, since its original is gone.
        """
        if not self._home:
            return
        here = real_path(self.root.path)
        family = [turn for turn in theirs if turn.home == self._home_id]
        own_places = {here}
        if not any(turn.directory == here for turn in {*self.turns} - {*theirs}):
            own_places.add(self._home.directory)
        for turn in family:
            if turn not in self.turns and turn.directory not in own_places:
                raise Conflict(
                    f"{self.root} and {turn.directory} are copies of one directory, and that one "
                    f"has continued in the mirror {mirror}. Give this one another mirror, or none. "
                    "To resume from the mirror's checkpoints instead, use an empty directory."
                )
        for place in (self._home.directory, *(turn.directory for turn in family[-1:])):
            if self._is_in_use(place, self._home_id, mirror):
                raise Conflict(
                    f"{self.root} is a copy of {place}, which has the mirror {mirror}. Give the "
                    "copy another mirror, or none (--mirror none). If it is to replace the "
                    "original, rename or delete that first."
                )

    def refuse_if_taken(self, mirror: Location, theirs: Sequence[Turn]) -> None:
        """Raises Conflict if a directory that has checkpoints is new to another run's mirror.

        A checkpoint that both hold doesn't make them one run, since a fork has one of its parent's.
        """
        last = theirs[-1]
        if self.turns or self._is_in_use(last.directory, last.home, mirror):
            raise Conflict(
                f"{mirror} is the mirror of {last.directory or 'another run'}, and {self.root} is "
                "a run of its own. Give it another mirror, or none (--mirror none)."
            )

    def _is_in_use(self, place: str | None, home_id: str | None, mirror: Location) -> bool:
        """Whether another directory on this machine still lies at `place`, and has this mirror."""
        if not place or not os.path.isabs(place):
            return False
        try:
            home = read_home(locate(place))
            if isinstance(self.root.path, Path) and self.root.path.samefile(place):
                return False
        except OSError:
            return False
        return (
            home is not None
            and (home.id, home.directory) == (home_id, place)
            and real_path(home.mirror) == real_path(mirror.path)
        )

    def _add(self, turn: Turn, saves: Sequence[KnownSave]) -> None:
        known = (self._reached, self.mirror_step, *(save.step for save in saves[-1:]))
        reached = max((step for step in known if step is not None), default=-1)
        turns = [*self.turns, turn._replace(reached=reached)]
        write_turns(self.root, turns)
        self.turns = turns


def history_file(root: Location) -> Location:
    """Returns the file that has a directory's turns."""
    return names.store_of(root) / "history.json"


def read_turns(root: Location) -> list[Turn]:
    """Returns a directory's turns, or none if they can't be read. The first identifies the run."""
    with suppress(FileNotFoundError, NotADirectoryError, *MALFORMED):
        if is_sealed(data := history_file(root).read(MAX_BYTES)):
            turns = (
                Turn(**{name: turn[name] for name in Turn._fields if name in turn})
                for turn in json.loads(data)["turns"]
            )
            return [turn._replace(retired=tuple(turn.retired)) for turn in turns]
    return []


def write_turns(root: Location, turns: Sequence[Turn]) -> None:
    """Replaces a directory's turns, atomically and with a checksum."""
    history_file(root).write(seal({"turns": [turn._asdict() for turn in turns]}))


def home_file(root: Location) -> Location:
    """Returns the file that has a directory's home record."""
    return names.store_of(root) / "home.json"


def read_home(root: Location) -> Home | None:
    """Returns a directory's home record, or None if it is missing or damaged."""
    record = home_file(root).read_record() or {}
    directory, mirror = record.get("directory"), record.get("mirror")
    if not isinstance(directory, str) or not isinstance(mirror, str):
        return None
    if "id" not in record:  # An earlier release wrote it, perhaps with a relative path.
        return Home(real_path(directory), real_path(directory), mirror)
    return Home(record["id"], directory, mirror, record.get("relative_mirror"))


def real_path(place: Path | str) -> str:
    """Returns a URL as it is, and a path without its symbolic links."""
    return str(place) if "://" in str(place) else os.path.realpath(place)


def abandoned(
    saves: Sequence[KnownSave], turns: Collection[Turn], vouched_for: Sequence[KnownSave]
) -> list[KnownSave]:
    """Returns those of one side's saves that these turns abandon.

    One that is among `vouched_for`, the other side's, stays, since it may be newer than the turns.
    """
    if not turns:
        return []
    held = {save.save_id for save in vouched_for}
    return [s for s in saves if s.save_id not in held and any(turn.abandons(s) for turn in turns)]
